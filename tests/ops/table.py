"""Every op and notable option, beside its meaning in NumPy.

`function, feed = case.build(dtype)` gives a row's graph and data, and `case.expected(feed)` its
value. A row's name is the op's, then after a hyphen what is special about it.
"""

import numpy as np
from scipy import special

import graphkit as C
from tests.ops.case import Case, Operand

BATCH, NEW = C.Axis.default_batch_axis(), C.Axis.new_leading_axis()
SCALAR, VECTOR, MATRIX, CUBE = (), (3,), (2, 3), (2, 3, 4)
POSITIVE, WITHIN_ONE = Operand(MATRIX, 0.5, 3), Operand(MATRIX, -0.9, 0.9)
WITH_BATCH, WITHOUT_BATCH = (True,), (False,)


def shared(*shape):
    return Operand(shape, is_shared=True)


def integers(shape, low, high, is_shared=False):
    return Operand(shape, low, high, is_integer=True, is_shared=is_shared)


def row(
    name, formula, *operands, batched=(True, False), whole_batch=False, slope_of=None, **options
):
    """The row for a plain call of the op that `name` starts with."""

    def op(*variables):
        return getattr(C, name.split("-")[0])(*variables, **options)

    return Case(
        name, op, formula, *operands, batched=batched, whole_batch=whole_batch, slope_of=slope_of
    )


FLAGS = [integers(MATRIX, -1, 2), integers(VECTOR, -1, 2)]

ARITHMETIC = [
    row("plus", np.add, MATRIX, MATRIX),
    row("plus-broadcast", np.add, (2, 1), VECTOR),
    row("plus-shared", np.add, VECTOR, shared(3, 3)),
    row("plus-scalars", np.add, SCALAR, shared()),
    row("plus-three", lambda x, y, z: x + y + z, MATRIX, VECTOR, SCALAR),
    row("minus", np.subtract, VECTOR, MATRIX),
    row("element_times", np.multiply, MATRIX, shared(3)),
    row("element_divide", np.divide, VECTOR, POSITIVE),
    row("remainder", np.remainder, MATRIX, Operand(VECTOR, 0.5, 3)),
    row("floor_divide", np.floor_divide, MATRIX, Operand(VECTOR, -3, -0.5)),
    row("element_max", np.maximum, MATRIX, VECTOR),
    row("element_min", np.minimum, MATRIX, VECTOR),
    row("maximum", lambda x: np.maximum(x, 0.25), MATRIX, right=0.25),
    row("minimum", lambda x: np.minimum(x, 0.25), MATRIX, right=0.25),
    row("log_add_exp", np.logaddexp, MATRIX, VECTOR),
    row("pow", np.power, POSITIVE, VECTOR),
    row("pow-negative_base", lambda x: x**3, MATRIX, exponent=3),
    row("clip", lambda x: np.clip(x, -1, 0.5), MATRIX, min_value=-1, max_value=0.5),
    row("clip-variable_bounds", np.clip, MATRIX, Operand(VECTOR, -1, 0), Operand(SCALAR, 0, 1)),
    row("sum", lambda x, y, z: x + y + z, MATRIX, VECTOR, shared(2, 1)),
    row("mean", lambda x, y, z: (x + y + z) / 3, MATRIX, VECTOR, shared(2, 1)),
    Case("mean-list", lambda x, y: C.mean([x, y]), lambda x, y: (x + y) / 2, VECTOR, VECTOR),
    Case("operators", lambda x: abs(-x) / 2 - 3 * x + 1, lambda x: abs(x) / 2 - 3 * x + 1, MATRIX),
    Case("operators-power", lambda x: x**3 + 2**x, lambda x: x**3 + 2**x, MATRIX),
    Case("operators-root", lambda x: (x * x + 1) ** -0.5, lambda x: 1 / np.hypot(x, 1), MATRIX),
]

