"""Reverse-mode differentiation, from a graph to a larger graph.

Every rule builds ordinary nodes, so a gradient is fused, exported and differentiated like any
other value.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphkit.ir.floats import is_float
from graphkit.ir.node import Node, toposort
from graphkit.ir.primitives.elementwise import Elementwise
from graphkit.ir.primitives.external import Part
from graphkit.ir.primitives.reductions import sum_to
from graphkit.ir.primitives.views import Distinct, full

_STOP_GRADIENT = Elementwise("stop_gradient")


def gradients(
    outputs: Sequence[Node], wrt: Sequence[Node], seeds: Sequence[Node] | None = None
) -> list[Node]:
    """The gradient of the sum of `outputs`, each weighted by its seed, for each node in `wrt`."""
    order = toposort(outputs)
    varying = _dependents(order, wrt)
    grads: dict[Node, Any] = {}

    def accumulate(node: Node, grad: Node) -> None:
        grads[node] = grads[node] + grad if node in grads else grad

    for index, output in enumerate(outputs):
        accumulate(output, full(output.shape, 1, output.dtype) if seeds is None else seeds[index])
    for node in reversed(order):
        if node not in grads or varying.isdisjoint(node.inputs):
            continue
        if isinstance(node.op, Part):
            grads.setdefault(node.inputs[0], {})[node.op] = grads[node]
            continue
        parts = node.op.vjp(grads[node], node, *node.inputs)
        for operand, part in zip(node.inputs, parts, strict=True):
            if part is not None and operand in varying:
                accumulate(operand, sum_to(part, operand.shape))
    return [grads[node] if node in grads else full(node.shape, 0, node.dtype) for node in wrt]


def tangents(
    outputs: Sequence[Node], wrt: Sequence[Node], directions: Sequence[Node]
) -> list[Node]:
    """Forward mode. A gradient is linear in its seeds; its gradient for them is the transpose."""
    seeds = _apart([full(x.shape, 0, x.dtype) for x in outputs], [*outputs, *directions])
    return gradients(gradients(outputs, wrt, seeds), seeds, directions)


def partials(formula: Callable[..., Node], inputs: Sequence[Node], grad: Node) -> list[Node]:
    """A formula's gradient for each of its inputs, even if one is computed from another."""
    own = _apart(inputs, [*inputs, grad])
    return gradients([formula(*own)], own, [grad])


def _apart(nodes: Sequence[Node], others: Sequence[Node]) -> list[Node]:
    """The same values, as new nodes that `others` are not computed from."""
    taken = [x.op.label for x in toposort(others) if isinstance(x.op, Distinct)]
    return [Distinct(k)(x) for k, x in enumerate(nodes, min([0, *taken]) - len(nodes))]


def _dependents(order: list[Node], wrt: Sequence[Node]) -> set[Node]:
    """The nodes that vary smoothly with `wrt`. Integers and truth values do not."""
    varying = set(wrt)
    for node in order:
        smooth = is_float(node.dtype) or node.op.has_parts
        if smooth and node.op != _STOP_GRADIENT and not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying
