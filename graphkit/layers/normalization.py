"""Layers that standardize their input, then apply a learned `scale` and `bias`."""

from typing import Any

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_options, default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.graph.nodes import Constant, Parameter, default_dtype, working_dtype

__all__ = [
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
]

_PER_ELEMENT: Any = default_override_or(None)
_TIME_CONSTANT: Any = default_override_or(5000)
_EPSILON: Any = default_override_or(1e-05)
_OFF: Any = default_override_or(False)


def _scale_and_bias(scale: Any, bias: Any) -> tuple[Parameter, Parameter]:
    return (
        Parameter(InferredDimension, scale, name="scale"),
        Parameter(InferredDimension, bias, name="bias"),
    )


def BatchNormalization(
    map_rank: int | None = _PER_ELEMENT,
    init_scale: Any = 1,
    normalization_time_constant: float = _TIME_CONSTANT,
    blend_time_constant: float = 0,
    epsilon: float = _EPSILON,
    use_cntk_engine: bool = _OFF,
    disable_regularization: bool = _OFF,
    name: str = "",
    sync: bool = _OFF,
) -> Function:
    """`C.batch_normalization` of each element, or with `map_rank=1` of each channel.

    The running statistics are the constants `aggregate_mean`, `aggregate_variance` and
    `aggregate_count`, which all start at 0. In a float16 model, they and the parameters are
    float32. With `sync`, training uses the statistics of all ranks' samples together.
    """
    map_rank = get_default_override(BatchNormalization, map_rank=map_rank)
    time_constant = get_default_override(
        BatchNormalization, normalization_time_constant=normalization_time_constant
    )
    epsilon = get_default_override(BatchNormalization, epsilon=epsilon)
    sync = get_default_override(BatchNormalization, sync=sync)
    if map_rank not in (None, 1):
        raise ValueError(f"BatchNormalization needs a map_rank of None or 1, not {map_rank}.")
    dtype = default_dtype()
    wide = working_dtype(dtype)  # float16 would round a small update away, and overflow the count
    with default_options(dtype=wide):
        scale, bias = _scale_and_bias(init_scale, 0)
        mean = Constant(0, (InferredDimension,), name="aggregate_mean")
        variance = Constant(0, (InferredDimension,), name="aggregate_variance")
        count = Constant(0, (), name="aggregate_count")
    options = (map_rank == 1, time_constant, blend_time_constant, epsilon)

    @ops.BlockFunction("BatchNormalization", name)
    def normalize(x: Any) -> Any:
        x = x if wide == dtype else ops.cast(x, wide)
        y = ops.batch_normalization(
            x, scale, bias, mean, variance, *options, running_count=count, sync=sync
        )
        return y if wide == dtype else ops.cast(y, dtype)

    return normalize


def LayerNormalization(
    initial_scale: Any = 1,
    initial_bias: Any = 0,
    epsilon: float = _EPSILON,
    name: str = "",
    axis: Any = None,
) -> Function:
    """`(x - mean) / (deviation + epsilon) * scale + bias`, along an axis or a list of them.

    Without `axis`, as in CNTK, the statistics span the whole sample, and `scale` and `bias` the
    last axis. For a transformer with a row for each position, give `axis=-1`.
    """
    epsilon = get_default_override(LayerNormalization, epsilon=epsilon)
    scale, bias = _scale_and_bias(initial_scale, initial_bias)

    @ops.BlockFunction("LayerNormalization", name)
    def normalize(x: Any) -> Any:
        if axis is not None:
            return ops.layer_normalization(x, scale, bias, axis, epsilon)
        standard = ops.mean_variance_normalization(x, epsilon, use_stats_across_channels=True)
        return standard * scale + bias

    return normalize


def RMSNormalization(
    initial_scale: Any = 1, epsilon: float = _EPSILON, name: str = "", axis: Any = -1
) -> Function:
    """`x / sqrt(mean square + epsilon) * scale`, along an axis or a list of them."""
    epsilon = get_default_override(RMSNormalization, epsilon=epsilon)
    scale = Parameter(InferredDimension, initial_scale, name="scale")

    @ops.BlockFunction("RMSNormalization", name)
    def normalize(x: Any) -> Any:
        return ops.rms_normalization(x, scale, axis, epsilon)

    return normalize


def _within_groups(
    kind: Any, num_groups: int | None, scale: Any, bias: Any, epsilon: float, name: str
) -> Function:
    epsilon = get_default_override(kind, epsilon=epsilon)
    scale, bias = _scale_and_bias(scale, bias)

    @ops.BlockFunction(kind.__name__, name)
    def normalize(x: Any) -> Any:
        return ops.group_normalization(x, scale, bias, num_groups, epsilon)

    return normalize


def GroupNormalization(
    num_groups: int,
    initial_scale: Any = 1,
    initial_bias: Any = 0,
    epsilon: float = _EPSILON,
    name: str = "",
) -> Function:
    """`C.group_normalization`: statistics for each group of channels in each sample."""
    return _within_groups(
        GroupNormalization, num_groups, initial_scale, initial_bias, epsilon, name
    )


def InstanceNormalization(
    initial_scale: Any = 1, initial_bias: Any = 0, epsilon: float = _EPSILON, name: str = ""
) -> Function:
    """`GroupNormalization` with a group for each channel."""
    return _within_groups(InstanceNormalization, None, initial_scale, initial_bias, epsilon, name)
