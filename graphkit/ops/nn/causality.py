"""Internal: refusing a causal model that sees its future through a normalization.

CNTK's `LayerNormalization` takes its statistics over a whole matrix. With a row for each position,
every row then depends on the later ones, whatever the attention masks.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphkit import ir
from graphkit.graph.lower import OperationNode, static_index
from graphkit.graph.nodes import Variable, sources_of
from graphkit.ir import Shape, ShapeError

#: A variable and the axis, counted from its end, along which its positions lie.
_Rows: TypeAlias = tuple[Variable, int]
_Clean: TypeAlias = "weakref.WeakKeyDictionary[Variable, set[int]]"

_ROW_BY_ROW = {"Dropout", "BatchNormalization", "Slice", "Softmax", "LogSoftmax"}
_NORMALIZING = {"MeanVariance", "Layer", "RMS", "Group"}
_RESHAPING = {"Reshape", "Flatten", "ExpandDims", "Squeeze"}
_CURE = "Normalize each position by itself, with LayerNormalization(axis=-1) or RMSNormalization()."

# What has been searched already, so that a deep model is not searched once for each layer.
_never_mixed: _Clean = weakref.WeakKeyDictionary()
_never_causal: _Clean = weakref.WeakKeyDictionary()


def require_separate_positions(attention: OperationNode) -> None:
    """Refuse causal attention on a value that was normalized across its positions."""
    operands = [(x, -2) for x in attention.inputs[:3]]
    if not attention.is_loaded and (found := _first(_mixes, operands, _never_mixed)):
        raise ShapeError(
            f"is causal, but {found.label} ({found.origin}) has mixed all positions of its "
            f"operand, so each sees the future.\n{_CURE}"
        )


def require_no_causal_source(normalization: OperationNode) -> None:
    """Refuse statistics over the whole result of causal attention."""
    rows = [(normalization.inputs[0], -2)]
    if not normalization.is_loaded and (found := _first(_is_causal, rows, _never_causal)):
        raise ShapeError(
            f"would mix all positions after the causal attention at {found.origin}, so each would "
            f"see the future.\n{_CURE} To mix them on purpose, give it axis=(-2, -1)."
        )


def _first(
    is_sought: Callable[[OperationNode, int], bool], starts: Sequence[_Rows], clean: _Clean
) -> OperationNode | None:
    """A node that the rows have passed through."""

    def unsearched(rows: Sequence[_Rows]) -> list[_Rows]:
        return [
            (x, axis)
            for x, axis in rows
            if len(shape := _shape(x)) >= -axis and shape[axis] != 1
            if axis not in clean.get(x, ())
        ]

    reached = ir.postorder(unsearched(starts), lambda rows: unsearched(_earlier(*rows)))
    for variable, axis in reached:
        if isinstance(node := variable.producer, OperationNode) and is_sought(node, axis):
            return node
    for variable, axis in reached:
        if variable.known.is_settled:
            clean.setdefault(variable, set()).add(axis)
    return None


def _shape(variable: Variable) -> Shape:
    return variable.resolved().known.shape or ()


def _is_causal(node: OperationNode, axis: int) -> bool:
    return node.op_name == "ScaledDotProductAttention" and node.attributes["causal"] and axis == -2


def _mixes(node: OperationNode, axis: int) -> bool:
    """Whether it is a normalization whose statistics span this axis."""
    options, shape = node.attributes, _shape(node.inputs[0]) if node.inputs else ()
    is_first = axis == -len(shape)
    match node.op_name:
        case "MeanVarianceNormalization":
            return options["use_stats_across_channels"] or not is_first
        case "GroupNormalization":
            return not is_first or options["num_groups"] not in (None, shape[0])
        case "LayerNormalization" | "RMSNormalization":
            return axis in _from_end(options["axis"], len(shape))
    return False


def _from_end(axes: Any, rank: int) -> list[int]:
    return [static_index(x) % rank - rank for x in (axes if isinstance(axes, tuple) else [axes])]


def _earlier(variable: Variable, axis: int) -> list[_Rows]:
    """The rows that these are computed from, one by one."""
    node, shape = variable.producer, _shape(variable)
    if not isinstance(node, OperationNode):
        return [(x, axis) for x in sources_of(variable) if _shape(x) == shape]
    if not node.inputs or node.operation.is_elementwise:
        return [(x, axis) for x in node.inputs]
    first, name, options = node.inputs[0], node.op_name, node.attributes
    source, place = _shape(first), len(shape) + axis
    if name in _ROW_BY_ROW or name.removesuffix("Normalization") in _NORMALIZING:
        return [(first, axis)] if len(source) == len(shape) else []
    if name in ("Times", "TransposeTimes"):
        is_row = axis < -options.get("output_rank", 1)
        return [(first, place - len(source))] if is_row and place < len(source) else []
    if name in ("MatMul", "ScaledDotProductAttention"):
        return [(first, axis)] if axis < -1 else []
    if name == "Splice":  # an earlier part may be a prefix that every position is meant to see
        is_along = all(_shape(x)[axis:][:1] != shape[axis:][:1] for x in node.inputs)
        return [(x, axis) for x in (node.inputs[-1:] if is_along else node.inputs)]
    if name == "TransposeAxes" and len(source) == len(shape):
        if "perm" in options:
            return [(first, _from_end(options["perm"], len(shape))[axis])]
        one, other = _from_end((options["axis1"], options["axis2"]), len(shape))
        return [(first, {one: other, other: one}.get(axis, axis))]
    if name in _RESHAPING:
        before = ir.product(shape[:place]), shape[place]
        kept = [k for k, n in enumerate(source) if (ir.product(source[:k]), n) == before]
        return [(first, k - len(source)) for k in kept]
    return []