FUNCTIONS = [
    row("negate", np.negative, MATRIX),
    row("abs", np.abs, MATRIX),
    row("square", np.square, MATRIX),
    row("reciprocal", np.reciprocal, POSITIVE),
    row("sqrt", np.sqrt, POSITIVE),
    row("rsqrt", lambda x: x**-0.5, POSITIVE),
    row("erf", special.erf, MATRIX),
    row("exp", np.exp, MATRIX),
    row("log", np.log, POSITIVE),
    row("expm1", np.expm1, MATRIX),
    row("log1p", np.log1p, WITHIN_ONE),
    row("lgamma", special.gammaln, Operand(MATRIX, -3, 14)),
    row("atan2", np.arctan2, MATRIX, VECTOR),
    row("floor", np.floor, MATRIX),
    row("ceil", np.ceil, MATRIX),
    row("round", np.rint, MATRIX),
    row("sin", np.sin, MATRIX),
    row("cos", np.cos, MATRIX),
    row("tan", np.tan, WITHIN_ONE),
    row("asin", np.arcsin, WITHIN_ONE),
    row("acos", np.arccos, WITHIN_ONE),
    row("atan", np.arctan, MATRIX),
    row("sinh", np.sinh, MATRIX),
    row("cosh", np.cosh, MATRIX),
    row("asinh", np.arcsinh, MATRIX),
    row("atanh", np.arctanh, WITHIN_ONE),
]

LOGIC = [
    row("less", np.less, *FLAGS),
    row("less_equal", np.less_equal, *FLAGS),
    row("greater", np.greater, *FLAGS),
    row("greater-mask", np.greater, MATRIX, VECTOR),
    row("greater_equal", np.greater_equal, *FLAGS),
    row("equal", np.equal, *FLAGS),
    row("not_equal", np.not_equal, *FLAGS),
    row("element_and", lambda x, y: np.minimum(x, y) == 1, *FLAGS),
    row("element_or", lambda x, y: np.maximum(x, y) == 1, *FLAGS),
    row("bitwise_and", lambda x, y: (x == 1) & (y == 1), *FLAGS),
    row("bitwise_or", lambda x, y: (x == 1) | (y == 1), *FLAGS),
    row("bitwise_xor", lambda x, y: (x == 1) != (y == 1), *FLAGS),
    row("bitwise_not", lambda x: x != 1, FLAGS[0]),
    row("element_xor", lambda x, y: (x == 1) != (y == 1), *FLAGS),
    row("element_not", lambda x: x != 1, FLAGS[0]),
    row("element_select", np.where, FLAGS[0], VECTOR, shared(2, 1)),
]


