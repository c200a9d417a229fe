"""Activation functions, and the softmax family."""

import math
from typing import Any

from graphkit import ir
from graphkit.graph.lower import Tensor
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.math.error_function import Erf
from graphkit.ops.math.reductions import reduced_axes

__all__ = [
    "elu",
    "gelu",
    "hard_sigmoid",
    "hardmax",
    "leaky_relu",
    "log_softmax",
    "param_relu",
    "relu",
    "selu",
    "sigmoid",
    "softmax",
    "softplus",
    "softsign",
    "straight_through_impl",
    "tanh",
]


@operation("ReLU/relu", takes=Takes.NUMBERS)
def relu(x: Node) -> Node:
    """max(x, 0). Its slope at 0 is 0."""
    return composites.Relu()(x)


@operation("LeakyReLU/leaky_relu")
def leaky_relu(x: Node, alpha: float = 0.01) -> Node:
    """`x`, or `alpha * x` below 0."""
    return ir.select(x < 0, x * alpha, x)


@operation("PReLU/param_relu", right_first="always")
def param_relu(alpha: Node, x: Node) -> Node:
    """`x`, or `alpha * x` below 0, where `alpha` can be learned."""
    return ir.select(x < 0, x * alpha, x)


def _exponential_linear(x: Node, alpha: float) -> Node:
    return ir.select(x < 0, ir.expm1(ir.minimum(x, 0)) * alpha, x)


@operation("ELU/elu")
def elu(x: Node, alpha: float = 1.0) -> Node:
    """`x`, or `alpha * (exp(x) - 1)` below 0."""
    return _exponential_linear(x, alpha)


@operation("SELU/selu")
def selu(x: Node, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Node:
    """`scale * elu(x, alpha)`."""
    return _exponential_linear(x, alpha) * scale


@operation("Gelu/gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    """`x` times the normal distribution function, or with "tanh" its usual approximation."""
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * composites.Sigmoid()(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    if approximate != "none":
        raise ShapeError(f'needs approximate="none" or "tanh", not {approximate!r}.')
    return x * (0.5 + 0.5 * Erf()(x * math.sqrt(0.5)))


@operation("StableSigmoid/sigmoid")
def sigmoid(x: Node) -> Node:
    """1 / (1 + exp(-x))."""
    return composites.Sigmoid()(x)


@operation("HardSigmoid/hard_sigmoid")
def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    """`alpha * x + beta`, kept within [0, 1]. Its slope on the corners is 0."""
    return ir.minimum(ir.maximum(x * alpha + beta, 0), 1)


@operation("Tanh/tanh")
def tanh(x: Node) -> Node:
    """The hyperbolic tangent."""
    return ir.tanh(x)


@operation("Softplus/softplus")
def softplus(x: Node, steepness: float = 1) -> Node:
    """log(1 + exp(steepness * x)) / steepness."""
    if steepness == 0:
        raise ShapeError("needs a steepness other than 0.")
    return composites.LogAddExp()(x * steepness, ir.literal(0, x.dtype)) / steepness


@operation("Softsign/softsign")
def softsign(x: Node, steepness: float = 1) -> Node:
    """s / (1 + |s|), where s is `steepness * x`."""
    return x * steepness / (1 + ir.absolute(x * steepness))


@operation("StraightThrough/straight_through_impl")
def straight_through_impl(x: Node) -> Node:
    """1 above 0 and otherwise -1. The gradient passes unchanged where |x| <= 1."""
    return composites.StraightThrough()(x)


def _default_axes(x: Tensor) -> tuple[int, ...]:
    """CNTK takes the whole sample, but without a batch axis only the last axis."""
    return tuple(x.static_axes if x.axes else x.static_axes[-1:])


@operation("Softmax/softmax")
def softmax(x: Tensor, axis: Any = None) -> Tensor:
    """Exponentials that sum to 1 along `axis`.

    By default that is over the whole sample, or along the last axis if there is no batch axis.

    >>> C.softmax(np.log([1, 3])).eval().round(2)
    array([0.25, 0.75], dtype=float32)
    """
    axes = _default_axes(x) if axis is None else reduced_axes(x, axis)
    return x.holding(ir.Softmax(axes)(x.node))


@operation("LogSoftmax/log_softmax")
def log_softmax(x: Tensor, axis: Any = None) -> Tensor:
    """The logarithm of the softmax along `axis`, by default the last."""
    axes = tuple(x.static_axes[-1:]) if axis is None else reduced_axes(x, axis)
    return x.holding(ir.LogSoftmax(axes)(x.node))


@operation("Hardmax/hardmax")
def hardmax(x: Tensor) -> Tensor:
    """1 at the first largest element and 0 elsewhere, over the axes that `softmax` takes."""
    kept = x.node.rank - len(_default_axes(x))
    rows = ir.reshape(x.node, (*x.node.shape[:kept], ir.product(x.node.shape[kept:])))
    return x.holding(ir.reshape(one_at_maximum(rows, kept), x.node.shape))


def one_at_maximum(x: Node, axis: int) -> Node:
    """Internal: `hardmax` along one axis of a node."""
    winner = composites.first_extreme("maximum", x, axis)
    return composites.keeping_nan(ir.equal(ir.positions(x.shape, axis, ir.INT64), winner), x)
