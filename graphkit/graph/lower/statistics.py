"""Buffers that a body updates as it runs, as batch normalisation does its running statistics.

A program writes a buffer once, at its end. So a loop carries the value as one more state.
"""

from collections.abc import Sequence

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower.lowering import Lowering
from graphkit.ir import Node, Size


class Statistics:
    """From its creation until `close`, it takes the reads and writes of such buffers."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._outer = lowering, lowering.statistics
        lowering.statistics = self
        #: The latest value of each buffer that has been used.
        self.values: dict[Buffer, Node] = {}

    def entering(self, buffer: Buffer, value: Node) -> Node:
        """What a value from outside is at the start of the body."""
        return value

    def latest(self, buffer: Buffer) -> Node:
        """As `Lowering.latest`."""
        if buffer not in self.values:
            outer = self._outer or self._lowering
            self.values[buffer] = self.entering(buffer, outer.latest(buffer))
        return self.values[buffer]

    def write(self, buffer: Buffer, value: Node) -> None:
        """As `Lowering.write`."""
        shape, dtype = self.latest(buffer).type
        value = ir.elementwise("stop_gradient", ir.cast(value, dtype))
        self.values[buffer] = ir.broadcast(value, shape)

    def close(self, finals: Sequence[Node]) -> None:
        """Hand on what each of the `values` is after the body."""
        self._lowering.statistics = self._outer
        for buffer, value in zip(self.values, finals, strict=True):
            (self._outer or self._lowering).write(buffer, value)


class BodyLoop(ir.Loop, Statistics):
    """A loop whose body is a part of the user's graph."""

    def __init__(
        self, lowering: Lowering, length: Size, is_reversed: bool = False, stop: Node | None = None
    ) -> None:
        ir.Loop.__init__(self, length, is_reversed, stop)
        Statistics.__init__(self, lowering)
        self._states: dict[Buffer, Node] = {}

    def entering(self, buffer: Buffer, value: Node) -> Node:
        self._states[buffer] = self.state(value)
        return self._states[buffer]

    def finish(self, values: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
        for buffer, state in self._states.items():
            self.update(state, self.values[buffer])
        stacks, finals = super().finish(values)
        self.close([finals[state] for state in self._states.values()])
        return stacks, finals