def leaky(x, slope):
    return np.maximum(x, 0) + slope * np.minimum(x, 0)


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def gelu_by_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = [
    row("relu", lambda x: leaky(x, 0), MATRIX),
    row("leaky_relu", lambda x: leaky(x, 0.01), MATRIX),
    row("leaky_relu-steep", lambda x: leaky(x, 2), MATRIX, alpha=2),
    row("param_relu", lambda alpha, x: leaky(x, alpha), shared(3), MATRIX),
    row("elu", elu, MATRIX),
    row("elu-alpha", lambda x: elu(x, 0.3), MATRIX, alpha=0.3),
    row("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), MATRIX),
    row("selu-options", lambda x: 2 * elu(x, 3), MATRIX, scale=2, alpha=3),
    row("gelu", lambda x: x * special.ndtr(x), MATRIX),
    row("gelu-tanh", gelu_by_tanh, MATRIX, approximate="tanh"),
    row("sigmoid", special.expit, MATRIX),
    row("hard_sigmoid", lambda x: np.clip(x / 2 + 0.4, 0, 1), MATRIX, alpha=0.5, beta=0.4),
    row("tanh", np.tanh, MATRIX),
    row("softplus", lambda x: np.log(1 + np.exp(x)), MATRIX),
    row("softplus-steepness", lambda x: np.log(1 + np.exp(3 * x)) / 3, MATRIX, steepness=3),
    row("softsign", lambda x: x / (1 + abs(x)), MATRIX),
    row("softsign-steepness", lambda x: x / (0.5 + abs(x)), MATRIX, steepness=2),
    row("straight_through_impl", np.sign, MATRIX, slope_of=lambda x: np.clip(x, -1, 1)),
]

SOFTMAXES = [
    row("softmax", special.softmax, VECTOR),
    row("softmax-whole_sample", special.softmax, MATRIX, batched=WITH_BATCH),
    row("softmax-last_axis", lambda x: special.softmax(x, -1), MATRIX, batched=WITHOUT_BATCH),
    row("softmax-axis", lambda x: special.softmax(x, 1), CUBE, axis=1),
    row("softmax-batch", lambda x: special.softmax(x, 0), VECTOR, axis=BATCH, whole_batch=True),
    row("log_softmax", lambda x: special.log_softmax(x, -1), MATRIX),
    row("log_softmax-axis", lambda x: special.log_softmax(x, 0), MATRIX, axis=0),
    row("hardmax", lambda x: x == x.max(), VECTOR),
    row("hardmax-whole_sample", lambda x: x == x.max(), MATRIX, batched=WITH_BATCH),
    row("hardmax-last_axis", lambda x: np.eye(3)[x.argmax(1)], MATRIX, batched=WITHOUT_BATCH),
]

FOLDS = {
    "reduce_sum": np.sum,
    "reduce_mean": np.mean,
    "reduce_prod": np.prod,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "reduce_log_sum_exp": special.logsumexp,
    "reduce_l1": lambda x, **options: np.sum(abs(x), **options),
    "reduce_l2": np.linalg.norm,
    "reduce_sum_square": lambda x, **options: np.sum(x**2, **options),
    "argmax": np.argmax,
    "argmin": np.argmin,
}

REDUCTIONS = [
    *[row(name, fold, MATRIX) for name, fold in FOLDS.items()],
    *[
        row(f"{name}-axis", lambda x, fold=fold: fold(x, axis=1, keepdims=True), CUBE, axis=-2)
        for name, fold in FOLDS.items()
    ],
    row("reduce_sum-scalar", np.sum, SCALAR),
    row("reduce_sum-axes", lambda x: x.sum((0, 2), keepdims=True), CUBE, axis=[C.Axis(0), -1]),
    row("reduce_max-keepdims", lambda x: x.max(0), MATRIX, axis=0, keepdims=False),
    row("reduce_min-static_axes", np.min, MATRIX, axis=C.Axis.all_static_axes()),
    row("reduce_mean-all_axes", np.mean, MATRIX, axis=C.Axis.all_axes(), whole_batch=True),
    row("reduce_mean-batch", lambda x: x.mean(0), MATRIX, axis=BATCH, whole_batch=True),
    row(
        "reduce_sum-mixed", lambda x: x.sum((0, 1))[None], MATRIX, axis=[BATCH, 0], whole_batch=True
    ),
    row("argmax-batch", lambda x: x.argmax(0), MATRIX, axis=BATCH, whole_batch=True),
]

PRODUCTS = [
    row("times", np.matmul, VECTOR, shared(3, 4)),
    row("times-rows", np.matmul, CUBE, shared(4, 2)),
    row("times-shared_left", np.matmul, shared(2, 3), (3, 4)),
    row("times-per_sample", np.matmul, MATRIX, (3, 4)),
    row("times-outer", np.outer, (2,), VECTOR),
    row("times-two_axes", lambda x, w: np.einsum("ij,ijk", x, w), MATRIX, shared(*CUBE)),
    row("times-output_rank", lambda x, w: np.einsum("i,ijk", x, w), (2,), CUBE, output_rank=2),
    Case("operators-matmul", lambda x, w: x @ w, np.matmul, MATRIX, shared(3, 2)),
    row("times_transpose", lambda x, w: x @ w.T, MATRIX, shared(4, 3)),
    row("times_transpose-vectors", lambda x, y: [x @ y], VECTOR, VECTOR),
    row("matmul", np.matmul, CUBE, (2, 4, 2)),
    row("matmul-broadcast", np.matmul, (2, 1, 2, 3), shared(3, 3, 2)),
    row("matmul-shared_matrix", np.matmul, CUBE, shared(4, 2)),
    row("matmul-shared_left", np.matmul, shared(2, 3), CUBE),
    row("matmul-row", np.matmul, VECTOR, CUBE),
    row("matmul-column", np.matmul, CUBE, (4,)),
    row("matmul-vectors", np.matmul, VECTOR, VECTOR),
]


def attention(query, key, value, mask=1, heads=1):
    parts = [np.stack(np.split(x, heads, -1)) for x in (query, key, value)]
    scores = parts[0] @ parts[1].mT / np.sqrt(query.shape[-1] / heads)
    weights = np.exp(scores) * mask
    return np.concatenate(
        weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ parts[2], -1
    )


def attention_row(name, formula, *operands, **options):
    return row(f"scaled_dot_product_attention-{name}", formula, *operands, **options)


ATTENTION = [
    attention_row("plain", attention, (2, 4), (3, 4), (3, 2)),
    attention_row("heads", lambda *x: attention(*x, heads=2), (2, 4), (3, 4), (3, 2), num_heads=2),
    attention_row("stack", attention, (2, 2, 3), shared(4, 3), (2, 4, 2)),
    attention_row("one_query", lambda q, *x: attention(q[None], *x)[0], VECTOR, MATRIX, (2, 2)),
    attention_row("mask", attention, (4, 3), MATRIX, MATRIX, integers((4, 2), 0, 2)),
    attention_row(
        "causal", lambda *x: attention(*x, np.tri(2, 3, 1)), (2, 2), (3, 2), (3, 2), causal=True
    ),
]


def depth_to_space(x):
    image = np.zeros((2, 4, 6))
    for k, (down, right) in enumerate(np.ndindex(2, 2)):
        image[:, down::2, right::2] = x[2 * k : 2 * k + 2]
    return image


def space_to_depth(x):
    return np.concatenate([x[:, down::2, right::2] for down, right in np.ndindex(2, 2)])


MARGINS = [(1, 0), (2, 1)]

SHAPES = [
    row("reshape", lambda x: x.reshape(4, 6), CUBE, shape=(4, -1)),
    row("reshape-range", lambda x: x.reshape(6, 4), CUBE, shape=6, begin_axis=0, end_axis=-1),
    row("reshape-to_end", lambda x: x.reshape(2, 12), CUBE, shape=12, begin_axis=1, end_axis=NEW),
    row("reshape-to_scalar", np.squeeze, (1, 1), shape=()),
    row("flatten", lambda x: x.reshape(1, 24), CUBE),
    row("flatten-axis", lambda x: x.reshape(6, 4), CUBE, axis=2),
    row("flatten-negative", lambda x: x.reshape(1, 6), MATRIX, axis=-3),
    row("expand_dims", lambda x: x[:, None], MATRIX, axis=0),
    row("expand_dims-negative", lambda x: x[None], MATRIX, axis=-3),
    row("squeeze", np.squeeze, (1, 3, 1)),
    row("squeeze-axes", lambda x: x[..., 0], (1, 3, 1), axes=[-1]),
    row("transpose", lambda x: np.einsum("ijk->kij", x), CUBE, perm=(2, 0, 1)),
    row("swapaxes", np.transpose, MATRIX),
    row("swapaxes-axes", np.transpose, CUBE, axis1=-1, axis2=0),
    row("swapaxes-new_axis", lambda x: x[:, None], VECTOR, axis1=0, axis2=-2),
    row("splice-alone", np.copy, VECTOR, axis=NEW),
    row("splice", lambda x, y: np.hstack([x, y]), MATRIX, (2, 1)),
    row("splice-broadcast", lambda x, y: np.vstack([x, y.repeat(3)]), MATRIX, shared(), axis=0),
    row("splice-stack", lambda *x: np.stack(x), VECTOR, VECTOR, axis=NEW),
    row("splice-scalars", lambda *x: np.stack(x), SCALAR, SCALAR, shared()),
    row("tile", lambda x: np.tile(x, (2, 3)), MATRIX, reps=(2, 3)),
    row("tile-last_axis", lambda x: np.tile(x, 2), MATRIX, reps=2),
    row("tile-new_axis", lambda x: np.tile(x, (2, 1)), VECTOR, reps=[2, 1]),
    row("flip", np.flip, MATRIX),
    row("flip-axes", lambda x: x[::-1, :, ::-1], CUBE, axis=[0, -1]),
    row("pad", lambda x: np.pad(x, MARGINS), MATRIX, pattern=MARGINS),
    row(
        "pad-value", lambda x: np.pad(x - 5, MARGINS) + 5, MATRIX, pattern=MARGINS, constant_value=5
    ),
    row("pad-reflect", lambda x: np.pad(x, MARGINS, "reflect"), MATRIX, pattern=MARGINS, mode=1),
    row(
        "pad-symmetric", lambda x: np.pad(x, MARGINS, "symmetric"), MATRIX, pattern=MARGINS, mode=2
    ),
    row("depth_to_space", depth_to_space, (8, 2, 3), block_size=2),
    row("space_to_depth", space_to_depth, (2, 4, 6), block_size=2),
    row("unpack_batch", np.copy, MATRIX, whole_batch=True),
    row("to_batch", np.copy, MATRIX, batched=WITHOUT_BATCH),
    row("reconcile_dynamic_axes", lambda x, like: x, shared(3), MATRIX),
]


def subscript(name, key, numpy_key=None):
    numpy_key = key if numpy_key is None else numpy_key
    return Case(f"subscript-{name}", lambda x: x[key], lambda x: x[numpy_key], (4, 5))


SLICES = [
    row("slice", lambda x: x[:, 1:3], CUBE, axis=1, begin_index=1, end_index=3),
    row("slice-to_end", lambda x: x[..., -3:], CUBE, axis=-1, begin_index=-3, end_index=0),
    row(
        "slice-axes",
        lambda x: x[1:, :, :3],
        CUBE,
        axis=[0, 2],
        begin_index=[1, 0],
        end_index=[2, 3],
    ),
    row("slice-stride", lambda x: x[1:6:2], (7,), axis=0, begin_index=1, end_index=6, strides=2),
    row(
        "slice-backwards", lambda x: x[4:0:-2], (7,), axis=0, begin_index=1, end_index=5, strides=-2
    ),
    subscript("integer", np.s_[-1], np.s_[3:]),
    subscript("ranges", np.s_[1:3, -2:]),
    subscript("ellipsis", np.s_[..., 1], np.s_[:, 1:2]),
    subscript("list", np.s_[:, [4, 0, -1]]),
    subscript("strides", np.s_[::-1, ::2]),
    subscript("two_lists", np.s_[[3, 0, 1], [1, 2]], np.ix_([3, 0, 1], [1, 2])),
    subscript("ascending_bounds_backwards", np.s_[:, 1:-1:-2], np.s_[:, [3, 1]]),
    subscript("new_axis", np.s_[:, None]),
]


def take(table, indices, axis=0):
    return np.take(table, indices.astype(int), axis)


def one_hot(indices):
    return np.eye(4)[indices.astype(int)]


INDEXING = [
    row("gather", take, shared(4, 3), integers((2, 3), 0, 4)),
    row("gather-scalar", take, shared(4, 3), integers(SCALAR, 0, 4)),
    row("gather-vector", take, shared(4), integers((6,), 0, 4)),
    row("gather-negative", take, shared(4, 3), integers((5,), -4, 4)),
    row("gather-axis", lambda x, i: take(x, i, 1), shared(*CUBE), integers((2, 2), 0, 3), axis=1),
    row("gather-per_sample", take, (4, 3), integers((5,), 0, 4)),
    row(
        "gather-shared_indices",
        lambda x, i: take(x, i, 1),
        MATRIX,
        integers((4,), 0, 3, True),
        axis=-1,
    ),
    row("one_hot", one_hot, integers(MATRIX, 0, 4), num_classes=4),
    row("one_hot-axis", lambda x: one_hot(x).T, integers(VECTOR, 0, 4), num_classes=4, axis=0),
    row("eye_like", lambda x: np.eye(2, 3), MATRIX, batched=WITHOUT_BATCH, sparse_output=False),
    row("eye_like-batch", lambda x: np.eye(*x.shape), (4,), whole_batch=True, sparse_output=False),
    Case("top_k", lambda x: C.top_k(x, 2)[0], lambda x: -np.sort(-x)[..., :2], CUBE),
    Case(
        "top_k-positions", lambda x: C.top_k(x, 2, 1)[1], lambda x: np.argsort(-x, 1)[:, :2], CUBE
    ),
]


def elements(table, indices, axis=0):
    place = list(np.indices(indices.shape))
    place[axis] = indices.astype(int)
    return table[*place]


def tuples(table, indices):
    return table[*np.moveaxis(indices.astype(int), -1, 0)]


def scattered(target, indices, updates, axis=0, adds=False):
    result, before = target.copy(), (slice(None),) * axis
    updates = np.broadcast_to(updates, take(target, indices, axis).shape)
    for k in np.ndindex(indices.shape):
        place = (*before, int(indices[k]))
        result[place] = updates[*before, *k] + (result[place] if adds else 0)
    return result


def scatter_rows(name, adds):
    def formula(*operands, axis=0):
        return scattered(*operands, axis, adds)

    return [
        row(name, formula, (4, 2), integers((6,), -4, 3), (6, 2)),
        row(f"{name}-shared_target", formula, shared(4), integers(MATRIX, 0, 3), VECTOR),
        row(f"{name}-scalar", formula, MATRIX, integers(SCALAR, -2, 2), shared()),
        row(
            f"{name}-axis",
            lambda *operands: formula(*operands, axis=1),
            CUBE,
            integers((2, 2), 1, 3, True),
            (2, 1, 2, 4),
            axis=-2,
        ),
    ]


def before_each(x):
    return np.cumsum(x, -1) - x


POSITIONS = [
    row("gather_elements", elements, (4, 3), integers((5, 3), -4, 4)),
    row(
        "gather_elements-axis",
        lambda x, i: elements(x, i, 2),
        shared(*CUBE),
        integers((2, 2, 5), 0, 4),
        axis=-1,
    ),
    row("gather_nd", tuples, (3, 4), integers((5, 2), -3, 3)),
    row("gather_nd-slices", tuples, shared(*CUBE), integers((2, 3, 2), -2, 2)),
    row("gather_nd-one_tuple", tuples, MATRIX, integers((2,), 0, 2, True)),
    *scatter_rows("scatter", adds=False),
    *scatter_rows("scatter_add", adds=True),
    row("cumsum", lambda x: np.cumsum(x, -1), MATRIX),
    row("cumsum-axis", lambda x: np.cumsum(x, 1), CUBE, axis=1),
    row("cumsum-exclusive", before_each, (5,), exclusive=True),
    row("cumsum-reverse", lambda x: np.cumsum(x[::-1], 0)[::-1], (5, 2), axis=0, reverse=True),
    row("cumsum-both", lambda x: before_each(x[::-1])[::-1], (5,), exclusive=True, reverse=True),
    row("cumsum-batch", lambda x: np.cumsum(x, 0), VECTOR, axis=BATCH, whole_batch=True),
    Case(
        "compute",
        lambda u: C.compute((2, 3), lambda i, j: u[i, j - 1] * u[1 - i, j] + j, "wrap"),
        lambda u: np.roll(u, 1, 1) * u[::-1] + [0, 1, 2],
        MATRIX,
    ),
    Case(
        "compute-from_data",
        lambda x, rows: C.compute((5, 3), lambda i, j: x[rows[i], j]),
        take,
        shared(4, 3),
        integers((5,), -4, 4),
    ),
    Case(
        "sum_over",
        lambda x, w: C.compute(3, lambda i: C.sum_over(3, lambda k: x[2 * i + k] * w[k, k])),
        lambda x, w: np.correlate(x, np.diag(w))[::2],
        (7,),
        shared(3, 3),
    ),
    Case("arange", lambda x: x * C.arange(3), lambda x: x * [0, 1, 2], MATRIX),
    Case(
        "arange-step",
        lambda x: x * C.arange(1, 0.2, -0.3, x.dtype),
        lambda x: x * [1, 0.7, 0.4],
        MATRIX,
    ),
    Case("linspace", lambda x: x * C.linspace(-1, 2, 3), lambda x: x * [-1, 0.5, 2], MATRIX),
    Case(
        "linspace-no_endpoint",
        lambda x: x * C.linspace(0, 1, 3, False, x.dtype),
        lambda x: x * [0, 1 / 3, 2 / 3],
        MATRIX,
    ),
]


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)


