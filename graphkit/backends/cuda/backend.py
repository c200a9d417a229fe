"""A GPU as a backend."""

import dataclasses
from collections.abc import Callable

from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.planning.actions import WHOLE
from graphkit.backends.cuda.runtime.binding import Binding, Packing
from graphkit.backends.cuda.runtime.hardware import Gpu, Owned
from graphkit.backends.interface import Run
from graphkit.backends.runtime import Compiled, CompilingBackend
from graphkit.compiler.steps import Schedule
from graphkit.compiler.target import Target


@dataclasses.dataclass(frozen=True)
class CudaBackend(CompilingBackend):
    """Its arenas are in the memory of `gpu`."""

    gpu: Gpu

    target = Target(whole=tuple(WHOLE))

    def setting(self) -> Chip:
        return self.gpu.chip

    def placer(self, schedule: Schedule, fed_count: int) -> Callable[[dict[str, int]], Packing]:
        return lambda sizes: Packing(schedule, fed_count, sizes, self.gpu.chip)

    def allocate(self, size: int, placement: Packing) -> Owned:
        with self.gpu.current():
            return self.gpu.allocate(size)

    def bind(self, placement: Packing, arena: Owned, executable: Compiled) -> Run:
        with self.gpu.current():
            return Binding(self.gpu, placement, arena.handle, executable).run
