"""Values, shapes and gradients of the tensor operations."""

import numpy as np


def f32(values):
    return np.array(values, dtype=np.float32)


def draw(rng, *shape):
    return f32(rng.standard_normal(shape))


def batch(values, grad=True):
    """An operand whose first axis is the batch axis."""
    return {"data": f32(values), "batch": True, "grad": grad}


def fixed(values, grad=True):
    """An operand without a batch axis."""
    return {"data": f32(values), "batch": False, "grad": grad}


def probe(C, rng, build, *operands):
    """Apply `build` to new inputs. Report the result and the gradient of a weighted sum of it."""
    inputs = []
    for operand in operands:
        shape, grad = operand["data"].shape, operand["grad"]
        if operand["batch"]:
            inputs.append(C.input_variable(shape[1:], needs_gradient=grad))
        else:
            inputs.append(C.input_variable(shape, needs_gradient=grad, dynamic_axes=[]))
    feed = {x: operand["data"] for x, operand in zip(inputs, operands)}
    y = build(*inputs)
    report = {"shape": y.shape, "value": y.eval(feed)}
    wrt = [x for x in inputs if x.needs_gradient]
    if wrt:
        grads = (y * C.constant(f32(rng.uniform(0.5, 1.5, y.shape)))).grad(feed, wrt)
        report["grads"] = [grads[x] for x in wrt] if len(wrt) > 1 else [grads]
    return report


def raises(action):
    try:
        action()
    except (ValueError, RuntimeError, IndexError):
        return True
    return False


def add_cases(make, table):
    for name, row in table.items():
        globals()["case_" + name] = make(name, row)


# ---- Elementwise, one operand: name -> range of the test values


def unary(name, span):
    return lambda C, rng: probe(C, rng, getattr(C, name), batch(rng.uniform(*span, size=(2, 3))))


add_cases(
    unary,
    {
        "acos": (-0.9, 0.9),
        "asin": (-0.9, 0.9),
        "asinh": (-3, 3),
        "atan": (-3, 3),
        "atanh": (-0.9, 0.9),
        "cos": (-3, 3),
        "cosh": (-2, 2),
        "exp": (-2, 2),
        "log": (0.1, 4),
        "negate": (-2, 2),
        "reciprocal": (0.3, 3),
        "sigmoid": (-4, 4),
        "sin": (-3, 3),
        "sinh": (-2, 2),
        "softsign": (-3, 3),
        "sqrt": (0.1, 4),
        "square": (-2, 2),
        "tanh": (-2, 2),
    },
)

AROUND_ZERO = [[-2, -0.5, 0, 0.5, 2]]


def case_tan(C, rng):
    # Values only: CNTK's gradient of tan is wrong.
    return probe(C, rng, C.tan, batch(rng.uniform(-1, 1, (2, 3)), grad=False))


def case_relu_and_abs_at_zero(C, rng):
    return [probe(C, rng, op, batch(AROUND_ZERO)) for op in (C.relu, C.abs, abs)]


def case_leaky_family_at_zero(C, rng):
    # Unlike relu, these take the slope of the positive side at 0.
    ops = [
        C.leaky_relu,
        lambda x: C.leaky_relu(x, 0.3),
        C.elu,
        lambda x: C.elu(x, 0.5),
        C.selu,
        lambda x: C.selu(x, scale=2.0, alpha=0.5),
    ]
    return [probe(C, rng, op, batch(AROUND_ZERO)) for op in ops]


def case_param_relu(C, rng):
    return probe(C, rng, C.param_relu, fixed(rng.rand(5)), batch(AROUND_ZERO * 2))


def case_hard_sigmoid_corners(C, rng):
    # Unlike clip, the gradient is 0 on the corners.
    return probe(C, rng, lambda x: C.hard_sigmoid(x, 0.5, 0.5), batch([[-2, -1, 0, 0.5, 1, 2]]))


def case_softplus(C, rng):
    ops = [C.softplus, lambda x: C.softplus(x, steepness=3)]
    return [probe(C, rng, op, batch([[-200, -1, 0, 0.5, 200]])) for op in ops]


def case_saturation(C, rng):
    return [probe(C, rng, op, batch([[-200, -20, 20, 200]])) for op in (C.sigmoid, C.tanh)]


def case_rounding(C, rng):
    # round sends halves up, not to the even neighbour.
    x = batch([[-2.5, -1.5, -1.2, -0.5, 0, 0.5, 1.5, 2.5, 2.7]])
    return [probe(C, rng, op, x) for op in (C.round, C.floor, C.ceil)]