def within_groups(x, scale, bias, count):
    groups = x.reshape(count, -1)
    standard = (groups - groups.mean(1)[:, None]) / np.sqrt(groups.var(1)[:, None] + 1e-5)
    return (standard.reshape(x.shape).T * scale + bias).T


def response_normalized(x):
    near = np.array([np.sum(x[max(k - 1, 0) : k + 2] ** 2, 0) for k in range(len(x))])
    return x / (2 + 0.6 / 3 * near) ** 0.75


PER_CHANNEL = [(4, 2, 3), shared(4), shared(4)]

NORMALIZATION = [
    row("group_normalization", lambda *x: within_groups(*x, 2), *PER_CHANNEL, num_groups=2),
    row("group_normalization-each", lambda *x: within_groups(*x, 4), *PER_CHANNEL, num_groups=None),
    Case(
        "local_response_normalization",
        lambda x: C.local_response_normalization(x, 1, 2, 0.6, 0.75),
        response_normalized,
        (4, 2, 2),
    ),
    row(
        "layer_normalization",
        lambda x, scale, bias: standardized(x, -1, 1e-5) * scale + bias,
        *(CUBE, shared(4), shared(4)),
    ),
    row(
        "layer_normalization-two_axes",
        lambda x, scale, bias: standardized(x, (0, 2), 1e-5) * scale[:, None] + bias[:, None],
        *(CUBE, shared(2, 4), shared(2, 4)),
        axis=(0, -1),
    ),
    row(
        "rms_normalization",
        lambda x, scale: x / np.sqrt((x * x).mean(1, keepdims=True) + 0.1) * scale[:, None],
        *(CUBE, shared(3)),
        axis=1,
        epsilon=0.1,
    ),
    row("mean_variance_normalization", lambda x: standardized(x, (1, 2), 1e-5), CUBE),
    row(
        "mean_variance_normalization-across_channels",
        lambda x: standardized(x, None, 0.5),
        CUBE,
        epsilon=0.5,
        use_stats_across_channels=True,
    ),
    row(
        "mean_variance_normalization-mean_only",
        lambda x: x - x.mean(1)[:, None],
        MATRIX,
        do_variance_scaling=False,
    ),
    row(
        "per_dim_mean_variance_normalize", lambda x, m, s: (x - m) * s, MATRIX, shared(3), shared(3)
    ),
    row("image_scaler", lambda x: [3 * x[0] + 1, 3 * x[1] - 2], CUBE, scalar=3, biases=[1, -2]),
]


