"""Dropout, and the random draws that it is made from."""

from graphkit import ir
from graphkit.graph.lower import Context, Tensor
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import Node, ShapeError

__all__ = ["dropout"]


def draws_like(x: Tensor, seed: int, context: Context) -> Node:
    """Internal: a uniform number for each element. Padding repeats the last step's, as it must."""
    draws = x.holding(context.random_uniform(x.node.shape, x.node.dtype, seed))
    return (draws.repadded() if x.is_sequence and x.steps.current is None else draws).node


def dropped(x: Tensor, rate: Node, seed: int, context: Context) -> Tensor:
    """Internal: `dropout` in training."""
    return x.holding(x.node * ir.select(draws_like(x, seed, context) < rate, 0, 1 / (1 - rate)))


def require_rate(rate: float) -> None:
    """Internal: refuse a dropout rate that would leave nothing."""
    if not 0 <= rate < 1:
        raise ShapeError(f"needs a dropout rate from 0 to below 1, not {rate}.")


def _require_new_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"a dropout rate is from 0 to below 1, not {rate}.")


@operation("Dropout/dropout", adjustable={"dropoutRate": ("dropout_rate", _require_new_rate)})
def dropout(
    x: Tensor, dropout_rate: float = 0.0, seed: int = _AUTOMATIC, *, context: Context
) -> Tensor:
    """In training, 0 with probability `dropout_rate` and else `x / (1 - dropout_rate)`.

    In evaluation it is `x`.
    """
    require_rate(dropout_rate)
    if not context.is_training:
        rate = ir.literal(dropout_rate, x.node.dtype)
        return x.holding(context.lowering.idle_dropout(x.node, rate))
    return dropped(x, context.setting("dropout_rate", x.node.dtype), seed, context)
