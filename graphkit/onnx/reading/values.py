"""What an ONNX graph passes around besides tensors that graphkit has a dtype for.

The user's graph has no such variables. So a node that gives one is built into each node that
takes it. An optional that has a value is just that value.
"""

from dataclasses import dataclass
from typing import TypeAlias

from graphkit.ir import Node, Size


@dataclass(frozen=True)
class Items:
    """A sequence of so many tensors, of any shapes."""

    items: tuple[Node, ...]

    @property
    def length(self) -> Size:
        """The number of tensors."""
        return len(self.items)


@dataclass(frozen=True)
class Stack:
    """A sequence of the slices along an array's first axis, whose length may be free."""

    array: Node

    @property
    def length(self) -> Size:
        """The number of tensors."""
        return self.array.shape[0]


@dataclass(frozen=True)
class Growing:
    """A sequence in the body of a compiled loop, which can only be added to."""

    #: What tells the sequences of all loops apart.
    origin: object
    added: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Absent:
    """An optional without a value."""


@dataclass(frozen=True)
class Narrow:
    """Floats of 8 bits or fewer, or integers of 4 or fewer, held exactly in a wider dtype."""

    wide: Node
    element_type: int


Value: TypeAlias = Node | Items | Stack | Growing | Absent | Narrow
