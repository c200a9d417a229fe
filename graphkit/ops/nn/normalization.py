"""Shifting and scaling by statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.axis import InferredDimension
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor, common_size, per_step
from graphkit.graph.nodes import Constant
from graphkit.graph.operation import operation
from graphkit.ir import Node, Shape, ShapeError
from graphkit.ops import composites
from graphkit.ops.nn.causality import require_no_causal_source

__all__ = [
    "batch_normalization",
    "group_normalization",
    "image_scaler",
    "layer_normalization",
    "local_response_normalization",
    "mean_variance_normalization",
    "per_dim_mean_variance_normalize",
    "rms_normalization",
]

#: Up to this many channels are summed as shifted copies, which fuse but take a node each.
_MAX_SHIFTS = 33


@operation("MeanVarianceNormalization/mean_variance_normalization")
def mean_variance_normalization(
    operand: Tensor,
    epsilon: float = 1e-05,
    use_stats_across_channels: bool = False,
    do_variance_scaling: bool = True,
    *,
    context: Context,
) -> Tensor:
    """Each channel (the first axis) less its mean, over its standard deviation plus `epsilon`."""
    if epsilon < 0:
        raise ShapeError(f"needs an epsilon that is not negative, not {epsilon}.")
    axes = operand.static_axes
    axes = axes if use_stats_across_channels or operand.rank < 2 else axes[1:]
    if use_stats_across_channels:
        require_no_causal_source(context.node)
    if not do_variance_scaling:
        return operand.holding(operand.node - ir.reduce_mean(operand.node, axes))
    return operand.holding(_standardized(operand.node, axes, epsilon))


def _standardized(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    centred = x - ir.reduce_mean(x, axes)
    count = ir.size_value(ir.product(centred.shape[axis] for axis in axes), centred.dtype)
    deviation = composites.Norm(tuple(axes))(centred) / ir.sqrt(count)
    return composites.GuardedDivide()(centred, deviation + epsilon)


def _axes_of(x: Tensor, axis: Any, epsilon: float) -> list[int]:
    if epsilon < 0 or axis == ():
        raise ShapeError("needs at least one axis, and an epsilon that is not negative.")
    return sorted({x.node_axis(item) for item in (axis if isinstance(axis, tuple) else [axis])})


def _settle_along(operand: Shape, *others: Shape, axis: Any, epsilon: float) -> list[Shape]:
    if InferredDimension in operand:
        return [operand, *others]
    x = Tensor(ir.full(operand, 0, ir.FLOAT32))
    lengths = tuple(operand[k] for k in _axes_of(x, axis, epsilon))
    return [operand, *[lengths if InferredDimension in shape else shape for shape in others]]


def _along(values: Tensor, x: Tensor, axes: list[int]) -> Node:
    """A scale or a bias, in a shape that broadcasts against `x`."""
    shape = tuple(x.node.shape[k] if k in axes else 1 for k in range(axes[0], x.node.rank))
    return _per_feature(values, shape)


def _like_operand(operand: Shape | None, *_: Any, **__: Any) -> Shape | None:
    return operand


@operation("LayerNormalization/layer_normalization", settle=_settle_along, guess=_like_operand)
def layer_normalization(
    operand: Tensor, scale: Tensor, bias: Tensor, axis: Any = -1, epsilon: float = 1e-05
) -> Tensor:
    """`(operand - mean) / (deviation + epsilon) * scale + bias` along an axis, or a list of them.

    `scale` and `bias` have the lengths of those axes.
    """
    axes = _axes_of(operand, axis, epsilon)
    standard = _standardized(operand.node, axes, epsilon)
    return operand.holding(standard * _along(scale, operand, axes) + _along(bias, operand, axes))


@operation("RMSNormalization/rms_normalization", settle=_settle_along, guess=_like_operand)
def rms_normalization(
    operand: Tensor, scale: Tensor, axis: Any = -1, epsilon: float = 1e-05
) -> Tensor:
    """`operand / sqrt(mean square + epsilon) * scale` along an axis, or a list of them.

    >>> C.rms_normalization([[1, 7], [10, 70]], [5, 5]).eval().round(3)
    array([[1., 7.],
           [1., 7.]], dtype=float32)
    """
    x, axes = operand.node, _axes_of(operand, axis, epsilon)
    root = ir.sqrt(ir.reduce_mean(x * x, axes) + epsilon)
    return operand.holding(x * (1 / root) * _along(scale, operand, axes))


@operation("PerDimMeanVarianceNormalize/per_dim_mean_variance_normalize")
def per_dim_mean_variance_normalize(operand: Node, mean: Node, inv_stddev: Node) -> Node:
    """(operand - mean) * inv_stddev."""
    return (operand - mean) * inv_stddev


@operation("ImageScaler/image_scaler")
def image_scaler(x: Tensor, scalar: float, biases: Any) -> Tensor:
    """`scalar * x`, plus one bias for each channel (the first axis)."""
    if x.rank != 3 or x.shape[0] != len(biases):
        raise ShapeError(
            "needs an image of shape (channels, height, width), and a bias for each channel."
        )
    offsets = ir.concatenate([ir.full((1, 1, 1), bias, x.node.dtype) for bias in biases], 0)
    return x.holding(x.node * scalar + offsets)


@operation("LocalResponseNormalization/local_response_normalization")
def local_response_normalization(
    operand: Tensor, depth_radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    """`x / (bias + alpha * m) ** beta`, where m is the mean square over neighbouring channels.

    Those are the channel itself and `depth_radius` on each side, with zeros past the ends.
    """
    if depth_radius < 0:
        raise ShapeError(f"needs a depth_radius that is not negative, not {depth_radius}.")
    x, axis, width = operand.node, operand.node_axis(0), 2 * depth_radius + 1
    channels, squares = x.shape[axis], ir.pad(x * x, axis, depth_radius, depth_radius)
    if width <= _MAX_SHIFTS:
        first, *others = [ir.narrow(squares, axis, start, channels) for start in range(width)]
        total = sum(others, first)
    else:
        windows = ir.Windows(axis, channels, 1, width, 1)(squares)
        total = ir.reshape(ir.reduce_sum(windows, [axis + 1]), x.shape)
    base = bias + alpha / width * total
    return operand.holding(x * ir.exp(-beta * ir.log(base)))  # unlike `power`, this is vector code


class _Moments(NamedTuple):
    """The mean and variance along `axes`, of the `size` elements whose `weight` is 1."""

    axes: tuple[int, ...]
    weight: Node
    size: Node
    mean: Node
    variance: Node

    @staticmethod
    def of(x: Node, axes: tuple[int, ...], weight: Node, size: Node) -> _Moments:
        mean = ir.reduce_sum(x * weight, axes) / size
        variance = ir.reduce_sum((x - mean) * (x - mean) * weight, axes) / size
        return _Moments(axes, weight, size, mean, variance)

    def standardize(self, x: Node, scale: Node, bias: Node, epsilon: float) -> Node:
        statistics = (self.mean, 1 / ir.sqrt(self.variance + epsilon), self.weight, self.size)
        return composites.Standardize(self.axes)(x, scale, bias, *statistics)


def _features(shape: Shape, spatial: bool) -> Shape:
    """The shape in which the values for each feature broadcast against a sample."""
    return shape[:1] + (1,) * (len(shape) - 1) if spatial else shape


def _settle_features(operand: Shape, *others: Shape, spatial: bool = True, **_: Any) -> list[Shape]:
    features = _features(operand, spatial)
    if InferredDimension in features:
        return [operand, *others]

    def settled(shape: Shape) -> Shape:
        if InferredDimension not in shape:
            return shape
        return features if len(shape) == len(features) else (ir.product(features),)

    return [operand, *map(settled, others)]


def _per_feature(values: Tensor, features: Shape) -> Node:
    if values.axes or common_size([values.node.size, ir.product(features)]) is None:
        raise ShapeError(
            f"needs a scale, a bias and any statistics to have {ir.product(features)} elements.\n"
            "That is one for each feature that is normalized by itself, without a batch axis."
        )
    return ir.reshape(values.node, features)


@operation("GroupNormalization/group_normalization", settle=_settle_features, guess=_like_operand)
def group_normalization(
    operand: Tensor, scale: Tensor, bias: Tensor, num_groups: int | None, epsilon: float = 1e-05
) -> Tensor:
    """`(operand - mean) / sqrt(variance + epsilon) * scale + bias`, within each sample.

    Each of `num_groups` runs of channels (the first axis) has its own statistics, or for None each
    channel. `scale` and `bias` have an element for each channel.
    """
    channels, dtype = operand.node.shape[first := operand.node_axis(0)], operand.node.dtype
    groups = channels if num_groups is None else num_groups
    if epsilon < 0:
        raise ShapeError(f"needs an epsilon that is not negative, not {epsilon}.")
    if (
        not (isinstance(channels, int) and isinstance(groups, int) and groups > 0)
        or channels % groups
    ):
        raise ShapeError(f"cannot split the channels, its first axis, into {groups} equal groups.")
    x, size = operand.node, ir.size_value(ir.product(operand.shape) // groups, dtype)

    def mean_of(terms: Node) -> Node:
        sums = ir.reduce_sum(terms, range(first + 1, x.rank))
        return composites.sum_in_groups(sums, first, groups) / size

    mean, features = mean_of(x), _features(operand.shape, spatial=True)
    spread = 1 / ir.sqrt(mean_of((x - mean) * (x - mean)) + epsilon)
    operands = x, _per_feature(scale, features), _per_feature(bias, features), mean, spread, size
    return operand.holding(composites.StandardizeGroups(first, groups)(*operands))


def _batch_moments(x: Tensor, features: Shape, ranks: Context | None) -> tuple[_Moments, Node]:
    """The moments of this process's batch, or of all ranks' together, and its number of samples."""
    pooled = [axis for axis, size in zip(x.static_axes, features, strict=True) if size == 1]
    pixels = ir.size_value(ir.product(x.node.shape[axis] for axis in pooled), ir.INT64)
    axes, dtype = (*range(len(x.axes)), *pooled), x.node.dtype
    if x.is_sequence:  # in a recurrence, the batch is one step of the sequences that go on
        is_real = x.positions < x.steps.column
        weight = ir.cast(per_step(is_real, x.node), dtype)
        samples = ir.reshape(ir.reduce_sum(ir.cast(is_real, ir.INT64), [0, 1]), ())
    else:
        weight, samples = ir.literal(1, dtype), x.sample_count
    count = samples * pixels
    if ranks is None:
        size = ir.cast(ir.maximum(count, 1), dtype)
        return _Moments.of(x.node, axes, weight, size), ir.cast(samples, dtype)
    counts = ir.concatenate([ir.reshape(n, (1,)) for n in (samples, count)], 0)
    total, counts = ranks.sum_over_ranks(ir.reduce_sum(x.node * weight, axes), counts)
    samples, count = [ir.cast(ir.reshape(ir.narrow(counts, 0, k, 1), ()), dtype) for k in (0, 1)]
    mean = total / (size := ir.maximum(count, 1))
    (squares,) = ranks.sum_over_ranks(
        ir.reduce_sum((x.node - mean) * (x.node - mean) * weight, axes)
    )
    return _Moments(axes, weight, size, mean, squares / size), samples


def _share_of_batch(samples: Node, seen: Node, time_constant: float) -> Node:
    """The weight of a batch in the running statistics. The first batch replaces them."""
    share = samples / (seen + samples)
    if time_constant >= 0:
        share = ir.select(seen > 0, -ir.expm1(-samples / time_constant), share)
    return ir.select(samples > 0, share, 0)


def _mixed(old: Node, new: Node, share: Node) -> Node:
    return (1 - share) * old + share * new


@operation("BatchNormalization/batch_normalization", settle=_settle_features, guess=_like_operand)
def _batch_normalization(
    operand: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    running_count: Tensor,
    spatial: bool,
    normalization_time_constant: float,
    blend_time_constant: float,
    epsilon: float,
    sync: bool = False,
    *,
    context: Context,
) -> Tensor:
    x, features = operand.node, _features(operand.shape, spatial)
    factor, offset, mean, variance = [
        _per_feature(values, features) for values in (scale, bias, running_mean, running_variance)
    ]
    if running_count.axes or running_count.node.size != 1:
        raise ShapeError("needs a running_count of one element.")
    if not context.is_training:
        return operand.holding((x - mean) * (factor / ir.sqrt(variance + epsilon)) + offset)

    # An earlier use of the same statistics in this graph may already have updated them.
    mean, variance, seen = [
        ir.reshape(ir.cast(context.latest_operand(position), x.dtype), shape)
        for position, shape in [(3, features), (4, features), (5, ())]
    ]
    batch, samples = _batch_moments(operand, features, context if sync else None)
    if operand.is_sequence and operand.steps.current is not None:
        # Sequences that have ended may be far from the few that have not, and would overflow.
        x = ir.select(batch.weight > 0, x, composites.stop_gradient(batch.mean))
    share = _share_of_batch(samples, seen, normalization_time_constant)
    unbiased = batch.variance * batch.size / ir.maximum(batch.size - 1, 1)
    mean = _mixed(mean, batch.mean, share)
    # A single element says nothing about the variance.
    variance = _mixed(variance, unbiased, ir.select(batch.size > 1, share, 0))
    context.overwrite_operand(3, ir.reshape(mean, running_mean.shape))
    context.overwrite_operand(4, ir.reshape(variance, running_variance.shape))
    is_frozen = normalization_time_constant == blend_time_constant == math.inf
    total = ir.select(seen > 0, seen, samples) if is_frozen else seen + samples
    context.overwrite_operand(5, total)
    if blend_time_constant == 0 and sync:  # `standardize` has a derivative for one process only
        spread = factor / ir.sqrt(batch.variance + epsilon)
        return operand.holding((x - batch.mean) * spread + offset)
    if blend_time_constant == 0:
        return operand.holding(batch.standardize(x, factor, offset, epsilon))

    own = ir.select(seen > 0, samples / (samples + blend_time_constant), 1)
    centre = _mixed(composites.stop_gradient(mean), batch.mean, own)
    spreads = [
        1 / ir.sqrt(v + epsilon) for v in (composites.stop_gradient(variance), batch.variance)
    ]
    return operand.holding((x - centre) * (_mixed(spreads[0], spreads[1], own) * factor) + offset)


def batch_normalization(
    operand: Any,
    scale: Any,
    bias: Any,
    running_mean: Any,
    running_inv_std: Any,
    spatial: bool,
    normalization_time_constant: float = 5000,
    blend_time_constant: float = 0,
    epsilon: float = 1e-05,
    use_cudnn_engine: bool = False,
    disable_regularization: bool = False,
    name: str = "",
    running_count: Any = None,
    sync: bool = False,
) -> Function:
    """`(operand - mean) / sqrt(variance + epsilon) * scale + bias`, per channel if `spatial`.

    Evaluation uses the running statistics; despite its name, `running_inv_std` is the variance.
    Training uses the batch's, and gives a batch of m samples the weight `1 - exp(-m / T)` in the
    running ones, where T is `normalization_time_constant`. A negative T averages all batches.

    With a `blend_time_constant` B, training mixes in the running statistics with the weight
    `B / (B + m)`. As in CNTK, `use_cudnn_engine` and `disable_regularization` change no result.

    With `sync`, the batch is that of all ranks together, which must all train at once.
    """
    if not (blend_time_constant >= 0 and epsilon >= 0):
        raise ValueError(
            "batch_normalization needs a blend_time_constant and an epsilon that are not "
            f"negative, but got {blend_time_constant} and {epsilon}."
        )
    count = Constant(0) if running_count is None else running_count
    options = (spatial, normalization_time_constant, blend_time_constant, epsilon, bool(sync))
    return _batch_normalization(
        operand, scale, bias, running_mean, running_inv_std, count, *options, name
    )
