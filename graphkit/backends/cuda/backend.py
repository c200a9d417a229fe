"""A GPU as a backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from graphkit.backends.cuda import trust
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.planning.actions import WHOLE
from graphkit.backends.cuda.runtime.binding import Binding, Packing
from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.cuda.runtime.memory import Owned
from graphkit.backends.interface import Run
from graphkit.backends.runtime import Compiled, CompilingBackend
from graphkit.compiler.channels_last import ChannelsLast
from graphkit.compiler.narrow_attention import NarrowAttend
from graphkit.compiler.steps import Schedule
from graphkit.compiler.target import Target

#: Up to here, comparing all pairs in one launch beats a hundred small launches.
_LONGEST_SORTED = 2**12


@dataclasses.dataclass(frozen=True)
class CudaBackend(CompilingBackend):
    """Its arenas are in the memory of `gpu`. Only the check of a library gives it a `chip`."""

    gpu: Gpu
    chip: Chip | None = None

    @property
    def target(self) -> Target:  # type: ignore[override]
        narrow = [NarrowAttend] * ("cuDNN's attention" in self.setting().libraries)
        return Target(
            whole=(*WHOLE, ChannelsLast, *narrow),
            multiplies_bfloat16=True,
            longest_sorted=_LONGEST_SORTED,
        )

    def __post_init__(self) -> None:
        if self.chip is None:
            chip = self.gpu.chip._replace(method_for=self._method_for)
            self.gpu.chip = trust.trusted(chip, functools.partial(CudaBackend, self.gpu))

    def _method_for(self, problem: Any) -> Any:
        with self.gpu.current():
            return self.gpu.handles.method_for(problem)

    def setting(self) -> Chip:
        return self.chip or self.gpu.chip

    def placer(self, schedule: Schedule, fed_count: int) -> Callable[[dict[str, int]], Packing]:
        return lambda sizes: Packing(schedule, fed_count, sizes, self.setting())

    def allocate(self, size: int, placement: Packing) -> Owned:
        with self.gpu.current():
            return self.gpu.allocate(size)

    def bind(self, placement: Packing, arena: Owned, executable: Compiled) -> Run:
        with self.gpu.current():
            return Binding(self.gpu, placement, arena.handle, executable).run
