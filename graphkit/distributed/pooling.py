"""Internal: a loss or a metric that reduces over the batch, of which each rank has only a share.

Adding the ranks' results is right for a value that each sample has. But the mean of a share is not
a term of the whole mean, and a penalty added to it would count once for each rank. So a reduction
over the batch is completed across the ranks, and gives each what one process would get.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphkit import ir
from graphkit.distributed import job, transfers
from graphkit.graph.apply import sources_of
from graphkit.graph.lowering import Lowering
from graphkit.graph.primitive import Primitive
from graphkit.graph.tensor import Tensor
from graphkit.graph.variables import Variable
from graphkit.ir import Node
from graphkit.ops.reductions import reduced

#: For these, the shares' results add up.
_ADDING = {"reduce_sum", "reduce_l1", "reduce_sum_square"}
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
    kept_apart = [y for x in reached if _works_on_a_share(x) for y in sources_of(x)]
    local = set(ir.postorder(kept_apart, sources_of))
    pooled = [x for x in reached if _drops_batch(x) and _label(x) in _COMPLETABLE]
    pooled = [x for x in pooled if x not in local]
    for variable in pooled:
        if variable not in lowering.tensors:  # or else the metric has shared it with the loss
            own = lowering.tensor(variable)
            lowering.tensors[variable] = own.holding(_completed(lowering, variable, own.node))
    terms = [x for x in ir.postorder([criterion], _sources_without_batch) if _drops_batch(x)]
    if stray := [x._owner for x in terms if x not in set(pooled)]:
        assert isinstance(stray[0], Primitive)
        raise ValueError(
            f"each rank has only a share of the minibatch, so {stray[0].label} ({stray[0].origin}) "
            "cannot give one value for all of it.\nLet the loss and the metric keep the batch axis."
        )
    return job.size() if terms else 1


def _label(variable: Variable) -> str | None:
    return variable._owner.label if isinstance(variable._owner, Primitive) else None


def _drops_batch(variable: Variable) -> bool:
    return (
        isinstance(variable._owner, Primitive)
        and not variable.dynamic_axes
        and any(x.dynamic_axes for x in sources_of(variable))
    )


def _works_on_a_share(variable: Variable) -> bool:
    """A body or a derivative cannot communicate, and a collective does so by itself."""
    node = variable._owner
    return isinstance(node, Primitive) and bool(
        node.body_results or node.operation.differentiates or node.label in _COLLECTIVES
    )


def _sources_without_batch(variable: Variable) -> Sequence[Variable]:
    is_end = variable.dynamic_axes or _drops_batch(variable) or _label(variable) in _COLLECTIVES
    return () if is_end else sources_of(variable)


def _completed(lowering: Lowering, variable: Variable, own: Node) -> Node:
    """A reduction's result for all shares, given that for this rank's."""
    node = variable._owner
    assert isinstance(node, Primitive)

    def summed(*terms: Node) -> list[Node]:
        return transfers.transferred(lowering, transfers.all_reducing(), terms)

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