def case_guarded_domains(C, rng):
    # No inf or nan: log stops at -85.1, sqrt of a negative is 0, and dividing by 0 gives 0.
    x = batch([[-1, 0, 4]], grad=False)
    return [probe(C, rng, op, x) for op in (C.log, C.sqrt, C.reciprocal, lambda v: 3 / v)]


def case_straight_through(C, rng):
    return probe(C, rng, C.straight_through_impl, batch([[-2, -1, -0.3, 0, 0.3, 1, 2]]))


def case_like_constructors(C, rng):
    ops = [C.zeros_like, C.ones_like]
    eye = probe(C, rng, lambda x: C.eye_like(x, sparse_output=False), fixed(draw(rng, 2, 3), False))
    return [probe(C, rng, op, batch(draw(rng, 2, 2, 3))) for op in ops] + [eye]


# ---- Elementwise, several operands


def binary(name, span):
    def case(C, rng):
        left, right = rng.uniform(*span, size=(2, 2, 1)), rng.uniform(*span, size=3)
        return probe(C, rng, getattr(C, name), batch(left), fixed(right))

    return case


add_cases(
    binary,
    {
        "plus": (-2, 2),
        "minus": (-2, 2),
        "element_times": (-2, 2),
        "element_divide": (0.5, 2),
        "pow": (0.5, 2),
        "log_add_exp": (-3, 3),
        "element_max": (-2, 2),
        "element_min": (-2, 2),
    },
)


def case_many_operands(C, rng):
    ops = [C.plus, C.element_times, C.element_max, C.element_min, C.log_add_exp, C.sum, C.mean]
    return [probe(C, rng, op, *[batch(draw(rng, 2, 2)) for _ in range(3)]) for op in ops]


def case_element_min_max_ties(C, rng):
    # On a tie the whole gradient goes to the last operand.
    a, b, c = batch([[1, 2, 3]]), batch([[3, 2, 1]]), batch([[1, 2, 3]])
    ops = [C.element_min, C.element_max]
    return [probe(C, rng, op, *operands) for op in ops for operands in ([a, b], [a, b, c])]


def case_clip_on_the_bounds(C, rng):
    # The gradient passes on both bounds.
    return probe(C, rng, lambda x: C.clip(x, -0.5, 2), batch([[-2, -0.5, 0, 2, 3]]))


def case_clip_tensor_bounds(C, rng):
    low, high = fixed([-1, 0, 0.2], False), batch([[0.5], [0.3]], False)
    return [
        probe(C, rng, C.clip, batch(draw(rng, 2, 3)), low, high),
        probe(C, rng, lambda x: C.clip(x, -np.inf, 0.1), batch(draw(rng, 2, 3))),
        probe(C, rng, lambda x: C.clip(x, 0, np.inf), batch(draw(rng, 2, 3))),
    ]


def case_pow_negative_and_zero_base(C, rng):
    # The exponent's gradient is 0 wherever the base is not positive.
    return probe(C, rng, C.pow, batch([[-2, -2, 0, 0, 2]]), batch([[2, 3, 0, 2, -1]]))


def case_python_operators(C, rng):
    def build(a, b):
        return (1 - a) * (b + 2) / 4 - 3 / (2 + a * a) + 0.5 * -b + np.float32(2) * a

    return probe(C, rng, build, batch(draw(rng, 2, 3)), batch(draw(rng, 2, 3)))


def case_arrays_and_lists_as_operands(C, rng):
    row = draw(rng, 3)
    ops = [
        lambda x: x * row,
        lambda x: C.minus(row, x),
        lambda x: x + [1, 2, 3],
        lambda x: x / row.astype(np.float64),
    ]
    return [probe(C, rng, op, batch(draw(rng, 2, 3))) for op in ops]


def case_graph_without_inputs(C, rng):
    graphs = [
        C.clip(draw(rng, 5), -0.3, 0.4),
        C.plus([1, 2], [[3], [4]]),
        C.exp(1),
        C.times(draw(rng, 2, 3), draw(rng, 3, 2)),
        C.reduce_sum(draw(rng, 2, 2)),
    ]
    return [graph.eval() for graph in graphs]