def tanh_block(x):
    inner = C.placeholder()
    return C.as_block(C.tanh(inner), [(inner, x)], "TanhBlock")


STRUCTURE = [
    row("alias", np.copy, MATRIX),
    row("stop_gradient", np.copy, MATRIX, slope_of=np.zeros_like),
    row("zeros_like", np.zeros_like, MATRIX),
    row("ones_like", np.ones_like, MATRIX),
    Case("cast", lambda x: C.cast(C.cast(x, np.float64) * 2, x.dtype), lambda x: 2 * x, MATRIX),
    Case("combine", lambda x: C.combine(C.exp(x), -x)[1], np.negative, VECTOR),
    Case("as_block", tanh_block, np.tanh, VECTOR),
    Case(
        "as_composite",
        lambda x: C.as_composite(C.exp(-x).root_function),
        lambda x: np.exp(-x),
        VECTOR,
    ),
    Case("constant", lambda x: x * C.constant([1, 2, 3]), lambda x: x * [1, 2, 3], MATRIX),
    Case("constant-zeros", lambda x: x + C.constant(shape=2), lambda x: x.repeat(2), SCALAR),
    Case("parameter", lambda x: x + C.parameter(3, 0.5, x.dtype), lambda x: x + 0.5, MATRIX),
]


def raised(x, indices, updates):
    result = x.copy()
    np.maximum.at(result.T, indices.astype(int), updates.T)
    return result


