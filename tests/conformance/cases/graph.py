"""Variables and Functions: building, inspecting, editing and running a graph."""

import numpy as np


def draw(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def names(items):
    return [item.name for item in items]


def inputs(C, letters, **options):
    return [C.input_variable(2, name=letter, **options) for letter in letters]


def weight(C, rng, name, *shape):
    return C.parameter(init=draw(rng, *shape), name=name)


def raises(action):
    try:
        action()
    except (ValueError, RuntimeError, TypeError):
        return True
    return False


def two_layers(C, rng):
    x = C.input_variable(2, name="x")
    hidden = C.tanh(C.times(x, weight(C, rng, "w1", 2, 3)) + weight(C, rng, "b1", 3), name="hidden")
    return x, C.plus(C.times(hidden, weight(C, rng, "w2", 3, 2)), weight(C, rng, "b2", 2), name="z")


# ---- Order of the leaves


def case_arguments_follow_the_expression(C, rng):
    # Depth first and left to right, whatever the order of creation.
    a, b, c, d = inputs(C, "abcd")
    shared = c * b
    graphs = [b + a, d + c * a, (c - a) / (d + b), a * shared + d * shared, C.combine([d * b, a])]
    return [names(graph.arguments) for graph in graphs]


def case_arguments_of_each_op(C, rng):
    a, b, c = inputs(C, "abc")
    m = C.input_variable((2, 2), name="m")
    graphs = [
        C.times(b, m),
        C.times_transpose(b, m),
        C.element_min(c, a),
        C.clip(b, c, a),
        C.element_select(c, a, b),
        C.splice(b, c, a),
        C.pow(b, a),
        C.squared_error(b, a),
        C.cross_entropy_with_softmax(b, a),
        C.classification_error(b, a),
        C.binary_cross_entropy(b, a),
        C.cosine_distance(b, a),
        C.stop_gradient(c) + a,
        C.param_relu(a, b),
    ]  # param_relu alone lists its second operand first
    return [names(graph.arguments) for graph in graphs]


def case_parameters_visit_right_operand_of_times_first(C, rng):
    _, z = two_layers(C, rng)
    p, q = weight(C, rng, "p", 2, 2), weight(C, rng, "q", 2, 2)
    others = [p * q, q - p, C.times(p, q), C.times_transpose(p, q), C.gather(p, q)]
    return [names(z.parameters), names(z.inputs)] + [names(f.parameters) for f in others]


def case_parameters_of_dense_stack(C, rng):
    # The last layer comes first.
    x = C.input_variable(2, name="x")
    z = C.layers.Dense(4, init=0)(C.layers.Dense(3, activation=C.relu, init=0)(x))
    return [[(p.name, p.shape) for p in z.parameters], names(z.inputs)]


def case_constants(C, rng):
    (x,) = inputs(C, "x")
    k = C.constant(draw(rng, 2, 2), name="k")
    y = C.times(x * 2, k) + 3
    return [[c.value for c in y.constants], names(y.inputs), names(y.parameters)]


# ---- Variables


def case_variable_properties(C, rng):
    x = C.input_variable((2, 3), name="x")
    variables = [
        x,
        C.input_variable(3, dynamic_axes=[], needs_gradient=True),
        C.parameter((3,)),
        C.constant(1.0),
        C.relu(x, name="r").output,
        (x * C.parameter(3)).output,
    ]
    keys = [
        "name",
        "shape",
        "is_input",
        "is_parameter",
        "is_constant",
        "is_output",
        "is_placeholder",
        "is_sparse",
        "needs_gradient",
    ]
    return [
        dict({key: getattr(v, key) for key in keys}, axes=names(v.dynamic_axes)) for v in variables
    ]


def case_function_properties(C, rng):
    a, b = inputs(C, "ab")
    y = C.relu(C.plus(a, b, name="total"), name="out")
    root = y.root_function
    return [
        y.name,
        y.output.name,
        y.shape,
        np.dtype(y.dtype).name,
        names(y.dynamic_axes),
        y.is_composite,
        root.is_primitive,
        root.op_name,
        names(root.inputs),
        root.inputs[0].owner.op_name,
        len(y.outputs),
        y.arguments[0] == a,
        a.uid != b.uid,
    ]


def case_op_names(C, rng):
    (x,) = inputs(C, "x")
    graphs = [
        x + 1,
        x - 1,
        x * 2,
        -x,
        C.times(x, C.parameter((2, 2))),
        C.tanh(x),
        C.exp(x),
        C.log(x),
        C.softmax(x),
        C.reshape(x, (1, 2)),
        x[0],
        C.splice(x, x),
        C.clip(x, 0, 1),
    ]
    return [graph.root_function.op_name for graph in graphs]


def case_creating_parameters_and_constants(C, rng):
    table = np.arange(6).reshape(2, 3)
    made = [
        C.parameter(2),
        C.Parameter(shape=(3), init=0),
        C.parameter((2, 2), init=1.5),
        C.parameter(init=draw(rng, 2, 1)),
        C.constant(2),
        C.constant(2, (2, 2)),
        C.constant([1, 2]),
        C.Constant(table, table.shape),
        C.Constant(0.5, shape=(2,)),
    ]
    return [item.value for item in made]


def case_dtype_of_parameters_and_constants(C, rng):
    # The lower-case functions keep an array's precision; the classes convert it to the default.
    double = rng.randn(2)
    made = [
        C.constant(double),
        C.Constant(double),
        C.parameter(init=double),
        C.Parameter(init=double),
        C.parameter(2, dtype=np.float64),
    ]
    return [item.value for item in made]


def case_default_options_dtype(C, rng):
    with C.default_options(dtype=np.float64):
        x, p, k = C.input_variable(2), C.Parameter(2, init=1), C.Constant(3)
        y = C.clip(x * p * k, -1, 1)
    return [y.eval({x: rng.randn(2, 2)}), p.value, np.dtype(C.input_variable(2).dtype).name]


def case_set_value(C, rng):
    (x,) = inputs(C, "x")
    p, k = weight(C, rng, "p", 2), C.constant(draw(rng, 2))
    y, feed = x * p + k, {x: draw(rng, 1, 2)}
    report = [y.eval(feed)]
    copy = p.value
    copy[0] = 100
    report.append(y.eval(feed))
    p.value = rng.randn(2)
    k.value = draw(rng, 2)
    return report + [y.eval(feed), p.value, raises(lambda: setattr(p, "value", draw(rng, 3)))]


def case_initializer_spread(C, rng):
    # Ratios to the stated standard deviation, rounded so that any random stream agrees.
    report = {}
    for shape, fan_in, fan_out in [((200, 300), 200, 300), ((20, 50, 60), 1000, 60)]:
        glorot, he = (2 / (fan_in + fan_out)) ** 0.5, (2 / fan_in) ** 0.5
        table = {
            "glorot_uniform": (C.glorot_uniform(), glorot),
            "he_normal": (C.he_normal(), he),
            "glorot_normal": (C.glorot_normal(), glorot),
            "he_uniform": (C.he_uniform(), he),
            "scaled": (C.glorot_uniform(scale=3), 3 * glorot),
            "xavier": (C.xavier(), fan_in**-0.5),
            "uniform": (C.uniform(0.5), 0.289),
            "normal": (C.normal(0.5), 0.5),
            "truncated": (C.truncated_normal(0.5), 0.44),
        }
        for name, (init, std) in table.items():
            ratio = C.parameter(shape, init=init).value / std
            spread, limit = float(ratio.std()), min(float(abs(ratio).max()), 3.0)
            report["%s_rank%d" % (name, len(shape))] = [round(spread, 1), round(limit, 1)]
    return report


def case_initializer_seed(C, rng):
    def same(first, second):
        values = [C.parameter((3, 3), init=C.glorot_uniform(seed=s)).value for s in (first, second)]
        return bool((values[0] == values[1]).all())

    return [same(1, 1), same(1, 2), same(None, None)]


# ---- Names


def case_find_by_name(C, rng):
    x, z = two_layers(C, rng)
    feed = {x: draw(rng, 2, 2)}
    return [
        z.find_by_name("w1").value,
        z.b2.value,
        z.find_by_name("x").is_input,
        C.combine([z.find_by_name("hidden")]).eval(feed),
        z.hidden.shape,
        z.find_by_name("absent") is None,
        hasattr(z, "absent"),
    ]


def case_repeated_names(C, rng):
    (x,) = inputs(C, "x")
    y = C.exp(C.plus(x, 1, name="step"), name="step")
    return [
        [f.op_name for f in y.find_all_with_name("step")],
        y.find_all_with_name("absent"),
        raises(lambda: y.find_by_name("step")),
    ]


def case_alias_and_late_naming(C, rng):
    (x,) = inputs(C, "x", needs_gradient=True)
    square = x * x
    square.name = "square"
    y, feed = C.alias(square, name="out"), {x: draw(rng, 2, 2)}
    return [square.name, y.name, y.eval(feed), y.grad(feed)]


def case_combine(C, rng):
    x, z = two_layers(C, rng)
    both = C.combine([z, z.hidden, x])
    values = both.eval({x: draw(rng, 2, 2)})
    return [
        names(both.outputs),
        {v.name: value for v, value in values.items()},
        names(C.combine(z, z.hidden).outputs),
        both[1].shape,
        raises(lambda: both.output),
    ]


# ---- Evaluation


def case_eval_data_forms(C, rng):
    (x,) = inputs(C, "x")
    y, data = x * 2, draw(rng, 3, 2)
    # A lone sample gains a batch axis. Data is converted to the variable's dtype.
    forms = [
        data,
        data.tolist(),
        list(data),
        data[0],
        data.astype(np.float64),
        np.arange(4).reshape(2, 2),
        data[::-1],
        data.reshape(3, 1, 2),
    ]
    return [y.eval({x: form}) for form in forms]


def case_eval_argument_forms(C, rng):
    x, unused = inputs(C, "xu")
    y, data = x + 1, draw(rng, 2, 2)
    return [y.eval(data), y.eval({"x": data}), y(data), y.eval({x: data, unused: data})]


def case_eval_scalar_and_static_inputs(C, rng):
    scalar, one = C.input_variable(()), C.input_variable(1)
    static = C.input_variable((3, 1), dynamic_axes=[])
    return [
        (scalar + 1).eval({scalar: draw(rng, 3)}),
        (one + 1).eval({one: draw(rng, 3, 1)}),
        (static + 1).eval({static: rng.randn(3, 1)}),
        (one + static).eval({one: draw(rng, 2, 1), static: draw(rng, 3, 1)}),
    ]


def case_eval_chosen_outputs(C, rng):
    x, z = two_layers(C, rng)
    feed, hidden = {x: draw(rng, 2, 2)}, z.hidden.output
    values = z.eval(feed, outputs=[hidden, z.output])
    return [z.eval(feed, outputs=[hidden]), values[hidden], values[z.output]]


def case_eval_mistakes(C, rng):
    a, b = inputs(C, "ab")
    y, good = a + b, draw(rng, 3, 2)
    # A batch of one is not broadcast against a larger batch.
    feeds = [
        {a: good},
        {a: good, b: draw(rng, 3, 3)},
        {a: good, b: good[:1]},
        {a: good, "c": good},
        good,
    ]
    return [raises(lambda: y.eval(feed)) for feed in feeds] + [y.eval({a: good, b: good})]


def case_results_are_not_overwritten(C, rng):
    x, z = two_layers(C, rng)
    return [z.eval({x: draw(rng, size, 2)}) for size in (2, 2, 1, 3)]


# ---- Gradients


def case_grad_return_forms(C, rng):
    # One variable gives a bare array, several a dict. Without wrt, parameters are left out.
    a, b = inputs(C, "ab", needs_gradient=True)
    p = weight(C, rng, "p", 2)
    y, feed = C.sin(a * p) * b, {a: draw(rng, 3, 2), b: draw(rng, 3, 2)}
    default = {v.name: g for v, g in y.grad(feed).items()}
    gradient, value = y.grad(feed, wrt=[p], outputs=[y.output])
    return [default, y.grad(feed, wrt=[a]), gradient, value]


def case_grad_sums_over_batch_and_elements(C, rng):
    x, z = two_layers(C, rng)
    return {p.name: g for p, g in z.grad({x: draw(rng, 4, 2)}, wrt=z.parameters).items()}


def case_grad_root(C, rng):
    x, z = two_layers(C, rng)
    feed, roots = {x: draw(rng, 3, 2)}, [z.output, z.hidden.output]
    return [C.combine(roots).grad(feed, wrt=[z.w1], grad_root=root) for root in roots]


def case_grad_mistakes(C, rng):
    x, z = two_layers(C, rng)
    feed = {x: draw(rng, 1, 2)}
    choices = [None, [x], [C.parameter(2)]]
    return [raises(lambda: z.grad(feed, wrt=wrt)) for wrt in choices]


def case_forward_backward(C, rng):
    x, z = two_layers(C, rng)
    state, values = z.forward({x: draw(rng, 3, 2)}, [z.output], keep_for_backward={z.output})
    grads = z.backward(state, {z.output: draw(rng, 3, 2)}, set(z.parameters))
    no_state, again = z.forward({x: draw(rng, 1, 2)})
    return [values[z.output], {p.name: g for p, g in grads.items()}, no_state, again[z.output]]


def case_stop_gradient(C, rng):
    (x,) = inputs(C, "x", needs_gradient=True)
    p = weight(C, rng, "p", 2)
    y, feed = C.stop_gradient(x * p) * x, {x: draw(rng, 2, 2)}
    grads = y.grad(feed, wrt=[x, p])
    return [y.eval(feed), grads[x], grads[p], names(y.parameters)]


def case_assign(C, rng):
    # The write happens after the pass, so every read within it sees the old value.
    p, q = weight(C, rng, "p", 2), weight(C, rng, "q", 2)
    step = C.assign(p, p + 1) * 10 + p
    report = [step.eval(), p.value, step.eval(), p.value]
    C.combine([C.assign(p, q * 2), C.assign(q, p * 3)]).eval()
    return report + [p.value, q.value]


def case_assign_running_mean(C, rng):
    (x,) = inputs(C, "x")
    mean = C.constant(0, (2,))
    step = C.assign(mean, 0.9 * mean + 0.1 * C.reduce_mean(x, axis=C.Axis.default_batch_axis()))
    return [step.eval({x: draw(rng, 3, 2)}) for _ in range(3)] + [mean.value]


def case_user_function(C, rng):
    class Cube(C.ops.functions.UserFunction):
        def __init__(self, operand):
            super().__init__([operand], name="cube")

        def infer_outputs(self):
            x = self.inputs[0]
            return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

        def forward(self, argument, device=None, outputs_to_retain=None):
            return argument, argument**3

        def backward(self, state, root_gradients):
            return 3 * state**2 * root_gradients

    (x,) = inputs(C, "x")
    p = weight(C, rng, "p", 2)
    y, feed = C.sin(C.user_function(Cube(x * p))), {x: draw(rng, 3, 2)}
    return [y.shape, y.eval(feed), y.grad(feed, wrt=[p])]


def case_user_function_with_two_inputs(C, rng):
    class Product(C.ops.functions.UserFunction):
        def __init__(self, left, right):
            super().__init__([left, right])

        def infer_outputs(self):
            x = self.inputs[0]
            return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

        def forward(self, arguments, device=None, outputs_to_retain=None):
            return arguments, arguments[0] * arguments[1]

        def backward(self, state, root_gradients, variables):
            for variable, other in zip(self.inputs, state[::-1]):
                if variable in variables:
                    variables[variable] = root_gradients * other

    a, b = inputs(C, "ab", needs_gradient=True)
    y, feed = C.user_function(Product(a, b)) * 2, {a: draw(rng, 2, 2), b: draw(rng, 2, 2)}
    return [y.eval(feed), {v.name: g for v, g in y.grad(feed).items()}]


# ---- Placeholders, cloning and composition


def case_placeholders(C, rng):
    # replace_placeholders changes the Function in place.
    u, v = C.placeholder(name="u"), C.placeholder(name="v")
    y = C.exp(v) - u
    before = [names(y.placeholders), names(y.arguments), y.shape]
    a, b = inputs(C, "ab")
    y.replace_placeholders({u: a, v: b * 2})
    feed = {a: draw(rng, 2, 2), b: draw(rng, 2, 2)}
    return [before, names(y.placeholders), names(y.arguments), y.shape, y.eval(feed)]


def case_placeholder_settles_inferred_shape(C, rng):
    w = C.parameter((C.InferredDimension, 3), init=0.5)
    (x,) = inputs(C, "x")
    y = C.times(C.placeholder(), w).replace_placeholder(x)
    return [w.shape, y.eval({x: draw(rng, 1, 2)})]


def case_clone_methods(C, rng):
    # A clone gets new input variables unless they are substituted.
    x, z = two_layers(C, rng)
    data, report = draw(rng, 2, 2), {}
    clones = {method: z.clone(method) for method in ("share", "clone", "freeze")}
    z.b2.value = z.b2.value + 10
    for method, f in clones.items():
        report[method] = [
            f.eval({f.arguments[0]: data}),
            names(f.parameters),
            names(f.constants),
            names(f.arguments),
            f.arguments[0] == x,
            f.name,
        ]
    return report


def case_clone_with_substitutions(C, rng):
    x, z = two_layers(C, rng)
    features, data = C.input_variable(3, name="features"), draw(rng, 2, 2)
    head = z.clone(C.CloneMethod.share, {z.hidden.output: features})
    swapped = z.clone(C.CloneMethod.clone, {x: x, z.b2: C.constant(5, (2,))})
    return [
        names(head.arguments),
        names(head.parameters),
        head.eval(draw(rng, 1, 3)),
        names(swapped.parameters),
        swapped.eval({x: data}),
        z.eval({x: data}),
    ]


def case_frozen_features_under_new_head(C, rng):
    x, z = two_layers(C, rng)
    body = C.combine([z.hidden]).clone(C.CloneMethod.freeze, {x: C.placeholder()})
    (new,) = inputs(C, "n", needs_gradient=True)
    y, feed = C.times(body(new * 2), weight(C, rng, "head", 3, 1)), {new: draw(rng, 2, 2)}
    return [names(y.parameters), y.eval(feed), y.grad(feed), y.grad(feed, wrt=y.parameters)]


def case_calling_a_graph(C, rng):
    # With variables a call builds a graph that shares parameters; with data it evaluates.
    a, b, c = inputs(C, "abc")
    f = a * weight(C, rng, "p", 2) - b
    g, first, second = f(c, a), draw(rng, 2, 2), draw(rng, 2, 2)
    return [
        names(g.arguments),
        g.parameters[0] == f.parameters[0],
        g.eval({c: first, a: second}),
        f(first, second),
        f(b=first, a=second),
        raises(lambda: f(a)),
    ]


def case_function_decorator(C, rng):
    # The Python signature decides the order of the arguments, even after a call.
    @C.Function
    def difference(x, y):
        return y - 2 * x

    a, b = inputs(C, "ab")
    feed = {a: draw(rng, 2, 2), b: draw(rng, 2, 2)}
    calls = [difference(a, b), difference(y=a, x=b), difference(difference(a, b), a)]
    return [names(difference.arguments)] + [[names(f.arguments), f.eval(feed)] for f in calls]


def case_function_with_signature_and_two_results(C, rng):
    @C.Function
    def polar(radius, angle):
        return radius * C.cos(angle), radius * C.sin(angle)

    polar.update_signature(1, 2)
    # Called on data, it returns a tuple where eval returns a dict.
    return [[v.shape for v in polar.arguments], polar(draw(rng, 3, 1), draw(rng, 3, 2))]


def case_composition_operators(C, rng):
    w = weight(C, rng, "w", 2, 3)
    linear, squash = C.Function(lambda v: C.times(v, w)), C.tanh(C.placeholder())
    (x,) = inputs(C, "x")
    graphs = [(linear >> squash >> C.exp)(x), (squash << linear)(x), (x + 1) >> linear]
    data = draw(rng, 2, 2)
    return [graph.eval({x: data}) for graph in graphs]


def case_as_block(C, rng):
    # The mapping's order is the order of the arguments. Names inside are hidden by default.
    a, b = inputs(C, "ab")
    u, v, p = C.placeholder(), C.placeholder(), weight(C, rng, "p", 2)
    body = C.tanh(u * p, name="inner") - v
    y = C.as_block(body, [(v, b), (u, a)], "Gate", "gate")
    feed = {a: draw(rng, 2, 2), b: draw(rng, 2, 2)}
    return [
        y.name,
        y.root_function.op_name,
        y.root_function.is_block,
        names(y.arguments),
        names(y.parameters),
        y.eval(feed),
        y.grad(feed, wrt=[p]),
        y.find_by_name("inner") is None,
        y.find_by_name("inner", depth=-1).name,
    ]


def case_block_function_decorator(C, rng):
    @C.BlockFunction("Swish", "swish")
    def swish(v):
        return v * C.sigmoid(v)

    (x,) = inputs(C, "x", needs_gradient=True)
    y, feed = swish(swish(x)), {x: draw(rng, 2, 2)}
    return [y.name, y.root_function.op_name, y.eval(feed), y.grad(feed)]
