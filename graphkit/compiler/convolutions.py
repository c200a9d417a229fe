"""Convolutions that would leave a product's vectors nearly empty, as depthwise ones do."""

from graphkit import ir
from graphkit.ir import Node
from graphkit.ir.convolution import FilterGradient, as_columns, as_filters, patches_of
from graphkit.ir.sizes import estimate


def as_thin_sum(node: Node, channels: int) -> Node | None:
    """Such a convolution, or one of its gradients, as a sum of products that fuses."""
    if isinstance(node.op, ir.TransposedConvolution):
        (maps, filters), groups = node.inputs, node.op.forward.groups
        is_depthwise = groups > 1 and maps.shape[1] == node.shape[1] == groups
        return node.op.by_phases(maps, filters, _depthwise_phases) if is_depthwise else None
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


def _depthwise_phases(maps: Node, filters: Node, windows: tuple[ir.Window, ...]) -> Node:
    """Summed where the images want them, with the groups innermost, so no copy interleaves them."""
    spatial, groups = len(windows), estimate(filters.shape[0])
    phases, taps = filters.shape[1 : spatial + 1], filters.shape[spatial + 3 :]
    places = [size for x in windows for size in (x.places, 1)]
    patches = ir.move_axis(patches_of(maps, windows, groups), 0, 2 * spatial + 1)
    patches = ir.reshape(patches, (maps.shape[0], *places, *taps, groups))
    filters = ir.move_axis(filters, 0, filters.rank - 1)
    terms = patches * ir.reshape(filters, (*[n for x in phases for n in (1, x)], *taps, groups))
    sums = ir.reduce_sum(terms, range(1 + 2 * spatial, terms.rank - 1))
    return ir.reshape(sums, (*sums.shape[: 1 + 2 * spatial], groups, 1))
