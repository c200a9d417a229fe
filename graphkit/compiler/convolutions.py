"""Convolutions that would leave a product's vectors nearly empty, as depthwise ones do."""

from graphkit import ir
from graphkit.ir import Node
from graphkit.ir.convolution import FilterGradient, as_columns, as_filters, patches_of
from graphkit.ir.sizes import estimate


def as_thin_sum(node: Node, channels: int) -> Node | None:
    """Such a convolution, or its filters' gradient, as a sum of products that fuses."""
    op = node.op.forward if isinstance(node.op, FilterGradient) else node.op
    if not isinstance(op, ir.Convolution):
        return None
    (images, other), groups, spatial = node.inputs, op.groups, len(op.windows)
    patches = patches_of(images, op.windows, groups)
    places, inner = patches.shape[1 : spatial + 2], patches.shape[spatial + 2 :]
    width = other.shape[op is not node.op] // groups
    if estimate(width) > channels and (groups == 1 or estimate(inner[-1]) > channels):
        return None
    patches = ir.expand_dims(ir.move_axis(patches, 0, patches.rank - 1), patches.rank)
    if op is node.op:
        terms = patches * ir.move_axis(as_columns(other, groups), 0, spatial + 1)
        maps = ir.reduce_sum(terms, range(len(places), terms.rank - 2))
        return ir.move_axis(ir.reshape(maps, (*places, groups * width)), spatial + 1, 1)
    maps = ir.move_axis(other, 1, spatial + 1)
    terms = patches * ir.reshape(maps, (*places, *[1] * len(inner), groups, width))
    sums = ir.reshape(ir.reduce_sum(terms, range(len(places))), (ir.product(inner), groups, width))
    return as_filters(ir.reshape(ir.move_axis(sums, 1, 0), (groups, *inner, width)))
