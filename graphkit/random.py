"""Operations that draw new random numbers on every run.

A node with a `seed` draws the same series in every process, on every backend and thread count.
The `_like` forms take the shape, dtype and dynamic axes of `x`.
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.data import float_dtype
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor
from graphkit.graph.nodes import DEFAULT_DTYPE, Takes, as_shape, default_dtype
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.nn.noise import draws_like

__all__ = [
    "bernoulli",
    "bernoulli_like",
    "categorical",
    "gumbel",
    "gumbel_like",
    "normal",
    "normal_like",
    "permutation",
    "uniform",
    "uniform_like",
]


def standard_normal(draw: Callable[[], Node]) -> Node:
    """Internal: normal numbers from two uniform draws, by the Box-Muller transform."""
    return ir.sqrt(-2 * ir.log(draw())) * ir.cos(2 * math.pi * draw())


def _transformed(distribution: str, draw: Callable[[], Node], first: float, second: float) -> Node:
    if distribution == "uniform":
        if not first < second:
            raise ShapeError(f"needs low < high, but got {first} and {second}.")
        return first + (second - first) * draw()
    if distribution == "bernoulli":
        if not 0 <= first <= 1:
            raise ShapeError(f"needs a mean from 0 to 1, not {first}.")
        return draw() < first
    if second < 0:
        raise ShapeError(f"needs a scale that is not negative, not {second}.")
    standard = standard_normal(draw) if distribution == "normal" else -ir.log(-ir.log(draw()))
    return first + second * standard


@operation("RandomDistribution/random")
def _random(
    distribution: str, shape: Any, dtype: np.dtype, numbers: Any, seed: int, *, context: Context
) -> Tensor:
    if min(shape, default=0) < 0:
        raise ShapeError(f"needs a fully known shape, not {shape}.\nUse the `_like` form.")
    return Tensor(
        _transformed(distribution, lambda: context.random_uniform(shape, dtype, seed), *numbers)
    )


@operation("RandomDistribution/random_like")
def _random_like(
    distribution: str, x: Tensor, numbers: Any, seed: int, *, context: Context
) -> Tensor:
    return x.holding(_transformed(distribution, lambda: draws_like(x, seed, context), *numbers))


def uniform(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    low: float = 0.0,
    high: float = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Uniform numbers between `low` and `high`."""
    return _random(
        "uniform", as_shape(shape), float_dtype(default_dtype(dtype)), (low, high), seed, name
    )


def uniform_like(
    x: Any, low: float = 0.0, high: float = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Uniform numbers between `low` and `high`."""
    return _random_like("uniform", x, (low, high), seed, name)


def normal(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Normal numbers with standard deviation `scale`."""
    return _random(
        "normal", as_shape(shape), float_dtype(default_dtype(dtype)), (mean, scale), seed, name
    )


def normal_like(
    x: Any, mean: float = 0.0, scale: float = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Normal numbers with standard deviation `scale`."""
    return _random_like("normal", x, (mean, scale), seed, name)


def gumbel(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    loc: float = 0.0,
    scale: float = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Gumbel numbers. Added to logits, they make `argmax` a categorical sample."""
    return _random(
        "gumbel", as_shape(shape), float_dtype(default_dtype(dtype)), (loc, scale), seed, name
    )


def gumbel_like(
    x: Any, loc: float = 0.0, scale: float = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Gumbel numbers. Added to logits, they make `argmax` a categorical sample."""
    return _random_like("gumbel", x, (loc, scale), seed, name)


def bernoulli(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    mean: float = 0.5,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """1 with probability `mean`, and otherwise 0."""
    return _random(
        "bernoulli", as_shape(shape), float_dtype(default_dtype(dtype)), (mean, 0), seed, name
    )


def bernoulli_like(x: Any, mean: float = 0.5, seed: int = _AUTOMATIC, name: str = "") -> Function:
    """1 with probability `mean`, and otherwise 0."""
    return _random_like("bernoulli", x, (mean, 0), seed, name)


@operation("Categorical/categorical", takes=Takes.A_MIX)
def categorical(
    logits: Tensor,
    num_samples: int = 1,
    axis: Any = -1,
    seed: int = _AUTOMATIC,
    *,
    context: Context,
) -> Tensor:
    """Positions along `axis`, drawn independently with the probabilities `softmax(logits)`.

    That axis has the length `num_samples` in the result. A logit of -inf is never drawn. If all are
    -inf, or one is NaN, the result is NaN.
    """
    if num_samples < 1:
        raise ShapeError(f"needs at least one sample, not {num_samples}.")
    along = logits.node_axis(axis)
    scores = logits.node if ir.is_float(logits.node.dtype) else ir.cast(logits.node, ir.FLOAT32)
    x = ir.expand_dims(composites.stop_gradient(scores), along)
    # Shifted, so that large logits do not round the noise away.
    largest = ir.reduce("maximum", x, [along + 1])
    shifted = ir.select(ir.equal(x, largest), 0, x - largest)
    shifted = ir.broadcast(shifted, ir.with_axis(x.shape, along, num_samples))
    noise = -ir.log(-ir.log(draws_like(logits.holding(shifted), seed, context)))
    winner = composites.first_extreme("maximum", shifted + noise, along + 1)
    drawn = context.positions(
        winner, scores.shape[along], ir.select(largest > -math.inf, largest, math.nan)
    )
    return logits.holding(ir.reshape(drawn, ir.with_axis(logits.node.shape, along, num_samples)))


@operation("Permutation/permutation")
def _permutation(length: int, dtype: np.dtype, seed: int, *, context: Context) -> Tensor:
    if length < 0:
        raise ShapeError(
            f"needs a length that is known and not negative, not {length}.\n"
            "To shuffle an axis of free length, give the tensor itself."
        )
    return Tensor(_order_of(context.random_uniform((length,), ir.FLOAT64, seed)))


@operation("Permutation/permutation_of", takes=Takes.ANYTHING)
def _permutation_of(x: Tensor, axis: Any, seed: int, *, context: Context) -> Tensor:
    along = x.node_axis(axis)
    keys = x.holding(ir.full((*x.dynamic_shape, x.node.shape[along]), 0, ir.FLOAT64))
    order = _order_of(draws_like(keys, seed, context))
    return x.holding(ir.Gather(along, len(x.axes))(x.node, order))


def _order_of(keys: Node) -> Node:
    """Keys are float64, or ties among them would favour the order that there was."""
    length = keys.shape[-1]
    return ir.full(keys.shape, 0, ir.INT64) if length == 0 else ir.TopIndices(length)(keys)


def permutation(x: Any, axis: Any = 0, seed: int = _AUTOMATIC, name: str = "") -> Function:
    """For a number `x`, the int64 positions 0 to `x - 1` in a random order, for `C.gather`.

    For a tensor, its slices along `axis` in a random order, which differs for each sample.

    >>> sorted(C.random.permutation(4).eval().tolist())
    [0, 1, 2, 3]
    """
    if not isinstance(x, Integral):
        return _permutation_of(x, axis, seed, name)
    if axis not in (0, -1):
        raise ValueError(f"permutation({x}) has no axis {axis}. Give a seed by name: seed={axis}.")
    return _permutation(x, ir.INT64, seed, name)
