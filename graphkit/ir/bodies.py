"""Graphs that are an op's attribute: a loop's body, or a derivative that the user wrote.

A body is built on holes, beside any nodes from outside. Closing it turns both into `Input`s, so
that equal bodies are the same nodes wherever they are used.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from graphkit.ir.node import Composite, Node, Op, TensorType, postorder, toposort
from graphkit.ir.primitives.sources import Input, Literal
from graphkit.ir.primitives.views import Broadcast, concatenate, narrow, reshape
from graphkit.ir.sizes import Shape

_serials = itertools.count()


class Hole(Op):
    """Stands for an argument while a body is being traced."""

    serial: int
    shape: Shape
    dtype: np.dtype

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


def hole(shape: Shape, dtype: np.dtype) -> Node:
    """A new argument of a body that is being built."""
    return Hole(next(_serials), shape, dtype)()


def downstream(sources: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    """`sources`, and whatever is computed from them on the way to `roots`."""
    found = set(sources)
    for node in toposort(roots):
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def close(holes: Sequence[Node], roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """`roots` in terms of `Input`s, and the nodes from outside that those after the holes are."""
    varying = downstream(holes, roots)

    def is_inside(node: Node) -> bool:  # literals and broadcasts are better not stored
        return node in varying or isinstance(node.op, (Literal, Broadcast))

    body = postorder(roots, lambda node: node.inputs if is_inside(node) else ())
    outside = [node for node in body if not is_inside(node)]
    inner = {x: Input(slot, *x.type)() for slot, x in enumerate([*holes, *outside])}
    for node in body:
        if node not in inner:
            inner[node] = node.op(*[inner[operand] for operand in node.inputs])
    return [inner[root] for root in roots], outside


def call(roots: Sequence[Node], arguments: Sequence[Node]) -> list[Node]:
    """A closed body's `roots`, with the arguments in place of its `Input`s."""
    outer: dict[Node, Node] = {}
    for node in toposort(roots):
        is_input = isinstance(node.op, Input)
        outer[node] = (
            arguments[node.op.slot] if is_input else node.op(*map(outer.__getitem__, node.inputs))
        )
    return [outer[root] for root in roots]


class CustomGradient(Composite):
    """Its first operand. `rules` give the next ones' gradients, from (grad, out, *operands)."""

    rules: tuple[Node, ...]

    def expand(self, value: Node, *operands: Node) -> Node:
        return value

    def vjp(self, grad: Node, out: Node, value: Node, *operands: Node) -> Sequence[Node | None]:
        found = call(self.rules, [grad, out, *operands])
        return [grad, *found, *[None] * (len(operands) - len(found))]


#: From the gradients of some values, the values, and their inputs, to the inputs' gradients.
GradientRule = Callable[[list[Node], list[Node], list[Node]], Sequence[Node]]


def with_gradient(values: Sequence[Node], inputs: Sequence[Node], rule: GradientRule) -> list[Node]:
    """`values`, whose gradient also flows to `inputs` as `rule` says. It is called once, now."""

    def unpacked(packed: Node) -> list[Node]:
        starts = itertools.accumulate([value.size for value in values], initial=0)
        pairs = zip(starts, values, strict=False)
        return (
            [reshape(narrow(packed, 0, k, x.size), x.shape) for k, x in pairs]
            if is_packed
            else [packed]
        )

    # As one node, all values' gradients arrive together, so a costly rule runs once.
    is_packed = len(values) > 1
    packed = concatenate([reshape(x, (x.size,)) for x in values], 0) if is_packed else values[0]
    grad, out, *arguments = holes = [hole(*x.type) for x in (packed, packed, *inputs)]
    rules, outside = close(holes, rule(unpacked(grad), unpacked(out), arguments))
    return unpacked(CustomGradient(tuple(rules))(packed, *inputs, *outside))
