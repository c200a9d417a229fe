"""Operations that combine each rank's own value of a variable with those of the others.

All ranks must run them together, on values of one shape. The gradient that a rank gets is that of
the sum of all ranks' results.
"""

from collections.abc import Sequence
from typing import Any

from graphkit.distributed import job, transfers
from graphkit.graph import upward
from graphkit.graph.lower import Context, Lowering, Tensor
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError


def _through(transfer: transfers.Transfer, x: Tensor, context: Context) -> Tensor:
    if x.is_sequence:
        raise ShapeError(
            "cannot combine the ranks' sequences, whose lengths may differ.\n"
            "Reduce them first, with C.sequence.reduce_sum or the like."
        )
    return x.holding(transfers.transferred(context.lowering, transfer, [x.node])[0])


@operation("AllReduce/all_reduce", takes=Takes.WIDE_NUMBERS)
def all_reduce(x: Tensor, *, context: Context) -> Tensor:
    """The sum of all ranks' values."""
    return _through(transfers.all_reducing(), x, context)


@operation("AllGather/all_gather", takes=Takes.NUMBERS)
def all_gather(x: Tensor, axis: Any = 0, *, context: Context) -> Tensor:
    """All ranks' values, joined along a static axis in the order of the ranks."""
    return _through(transfers.gathering(x.node_axis(axis)), x, context)


@operation("ReduceScatter/reduce_scatter", takes=Takes.WIDE_NUMBERS)
def reduce_scatter(x: Tensor, axis: Any = 0, *, context: Context) -> Tensor:
    """The sum of all ranks' values, of which each gets an equal part along a static axis."""
    return _through(transfers.scattering(x.node_axis(axis)), x, context)


@operation("Broadcast/broadcast", takes=Takes.NUMBERS)
def broadcast(x: Tensor, root: int = 0, *, context: Context) -> Tensor:
    """The value of the rank `root`."""
    if root not in range(job.size()):
        raise ShapeError(f"needs a root from 0 to {job.size() - 1}, not {root!r}.")
    return _through(transfers.broadcasting(int(root)), x, context)


def _sums(lowering: Lowering, nodes: Sequence[Node]) -> list[Node]:
    return transfers.transferred(lowering, transfers.all_reducing(), nodes)


upward.sum_over_ranks = _sums
