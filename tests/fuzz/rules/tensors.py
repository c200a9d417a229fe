"""Views, reductions, products and indexing."""

import math

import numpy as np

import graphkit as C
from tests.fuzz.rules.table import rule
from tests.fuzz.workbench import BATCH, size

SOME_AXES = range(1, 6)

# ---- Views


@rule("reshape", 4)
def reshape(g, op):
    x = g.pick()
    shape, rest = [], size(x)
    for _ in range(g.between(0, 2)):
        shape.append(g.choose(*[n for n in range(1, 20) if rest % n == 0]))
        rest //= shape[-1]
    return op(x, (*shape, g.choose(rest, -1)))


@rule("flatten expand_dims flip", 2)
def along_an_axis(g, op):
    x = g.pick(range(1, 5), may_be_free=True)
    return op(x, g.axis(x))


@rule("squeeze")
def squeeze(g, op):
    return op(g.pick())


@rule("transpose", 4)
def transpose(g, op):
    x = g.pick(range(2, 6), may_be_free=True)
    return op(x, g.rng.sample(range(len(x.shape)), len(x.shape)))


@rule("swapaxes", 2)
def swapaxes(g, op):
    x = g.pick(range(2, 6), may_be_free=True)
    return op(x, g.axis(x), g.axis(x))


@rule("slice", 5)
def slice_(g, op):
    x = g.pick(SOME_AXES)
    axis = g.axis(x)
    begin = g.between(0, max(x.shape[axis] - 1, 0))
    end = g.between(begin + 1, max(x.shape[axis], 1))
    if g.chance(0.15):
        return x[..., [g.between(0, max(x.shape[-1] - 1, 0)) for _ in range(3)]] if size(x) else x
    return op(x, axis, begin, end, g.choose(1, 1, 2, 3, -1, -2))


@rule("splice", 4)
def splice(g, op):
    x = g.pick(SOME_AXES)
    axis, parts = g.axis(x), [x]
    for _ in range(g.between(1, 3)):
        shape = list(x.shape)
        shape[axis] = g.choose(shape[axis], 1, 2, 5)
        parts.append(g.beside(x, shape))
    return op(*g.rng.sample(parts, len(parts)), axis=axis)


@rule("stack")
def stack(g, op):
    x = g.pick(range(5))
    parts = [x, *[g.beside(x, x.shape) for _ in range(g.between(0, 2))]]
    return op(parts, g.between(-1, len(x.shape))).np[..., g.choose(None, slice(None, None, -1))]


@rule("resize", 0.6)
def resize(g, op):
    x, mode = g.pick(range(1, 4)), g.choose("nearest", "nearest-exact", "linear", "cubic")
    option = {} if "nearest" in mode else {g.choose("align_corners", "antialias"): g.chance()}
    if g.chance(0.3):
        return op(x, scale_factor=g.choose(1.5, 2), mode=mode, **option)
    return op(x, [g.between(1, 6) for _ in x.shape[-2:]], mode=mode, **option)


@rule("tile", 2)
def tile(g, op):
    x = g.pick(SOME_AXES, may_be_free=True)
    return op(x, [g.between(1, 3) for _ in range(g.between(1, 2))])


@rule("pad", 3)
def pad(g, op):
    x, mode = g.pick(SOME_AXES), g.choose(C.CONSTANT_PAD, C.REFLECT_PAD, C.SYMMETRIC_PAD)
    most = [2 if mode == C.CONSTANT_PAD else min(2, max(n - 1, 0)) for n in x.shape]
    value = g.choose(0, 1.5) if mode == C.CONSTANT_PAD else 0
    return op(x, [(g.between(0, n), g.between(0, n)) for n in most], mode, value)


@rule("depth_to_space space_to_depth", 0.7)
def blocks(g, op):
    lengths = [g.between(1, 3) for _ in range(3)]
    factors = (4, 1, 1) if op is C.depth_to_space else (1, 2, 2)
    return op(g.fit(g.pick(), tuple(map(math.prod, zip(lengths, factors, strict=True)))), 2)


@rule("unpack_batch", is_local=False)
def unpack_batch(g, op):
    return op(g.pick(levels=[1]))


