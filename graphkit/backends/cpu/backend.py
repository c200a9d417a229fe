"""The CPU as a backend."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit.backends.allocation import aligned_empty
from graphkit.backends.buffer import Buffer
from graphkit.backends.cpu.codegen.code import SCRATCH_BYTES
from graphkit.backends.cpu.codegen.machine import Machine, host
from graphkit.backends.cpu.kernels.block_writer import tile_width
from graphkit.backends.cpu.runtime import guards, threads
from graphkit.backends.cpu.runtime.binding import Binding, GuardedBinding
from graphkit.backends.cpu.runtime.planning import WHOLE
from graphkit.backends.cpu.runtime.table import Table, TableMaker
from graphkit.backends.interface import Run
from graphkit.backends.runtime import Compiled, CompilingBackend
from graphkit.compiler.steps import Schedule
from graphkit.compiler.target import Target
from graphkit.ir import FLOAT32, Program

_BYTE = np.dtype(np.uint8)


@functools.cache
def _target_for(machine: Machine) -> Target:
    return Target(
        whole=tuple(WHOLE),
        adds_to_scores=True,
        pairs_loops=True,
        panel_width=tile_width(FLOAT32, machine),
        pairs_bfloat16=machine.has("avx512bf16"),
    )


@dataclasses.dataclass(frozen=True)
class CpuBackend(CompilingBackend):
    """If it `is_timed`, the driver returns after every step."""

    is_guarded: bool = False
    is_timed: bool = False

    @property
    def target(self) -> Target:  # type: ignore[override]
        return _target_for(host())

    def load(self, program: Program, residents: Sequence[Buffer], observer: Any = None) -> Compiled:
        backend = CpuBackend(guards.are_wanted(), observer is not None)
        return Compiled(backend, program, residents, observer)

    def setting(self) -> int | None:
        return threads.requested

    def placer(self, schedule: Schedule, fed_count: int) -> Callable[[dict[str, int]], Table]:
        return TableMaker(schedule, fed_count, self.is_timed, self.is_guarded)

    def allocate(self, size: int, placement: Table) -> tuple[np.ndarray, np.ndarray]:
        try:
            return aligned_empty((size,), _BYTE), aligned_empty((SCRATCH_BYTES,), _BYTE)
        except MemoryError:
            raise placement.too_large() from None

    def bind(self, placement: Table, arena: Any, executable: Compiled) -> Run:
        kind = GuardedBinding if self.is_guarded else Binding
        return kind(placement, arena[0], arena[1], executable).run
