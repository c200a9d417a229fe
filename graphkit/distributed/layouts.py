"""One value that is laid out across the ranks, and the conversions between layouts.

A variable has the shape of the whole value, whatever its layout. When it is lowered, its node is an
`InParts`: the whole value, together with this rank's part. `propagation` computes on parts where it
can. Anything else simply reads the whole, and a whole that nothing reads is never put together.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkit import ir
from graphkit.distributed import job, transfers
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Feed, Lowering, Tensor
from graphkit.graph.nodes import as_variable, needed_inputs
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ir.primitives.external import InParts


@dataclass(frozen=True)
class Replicated:
    """Every rank has the whole value. Ordinary variables count as replicated."""


@dataclass(frozen=True)
class Split:
    """Each rank has an equal part of a static axis, in the order of the ranks."""

    axis: int


@dataclass(frozen=True)
class Partial:
    """The value is the sum of what the ranks have."""


Layout: TypeAlias = Replicated | Split | Partial


def layout_now(x: Tensor) -> Layout:
    """Internal: the layout in which a tensor is at hand. A split axis counts from the end."""
    if not isinstance(x.node.op, InParts):
        return Replicated()
    layout = x.node.op.layout
    return Replicated() if isinstance(layout, Split) and layout.axis < -x.rank else layout


def laid_out(lowering: Lowering, part: Tensor, layout: Layout) -> Tensor:
    """Internal: the value of which this rank has `part`."""
    if isinstance(layout, Replicated):
        return part
    transfer = (
        transfers.joining(layout.axis) if isinstance(layout, Split) else transfers.completing()
    )
    return part.holding(InParts(layout)(_moved(lowering, transfer, part.node), part.node))


def part_of(lowering: Lowering, x: Tensor, layout: Layout) -> Tensor:
    """Internal: what this rank has of `x` in a layout, to compute its part of a result from."""
    now, node = layout_now(x), x.node
    if isinstance(layout, Replicated):  # sparse data has no gradient, and must stay sparse
        is_sparse = isinstance(node.op, ir.Sparse)
        return x if is_sparse else x.holding(_moved(lowering, transfers.lending(), node))
    if now == layout:
        return x.holding(node.inputs[1])
    if isinstance(layout, Partial):
        return x.holding(_moved(lowering, transfers.lending(), node) / job.size())
    if isinstance(now, Partial):
        return x.holding(_moved(lowering, transfers.scattering(layout.axis), node.inputs[1]))
    return x.holding(_moved(lowering, transfers.splitting(layout.axis), node))


def _moved(lowering: Lowering, transfer: transfers.Transfer, node: Node) -> Node:
    # Equal parts and the same data give all ranks the same program, so no turn is needed.
    return transfers.transferred(lowering, transfer, [node], in_turn=False)[0]


def _saved(layout: Layout) -> tuple[Any, ...]:
    """A layout as attributes that a model's file can hold."""
    if not isinstance(layout, Layout):
        raise TypeError(f"a layout is Split(axis), Replicated() or Partial(), not {layout!r}.")
    return type(layout).__name__, layout.axis if isinstance(layout, Split) else None


def _restored(x: Tensor, kind: str, axis: Any) -> Layout:
    if kind == "Split":
        return Split(x.node_axis(axis) - x.node.rank)
    return Partial() if kind == "Partial" else Replicated()


@operation("FromLocal/from_local")
def _from_local(
    x: Tensor, kind: str, axis: Any, rank: int, ranks: int, *, context: Context
) -> Tensor:
    if (rank, ranks) != (job.rank(), job.size()):
        raise ShapeError(
            f"has the part of rank {rank} of {ranks}, but this is rank {job.rank()} of "
            f"{job.size()}.\nEach rank must load the file that it saved."
        )
    return laid_out(context.lowering, x, _restored(x, kind, axis))


def from_local(x: Any, layout: Layout, name: str = "") -> Function:
    """The value of which each rank has its `x`, in this layout. Nothing is sent."""
    return _from_local(x, *_saved(layout), job.rank(), job.size(), name)


@operation("ToLayout/to_layout")
def _to_layout(x: Tensor, kind: str, axis: Any, *, context: Context) -> Tensor:
    layout = _restored(x, kind, axis)
    if isinstance(layout, Replicated):
        return x.holding(ir.elementwise("copy", x.node))
    return laid_out(context.lowering, part_of(context.lowering, x, layout), layout)


def to_layout(x: Any, layout: Layout, name: str = "") -> Function:
    """The same value in another layout."""
    return _to_layout(x, *_saved(layout), name)


@operation("ToLocal/to_local")
def _to_local(x: Tensor, kind: str, axis: Any, *, context: Context) -> Tensor:
    return part_of(context.lowering, x, _restored(x, kind, axis))


def to_local(x: Any, layout: Layout, name: str = "") -> Function:
    """What this rank has of `x` in a layout, as an ordinary variable: `from_local` in reverse."""
    return _to_local(x, *_saved(layout), name)


def layout_of(x: Any) -> Layout:
    """The layout in which a variable is computed. Its axis counts from 0."""
    variable = as_variable(x)
    tensor = Lowering(Feed(needed_inputs([variable]))).tensor(variable)
    layout = layout_now(tensor)
    return Split(layout.axis + tensor.rank) if isinstance(layout, Split) else layout