def case_broadcast_between_ranks(C, rng):
    # Static axes line up from the right. The batch axis never takes part.
    pairs = [
        (batch(draw(rng, 2, 3)), batch(draw(rng, 2, 2, 3))),
        (batch(draw(rng, 2)), batch(draw(rng, 2, 2))),
        (batch(draw(rng, 2, 3)), fixed(draw(rng, 2, 3))),
        (fixed(draw(rng, 2, 1, 2)), batch(draw(rng, 2, 3, 1))),
        (fixed(draw(rng)), batch(draw(rng, 3, 1))),
        (fixed(draw(rng, 1, 1, 2)), fixed(draw(rng, 2, 1))),
    ]
    return [probe(C, rng, C.element_times, *pair) for pair in pairs]


def case_shape_errors_come_at_build_time(C, rng):
    x = C.input_variable((2, 3))
    mistakes = [
        lambda: x + C.input_variable(2),
        lambda: C.times(x, C.parameter((4, 2))),
        lambda: C.reshape(x, (4,)),
        lambda: C.reduce_sum(x, axis=2),
        lambda: x[5],
        lambda: C.splice(x, C.input_variable((3, 3)), axis=1),
    ]
    return [raises(mistake) for mistake in mistakes]


def case_comparisons(C, rng):
    names = ["less", "less_equal", "equal", "not_equal", "greater", "greater_equal"]
    operands = batch([[1, 2, 3], [2, 2, 0]]), fixed([2])
    return {name: probe(C, rng, getattr(C, name), *operands) for name in names}


def case_logical(C, rng):
    a, b = batch([[0, 0, 1, 1]]), batch([[0, 1, 0, 1]])
    pairs = [probe(C, rng, op, a, b) for op in (C.element_and, C.element_or, C.element_xor)]
    return pairs + [probe(C, rng, C.element_not, a)]


def case_element_select(C, rng):
    # Any flag other than 0 is true, negative ones included.
    flag = batch([[0, 1, -2], [0.5, 0, 0]])
    return [
        probe(C, rng, C.element_select, flag, batch(draw(rng, 2, 3)), fixed(draw(rng, 3))),
        probe(C, rng, lambda f: C.element_select(f, 1, -1), flag),
    ]


# ---- Softmax


def case_softmax_vector(C, rng):
    x = batch([[0.5, -1, 2], [1000, 1001, 999]])
    return [probe(C, rng, C.softmax, x), probe(C, rng, C.log_softmax, batch(draw(rng, 2, 3)))]


def case_softmax_default_axis(C, rng):
    # With a batch axis softmax covers the whole sample; log_softmax only the last axis.
    x = draw(rng, 2, 2, 3)
    return [
        probe(C, rng, C.softmax, batch(x)),
        probe(C, rng, C.softmax, fixed(x[0])),
        probe(C, rng, C.log_softmax, batch(x)),
    ]


def case_softmax_given_axis(C, rng):
    x = batch(draw(rng, 2, 2, 3))
    return [
        probe(C, rng, lambda v: op(v, axis=axis), x)
        for op in (C.softmax, C.log_softmax)
        for axis in (0, -1)
    ]


def case_hardmax(C, rng):
    # The first of equal maxima wins.
    return [
        probe(C, rng, C.hardmax, batch([[1, 3, 3], [2, 0, 1]])),
        probe(C, rng, C.hardmax, batch(draw(rng, 2, 2, 3))),
    ]


# ---- Reductions


def reduction(name, span):
    def case(C, rng):
        op, x = getattr(C, name), batch(rng.uniform(*span, size=(2, 2, 3)))
        # keepdims defaults to True, yet without an axis the result has shape ().
        options = {
            "default": {},
            "first": {"axis": 0},
            "both": {"axis": [0, 1]},
            "dropped": {"axis": -1, "keepdims": False},
        }
        return {key: probe(C, rng, lambda v: op(v, **kw), x) for key, kw in options.items()}

    return case


add_cases(
    reduction,
    {
        "reduce_sum": (-2, 2),
        "reduce_mean": (-2, 2),
        "reduce_max": (-2, 2),
        "reduce_min": (-2, 2),
        "reduce_prod": (0.5, 2),
        "reduce_log_sum_exp": (-3, 3),
        "reduce_l1": (-2, 2),
        "reduce_l2": (-2, 2),
        "reduce_sum_square": (-2, 2),
    },
)


def special_axis(name, make_axis):
    def case(C, rng):
        x = batch(draw(rng, 3, 2, 2))
        ops = ["reduce_sum", "reduce_mean", "reduce_max", "reduce_log_sum_exp"]
        return {op: probe(C, rng, lambda v: getattr(C, op)(v, axis=make_axis(C)), x) for op in ops}

    return case


