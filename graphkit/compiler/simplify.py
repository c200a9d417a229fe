"""Rewrites that leave what the target runs, in forms that fuse well. Each states one fact."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.compiler.access import PRODUCTS, merges_axes, squeezed
from graphkit.compiler.attention import Attend, tile_by_tile
from graphkit.compiler.channels_last import ChannelsLast, with_channels_last
from graphkit.compiler.convolutions import as_thin_sum
from graphkit.compiler.narrow_attention import NarrowAttend, in_bfloat16
from graphkit.compiler.pairs import PairProduct, in_pairs
from graphkit.compiler.planes import ToPlanes, through_planes
from graphkit.compiler.sorting import in_a_network
from graphkit.compiler.spelled_attention import as_attention
from graphkit.compiler.step_order import multiply_in_step_order, project_in_step_order
from graphkit.compiler.target import Target
from graphkit.compiler.tensor_cores import round_before_rearranging
from graphkit.ir import Node, Program
from graphkit.ir.precision import Rounded
from graphkit.ir.rewrite import Rules

_rules = Rules()

#: Keeps a merged scatter within the size of one kernel.
_MAX_SCATTER_INPUTS = 32
#: Joining pieces one by one takes time quadratic in their number.
_MAX_PIECES = 256


def simplify(program: Program, target: Target) -> Program:
    """An equivalent program to which no rule applies."""
    return program.with_roots(_rules_for(target).apply(program.roots))


def with_special_products(program: Program, target: Target) -> Program:
    """Use the target's better kernels for some products. `simplify` would blur their patterns."""
    order = ir.toposort(program.roots)
    uses = Counter([*program.roots, *[x for node in order for x in node.inputs]])
    new: dict[Node, Node] = {}
    for old in order:
        node = old.op(*[new[x] for x in old.inputs])
        uses[node], better = uses[old], None
        if node.op == ir.MatMul() and target.adds_to_scores:
            better = as_attention(node, uses)
        if node.op == ir.MatMul() and better is None and PairProduct in target.whole:
            better = in_pairs(node, target)
        new[old] = node if better is None else better
    return program.with_roots([new[root] for root in program.roots])


@functools.cache
def _rules_for(target: Target) -> Rules:
    rules = Rules()
    rules.on(ir.Op)(_empty_result_is_constant)
    rules.on(Rounded)(round_before_rearranging)
    rules.on(ir.Composite)(functools.partial(_expand_composite, target))
    rules.on(*PRODUCTS, ir.Reduce, ir.ScatterAdd, ir.Pad)(_nothing_combines_to_the_identity)
    rules.on(ir.MatMul)(functools.partial(_thin_product_is_a_sum, target))
    rules.on(ir.TopIndices)(functools.partial(in_a_network, target))
    return rules.followed_by(_rules)


#: For a target that has the first, a form in which some composites are better computed.
_FORMS: list[tuple[type[ir.Op], Callable[[Node, Target], Node | None]]] = [
    (ToPlanes, through_planes),
    (ChannelsLast, lambda node, _: with_channels_last(node)),
    (NarrowAttend, lambda node, _: in_bfloat16(node)),
    (Attend, lambda node, _: tile_by_tile(node)),
]


def _expand_composite(target: Target, node: Node) -> Node | None:
    if isinstance(node.op, target.whole):
        return None
    better = as_thin_sum(node, target.thin_channels)
    for kind, form in _FORMS:
        if better is None and kind in target.whole:
            better = form(node, target)
    return node.op.expand(*node.inputs) if better is None else better


# ---- Empty arrays: after these rules, no loop that computes anything has zero turns


def _empty_result_is_constant(node: Node) -> Node | None:
    if 0 in node.shape and node.inputs:
        return ir.full(node.shape, 0, node.dtype)
    return None


def _nothing_combines_to_the_identity(node: Node) -> Node | None:
    if not any(0 in operand.shape for operand in node.inputs):
        return None
    combine = node.op.combine if isinstance(node.op, ir.Reduce) else "add"
    return ir.full(node.shape, ir.identity_of(combine, node.dtype), node.dtype)


# ---- Elementwise


@_rules.on(ir.Elementwise)
def _drop_markers(node: Node) -> Node | None:
    return node.inputs[0] if node.op.name in ("copy", "stop_gradient") else None


@_rules.on(ir.Elementwise, ir.Cast)
def _compute_before_broadcasting(node: Node) -> Node | None:
    if 0 in node.shape or not any(isinstance(x.op, ir.Broadcast) for x in node.inputs):
        return None
    operands = [x.inputs[0] if isinstance(x.op, ir.Broadcast) else x for x in node.inputs]
    return ir.broadcast(node.op(*operands), node.shape)


