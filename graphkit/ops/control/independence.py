"""Internal: whether a body treats each sample on its own, as it must where only some take part."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.lower import Context, OperationNode
from graphkit.graph.nodes import Variable, sources_of

#: The operations that look along the batch, or along a sequence, although their result has that
#: axis and no attribute names it.
_LOOK_ALONG = (
    {"CosDistanceWithNegativeSamples", "LambdaRank"},
    {"PastValue", "FutureValue", "Sequence::Softmax", "OptimizedRNNStack"},
)


def require_independence(context: Context, axes: Sequence[Axis]) -> None:
    """Refuse a body that mixes the samples or steps along `axes`, which its condition has."""
    enclosing = context.node
    arguments = set(enclosing.inputs[: enclosing.attributes["bound"]])
    results = enclosing.inputs[-enclosing.body_results :]
    for variable in ir.postorder(results, lambda x: () if x in arguments else sources_of(x)):
        node = variable.producer
        if not isinstance(node, OperationNode) or node.body_results or variable in arguments:
            continue
        for position, what in enumerate(("sample", "step")[: len(axes)]):
            is_pooling = node.op_name == "BatchNormalization" and context.is_training
            if _mixes(node, variable, position) or (is_pooling and variable.dynamic_axes):
                raise ir.ShapeError(
                    f"has a condition for each {what}, but {node.label} ({node.origin}) in its "
                    f"body mixes the {what}s.\nCompute that outside the body."
                )


def _mixes(node: OperationNode, output: Variable, position: int) -> bool:
    """Whether `output` depends on neighbours along the dynamic axis at `position`."""
    axes = max((x.resolved().known.axes or () for x in node.inputs), key=len, default=())
    if position >= len(axes) or output.known.axes is None:
        return False
    named = node.attributes.get("axis")
    return (
        position >= len(output.known.axes)
        or axes[position] in (named if isinstance(named, tuple) else (named,))
        or node.op_name in _LOOK_ALONG[position]
        or (position == 1 and node.attributes.get("sequential", False))
    )