@rule("to_batch", is_local=False)
def to_batch(g, op):
    x = g.pick(levels=[1])
    return op(C.flip(C.unpack_batch(x), 0)) + x


@rule("reconcile_dynamic_axes")
def reconcile(g, op):
    x = g.pick()
    return op(g.shaped(g.shape(), g.axes_within(x)), x)


# ---- Reductions


def reduced_axes(g, x):
    options = [None, C.Axis.all_static_axes()]
    if x.shape:
        some = g.rng.sample(range(len(x.shape)), g.between(1, len(x.shape)))
        options += [g.axis(x), g.axis(x), g.axis(x), some, some]
    if x.dynamic_axes and not g.depth:
        options += [C.Axis.all_axes()] + [BATCH] * (len(x.dynamic_axes) == 1)
    return g.choose(*options)


@rule("reduce_sum", 4)
@rule("reduce_mean reduce_log_sum_exp reduce_l1 reduce_l2 reduce_sum_square")
def reduce(g, op):
    x = g.pick(may_be_free=True)
    return op(x, reduced_axes(g, x), keepdims=g.chance(0.7))


@rule("reduce_prod")
def product(g, op):
    # Whether a long product overflows on the way depends on its order.
    x = g.pick(SOME_AXES)
    axis = g.axis(x)
    return op(x if x.shape[axis] < 10 else 1 + C.tanh(x) / x.shape[axis], axis)


@rule("reduce_max reduce_min", 2)
def extreme(g, op):
    x = g.untied(g.pick())
    is_new_axis = len(x.dynamic_axes) == 2 and x.dynamic_axes[1] != C.Axis.default_dynamic_axis()
    return op(x, None if is_new_axis else reduced_axes(g, x), keepdims=g.chance(0.7))


@rule("argmax argmin log_softmax")
@rule("softmax", 2)
def over_an_axis(g, op):
    x = g.pick(SOME_AXES, may_be_free=True)
    return op(x, g.choose(None, g.axis(x), g.axis(x)))


@rule("sort argsort", 0.6)
def sort(g, op):
    x = g.pick(SOME_AXES)
    return op(g.untied(x), g.choose(None, g.axis(x), g.axis(x)), g.chance())


@rule("hardmax")
def hardmax(g, op):
    return op(g.pick(SOME_AXES, may_be_free=True))


@rule("cumsum", 2)
def cumsum(g, op):
    x = g.pick(SOME_AXES, may_be_free=True)
    over_batch = len(x.dynamic_axes) == 1 and not g.depth and g.chance(0.2)
    return op(x, BATCH if over_batch else g.axis(x), g.chance(), g.chance())


@rule("top_k")
def top_k(g, op):
    x = g.pick(SOME_AXES)
    axis = g.axis(x)
    return op(x, g.between(1, max(x.shape[axis], 1)), axis)


# ---- Products