@_rules.on(ir.Elementwise, ir.Cast)
def _fold_literals(node: Node) -> Node | None:
    if not all(isinstance(operand.op, ir.Literal) for operand in node.inputs):
        return None
    with np.errstate(all="ignore"):
        value = node.op.reference(*[operand.op.reference() for operand in node.inputs])
    return ir.literal(value.item(), node.dtype)


@_rules.on(ir.Elementwise)
def _drop_factors_of_one(node: Node) -> Node | None:
    if node.op.name in ("multiply", "divide") and ir.is_literal(node.inputs[1], 1):
        return node.inputs[0]
    if node.op.name == "multiply" and ir.is_literal(node.inputs[0], 1):
        return node.inputs[1]
    return None


@_rules.on(ir.Cast)
def _skip_a_dtype_that_holds_the_integers(node: Node) -> Node | None:
    (x,) = node.inputs
    middle = x.inputs[0] if isinstance(x.op, ir.Reshape) else x
    if not isinstance(middle.op, ir.Cast) or (source := middle.inputs[0]).dtype.kind not in "iu":
        return None
    is_exact = source.dtype.itemsize < middle.dtype.itemsize and np.can_cast(
        source.dtype, middle.dtype
    )
    return ir.cast(ir.reshape(source, node.shape), node.dtype) if is_exact else None


# ---- Views


@_rules.on(ir.Distinct)
def _drop_labels(node: Node) -> Node:
    return node.inputs[0]


@_rules.on(ir.Reshape, ir.Transpose, ir.Slice, ir.AssumeShape, ir.Broadcast)
def _view_of_one_value_is_a_broadcast(node: Node) -> Node | None:
    (x,) = node.inputs
    if isinstance(x.op, ir.Broadcast) and x.inputs[0].rank == 0:
        return ir.broadcast(x.inputs[0], node.shape)
    return None


@_rules.on(ir.Reshape)
def _merge_reshapes(node: Node) -> Node | None:
    (x,) = node.inputs
    return ir.reshape(x.inputs[0], node.shape) if isinstance(x.op, ir.Reshape) else None


@_rules.on(ir.Reshape)
def _restate_matrices_after_stacking(node: Node) -> Node | None:
    """Otherwise they would be copied for their leading axes to merge."""
    (x,) = node.inputs
    if not (isinstance(x.op, ir.AssumeShape) and min(x.rank, node.rank) > 2):
        return None
    (source,) = x.inputs
    if x.shape[-2:] != node.shape[-2:] or x.shape[:-2] != source.shape[:-2]:
        return None
    if ir.product(x.shape[:-2]) != ir.product(node.shape[:-2]):
        return None
    return ir.assume_shape(ir.reshape(source, (*node.shape[:-2], *source.shape[-2:])), node.shape)


@_rules.on(ir.Transpose)
def _merge_transposes(node: Node) -> Node | None:
    (x,) = node.inputs
    if not isinstance(x.op, ir.Transpose):
        return None
    return ir.transpose(x.inputs[0], [x.op.order[axis] for axis in node.op.order])


@_rules.on(ir.Reshape)
def _split_an_input_before_transposing(node: Node) -> Node | None:
    """Then the transposes meet, and cancel for a buffer that lies as its kernels like."""
    (x,) = node.inputs
    if not (isinstance(x.op, ir.Transpose) and isinstance(x.inputs[0].op, ir.Input)):
        return None
    if (groups := node.op.groups(x)) is None:
        return None
    axes = [k for axis in range(x.rank) for k in range(node.rank)[groups[x.op.order.index(axis)]]]
    axes += range(len(axes), node.rank)
    split = ir.reshape(x.inputs[0], tuple(node.shape[k] for k in axes))
    return ir.transpose(split, map(axes.index, range(node.rank)))


@_rules.on(ir.Transpose)
def _moving_unit_axes_is_a_reshape(node: Node) -> Node | None:
    (x,) = node.inputs
    order = [axis for axis in node.op.order if x.shape[axis] != 1]
    return ir.reshape(x, node.shape) if order == sorted(order) else None


