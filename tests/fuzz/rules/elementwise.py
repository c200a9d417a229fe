"""Ops on each element, and random numbers."""

import numpy as np

import graphkit as C
from tests.fuzz.rules.table import rule


@rule("abs alias atan asinh ceil cos erf floor negate round sigmoid sin square tanh", 0.7)
@rule("relu element_not ones_like zeros_like combine")
@rule("stop_gradient straight_through_impl", is_smooth=False)
def unary(g, op):
    return op(g.pick(may_be_free=True))


@rule("log sqrt rsqrt reciprocal")
@rule("lgamma", 0.4)
def of_positive(g, op):
    return op(g.positive(g.pick(may_be_free=True)))


@rule("acos asin atanh tan sinh cosh expm1 log1p", 0.4)
@rule("exp")
def of_small(g, op):
    return op(g.within_one(g.pick(may_be_free=True)))


@rule("elu leaky_relu selu softplus softsign", 0.7)
def with_a_setting(g, op):
    return op(g.pick(may_be_free=True), g.choose(0.3, 1, 2.5))


@rule("hard_sigmoid", 0.5)
def hard_sigmoid(g, op):
    return op(g.pick(may_be_free=True), 0.4, 0.5)


@rule("gelu")
def gelu(g, op):
    return op(g.pick(may_be_free=True), g.choose("none", "tanh"))


@rule("plus minus element_times", 5)
@rule("element_max element_min maximum minimum log_add_exp param_relu sum mean")
@rule("less less_equal greater greater_equal equal not_equal", 0.4)
@rule("element_and element_or element_xor", 0.3)
def binary(g, op):
    x = g.pick(may_be_free=True)
    y = g.choose(0, 1, -1, 0.5, 3) if g.chance(0.15) else g.partner(x)
    return op(x, y) if g.chance() else op(y, x)


@rule("element_divide", 2)
@rule("atan2", 0.4)
def divide(g, op):
    x = g.pick(may_be_free=True)
    return op(x, g.positive(g.partner(x)))


@rule("remainder floor_divide bitwise_and bitwise_or bitwise_xor bitwise_not", 0.3, is_smooth=False)
def of_integers(g, op):
    x = g.pick(may_be_free=True)
    a, b = [C.cast(C.element_select(y > 0, 13, -6), np.int64) for y in (x, g.partner(x))]
    return C.cast(op(a) if op is C.bitwise_not else op(a * 3, b), g.dtype)


@rule("pow")
def power(g, op):
    x = g.pick()
    return x ** g.between(1, 4) if g.chance(0.3) else op(g.positive(x), g.within_one(g.partner(x)))


@rule("clip per_dim_mean_variance_normalize")
def ternary(g, op):
    x = g.pick()
    return op(x, g.beside(x, x.shape[-1:]), g.beside(x, x.shape))


@rule("element_select", 2)
def select(g, op):
    x = g.pick()
    return op(C.greater(g.partner(x), 0), x, g.beside(x, x.shape))


@rule("cast", is_smooth=False)
def cast(g, op):
    return op(op(g.pick(may_be_free=True), g.choose(np.float16, np.float32, np.float64)), g.dtype)


@rule("arange", 0.5)
def arange(g, op):
    return op(-1, g.length() / 2 - 1, 0.5, g.dtype)


@rule("linspace", 0.5)
def linspace(g, op):
    return op(-1, 2, g.length(), g.chance(), g.dtype)


@rule("as_block", 0.5)
def block(g, op):
    x, inner = g.pick(), C.placeholder()
    return op(C.tanh(inner) * inner, [(inner, x)], "Block")


@rule("assign", 0.5, is_local=False, is_smooth=False)
def assign(g, op):
    x = g.pick(levels=[0])
    target = C.parameter(init=np.asarray(g.numbers(x.shape), g.dtype))
    return [op(target, x + C.flip(target)), target * 2]


@rule("dropout", is_smooth=False)
def dropout(g, op):
    return op(g.pick(may_be_free=True), 0.3, seed=g.between(1, 99))


@rule("random.bernoulli random.gumbel random.normal random.uniform", 0.2, is_smooth=False)
def drawn(g, op):
    return op(g.shape(), g.dtype, seed=g.between(1, 99))


@rule("random.bernoulli_like random.gumbel_like random.normal_like", 0.2, is_smooth=False)
@rule("random.uniform_like", 0.2, is_smooth=False)
def drawn_like(g, op):
    x = g.pick(may_be_free=True)
    settings = [C.sigmoid(g.partner(x))] if g.chance() else []
    return op(x, *settings, seed=g.between(1, 99))


@rule("random.permutation", 0.3, is_smooth=False)
def permutation(g, op):
    x, seed = g.pick(range(1, 4)), g.between(1, 99)
    return op(x, g.axis(x), seed) if g.chance() else C.gather(x, op(x.shape[0], seed=seed))


@rule("random.categorical", 0.4, is_smooth=False)
def categorical(g, op):
    x = g.pick(range(1, 4))
    return op(x, g.between(1, 3), g.axis(x), seed=g.between(1, 99))


def class_weights(g, classes):
    return C.constant(np.arange(1, classes + 1, dtype=g.dtype))


@rule("random_sample random_sample_inclusion_frequency", 0.3, is_local=False, is_smooth=False)
def sample(g, op):
    classes = g.between(3, 20)
    return op(class_weights(g, classes), g.between(1, 3), g.chance(), seed=g.between(1, 99))
