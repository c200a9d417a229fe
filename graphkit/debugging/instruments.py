"""Internal: a backend that times, checks or lists the programs that another runs."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphkit import backends
from graphkit.backends import Backend, Callback, Run
from graphkit.backends.buffer import Buffer
from graphkit.backends.cpu.backend import CpuBackend
from graphkit.backends.interface import Executable
from graphkit.backends.runtime import CompilingBackend
from graphkit.backends.schedules import schedule_for
from graphkit.compiler import printing
from graphkit.compiler.preparing import split_off_preparation
from graphkit.compiler.steps import Schedule
from graphkit.compiler.target import Target
from graphkit.debugging.times import Profile
from graphkit.graph.lower import Lowering
from graphkit.ir import Program

#: The profiles that get the time of every kernel.
_recording: list[Profile] = []


@dataclasses.dataclass(frozen=True)
class Instruments(Backend):
    """The switches that are on. Equal ones are one backend, so a program is loaded once."""

    backend: Backend | None = None
    is_profiled: bool = False
    times_nodes: bool = False
    is_checked: bool = False
    lists_programs: bool = False
    #: Builds programs that watch their own values, which only the reference backend can run.
    lowering: type[Lowering] | None = None

    def load(self, program: Program, residents: Sequence[Buffer]) -> Executable:
        return Instrumented(self, program, residents)

    def in_place_of(self, device: Backend) -> Backend:
        return self if self.backend else dataclasses.replace(self, backend=device)


def current() -> Instruments:
    """The switches in force."""
    chosen = backends.chosen
    return chosen if isinstance(chosen, Instruments) else Instruments(chosen)


def switch(**changes: Any) -> None:
    """Change some switches. With all of them off, nothing stands before the backend."""
    new = dataclasses.replace(current(), **changes)
    backends.chosen = new.backend if new == Instruments(new.backend) else new


@contextmanager
def switched(**changes: Any) -> Iterator[None]:
    """`switch` for the length of a `with` block."""
    before = {name: getattr(current(), name) for name in changes}
    switch(**changes)
    try:
        yield
    finally:
        switch(**before)


def set_recording(report: Profile, is_on: bool) -> None:
    """Start or stop adding the kernels' times to a profile."""
    _recording[:] = [x for x in _recording if x is not report] + [report] * is_on
    switch(is_profiled=bool(_recording))


class Instrumented(Executable):
    """A loaded program. The reference backend has no kernels to time, so the CPU's stand in."""

    def __init__(self, switches: Instruments, program: Program, residents: Sequence[Buffer]):
        super().__init__(program, residents)
        #: The times of this program alone, with `times_nodes`.
        self._switches, self._times = switches, Profile()
        chosen = switches.backend or CpuBackend()
        compiling = chosen if isinstance(chosen, CompilingBackend) else CpuBackend()
        is_listed = switches.lists_programs and not switches.lowering
        self._to_list = compiling.load(program, residents) if is_listed else None
        self._listed: set[Target] = set()
        if switches.lowering:
            self._inner = backends.named("reference").load(program, residents)
        elif switches.is_profiled or switches.times_nodes:
            self._inner = compiling.load(program, residents, self._observe)
        else:
            self._inner = chosen.load(program, residents)

    def for_sizes(self, sizes: Mapping[str, int]) -> Run:
        if self._to_list and (target := self._to_list.target_for(sizes)) not in self._listed:
            self._listed.add(target)
            whole = schedule_for(self._to_list.arranged, target)
            split = split_off_preparation(whole, self.fed_count)
            for schedule in [split.first, split.rest] if split else [whole]:
                print(printing.listing(schedule), end="\n\n", file=sys.stderr)
        run = self._inner.for_sizes(sizes)
        return functools.partial(self._checked, run) if self._switches.is_checked else run

    def times(self) -> str:
        return str(self._times) if self._times.kernels else ""

    def _observe(
        self, schedule: Schedule, step: int, seconds: float, partners: Iterable[int] = ()
    ) -> None:
        for report in _recording:
            report._record(schedule, step, seconds, partners)
        if self._switches.times_nodes:
            self._times._record(schedule, step, seconds, partners)

    def _checked(
        self, run: Run, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]
    ) -> list[np.ndarray]:
        before = [buffer.read().copy() for buffer in self.updated]
        results = run(fed, callbacks)
        for what, arrays in (("a result", results), ("an update", map(Buffer.read, self.updated))):
            if (found := next((x for x in arrays if np.isnan(x).any()), None)) is not None:
                for buffer, old in zip(self.updated, before, strict=True):
                    buffer.edit()[...] = old
                raise RuntimeError(
                    f"checked mode found NaN in {what} of shape {found.shape}, and changed "
                    "nothing. With stop_at_nan you can see where it arises."
                )
        return results