@_rules.on(ir.Elementwise)
def _sum_of_disjoint_pieces_is_a_concatenation(node: Node) -> Node | None:
    """Slices that split an array, as into the gates of a cell, leave such a sum as its gradient."""
    if node.op.name != "add" or not all(
        isinstance(x.op, (ir.Pad, ir.Concatenate)) for x in node.inputs
    ):
        return None
    (left, right), axis = node.inputs, node.inputs[0].op.axis
    if left.shape != right.shape or right.op.axis != axis:
        return None
    pieces = [*_nonzero_pieces(left), *_nonzero_pieces(right)]
    if not all(isinstance(size, int) for start, x in pieces for size in (start, x.shape[axis])):
        return None
    parts, end = [], 0
    for start, piece in sorted(pieces, key=lambda item: item[0]):
        if start < end:
            return None
        parts += [ir.full(ir.with_axis(node.shape, axis, start - end), 0, node.dtype), piece]
        end = start + piece.shape[axis]
    rest = ir.full(ir.with_axis(node.shape, axis, node.shape[axis] - end), 0, node.dtype)
    return ir.concatenate([*parts, rest], axis) if len(pieces) <= _MAX_PIECES else None


def _nonzero_pieces(node: Node) -> list[tuple[Any, Node]]:
    if isinstance(node.op, ir.Pad):
        return [(node.op.before, node.inputs[0])]
    return [
        (start, part)
        for start, part in zip(node.op.starts(*node.inputs), node.inputs, strict=True)
        if not (isinstance(part.op, ir.Broadcast) and ir.is_literal(part.inputs[0], 0))
    ]


# ---- Gather and scatter
#
# Programs flatten their indices, gather, and restore the shape. A flattened value has to be stored,
# so the flattening moves down until it meets its inverse.


def _unflattened(node: Node) -> Node | None:
    is_computed = merges_axes(node) and not isinstance(node.inputs[0].op, ir.Input)
    return node.inputs[0] if is_computed else None


@_rules.on(ir.ToIndex)
def _check_before_flattening(node: Node) -> Node | None:
    source = _unflattened(node.inputs[0])
    return None if source is None else ir.reshape(node.op(source), node.shape)


@_rules.on(ir.Gather)
def _gather_before_flattening(node: Node) -> Node | None:
    table, indices = node.inputs
    source, shared = _unflattened(indices), node.op.shared
    if source is None or source.shape[:shared] != indices.shape[:shared]:
        return None
    return ir.reshape(node.op(table, source), node.shape)


@_rules.on(ir.ScatterAdd)
def _scatter_before_flattening(node: Node) -> Node | None:
    indices, updates, *others = node.inputs
    gather, source = node.op.gather, _unflattened(indices)
    if others or source is None or source.shape[: gather.shared] != indices.shape[: gather.shared]:
        return None
    return node.op(source, ir.reshape(updates, gather.result_shape(node.shape, source.shape)))


@_rules.on(ir.Elementwise)
def _scatters_share_a_table(node: Node) -> Node | None:
    if node.op.name != "add" or not isinstance(node.inputs[1].op, ir.ScatterAdd):
        return None
    left, right = node.inputs
    if _can_share(left, right):
        return right.op(*left.inputs, *right.inputs)
    if left.op == node.op and _can_share(left.inputs[1], right):
        return left.inputs[0] + (left.inputs[1] + right)
    return None


def _can_share(first: Node, second: Node) -> bool:
    return (
        first.op == second.op
        and squeezed(first.inputs[1].shape) == squeezed(second.inputs[1].shape)
        and len(first.inputs) + len(second.inputs) <= _MAX_SCATTER_INPUTS
    )


# ---- Matrix products


def _thin_product_is_a_sum(target: Target, node: Node) -> Node | None:
    left, right = node.inputs
    volume = left.shape[-2] * left.shape[-1] * right.shape[-1]
    is_tiny_stack = node.rank > 2 and isinstance(volume, int) and volume <= target.tiny_product
    if not (is_tiny_stack or 1 in right.shape[-2:]):
        return None
    terms = ir.expand_dims(left, node.rank) * ir.expand_dims(right, node.rank - 2)
    return ir.reshape(ir.reduce_sum(terms, [node.rank - 1]), node.shape)


@_rules.on(ir.MatMul)
def _two_terms_are_two_outer_products(node: Node) -> Node | None:
    """Those fuse into the loop that uses them, as behind a layer with two outputs."""
    (left, right), last = node.inputs, node.rank - 1
    if left.shape[-1] != 2 or ir.is_half(node.dtype):
        return None
    first, second = [ir.narrow(left, last, k, 1) * ir.narrow(right, last - 1, k, 1) for k in (0, 1)]
    return first + second


@_rules.on(ir.MatMul)
def _one_axis_holds_the_stack(node: Node) -> Node | None:
    if node.rank <= 3:
        return None
    count = ir.product(node.shape[:-2])
    left, right = [ir.reshape(x, (count, *x.shape[-2:])) for x in node.inputs]
    return ir.reshape(ir.matmul(left, right), node.shape)


_rules.on(ir.MatMul)(multiply_in_step_order)
_rules.on(ir.Scan)(project_in_step_order)
