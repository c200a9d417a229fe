"""A whole computation: what a backend is asked to run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphkit.ir.loops import Final, Scan, Stacked
from graphkit.ir.node import Composite, Node, ShapeError, postorder
from graphkit.ir.primitives.external import Part
from graphkit.ir.primitives.sources import Input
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

    def nodes(self) -> list[Node]:
        """Every node, with those in the bodies of loops."""
        return postorder([*self.inputs, *self.roots], _inside)

    def assumptions(self) -> set[Size]:
        """Expressions that must not be negative when the program runs.

        Besides what the ops assume, no symbolic axis is empty. For other sizes the caller builds
        the program again with numbers in place of the symbols.
        """
        found: set[Size] = set()
        sizes: set[Size] = set()
        for node in self.nodes():
            found.update(node.op.assumptions(*node.inputs))
            sizes.update(node.shape)
        if any(isinstance(bound, int) and bound < 0 for bound in (*found, *sizes)):
            raise ShapeError("the graph reads outside an array, or has a negative length.")
        found.update(size - 1 for size in sizes)
        return {bound for bound in found if not isinstance(bound, int)}


def _inside(node: Node) -> tuple[Node, ...]:
    """The operands, and the nodes that the op itself is made of."""
    op = node.op
    if isinstance(op, Composite) and any(_has_free_length(x) for x in (node, *node.inputs)):
        return (*node.inputs, op.expand(*node.inputs))
    if isinstance(op, Scan):
        return (*node.inputs, *op.updates)
    return (*node.inputs, op.value) if isinstance(op, Stacked) else node.inputs


def _has_free_length(node: Node) -> bool:
    """Composites assume nothing of their first axis, so most need no expanding."""
    return not all(isinstance(size, int) for size in node.shape[1:])


def body_of(scan: Node, parts: Sequence[Node]) -> Program:
    """One turn of a loop. Its outputs are what the `Stacked` nodes among `parts` ask for."""
    inputs = scan.op.body_inputs(scan.inputs)
    outputs = [part.op.value for part in parts if isinstance(part.op, Stacked)]
    finals = [inputs[part.op.state] for part in parts if isinstance(part.op, Final)]

    def needs(node: Node) -> Sequence[Node]:
        is_state = isinstance(node.op, Input) and node.op.slot < len(scan.op.updates)
        return [scan.op.updates[node.op.slot]] if is_state else node.inputs

    used = set(postorder([*outputs, *finals, *inputs[: scan.op.can_stop]], needs))
    updates = [pair for pair in zip(inputs, scan.op.updates, strict=False) if pair[0] in used]
    return Program(tuple(inputs), tuple(outputs), tuple(updates))


def parts_by_owner(order: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each op with several results, those that are among `order`."""
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        if isinstance(node.op, Part):
            found[node.inputs[0]].append(node)
    return found