ARRANGING = [
    Case("stack", lambda *x: C.stack(x), lambda *x: np.stack(x), MATRIX, shared(2, 3)),
    Case("stack-last", lambda *x: C.stack(x, -1), lambda *x: np.stack(x, -1), VECTOR, VECTOR),
    Case(
        "subscript-numpy", lambda x: x.np[1, None, ..., ::-2], lambda x: x[1, None, :, ::-2], CUBE
    ),
    Case("shape_of", lambda x: x / C.shape_of(x)[1], lambda x: x / 3, MATRIX),
    row("sort", np.sort, CUBE),
    row("sort-descending", lambda x: -np.sort(-x, 0), MATRIX, axis=0, descending=True),
    row("argsort", lambda x: np.argsort(x, None, "stable"), integers(MATRIX, 0, 3), axis=None),
    row("scatter_max", raised, MATRIX, integers((4,), -3, 3), (2, 4), axis=1),
]


def einsum_row(name, equation, *operands):
    return Case(
        name, lambda *x: C.einsum(equation, *x), lambda *x: np.einsum(equation, *x), *operands
    )


def on_pairs(transform, **options):
    """A NumPy transform, with a last axis of length 2 in place of complex numbers."""

    def formula(x):
        y = transform(x if transform is np.fft.rfft else x @ [1, 1j], **options)
        return y if transform is np.fft.irfft else np.stack([y.real, y.imag], -1)

    return formula