add_cases(
    special_axis,
    {
        "reduce_over_all_axes": lambda C: C.Axis.all_axes(),
        "reduce_over_all_static_axes": lambda C: C.Axis.all_static_axes(),
        "reduce_over_batch_axis": lambda C: C.Axis.default_batch_axis(),
        "reduce_over_batch_and_static_axis": lambda C: [0, C.Axis.default_batch_axis()],
    },
)


def case_reduce_without_batch_axis(C, rng):
    ops = [
        C.reduce_l2,
        C.reduce_mean,
        lambda v: C.reduce_sum(v, 0),
        lambda v: C.reduce_max(v, (0, 2), keepdims=False),
    ]
    return [probe(C, rng, op, fixed(draw(rng, 2, 3, 2))) for op in ops]


def case_reduce_ties(C, rng):
    # Every tied element receives the full gradient.
    x = batch([[1, 3, 3, 1], [2, 2, 2, 2]])
    return [probe(C, rng, op, x) for op in (C.reduce_max, C.reduce_min)]


def case_standardise_over_batch(C, rng):
    def build(x):
        centred = x - C.reduce_mean(x, axis=C.Axis.default_batch_axis())
        spread = C.reduce_mean(C.square(centred), axis=C.Axis.default_batch_axis())
        return C.tanh(centred / C.sqrt(spread + 0.1))

    return probe(C, rng, build, batch(draw(rng, 4, 2)))


def case_argmax_argmin(C, rng):
    # Indices are floats, the axis is kept, the first tie wins; no axis means the flat index.
    x = batch([[[1, 5, 5], [0, 0, 7]], [[2, 1, 1], [2, 3, -1]]], grad=False)
    return [
        probe(C, rng, lambda v: op(v, axis=axis), x)
        for op in (C.argmax, C.argmin)
        for axis in (None, 0, -1)
    ]


def case_top_k(C, rng):
    x = batch(draw(rng, 2, 3, 4))
    return [
        probe(C, rng, lambda v: C.alias(C.top_k(v, 2, axis=axis).outputs[which]), x)
        for axis in (-1, 0)
        for which in (0, 1)
    ]


# ---- Shapes and indexing: name -> (shape of a sample, operations on it)


def rearrange(name, row):
    shape, make_ops = row
    return lambda C, rng: [probe(C, rng, op, batch(draw(rng, 2, *shape))) for op in make_ops(C)]


