"""Operations that draw new random numbers on every run.

A node with a `seed` draws the same series in every process, on every backend and thread count.
The `_like` forms take the shape, dtype and dynamic axes of `x`.

A mean, a scale or a bound may be a tensor. It broadcasts with the shape and gives the result its
dtype and dynamic axes. It gets the gradient of `mean + scale * noise`, except from `bernoulli`.
Where it is out of range, as a negative scale is, the result is NaN.
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.data import float_dtype
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor, broadcast_together
from graphkit.graph.nodes import (
    DEFAULT_DTYPE,
    Constant,
    Takes,
    as_shape,
    default_dtype,
    is_symbolic,
)
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.nn.noise import draws_like
from graphkit.ops.tensor.sorting import sorted_positions
from graphkit.ops.tensor.structure import cast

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


def _require_valid(distribution: str, first: float | None, second: float | None) -> None:
    """None stands for a tensor."""
    if distribution == "uniform":
        if first is not None and second is not None and not first < second:
            raise ShapeError(f"needs low < high, but got {first} and {second}.")
    elif distribution == "bernoulli":
        if first is not None and not 0 <= first <= 1:
            raise ShapeError(f"needs a mean from 0 to 1, not {first}.")
    elif second is not None and second < 0:
        raise ShapeError(f"needs a scale that is not negative, not {second}.")


def _transformed(distribution: str, draw: Callable[[], Node], first: Any, second: Any) -> Node:
    _require_valid(distribution, *[None if isinstance(x, Node) else x for x in (first, second)])
    if distribution == "uniform":
        return first + (second - first) * draw()
    if distribution == "bernoulli":
        return draw() < first
    standard = standard_normal(draw) if distribution == "normal" else -ir.log(-ir.log(draw()))
    return first + second * standard


def _require_known(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ShapeError(f"needs a fully known shape, not {shape}.\nUse the `_like` form.")


@operation("RandomDistribution/random")
def _random(
    distribution: str, shape: Any, dtype: np.dtype, numbers: Any, seed: int, *, context: Context
) -> Tensor:
    _require_known(shape)
    return Tensor(
        _transformed(distribution, lambda: context.random_uniform(shape, dtype, seed), *numbers)
    )


@operation("RandomDistribution/random_like")
def _random_like(
    distribution: str, x: Tensor, numbers: Any, seed: int, *, context: Context
) -> Tensor:
    return x.holding(_transformed(distribution, lambda: draws_like(x, seed, context), *numbers))


@operation("RandomDistribution/random_from")
def _random_from(
    *tensors: Tensor, distribution: str, shape: Any, numbers: Any, seed: int, context: Context
) -> Tensor:
    """Each None among the `numbers` stands for the next tensor. One more is an `x` to be like."""
    _require_known(shape)
    dtype = tensors[0].node.dtype
    like, *filled = broadcast_together(Tensor(ir.full(shape, 0, dtype)), *tensors)
    first, second = [filled.pop(0).node if x is None else x for x in numbers]
    drawn = _transformed(distribution, lambda: draws_like(like, seed, context), first, second)
    if distribution == "bernoulli":
        return like.holding(ir.select((first >= 0) & (first <= 1), ir.cast(drawn, dtype), math.nan))
    spread = second - first if distribution == "uniform" else second
    return like.holding(
        ir.select(spread < 0, math.nan, drawn) if isinstance(spread, Node) else drawn
    )


def _split(settings: tuple[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The tensors among them, and all of them with None for each tensor."""
    if any(x is None for x in settings):
        raise TypeError("a mean, a scale or a bound is a number or a tensor, not None.")
    numbers = [None if is_symbolic(x) or np.ndim(x) else x for x in settings]
    return [x for x, number in zip(settings, numbers, strict=True) if number is None], numbers


def _drawn(
    distribution: str, shape: Any, dtype: Any, settings: tuple[Any, Any], seed: int, name: str
) -> Function:
    (tensors, numbers), shape = _split(settings), as_shape(shape)
    chosen = float_dtype(default_dtype(dtype))
    if not tensors:
        return _random(distribution, shape, chosen, numbers, seed, name)
    if dtype is not DEFAULT_DTYPE or not any(map(is_symbolic, tensors)):
        tensors = [
            cast(x, chosen) if is_symbolic(x) else Constant(x, dtype=chosen) for x in tensors
        ]
    options = {"shape": shape, "numbers": numbers, "seed": seed, "name": name}
    return _random_from(*tensors, distribution=distribution, **options)