DIAGONAL = 6 * np.eye(3)

ALGEBRA = [
    einsum_row("einsum", "ij,jk,lk->li", MATRIX, shared(3, 4), (2, 4)),
    einsum_row("einsum-diagonal", "...ii,...", (2, 3, 3), (1,)),
    Case(
        "solve",
        lambda a, b: C.solve(a + DIAGONAL[::-1], b),
        lambda a, b: np.linalg.solve(a + DIAGONAL[::-1], b),
        *((3, 3), VECTOR),
    ),
    Case(
        "solve-shared",
        lambda a, b: C.solve(a + DIAGONAL, b),
        lambda a, b: np.linalg.solve(a + DIAGONAL, b),
        *(shared(2, 1, 3, 3), (2, 3, 2)),
    ),
    Case(
        "cholesky",
        lambda a: C.cholesky(a + DIAGONAL),
        lambda a: np.linalg.cholesky(a + DIAGONAL),
        (3, 3),
    ),
    row("fft", on_pairs(np.fft.fft, axis=0), (3, 2, 2), axis=0),
    row("ifft", on_pairs(np.fft.ifft, n=4, norm="ortho"), (3, 2), n=4, norm="ortho"),
    row("rfft", on_pairs(np.fft.rfft, n=4), (2, 5), n=4),
    row("irfft", on_pairs(np.fft.irfft), (4, 2)),
]


