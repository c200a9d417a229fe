"""Loops and branches with random bodies, and derivatives as graphs."""

import graphkit as C
from tests.fuzz.rules.table import rule, step
from tests.fuzz.workbench import is_fixed, size


def body(g, state, *others):
    """The next value of `state`, from a few random ops."""
    with g.inside(*others, state):
        # Only what broadcasts to the state's dynamic axes can become part of it.
        def fits(x):
            return is_fixed(x) and x.dynamic_axes == state.dynamic_axes[: len(x.dynamic_axes)]

        g.pool = list(filter(fits, g.pool))
        made = [x for _ in range(g.between(0, 2) * (g.depth < 3)) for x in step(g) if fits(x)]
        terms = [g.fit(x, state.shape) for x in (*others, *made[-1:])]
        return C.tanh(C.sum(0.5 * state, *terms)) if terms or g.chance() else state


@rule("scan", 4)
def scan(g, op):
    xs = g.pick(range(1, 4))
    xs = xs[:9] if xs.shape[0] > 9 else xs
    firsts = tuple(g.shaped(g.shape(), xs.dynamic_axes) for _ in range(g.between(1, 2)))

    def turn(states, x):
        new = [body(g, state, x, *states[:k]) for k, state in enumerate(states)]
        return tuple(new), g.choose(None, new[0], states[-1] * 2)

    finals, stacked = op(
        turn, firsts, xs, checkpoint=g.choose(None, None, 2), reverse=g.chance(0.3)
    )
    return [*finals] if stacked is None else [*finals, stacked]


@rule("vmap", 5)
def vmap(g, op):
    xs, shared = g.pick(range(1, 4)), g.pick()
    axis = g.between(0, len(xs.shape) - 1)

    def each(x, other):
        y = body(g, x, *[other] * (other.dynamic_axes == x.dynamic_axes[: len(other.dynamic_axes)]))
        return y, C.gradients(y * y, x)

    return list(op(each, (axis, None), g.choose(0, -1))(xs, shared))[: g.between(1, 2)]


@rule("apply")
def apply(g, op):
    x = g.pick()
    weight = C.parameter((), 1, x.dtype)
    return op(body(g, x * weight), {weight: g.shaped((), ())}, training=g.choose(None, False))


@rule("while_loop", 2)
def while_loop(g, op):
    first = g.pick()
    turns = g.whole_numbers((), g.axes_within(first), 0, 4)
    return op(lambda s: C.greater(s[0], 0), lambda s: (s[0] - 1, body(g, s[1])), (turns, first), 5)


@rule("cond", 2)
def cond(g, op):
    x = g.pick()
    flag = C.greater(g.beside(x, ()), 0)
    return op(flag, lambda y: body(g, y), lambda y: body(g, y), x)


@rule("sequence.delay", 5, is_local=False)
def recurrence(g, op):
    x = g.pick(range(3), levels=[2])
    shape = g.choose(x.shape, g.shape(1))
    if g.chance(0.2) and len(x.shape) == 1:
        with C.default_options(dtype=g.dtype):
            weights = C.normal(0.3, seed=g.between(1, 99))
            cell = g.choose(C.layers.LSTM, C.layers.GRU)(g.choose(1, 3, 17), init=weights)
            return C.layers.Recurrence(cell, g.chance())(x)
    gap = C.placeholder(shape, x.dynamic_axes)
    first = g.choose(None, 0.5, g.shaped(shape, x.dynamic_axes[: g.between(0, 1)]))
    new = body(g, op(gap, first, g.choose(1, 1, 2, -1, -2)) + g.fit(x, shape), x)
    return new.replace_placeholders({gap: new.output})


# ---- Derivatives


def value_and_variable(g):
    x = g.pick()
    return body(g, x) * x, x


@rule("gradients", 3, is_local=False)
def gradients(g, op):
    y, x = value_and_variable(g)
    if g.moving and g.chance():
        return op(y, g.choose(*g.moving))
    return op(y, x, g.beside(y, y.shape))


@rule("jvp", 1.5, is_local=False)
def jvp(g, op):
    y, x = value_and_variable(g)
    return op(y, x, g.beside(x, x.shape))


@rule("jacobian hessian", 0.7, is_local=False)
def jacobian(g, op):
    x = g.pick(levels=[0, 1])
    x = C.alias(x if size(x) < 10 else g.fit(x, (2, 3)))
    return op(body(g, x) * x, x)


@rule("custom_gradient")
def custom_gradient(g, op):
    x = g.pick()
    product = op(lambda a, b: a * C.tanh(b), lambda grad, y, a, b: _slopes(grad, a, C.tanh(b)))
    return product(x, g.partner(x))


def _slopes(grad, a, tanh):
    return grad * tanh, grad * a * (1 - tanh * tanh)
