"""Attention for a target that computes it tile by tile, and so stores no scores.

Its operands are queries, keys, values, how many of the first keys each query sees, and possibly
flags of shape (..., keys, queries). The flags vary along one run of the leading axes. On a target
that `adds_to_scores`, the forward kernel also takes floats in their place: a bias for each score.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.ir import BOOL, Node, Shape, TensorType
from graphkit.ir.sizes import estimate

#: A kernel's vectors run along the queries, and a few rows of each operand must fit into the cache.
_MIN_QUERIES, MAX_WIDTH = 12, 512
#: Adding any finite score to a number below this leaves it as it is. So it hides a key.
FAR_BELOW = -1e30


class Attend(Native):
    """The result, and for each query its largest score and 1 over its sum of exponentials."""

    results: tuple[TensorType, ...]
    #: Whether a bias that is `FAR_BELOW` replaces its score, and so hides even NaN or infinity.
    replaces: bool
    has_parts = True

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType((), BOOL)


class AttendBack(Attend):
    """The three gradients.

    Its first operands are the result's gradient, the two statistics, and for each query the sum of
    its result times that gradient.
    """

    results: tuple[TensorType, ...]
    replaces: bool


class Layout(NamedTuple):
    """What decides a kernel's code. `flags` is None, or whether they vary with the query."""

    dtype: np.dtype
    width: int
    value_width: int
    flags: bool | None
    are_added: bool
    replaces: bool


def layout_of(node: Node) -> tuple[Layout, Shape]:
    """Also counts: of layers, queries, keys, layers that share their flags, and sets of flags."""
    queries, keys, values, _, *flags = node.inputs[4 * isinstance(node.op, AttendBack) :]
    stack, own = queries.shape[:-2], flags[0].shape[:-2] if flags else ()
    end = max([axis + 1 for axis, size in enumerate(own) if size != 1], default=0)
    widths = estimate(keys.shape[-1]), estimate(values.shape[-1])
    varies, are_added = (
        (flags[0].shape[-1] != 1, flags[0].dtype != BOOL) if flags else (None, False)
    )
    layout = Layout(queries.dtype, *widths, varies, are_added, node.op.replaces)
    counts = stack, queries.shape[-2:-1], keys.shape[-2:-1], stack[end:], own
    return layout, tuple(map(ir.product, counts))


def tile_by_tile(node: Node) -> Node | None:
    """Attention or one of its gradients in this form, if that suits it."""
    if not isinstance(node.op, (ir.Attention, ir.AttentionGradient)):
        return None
    queries, keys, values, *masks = node.inputs[isinstance(node.op, ir.AttentionGradient) :]
    if not suits_tiles(queries, keys, values):
        return None
    operands, (result, *statistics) = attended(queries, keys, values, masks)
    if isinstance(node.op, ir.Attention):
        return result
    grad, back = node.inputs[0], AttendBack((queries.type, keys.type, values.type), False)
    mean = ir.reduce_sum(grad * result, [grad.rank - 1])
    return ir.results_of(back(grad, *statistics, mean, *operands))[node.op.operand]


def suits_tiles(queries: Node, keys: Node, values: Node) -> bool:
    """Whether the kernels take these operands, and have enough queries to fill their vectors."""
    is_narrow = all(
        isinstance(x.shape[-1], int) and x.shape[-1] <= MAX_WIDTH for x in (keys, values)
    )
    is_plain = not ir.is_half(values.dtype) and 0 not in (*queries.shape, *values.shape)
    return is_narrow and is_plain and estimate(queries.shape[-2]) >= _MIN_QUERIES


def attended(
    queries: Node, keys: Node, values: Node, masks: Sequence[Node], replaces: bool = False
) -> tuple[tuple[Node, ...], list[Node]]:
    """The operands of an `Attend`, and its results. The masks may instead be one bias."""
    operands = queries, keys, values, *_limits_and_flags(queries, keys, masks)
    column = TensorType((*queries.shape[:-1], 1), values.dtype)
    types = ir.Attention().infer(*operands), column, column
    return operands, ir.results_of(Attend(types, replaces)(*operands))


def _limits_and_flags(queries: Node, keys: Node, masks: Sequence[Node]) -> list[Node]:
    *stack, count, _ = queries.shape
    counts = [ir.size_value(keys.shape[-2], ir.INT64), *[x for x in masks if x.dtype.kind == "i"]]
    limits = ir.broadcast(functools.reduce(ir.minimum, counts), (*stack, count, 1))
    if not (given := [x for x in masks if x.dtype.kind != "i"]):
        return [limits]
    flags = functools.reduce(operator.and_, given)
    *own, rows, _ = (1,) * (queries.rank - flags.rank) + flags.shape
    if varying := [axis for axis, size in enumerate(own) if size != 1]:
        own[varying[0] : varying[-1]] = stack[varying[0] : varying[-1]]
    return [limits, ir.transpose_matrix(ir.broadcast(flags, (*own, rows, keys.shape[-2])))]