add_cases(
    rearrange,
    {
        # An integer index keeps its axis, with length 1.
        "index_integer": (
            (2, 3),
            lambda C: [lambda x: x[1], lambda x: x[:, -1], lambda x: x[0, 2]],
        ),
        "index_range": (
            (3, 3),
            lambda C: [lambda x: x[1:], lambda x: x[:-1, -2:], lambda x: x[0:3:2]],
        ),
        "index_ellipsis": (
            (2, 2, 2),
            lambda C: [lambda x: x[..., 0], lambda x: x[:, :-1, ...], lambda x: x[0, ..., 1]],
        ),
        "index_list": ((2, 3), lambda C: [lambda x: x[:, [2, 0, 2]], lambda x: x[[1]]]),
        # An end of 0 means "to the end". A negative stride reverses the range [begin, end).
        "slice": (
            (2, 4),
            lambda C: [
                lambda x: C.slice(x, 1, 1, 3),
                lambda x: C.slice(x, -1, -3, 0),
                lambda x: C.slice(x, [0, 1], [1, 0], [2, -1]),
                lambda x: C.slice(x, 1, 0, 4, 3),
                lambda x: C.slice(x, 1, 1, 4, -1),
                lambda x: C.slice(x, 1, 0, 4, -2),
            ],
        ),
        "reshape": (
            (2, 3),
            lambda C: [
                lambda x: C.reshape(x, (3, 2)),
                lambda x: C.reshape(x, [-1]),
                lambda x: C.reshape(x, 6),
                lambda x: C.reshape(x, (1, C.InferredDimension, 2)),
            ],
        ),
        "reshape_some_axes": (
            (2, 1, 4),
            lambda C: [
                lambda x: C.reshape(x, (-1,), 1, 3),
                lambda x: C.reshape(x, (2, 2), begin_axis=2),
                lambda x: C.reshape(x, (2,), end_axis=-1),
                lambda x: C.reshape(x, (1,), 0, 0),
            ],
        ),
        # A non-negative axis puts the new axis AFTER that one. Negative axes work as in NumPy.
        "expand_dims": (
            (2, 3),
            lambda C: [
                lambda x: C.expand_dims(x, 0),
                lambda x: C.expand_dims(x, 1),
                lambda x: C.expand_dims(x, -1),
                lambda x: C.expand_dims(x, -2),
                lambda x: C.expand_dims(x, -1 - len(x.shape)),
            ],
        ),
        "squeeze": (
            (1, 2, 1),
            lambda C: [
                C.squeeze,
                lambda x: C.squeeze(x, 0),
                lambda x: C.squeeze(x, [0, 2]),
                lambda x: C.squeeze(x[:, 0]),
            ],
        ),
        # flatten always returns a matrix.
        "flatten": (
            (2, 1, 3),
            lambda C: [C.flatten, lambda x: C.flatten(x, 1), lambda x: C.flatten(x, 2)],
        ),
        "transpose_and_swapaxes": (
            (2, 3, 2),
            lambda C: [
                lambda x: C.transpose(x, (1, 2, 0)),
                C.swapaxes,
                lambda x: C.swapaxes(x, 0, -1),
            ],
        ),
        "pad": (
            (2, 3),
            lambda C: [
                lambda x: C.pad(x, [(1, 0), (0, 1)], constant_value=7),
                lambda x: C.pad(x, [(0, 0), (2, 1)], mode=C.ops.REFLECT_PAD),
                lambda x: C.pad(x, [(1, 0), (1, 2)], mode=C.ops.SYMMETRIC_PAD),
            ],
        ),
        "depth_to_space": ((8, 1, 2), lambda C: [lambda x: C.depth_to_space(x, 2)]),
        "space_to_depth": ((2, 2, 4), lambda C: [lambda x: C.space_to_depth(x, 2)]),
        "normalisers": (
            (2, 1, 3),
            lambda C: [
                C.mean_variance_normalization,
                lambda x: C.mean_variance_normalization(x, use_stats_across_channels=True),
                lambda x: C.mean_variance_normalization(x, do_variance_scaling=False),
                lambda x: C.image_scaler(x, 2.0, [1.0, -1.0]),
            ],
        ),
    },
)


def case_per_dim_mean_variance_normalize(C, rng):
    mean, scale = C.constant(draw(rng, 3)), C.constant(f32(rng.rand(3)))
    return probe(
        C, rng, lambda x: C.per_dim_mean_variance_normalize(x, mean, scale), batch(draw(rng, 2, 3))
    )


def case_splice(C, rng):
    # The default is the last axis. An axis further left than any operand has stacks them.
    a, b = batch(draw(rng, 2, 2, 2)), batch(draw(rng, 2, 2, 2))
    ops = [
        C.splice,
        lambda u, v: C.splice(u, v, u, axis=0),
        lambda u, v: C.splice(u, v, axis=-3),
        lambda u, v: C.splice(u, v, axis=C.Axis.new_leading_axis()),
    ]
    return [probe(C, rng, op, a, b) for op in ops]


def case_splice_broadcasts(C, rng):
    return [
        probe(C, rng, C.splice, batch(draw(rng, 2, 2, 2)), fixed(draw(rng, 1))),
        probe(C, rng, C.splice, batch(draw(rng, 3)), batch(draw(rng, 3))),
    ]


def gather(C, **options):
    """C.gather followed by a reshape that changes nothing; CNTK's backward pass needs it."""

    def build(table, index):
        rows = C.gather(table, index, **options)
        return C.reshape(rows, rows.shape)

    return build


def case_gather_rows(C, rng):
    table = fixed(draw(rng, 4, 2))
    indices = [
        fixed([3, 0, 3], False),
        fixed([[1, 1], [0, 2]], False),
        batch([[2], [2]], False),
        batch([1, 3, 1], False),
    ]
    return [probe(C, rng, gather(C), table, index) for index in indices]


def case_gather_truncates_indices(C, rng):
    index = [0.4, 0.6, 1.5, 2.99]
    return [
        probe(C, rng, C.gather, fixed([10, 20, 30], False), fixed(index, False)),
        probe(C, rng, gather(C), fixed([[10], [20], [30]]), fixed(index)),
    ]


def case_gather_along_axis(C, rng):
    table, index = fixed(draw(rng, 2, 3, 2)), fixed([1, 0, 1], False)
    return [probe(C, rng, gather(C, axis=axis), table, index) for axis in (1, -1)]