def width(g, x):
    """A length for a new axis that keeps a product with `x` small."""
    return min(g.length(), max(3, 20 * g.max_size // max(size(x), 1)))


@rule("times", 6)
def times(g, op):
    if g.chance(0.15) and not g.depth:
        x = g.labels(g.between(2, 40), g.choose(*g.levels[1:] or [(BATCH,)]), is_sparse=True)
        return op(x, g.shaped((*x.shape, g.length()), ()))
    x = g.pick(range(1, 4))
    columns = (width(g, x), 2)[: g.choose(1, 1, 2)]
    shape = (*x.shape[g.between(0, len(x.shape) - 1) :], *columns)
    return op(x, g.beside(x, shape) if g.chance(0.3) else g.shaped(shape, ()), len(columns))


@rule("times_transpose", 2)
def times_transpose(g, op):
    x = g.pick(range(1, 3))
    return op(x, g.beside(x, (width(g, x), x.shape[-1])))


@rule("matmul", 4)
def matmul(g, op):
    x = g.pick(range(1, 5))
    stack = [g.choose(n, n, 1) for n in x.shape[g.between(0, 1) : -2]]
    return op(x, g.beside(x, g.choose((*stack, x.shape[-1], width(g, x)), x.shape[-1:])))


@rule("einsum")
def einsum(g, op):
    x = g.pick(range(2, 5))
    y, z = g.beside(x, (x.shape[-1], 3)), g.beside(x, (x.shape[-2],))
    return op("...ij,jk,i->" + g.choose("...ki", "k...", "...ijk"), x, y, z)


@rule("solve cholesky", 0.5)
def linear_system(g, op):
    n = g.between(1, 5)
    x = g.fit(g.pick(), (*g.choose((), (2,)), n, n))
    a = C.tanh(x) + (n + 1) * np.eye(n)  # far from singular
    return op(a, g.chance()) if op is C.cholesky else op(a, g.beside(x, g.choose((n,), (n, 2))))


@rule("fft ifft rfft irfft", 0.25)
def fourier(g, op):
    # Whether an infinity gives infinity or NaN depends on how a transform is split.
    x = C.tanh(g.pick(range(1, 4), may_be_free=True))
    signal = x if op is C.rfft else C.stack([x, x * x], -1)
    points = g.between(1, 70) if op is C.irfft or g.chance() else None
    return op(signal, points, g.axis(x), g.choose(None, "ortho", "forward"))


@rule("rotary_embedding", 0.5)
def rotary_embedding(g, op):
    x = g.fit(g.pick(), (g.between(1, 5), 8))
    positions = g.beside(x, x.shape[:1]) if g.chance() else None
    return op(x, positions, g.between(1, 2), 100, g.chance(), g.choose(None, 2))


# ---- Indexing


def few(g):
    return tuple(g.choose(1, 2, 3, 9) for _ in range(g.between(0, 2)))


@rule("gather", 4)
def gather(g, op):
    x = g.pick(range(1, 4))
    axis = g.axis(x)
    axes = g.axes_within(x) if x.dynamic_axes or g.depth else g.choose(*g.levels)
    return op(x, g.indices(few(g), axes, x.shape[axis]), axis)


@rule("gather_elements")
def gather_elements(g, op):
    x = g.pick(SOME_AXES)
    axis, shape = g.axis(x), [g.between(min(n, 1), n) for n in x.shape]
    shape[axis] = g.between(1, 5)
    return op(x, g.indices(tuple(shape), g.axes_within(x), x.shape[axis]), axis)


@rule("gather_nd")
def gather_nd(g, op):
    x = g.pick(range(1, 4))
    count = g.between(1, len(x.shape))
    return op(x, g.indices((*few(g), count), g.axes_within(x), min(x.shape[:count])))


@rule("scatter scatter_add", 1.5)
@rule("scatter_max", 0.7)
def scatter(g, op):
    x, shape = g.pick(range(1, 4)), few(g)
    axis = g.between(0, len(x.shape) - 1)
    updates = g.beside(x, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]))
    updates = g.untied(updates) if op is C.scatter_max else updates
    return op(x, g.indices(shape, g.axes_within(x), x.shape[axis]), updates, axis)


@rule("one_hot")
def one_hot(g, op):
    x, classes = g.pick(), g.between(1, 9)
    rows = op(
        g.indices(few(g), g.axes_within(x), classes + 1), classes, g.chance(), g.choose(0, -1)
    )
    return C.times(rows, g.shaped((rows.shape[-1], 3), ())) if g.chance() else rows


@rule("eye_like", 0.3)
def eye_like(g, op):
    return op(g.pick([2], levels=[0]), g.chance())


@rule("compute", 2)
def compute(g, op):
    x, boundary = g.pick([2]), g.choose("zero", "clamp", "wrap", "reflect")
    a, b, c = g.between(-2, 2), g.between(-2, 2), g.between(-3, 3)
    return op(g.shape(2), lambda i, j: x[a * i + c, j + b * i] * x[j, i - 1] + j, boundary)


@rule("sum_over")
def sum_over(g, op):
    x, count, boundary = g.pick([1]), g.between(1, 5), g.choose("zero", "clamp", "wrap")
    w, stride = g.beside(x, (count,)), g.between(-1, 2)
    return C.compute(x.shape, lambda i: op(count, lambda k: x[stride * i + k] * w[k]), boundary)


@rule("shape_of", 0.7)
def shape_of(g, op):
    x, boundary = g.pick([2], may_be_free=True), g.choose("zero", "clamp", "wrap", "reflect")
    shift = g.between(-2, 2)
    return C.compute(op(x), lambda i, j: x[i + shift, j] * x[j, i] + i, boundary)
