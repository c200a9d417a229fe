"""What the compiler gives to a backend: steps over buffers."""

from __future__ import annotations

from typing import NamedTuple

from graphkit import ir
from graphkit.compiler.nest import Nest
from graphkit.ir import Node, Shape, Size
from graphkit.ir.sizes import symbols_of


class Matrices(NamedTuple):
    """Where the elements of a stack of matrices are in a buffer."""

    offset: Size
    stack_stride: Size
    row_stride: Size
    column_stride: Size


class Product(NamedTuple):
    """`stack` products of (rows, depth) and (depth, columns) matrices, stored contiguously."""

    stack: Size
    rows: Size
    depth: Size
    columns: Size
    left: Matrices
    right: Matrices
    #: If the left rows and depth run over several axes: their lengths and strides, innermost first.
    left_rows: tuple[tuple[Size, Size], ...] = ()
    left_depth: tuple[tuple[Size, Size], ...] = ()
    #: Whether the operands have so few digits that tensor cores multiply them exactly.
    is_rounded: bool = False


class Repeat(NamedTuple):
    """`length` turns of a body. Its inputs and outputs are buffers outside, or slices of them."""

    length: Size
    is_reversed: bool
    body: Schedule
    #: For buffers of the body, the buffer outside that they are.
    fixed: dict[Node, Node]
    #: For buffers of the body, the buffer outside whose entry for the current step they are.
    sliced: dict[Node, Node]
    #: The buffer with the number that the steps stay below, if there is one.
    stop: Node | None
    #: The size that counts the samples, if any share of them can go through the loop alone.
    samples: str | None

    @property
    def common(self) -> list[Node]:
        """The states and results of the body that are the same for all those samples."""
        written = {buffer for step in self.body.steps for buffer in step.writes}
        results = [x for x in (*self.fixed, *self.sliced) if x in written]
        return [x for x in results if self.samples not in symbols_of(*x.shape)]


class Beside(NamedTuple):
    """Two loops that do not depend on each other, such as the two directions of a recurrence."""

    first: Step
    second: Step


class Whole(NamedTuple):
    """An op that the target has a kernel for, on row-major operands. A `Put` works in place."""

    node: Node


class Step(NamedTuple):
    """One piece of work. A buffer is named by the node whose value it holds."""

    work: Nest | Product | Repeat | Beside | Whole | ir.TopIndices | ir.HostCall | ir.NativeCall
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]


class Schedule(NamedTuple):
    """Each output gets a buffer of its own. Inputs are overwritten after all checks."""

    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    #: Each output's buffer and shape.
    outputs: tuple[tuple[Node, Shape], ...]


def bodies_of(step: Step) -> list[Schedule]:
    """Those of the loops that a step is."""
    parts = step.work if isinstance(step.work, Beside) else [step]
    return [part.work.body for part in parts if isinstance(part.work, Repeat)]
