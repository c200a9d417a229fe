"""A whole computation: what a backend is asked to run."""

from __future__ import annotations

from typing import NamedTuple

from graphkit.ir.node import Node, toposort
from graphkit.ir.sizes import Size


class Program(NamedTuple):
    """Values to compute from the `Input` nodes in `inputs`, which are in the order of their slots.

    Nodes are interned, so two programs built the same way are equal and can share compiled code.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    #: Pairs of an input and its new value. They are written last, and only if nothing failed.
    updates: tuple[tuple[Node, Node], ...] = ()

    @property
    def roots(self) -> list[Node]:
        """The outputs, then the new values."""
        return [*self.outputs, *[value for _, value in self.updates]]

    def with_roots(self, roots: list[Node]) -> Program:
        """The same program, computed by other nodes."""
        count = len(self.outputs)
        updates = zip([target for target, _ in self.updates], roots[count:], strict=True)
        return Program(self.inputs, tuple(roots[:count]), tuple(updates))

    def assumptions(self) -> set[Size]:
        """Expressions that must not be negative when the program runs.

        Besides what the ops assume, no symbolic axis is empty. For other sizes the caller builds
        the program again with numbers in place of the symbols.
        """
        found: set[Size] = set()
        sizes: set[Size] = set()
        for node in toposort([*self.inputs, *self.roots]):
            found.update(node.op.assumptions(*node.inputs))
            sizes.update(node.shape)
        found.update(size - 1 for size in sizes)
        return {bound for bound in found if not isinstance(bound, int)}
