"""Internal: a loss or a metric that reduces over the batch, of which each rank has only a share.

Adding the ranks' results is right for a value that each sample has. But the mean of a share is not
a term of the whole mean, and a penalty added to it would count once for each rank. So a reduction
over the batch is completed across the ranks, and gives each what one process would get.
"""

from collections.abc import Collection, Sequence

from graphkit import ir
from graphkit.distributed import job, transfers
from graphkit.graph.lower import Lowering, OperationNode, Role, Tensor
from graphkit.graph.nodes import GraphNode, Variable, sources_of
from graphkit.ir import Node
from graphkit.ops.math.reductions import reduced

#: For these, the shares' results add up.
_ADDING = {"reduce_sum", "reduce_l1", "reduce_sum_square", "gradients"}
_ADDING |= {"classification_error", "ndcg_at_1", "weighted_binary_cross_entropy"}
#: These are applied once more, to the shares' results.
_REPEATABLE = {"reduce_max", "reduce_min", "reduce_prod", "reduce_l2", "reduce_log_sum_exp"}
_COMPLETABLE = _ADDING | _REPEATABLE | {"reduce_mean"}
_COLLECTIVES = {"all_reduce", "all_gather", "reduce_scatter", "broadcast"}


def complete_reductions(lowering: Lowering, criterion: Variable) -> int:
    """Lower the reductions under a criterion. Returns how many ranks then have each term of it."""
    if job.size() == 1:
        return 1
    reached = ir.postorder([criterion], sources_of)
    # What a collective is given is this rank's own on purpose.
    by_hand = set(ir.postorder([x for x in reached if _label(x) in _COLLECTIVES], sources_of))
    enclosed = {y for node in {x.producer for x in reached} for y in _enclosed_by(node)}
    pooled = [x for x in reached if _is_reduction(x) and x not in by_hand]
    for variable in pooled:
        if variable in enclosed:
            raise _refusal(variable, " within a loop, a branch or a derivative")
        if variable not in lowering.tensors:  # or else the metric has shared it with the loss
            assert variable.producer is not None
            for output in filter(_is_reduction, variable.producer.outputs):
                own = lowering.tensor(output)
                lowering.tensors[output] = own.holding(_completed(lowering, output, own.node))
    terms = [x for x in ir.postorder([criterion], _sources_without_batch) if _drops_batch(x)]
    if stray := [x for x in terms if x not in set(pooled)]:
        raise _refusal(stray[0])
    return job.size() if terms else 1


def _refusal(variable: Variable, where: str = "") -> ValueError:
    node = variable.producer
    assert isinstance(node, OperationNode)
    return ValueError(
        f"each rank has only a share of the minibatch, so {node.label} ({node.origin}) cannot give "
        f"one value for all of it{where}.\nKeep the batch axis there."
    )


def _label(variable: Variable) -> str | None:
    return variable.producer.label if isinstance(variable.producer, OperationNode) else None


def _drops_batch(variable: Variable) -> bool:
    return (
        isinstance(variable.producer, OperationNode)
        and not variable.dynamic_axes
        and any(x.dynamic_axes for x in sources_of(variable))
    )


def _is_reduction(variable: Variable) -> bool:
    return _label(variable) in _COMPLETABLE and _drops_batch(variable)


def _enclosed_by(node: GraphNode | None) -> Collection[Variable]:
    """What a node runs as its body or differentiates. Ranks cannot complete a reduction there."""
    if not isinstance(node, OperationNode):
        return ()
    if node.body_results:  # values from outside enter through arguments
        results = node.inputs[-node.body_results :]
        return ir.postorder(results, lambda x: () if _label(x) == "argument" else sources_of(x))
    if node.operation.role is not Role.DIFFERENTIATES:
        return ()
    varied, moved = set(node.inputs[: node.attributes["variables"]]), set()
    for variable in ir.postorder(node.inputs, sources_of):
        if any(x in varied or x in moved for x in sources_of(variable)):
            moved.add(variable)
    return moved


def _sources_without_batch(variable: Variable) -> Sequence[Variable]:
    is_end = variable.dynamic_axes or _drops_batch(variable) or _label(variable) in _COLLECTIVES
    return () if is_end else sources_of(variable)


def _completed(lowering: Lowering, variable: Variable, own: Node) -> Node:
    """A reduction's result for all shares, given that for this rank's."""
    node = variable.producer
    assert isinstance(node, OperationNode)

    def summed(*terms: Node) -> list[Node]:
        return transfers.transferred(lowering, transfers.all_reducing(), terms)

    if node.label == "gradients":
        ys = node.inputs[node.attributes["variables"] :][: node.attributes["values"]]
        if not all(y.dynamic_axes for y in ys):  # such a term would count once for each rank
            raise _refusal(variable)
    if node.label in _ADDING:
        return summed(own)[0]
    if node.label in _REPEATABLE:
        row = ir.reshape(own, (1, *own.shape))
        (rows,) = transfers.transferred(lowering, transfers.gathering(0), [row])
        return node.operation.definition(Tensor(rows), 0, keepdims=False).node
    x = lowering.tensor(sources_of(variable)[0])
    parts = ir.cast(x.node, own.dtype), ir.full(x.node.shape, 1, own.dtype)
    total, count = summed(
        *[reduced(ir.reduce_sum, 0, x.holding(part), **node.attributes).node for part in parts]
    )
    return total / count