def rotated(x, positions):
    turned = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * positions[:, None] * [1, 0.01])
    return np.hstack([turned.real, turned.imag])


def stretched(x):
    """Linear interpolation to twice the width."""
    return np.apply_along_axis(lambda y: np.interp(np.arange(8) / 2 - 0.25, range(4), y), -1, x)


RESAMPLING = [
    row("resize", lambda x: x.repeat(2, 1).repeat(2, 2), CUBE, scale_factor=2),
    row("resize-shrink", lambda x: x[..., [0, 1, 2]], CUBE, size=(3,)),
    row("resize-linear", stretched, CUBE, size=(3, 8), mode="bilinear"),
    row("rotary_embedding", lambda x: rotated(x, np.arange(3)), (3, 4)),
    row("rotary_embedding-positions", rotated, (3, 4), VECTOR),
]

CASES = [
    *ARRANGING,
    *ALGEBRA,
    *RESAMPLING,
    *ARITHMETIC,
    *FUNCTIONS,
    *LOGIC,
    *ACTIVATIONS,
    *SOFTMAXES,
    *REDUCTIONS,
    *PRODUCTS,
    *ATTENTION,
    *SHAPES,
    *SLICES,
    *INDEXING,
    *POSITIONS,
    *NORMALIZATION,
    *STRUCTURE,
]
