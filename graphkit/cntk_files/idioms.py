"""Groups of CNTK's nodes that are one operation in graphkit.

What they compute is told by their structure, never by a block's name, which users choose freely.
Each rule returns a node to take the place of the group's last one, or None.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from graphkit.cntk_files.model import Model, Node


def recognised(model: Model) -> Model:
    """The model with each idiom as one node. Nodes that only served it are no longer reached."""
    nodes = {
        uid: (_RULES[node.op](model, node) if node.op in _RULES else None) or node
        for uid, node in model.nodes.items()
    }
    return replace(model, nodes=nodes)


def _follow(model: Model, uid: str, *ops: str, operand: int = 0) -> Node | None:
    """The end of a chain of these ops, each of which computes an operand of the one before."""
    node = None
    for op in ops:
        node = model.producer(uid if node is None else node.inputs[operand])
        if node is None or node.op != op:
            return None
    return node


def _number(model: Model, uid: str) -> float | None:
    """The value of a constant of one element."""
    leaf = model.leaves.get(uid)
    value = leaf.fields.get("value") if leaf and leaf.kind == "Constant" else None
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else None


def _gather(model: Model, node: Node) -> Node | None:
    """GatherPacked(x, PackedIndex(x, Where(condition))), which is also how CNTK slices."""
    x, positions = node.inputs
    if (where := _follow(model, positions, "PackedIndex", "Where", operand=1)) is None:
        return None
    (condition,), scaling = where.inputs, _scaling(where)
    if scaling and (bounds := _bounds(model, condition, x)):
        return replace(node, op="SequenceSlice", inputs=[x], attributes=bounds)
    return replace(
        node, op="SequenceGather", inputs=[x, condition], attributes={"scaling": scaling}
    )


def _scaling(where: Node) -> tuple[int, int] | None:
    """(a, b), if it is known that `a * length + b` steps remain."""
    factor = where.attributes.get("newSequenceAxisLengthScalingFactor")
    offset = where.attributes.get("newSequenceAxisLengthAdditiveFactor", 0)
    return None if factor is None else (factor, offset)


def _bounds(model: Model, condition: str, x: str) -> dict[str, int] | None:
    """The slice of `x` that a condition marks: by one bound, or by a product of two."""
    product = _follow(model, condition, "ElementTimes")
    bounds: dict[str, int] = {}
    for factor in product.inputs if product else [condition]:
        if (bound := _bound(model, factor, x)) is None or bound[0] in bounds:
            return None
        bounds[bound[0]] = bound[1]
    return bounds


def _bound(model: Model, flags: str, x: str) -> tuple[str, int] | None:
    """Zeros delayed by k with the initial state 1 mark k steps at an end, and `1 -` the others."""
    if inverse := _follow(model, flags, "Minus"):
        one, flags = inverse.inputs
        if _number(model, one) != 1:
            return None
    delay = _follow(model, flags, "PastValue") or _follow(model, flags, "FutureValue")
    zeros = delay and _follow(model, delay.inputs[0], "ReconcileDynamicAxis")
    if not (delay and zeros and zeros.inputs[1] == x):
        return None
    if (_number(model, zeros.inputs[0]), _number(model, delay.inputs[1])) != (0, 1):
        return None
    count = delay.attributes["offset"]
    if delay.op == "PastValue":
        return "begin" if inverse else "end", count
    return "end" if inverse else "begin", -count


def _scatter(model: Model, node: Node) -> Node | None:
    """ScatterPacked(x, PackedIndex(condition, Where(condition)), condition)."""
    x, positions, condition = node.inputs
    where = _follow(model, positions, "PackedIndex", "Where", operand=1)
    if where is None or where.inputs != [condition]:
        return None
    return replace(node, op="SequenceScatter", inputs=[x, condition])


def _sequential_convolution(model: Model, node: Node) -> Node | None:
    """A convolution of the unpacked sequences, made a sequence again with lengths of its own."""
    lengths = _follow(model, node.inputs[-1], "StopGradient", "ConvolutionSequenceShape")
    convolution = _follow(model, node.inputs[0], "TransposeAxes", "Convolution")
    if lengths is None or convolution is None:
        return None
    attributes: dict[str, Any] = convolution.attributes | {"sequential": True}
    return replace(node, op="Convolution", inputs=lengths.inputs, attributes=attributes)


def _numbers_as_options(model: Model, node: Node) -> Node | None:
    """CNTK passes some options as constants after the two operands."""
    options = [_number(model, uid) for uid in node.inputs[2:]]
    counts = [int(option) for option in options if option is not None]
    if len(counts) < len(options):
        return replace(node, op=f"{node.op} with computed options")
    return replace(node, inputs=node.inputs[:2], attributes=node.attributes | {"counts": counts})


def _gather_along_axis(model: Model, node: Node) -> Node | None:
    """CNTK lists the arguments of this block the other way round. No value depends on that."""
    if node.body is None or node.body.op_name != "GatherOp":
        return None
    body = replace(node.body, placeholders=node.body.placeholders[::-1])
    return replace(node, inputs=node.inputs[::-1], body=body)


_RULES = {
    "Block": _gather_along_axis,
    "GatherPacked": _gather,
    "ScatterPacked": _scatter,
    "ToSequence": _sequential_convolution,
    "ClassificationError": _numbers_as_options,
    "CosDistanceWithNegativeSamples": _numbers_as_options,
}