def case_one_hot(C, rng):
    # An index out of range gives a row of zeros.
    index = batch([[2, 0], [1.7, 3]], grad=False)
    return [probe(C, rng, lambda i: C.one_hot(i, 3, axis=axis), index) for axis in (-1, 0)]


def case_batch_axis_to_static_and_back(C, rng):
    x = C.input_variable(2)
    unpacked, data = C.unpack_batch(x), draw(rng, 3, 2)
    return [
        unpacked.shape,
        unpacked.eval({x: data}),
        probe(C, rng, C.to_batch, fixed(data)),
        probe(C, rng, lambda v: C.to_batch(C.exp(C.unpack_batch(v))), batch(data)),
    ]


def case_reconcile_dynamic_axes(C, rng):
    return probe(
        C, rng, C.reconcile_dynamic_axes, fixed(draw(rng, 2)), batch(draw(rng, 3, 1), grad=False)
    )


# ---- Products


def case_times_matrices(C, rng):
    pairs = [
        (batch(draw(rng, 2, 3)), fixed(draw(rng, 3, 2))),
        (fixed(draw(rng, 2, 3)), fixed(draw(rng, 3, 2))),
        (batch(draw(rng, 2, 2, 3)), fixed(draw(rng, 3, 2))),
        (fixed(draw(rng, 2, 3)), batch(draw(rng, 2, 3, 1))),
        (batch(draw(rng, 2, 2, 3)), batch(draw(rng, 2, 3, 2))),
    ]
    return [probe(C, rng, C.times, *pair) for pair in pairs]


def case_times_contracts_all_but_the_output_axes(C, rng):
    x = batch(draw(rng, 2, 2, 3))
    return [
        probe(C, rng, C.times, x, fixed(draw(rng, 2, 3, 2))),
        probe(C, rng, lambda a, b: C.times(a, b, output_rank=2), x, fixed(draw(rng, 3, 2, 2))),
    ]


def case_times_with_a_vector_on_the_right(C, rng):
    # Nothing is left to contract, so this is an outer product, with @ too.
    a, b = fixed(draw(rng, 3)), fixed(draw(rng, 3))
    return [probe(C, rng, C.times, a, b), probe(C, rng, lambda u, v: u @ v, a, b)]


def case_times_transpose(C, rng):
    pairs = [
        (batch(draw(rng, 2, 3)), fixed(draw(rng, 4, 3))),
        (fixed(draw(rng, 2, 3)), fixed(draw(rng, 2, 3))),
        (batch(draw(rng, 2, 3)), batch(draw(rng, 2, 3))),
    ]
    return [probe(C, rng, C.times_transpose, *pair) for pair in pairs]


# ---- Unknown dimensions and precision


def case_inferred_dimension(C, rng):
    x, report = C.input_variable((2, 3)), []
    for rank_to_map in (-1, 0, 1):
        weight = C.parameter((C.InferredDimension, 4), init=0.5)
        before = weight.shape
        y = C.times(x, weight, infer_input_rank_to_map=rank_to_map)
        report.append([before, weight.shape, y.shape, y.eval({x: draw(rng, 1, 2, 3)})])
    bias = C.parameter((C.InferredDimension,), init=2)
    return report + [(x + bias).shape, bias.value]


def case_free_dimension(C, rng):
    x = C.input_variable((C.FreeDimension, 2), needs_gradient=True)
    hidden = C.tanh(C.times(x, C.constant(draw(rng, 2, 3))))
    y = C.reduce_mean(hidden, axis=0)
    report = [x.shape, hidden.shape, y.shape, C.reshape(x, (-1,)).shape]
    for rows in (3, 1, 2):
        feed = {x: draw(rng, 2, rows, 2)}
        report += [y.eval(feed), y.grad(feed)]
    return report


def case_float64(C, rng):
    x = C.input_variable(3, dtype=np.float64, needs_gradient=True)
    slope = (C.exp(x + 1e-8) - C.exp(x)) * 1e8  # would be 0 in single precision
    y = C.reduce_sum(C.times(C.sin(x), rng.randn(3, 2)) * draw(rng, 2))
    feed = {x: rng.randn(2, 3)}
    return [slope.eval(feed), y.eval(feed), y.grad(feed)]


def case_cast(C, rng):
    single, double = C.input_variable(2), C.input_variable(2, dtype=np.float64)
    return [
        raises(lambda: single + double),
        probe(C, rng, lambda x: C.square(C.cast(x, np.float64)), batch(draw(rng, 2, 2))),
        C.cast(double, np.float32).eval({double: rng.randn(1, 2)}),
    ]
