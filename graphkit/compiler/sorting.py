"""Sorting a long row with a bitonic network, for a target whose kernel compares all pairs.

Each turn compares every element with one partner, all at once. A row of n takes about
(log n)**2 / 2 turns.
"""

from graphkit import ir
from graphkit.compiler.target import Target
from graphkit.ir import INT64, Node


def in_a_network(target: Target, node: Node) -> Node | None:
    """`TopIndices` as a loop, if its rows are too long for the target."""
    (x,) = node.inputs
    length, last = x.shape[-1], x.rank - 1
    if (
        target.longest_sorted is None
        or not isinstance(length, int)
        or length <= target.longest_sorted
    ):
        return None
    levels = (length - 1).bit_length()
    x, own = ir.pad(x, last, 0, 2**levels - length), ir.Iota(2**levels, INT64)()
    loop = ir.Loop(levels * (levels + 1) // 2)
    values, places = loop.state(x), loop.state(ir.broadcast(own, x.shape))
    # Sorted runs of `size` are made by comparing at a `distance` that halves down to 1.
    size, distance = loop.state(ir.literal(2, INT64)), loop.state(ir.literal(1, INT64))
    loop.update(size, ir.select(distance > 1, size, 2 * size))
    loop.update(distance, ir.select(distance > 1, ir.elementwise("shift_right", distance, 1), size))

    partners = ir.elementwise("xor", own, distance)
    other, its_place = [ir.Gather(last, 0)(state, partners) for state in (values, places)]
    is_larger, is_smaller = _beats(values, other), _beats(other, values)
    is_decided = (is_larger | is_smaller) & (ir.maximum(places, its_place) < length)
    is_earlier = ir.select(is_decided, is_larger, places < its_place)
    wants_later = ir.elementwise("xor", (own & distance) > 0, (own & size) > 0)
    stays = ir.elementwise("xor", is_earlier, wants_later)
    loop.update(values, ir.select(stays, values, other))
    loop.update(places, ir.select(stays, places, its_place))
    return ir.narrow(loop.finish([])[1][places], last, 0, node.op.count)


def _beats(x: Node, y: Node) -> Node:
    """NaN counts as the largest."""
    return (x > y) | (ir.is_nan(x) & ~ir.is_nan(y))