def _drawn_like(
    distribution: str, x: Any, settings: tuple[Any, Any], seed: int, name: str
) -> Function:
    tensors, numbers = _split(settings)
    if not tensors:
        return _random_like(distribution, x, numbers, seed, name)
    options = {"shape": (), "numbers": numbers, "seed": seed, "name": name}
    return _random_from(*tensors, x, distribution=distribution, **options)


def uniform(
    shape: Any = (),
    dtype: Any = DEFAULT_DTYPE,
    low: Any = 0.0,
    high: Any = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Uniform numbers between `low` and `high`."""
    return _drawn("uniform", shape, dtype, (low, high), seed, name)


def uniform_like(
    x: Any, low: Any = 0.0, high: Any = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Uniform numbers between `low` and `high`."""
    return _drawn_like("uniform", x, (low, high), seed, name)


def normal(
    shape: Any = (),
    dtype: Any = DEFAULT_DTYPE,
    mean: Any = 0.0,
    scale: Any = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Normal numbers with standard deviation `scale`.

    >>> mean = C.input_variable(3)
    >>> C.random.normal(mean=mean, scale=C.parameter(3, init=1)).shape
    (3,)
    """
    return _drawn("normal", shape, dtype, (mean, scale), seed, name)


def normal_like(
    x: Any, mean: Any = 0.0, scale: Any = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Normal numbers with standard deviation `scale`."""
    return _drawn_like("normal", x, (mean, scale), seed, name)


def gumbel(
    shape: Any = (),
    dtype: Any = DEFAULT_DTYPE,
    loc: Any = 0.0,
    scale: Any = 1.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """Gumbel numbers. Added to logits, they make `argmax` a categorical sample."""
    return _drawn("gumbel", shape, dtype, (loc, scale), seed, name)


def gumbel_like(
    x: Any, loc: Any = 0.0, scale: Any = 1.0, seed: int = _AUTOMATIC, name: str = ""
) -> Function:
    """Gumbel numbers. Added to logits, they make `argmax` a categorical sample."""
    return _drawn_like("gumbel", x, (loc, scale), seed, name)


def bernoulli(
    shape: Any = (),
    dtype: Any = DEFAULT_DTYPE,
    mean: Any = 0.5,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """1 with probability `mean`, and otherwise 0."""
    return _drawn("bernoulli", shape, dtype, (mean, 0), seed, name)


def bernoulli_like(x: Any, mean: Any = 0.5, seed: int = _AUTOMATIC, name: str = "") -> Function:
    """1 with probability `mean`, and otherwise 0."""
    return _drawn_like("bernoulli", x, (mean, 0), seed, name)


def drawn_positions(
    scores: Node, along: int, count: int, draw_like: Callable[[Node], Node]
) -> tuple[Node, Node]:
    """Internal: `count` draws from `softmax(scores)`, and the largest score. Both gain an axis."""
    x = ir.expand_dims(composites.stop_gradient(scores), along)
    # Shifted, so that large logits do not round the noise away.
    largest = ir.reduce("maximum", x, [along + 1])
    shifted = ir.select(ir.equal(x, largest), 0, x - largest)
    shifted = ir.broadcast(shifted, ir.with_axis(x.shape, along, count))
    noise = -ir.log(-ir.log(draw_like(shifted)))
    return composites.first_extreme("maximum", shifted + noise, along + 1), largest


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
    winner, largest = drawn_positions(
        scores, along, num_samples, lambda like: draws_like(logits.holding(like), seed, context)
    )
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
    # In float32, ties among the keys would favour the order that there was.
    return Tensor(sorted_positions(context.random_uniform((length,), ir.FLOAT64, seed), 0, True))


@operation("Permutation/permutation_of", takes=Takes.ANYTHING)
def _permutation_of(x: Tensor, axis: Any, seed: int, *, context: Context) -> Tensor:
    along = x.node_axis(axis)
    keys = x.holding(ir.full((*x.dynamic_shape, x.node.shape[along]), 0, ir.FLOAT64))
    order = sorted_positions(draws_like(keys, seed, context), len(x.axes), True)
    return x.holding(ir.Gather(along, len(x.axes))(x.node, order))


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
