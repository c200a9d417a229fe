"""What keeps a branch that is computed, but not taken, out of gradients."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import Node


class Gate(ir.Composite):
    """Its first operand, which gets a gradient of exactly 0 unless the second is true."""

    def expand(self, x: Node, is_open: Node) -> Node:
        return x

    def vjp(self, grad: Node, out: Node, x: Node, is_open: Node) -> Sequence[Node | None]:
        return [ir.select(is_open, grad, 0), None]
