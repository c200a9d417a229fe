"""How long the kernels of some programs have taken."""

from collections.abc import Iterable
from typing import NamedTuple

from graphkit.compiler import printing
from graphkit.compiler.steps import Schedule


class KernelTime(NamedTuple):
    """One step of a program, numbered as in `Profile.listing`, and the time of all its calls."""

    program: int
    step: int
    summary: str
    calls: int
    seconds: float


class Profile:
    """What ran inside a `profile` block. Printing it gives a table of the kernels' times."""

    def __init__(self) -> None:
        # By identity: hashing a schedule would take longer than most kernels do.
        self._programs: dict[int, tuple[Schedule, list[int], list[float]]] = {}
        #: For a program and a step, the later steps that a GPU did in the same launch.
        self._partners: dict[tuple[int, int], set[int]] = {}

    def _record(
        self, schedule: Schedule, step: int, seconds: float, partners: Iterable[int]
    ) -> None:
        if id(schedule) not in self._programs:
            count = len(schedule.steps)
            self._programs[id(schedule)] = schedule, [0] * count, [0.0] * count
        _, calls, totals = self._programs[id(schedule)]
        calls[step] += 1
        totals[step] += seconds
        if partners:
            self._partners.setdefault((id(schedule), step), set()).update(partners)

    def _summary(self, schedule: Schedule, step: int) -> str:
        summary = printing.summary(schedule.steps[step])
        if not (partners := sorted(self._partners.get((id(schedule), step), ()))):
            return summary
        return f"{summary} (with step{'s' * (len(partners) > 1)} {', '.join(map(str, partners))})"

    @property
    def kernels(self) -> list[KernelTime]:
        """Each step of each program, in the order in which they run."""
        return [
            KernelTime(program, step, self._summary(schedule, step), calls[step], totals[step])
            for program, (schedule, calls, totals) in enumerate(self._programs.values())
            for step in range(len(schedule.steps))
        ]

    def listing(self) -> str:
        """The fused programs: their buffers and steps, and the body of every loop."""
        return "\n\n".join(
            f"program {number}\n{printing.listing(schedule)}"
            for number, (schedule, _, _) in enumerate(self._programs.values())
        )

    def __str__(self) -> str:
        kernels = [kernel for kernel in self.kernels if kernel.calls]
        total = sum(kernel.seconds for kernel in kernels)
        rows = [
            f"{x.program:7}{x.step:6}{x.calls:7}{1e6 * x.seconds / x.calls:11.1f}"
            f"{x.seconds / total:7.1%}  {x.summary}"
            for x in kernels
        ]
        return "\n".join(["program  step  calls    us/call  share  kernel", *rows])
