"""Derivatives as graphs, loops, branches, custom gradients and numba ops."""

from collections import namedtuple

import numpy as np
import pytest

import graphkit as C

L = C.layers
F64 = np.float64


def vector(size=3, name="x"):
    return C.input_variable(size, F64, needs_gradient=True, name=name)


def weights(*shape):
    return C.parameter(init=np.random.default_rng(1).normal(size=shape) * 0.5)


def scanned(x, checkpoint=None):
    w = weights(3, 3)

    def step(state, entry):
        position, speed = state
        speed = C.tanh(speed @ w - position * entry)
        return (position + 0.3 * speed, speed), C.reduce_sum(position * speed)

    entries = C.splice(*[x * k for k in range(7)], axis=-2)
    (position, _), ys = C.scan(step, (np.ones(3), x), entries, checkpoint=checkpoint)
    return position + C.reduce_sum(ys * np.arange(7))


def nested(x):
    def outer(total, _):
        inner, _ = C.scan(lambda y, _: (C.sin(y) + 0.2 * total, None), x, length=3)
        return total * 0.5 + inner, None

    return C.scan(outer, x, length=2)[0]


def grown(x):
    w = weights(3)
    return C.while_loop(
        lambda y: C.reduce_l2(y) < 6, lambda y: y * (1.3 + 0.1 * C.sin(y * w)), x, 200
    )


def branched(x):
    w = C.parameter(init=np.full(3, 1.5))
    first = C.reshape(x[0], ())
    return C.cond(
        first > 0, lambda y: C.sqrt(first * w) * y, lambda y: C.sqrt(-first * w) + y * y, x
    )


def convolved(x):
    image = C.reshape(C.times(x, weights(3, 50)), (2, 5, 5))
    maps = C.tanh(
        C.convolution(weights(3, 2, 3, 3), image, (1, 2, 2), auto_padding=[False, True, True])
    )
    return C.reshape(C.pooling(maps, C.AVG_POOLING, (3, 3)), 3)


def recurrent(x):
    with C.default_options(dtype=F64):
        steps = C.to_sequence(C.reshape(C.times(x, weights(3, 8)), (4, 2)))
        return L.Fold(L.LSTM(3))(steps)


def cubed(x):
    return C.custom_gradient(lambda y: y**3, lambda grad, output, y: grad * 3 * y * y)(C.sin(x))


def rotated(x):
    def forward(a, b):
        return C.sin(a) * b, a + b

    def backward(grads, outputs, a, b):
        return grads[0] * C.cos(a) * b + grads[1], grads[0] * C.sin(a) + grads[1]

    first, second = C.custom_gradient(forward, backward)(x, weights(3))
    return first * second


def backwards(x, checkpoint=None):
    def step(state, entry):
        return {"sum": C.sin(state["sum"]) + entry["x"][0] * x}, [state["sum"] * entry["x"][1]]

    final, (ys,) = C.scan(step, {"sum": x}, {"x": [x, x * x]}, checkpoint=checkpoint, reverse=True)
    return final["sum"] + C.reshape(C.reduce_sum(ys * [[1], [2], [3]], 0), 3)


def mapped(model):
    def run(x):
        return C.reshape(C.reduce_sum(C.vmap(model)(C.stack([x, 0.5 - x])) * [[1], [2]], 0), 3)

    return run


def layered(x):
    with C.default_options(dtype=F64):
        layer = L.Dense(1, activation=C.tanh, init=C.normal(1, seed=1))
    return C.scan(lambda y, _: (y + C.gradients(layer(y), y), None), x, length=2)[0]


MODELS = {
    "plain": lambda x: C.softmax(C.tanh(x @ weights(3, 3))) * x,
    "scan": scanned,
    "checkpoint": lambda x: scanned(x, checkpoint=3),
    "nested": nested,
    "while_loop": grown,
    "cond": branched,
    "convolution": convolved,
    "recurrence": recurrent,
    "custom": cubed,
    "custom-tuple": rotated,
    "reverse": backwards,
    "layer": layered,
    "vmap-scan": mapped(scanned),
    "vmap-while_loop": mapped(grown),
}
DATA = np.array([[0.7, -0.4, 1.1], [-0.9, 0.5, 0.2], [6.5, 1.0, -2.0]])
each_model = pytest.mark.parametrize("model", MODELS)


def slopes(function, data=DATA, step=1e-6):
    """By central differences, with the axis of the input last."""
    moves = np.eye(3) * step
    return np.stack(
        [(function.eval(data + h) - function.eval(data - h)) / (2 * step) for h in moves], -1
    )


@each_model
def test_every_derivative_matches_finite_differences(model, backend):
    x = vector()
    y = MODELS[model](x)
    gradient, direction = C.gradients(y, x), np.array([0.3, -1.0, 2.0])
    forward = C.jvp(y, x, direction)
    derivatives = [
        gradient,
        C.jacobian(y, x),
        forward,
        C.hessian(y, x),
        C.jvp(forward, x, direction),
    ]
    got = C.combine(derivatives).eval(DATA)
    with C.debugging.use_backend("reference"):
        first, second, along = slopes(y), slopes(gradient), slopes(forward)
    wanted = [first.sum(1), first, first @ direction, second, along @ direction]
    for derivative, want in zip(derivatives, wanted, strict=True):
        np.testing.assert_allclose(got[derivative.output], want, rtol=1e-5, atol=1e-6)


@each_model
def test_a_gradient_in_a_loss_has_a_gradient_for_the_parameters(model, backend):
    x, scale = vector(), weights(3)
    penalty = C.reduce_sum_square(C.gradients(MODELS[model](x * scale), x))
    found = penalty.grad(DATA, list(penalty.parameters), outputs=[penalty])[0]
    for parameter in penalty.parameters:
        before, totals = parameter.value, []
        move = np.random.default_rng(0).normal(size=before.shape) * 1e-6
        for sign in (1, -1):
            parameter.value = before + sign * move
            with C.debugging.use_backend("reference"):
                totals.append(penalty.eval(DATA).sum())
        parameter.value = before
        got = found[parameter] if isinstance(found, dict) else found
        np.testing.assert_allclose(
            (got * move).sum(), (totals[0] - totals[1]) / 2, rtol=1e-5, atol=1e-12
        )


@each_model
def test_they_clone_save_and_export(model, tmp_path):
    x = vector()
    y = MODELS[model](x)
    both = C.splice(y, C.gradients(y, x))
    with C.debugging.use_backend("reference"):
        wanted = both.eval(DATA)
        both.save(tmp_path / "own")
        for twin in (
            both.clone("clone"),
            C.load_model(tmp_path / "own"),
            both(vector(name="other")),
        ):
            np.testing.assert_array_equal(twin.eval(DATA), wanted)
        both.save(tmp_path / "a.onnx", format=C.ModelFormat.ONNX, verify={x: DATA})


@each_model
def test_they_can_be_traced_before_their_shapes_are_known(model):
    def both(x):
        y = MODELS[model](x)
        return C.splice(y, C.gradients(y, x))

    late, early = C.Function(both)(vector()), both(vector())
    for ours, theirs in zip(late.parameters, early.parameters, strict=True):
        ours.value = theirs.value
    with C.debugging.use_backend("reference"):
        np.testing.assert_allclose(late.eval(DATA), early.eval(DATA))


def test_equal_values_have_gradients_of_their_own(backend):
    x = vector()
    a, b = x * 2, x * 2
    for_a, for_x = C.gradients(a * b, [a, x], grad_y=[1, 0, -1])
    np.testing.assert_allclose(for_a.eval(DATA), 2 * DATA * [1, 0, -1])
    np.testing.assert_allclose(for_x.eval(DATA), 8 * DATA * [1, 0, -1])


def test_a_gradient_shares_the_dropout_mask(backend):
    x = C.input_variable(200)
    y = C.dropout(x, 0.5)
    both = C.combine(y, C.gradients(y, x))
    value, gradient = both.forward(np.ones((2, 200)), keep_for_backward=[y])[1].values()
    np.testing.assert_array_equal(value, gradient)
    assert set(np.unique(value)) == {0, 2}


def test_the_jacobian_for_a_parameter_is_per_sample(backend):
    x, w = vector(), weights(3)
    got = C.jacobian(x * w * w, w).eval(DATA)
    np.testing.assert_allclose(got, 2 * DATA[:, :, None] * np.diag(w.value))


def test_sequences_have_gradients_of_their_own_lengths(backend):
    x = C.sequence.input_variable(1)
    total = L.Fold(C.element_times, initial_state=1)(x)
    got = C.gradients(total, x).eval([[[2], [3], [4]], [[5]]])
    assert [steps.ravel().tolist() for steps in got] == [[12, 8, 6], [1]]


def test_scan_gives_what_a_python_loop_does(backend):
    x = C.input_variable((4, 2), F64)
    (total, count), (before, doubled) = C.scan(
        lambda s, v: ((s[0] + v, s[1] + 1), (s[0], 2 * v)), (np.zeros(2), 0), x
    )
    data = np.arange(16.0).reshape(2, 4, 2)
    np.testing.assert_array_equal(total.eval(data), data.sum(1))
    np.testing.assert_array_equal(before.eval(data), data.cumsum(1) - data)
    np.testing.assert_array_equal(doubled.eval(data), 2 * data)
    assert (count.dynamic_axes, count.eval({x: data})) == ((), 4)


def test_a_checkpoint_changes_no_result(backend):
    x = vector()
    np.testing.assert_allclose(scanned(x, 3).grad(DATA), scanned(x).grad(DATA), rtol=1e-12)


def test_the_number_of_steps_adds_no_kernels():
    counts = []
    for length in (10, 10_000):
        x = vector()
        with C.debugging.profile() as report:
            C.scan(lambda y, _: (C.sin(y), None), x, length=length)[0].grad(DATA)
        counts.append(len(report.listing().splitlines()))
    assert counts[0] == counts[1]


def test_each_step_draws_its_own_random_numbers(backend):
    draws = C.scan(lambda s, _: (s, C.random.uniform(2)), 0, length=9, checkpoint=2)[1].eval()
    assert len(np.unique(draws)) == 18


def test_each_sample_stops_on_its_own_and_reads_nothing_after(backend):
    start, following = C.input_variable(()), C.constant([1, 2, 3, 99])
    end, steps = C.while_loop(
        lambda s: s[0] < 4, lambda s: (C.gather(following, s[0]), s[1] + 1), (start, 0), 4
    )
    assert C.combine(end, steps).eval([0, 3, 50])[steps.output].tolist() == [4, 1, 0]
    assert end.eval([7, 50]).tolist() == [7, 50]


def test_an_unfinished_loop_raises_and_trains_nothing(backend):
    x, w = C.input_variable(()), C.parameter((), 2)
    y = C.while_loop(lambda v: v < 100, lambda v: v * w, x, max_steps=5)
    assert y.eval([4]).tolist() == [128]
    trainer = C.Trainer(y, y, C.sgd([w], 0.1))
    with pytest.raises(ValueError, match="reached max_steps=5"):
        trainer.train_minibatch([4, 3])
    assert w.value == 2


@pytest.mark.parametrize("indices", [[0, 9, 2], [9, 9], [1]])
def test_an_untaken_branch_raises_no_index_error(indices, backend):
    index, table = C.input_variable(()), C.parameter(init=[5, 6, 7])
    y = C.cond(index < 3, lambda: C.gather(table, index), lambda: -1)
    assert y.eval(indices).tolist() == [5 + k if k < 3 else -1 for k in indices]
    assert y.grad(indices, [table]).tolist() == [indices.count(k) for k in range(3)]


def test_misuse_says_what_is_wrong():
    x = vector()
    with pytest.raises(ValueError, match=r"scan \(test_diff.* changes shape from \(3,\) to \(6,\)"):
        C.scan(lambda s, _: (C.splice(s, s), None), x, length=2)
    with pytest.raises(TypeError, match=r"a pair \(state, y\)"):
        C.scan(lambda s, _: s, x, length=2)
    with pytest.raises(ValueError, match="one number for each sample"):
        C.while_loop(lambda s: s < 1, C.exp, x, 5)
    with pytest.raises(ValueError, match="differ in shape"):
        C.cond(1, lambda: x, lambda: x[:2])
    with pytest.raises(ValueError, match="a tangent that has"):
        C.jvp(x, x, np.ones((2, 3)))


def test_a_custom_gradient_replaces_only_that_of_its_inputs(backend):
    x, w = vector(), weights(3)
    reverse = C.custom_gradient(
        lambda v: v * w, lambda grad, output, v: -grad, lambda t, output, v: 5 * t
    )
    y = reverse(x)
    np.testing.assert_array_equal(y.grad(DATA), -np.ones((3, 3)))
    np.testing.assert_allclose(y.grad(DATA, [w]), DATA.sum(0))
    np.testing.assert_array_equal(C.jvp(y, x, 2).eval(DATA), np.full((3, 3), 10))


def test_a_reversible_integrator_keeps_no_steps():
    def advance(state, _):
        speed = state[1] - 0.01 * C.sin(state[0])
        return (state[0] + 0.01 * speed, speed), None

    def backward(grads, outputs, *_):
        def retreat(state, _):
            position = state[0] - 0.01 * state[1]
            before = position, C.stop_gradient(state[1] + 0.01 * C.sin(position))
            return (
                *before,
                *C.gradients(list(advance(before, None)[0]), list(before), list(state[2:])),
            ), None

        return C.scan(retreat, (*outputs, *grads), length=500)[0][2:]

    def integrate(*state):
        return C.scan(advance, state, length=500)[0]

    x = vector()
    with C.debugging.profile() as report:
        got = C.custom_gradient(integrate, backward)(x, 2 * x)[0].grad(DATA)
    assert "[500, batch" not in report.listing()
    np.testing.assert_allclose(got, integrate(x, 2 * x)[0].grad(DATA), rtol=1e-8)


def nearest_of(points, targets, found):
    for i in range(len(points)):
        found[i] = np.argmin(((targets - points[i]) ** 2).sum(axis=1))


NEAREST = C.numba_op(nearest_of, lambda points, targets: points[0])


def test_a_numba_op_runs_on_each_sample_also_in_a_loop(backend, rng):
    points = C.input_variable((C.FreeDimension, 2), needs_gradient=True)
    targets, data = rng.normal(size=(9, 2)).astype("f"), rng.normal(size=(40, 30, 2)).astype("f")
    closest = targets[np.linalg.norm(data[:, :, None] - targets, axis=-1).argmin(-1)]
    distance = C.reduce_sum_square(points - C.gather(targets, NEAREST(points, targets)))
    np.testing.assert_allclose(distance.grad(data), 2 * (data - closest), atol=1e-6)
    pulled = C.scan(
        lambda p, _: ((p + C.gather(targets, NEAREST(p, targets))) / 2, None), points, length=30
    )
    np.testing.assert_allclose(pulled[0].eval(data), closest, atol=1e-6)


def test_a_numba_op_with_a_gradient_and_two_outputs(backend, tmp_path):
    @C.numba_op(
        shape=[lambda x: x, ()], gradient=lambda grads, outputs, x: 2 * x * grads[0] + grads[1]
    )
    def square_and_sum(x, square, total):
        square[:] = x * x
        total[()] = x.sum()

    square, total = square_and_sum(vector())
    np.testing.assert_allclose((square + total).grad(DATA), 2 * DATA + 3)
    with pytest.raises(ValueError, match=r"numba_op \(test_diff.* cannot be exported"):
        total.save(tmp_path / "a.onnx", format=C.ModelFormat.ONNX)
    with pytest.raises(TypeError, match="numba_op square_and_sum"):
        total.save(tmp_path / "own")


def test_a_failing_numba_op_raises(backend):
    def past_the_end(x, out):
        out[len(out)] = 1

    with pytest.raises((ValueError, IndexError), match=r"raised an exception|out of bounds"):
        C.numba_op(past_the_end, 2)(vector()).eval(DATA)
    with pytest.raises(ValueError, match="to its output"):
        C.numba_op(lambda x, out: 1.0, 2)(vector()).eval(DATA)


def double(x, out):
    out[:] = 2 * x


def double_product(a, b, out):
    out[:] = 2 * a * b


def square(x, out):
    out[:] = x * x


def test_a_numba_gradient_is_never_differentiated_to_a_silent_zero(backend):
    x, backward = vector(), C.numba_op(double_product, np.int64(3))
    y = C.numba_op(square, 3, lambda grad, output, v: backward(grad, v))(x)
    np.testing.assert_array_equal(C.gradients(y, x).eval(DATA), 2 * DATA)
    for derivative in (lambda: C.jvp(y, x, 1), lambda: C.hessian(y, x)):
        with pytest.raises(ValueError, match="double_product, which has no gradient itself"):
            derivative().eval(DATA)

    smooth = C.numba_op(double_product, 3, lambda grad, _, a, b: (2 * grad * b, 2 * grad * a))
    y = C.numba_op(square, 3, lambda grad, output, v: smooth(grad, v))(x)
    np.testing.assert_array_equal(C.jvp(y, x, 1).eval(DATA), 2 * DATA)
    np.testing.assert_array_equal(C.hessian(y, x).eval(DATA), [2 * np.eye(3)] * 3)


def test_a_rule_may_use_a_numba_op_as_a_factor_or_a_constant(backend):
    x, slope = vector(), C.numba_op(double, 3)
    y = C.numba_op(square, 3, lambda grad, output, v: grad * slope(v))(x)
    np.testing.assert_array_equal(C.jvp(y, x, 1).eval(DATA), 2 * DATA)
    with pytest.raises(ValueError, match="no gradient itself"):
        C.hessian(y, x).eval(DATA)
    y = C.numba_op(square, 3, lambda grad, output, v: grad * C.stop_gradient(slope(v)))(x)
    assert not C.hessian(y, x).eval(DATA).any()
    np.testing.assert_array_equal((slope(x) * x).grad(DATA), 2 * DATA)


def test_a_transposed_gradient_rule_is_refused():
    with pytest.raises(ValueError, match=r"gives the shape \(3, 1\) for \(3,\)"):
        C.custom_gradient(C.sin, lambda grad, output, v: C.reshape(grad, (3, 1)))(vector())


@pytest.mark.parametrize(
    "enclosed",
    [
        lambda build, x: C.scan(lambda s, _: (build(), None), x, length=1)[0],
        lambda build, x: C.cond(1, lambda: C.cond(1, build, lambda: x), lambda: x),
    ],
)
def test_a_gradient_in_a_body_is_not_cut_short_by_what_was_built_outside(enclosed, backend):
    x = vector()
    squared, looped = x * x, C.scan(lambda s, _: (s * s, None), x, length=1)[0]
    for outside in (squared, looped):
        for derive in (C.gradients, C.jacobian, lambda y, v: C.jvp(y, v, 1)):
            with pytest.raises(ValueError, match="was built outside"):
                enclosed(lambda: derive(outside * x, x), x)  # noqa: B023
    for build, wanted in [
        (lambda: C.gradients(x * x * x, x), 3 * DATA**2),
        (lambda: C.gradients(C.stop_gradient(squared) * x, x), DATA**2),
        (lambda: C.gradients(squared * x, squared), DATA),
        (lambda: C.gradients(x * x, x, grad_y=squared), 2 * DATA**3),
    ]:
        np.testing.assert_allclose(enclosed(build, x).eval(DATA), wanted)


def test_a_state_has_no_history_in_the_body_or_in_a_loop_inside_it(backend):
    x = vector()

    def step(state, _):
        return C.cond(1, lambda: C.gradients(state * x, x), lambda: x), None

    np.testing.assert_array_equal(C.scan(step, x, length=1)[0].eval(DATA), DATA)


def test_a_derivative_is_total_unless_an_alias_sets_one_use_apart(backend):
    x = vector()
    squared, moved = x * x, C.alias(x)
    np.testing.assert_allclose(C.gradients(squared * x, [x, squared])[0].eval(DATA), 3 * DATA**2)
    partial = C.gradients(squared * moved, moved)
    np.testing.assert_allclose(partial.eval(DATA), DATA**2)
    np.testing.assert_allclose(partial.grad(DATA), 2 * DATA)


def test_named_tuples_keep_their_fields(backend):
    State, x = namedtuple("State", "total count"), vector()

    def add(state):
        return State(state.total + x, state.count + 1)

    final, seen = C.scan(lambda s, _: (add(s), s), State(x, 0), length=2)
    final = C.while_loop(lambda s: s.count < 4, add, final, 9)
    final = C.cond(1, lambda: add(final), lambda: final)
    np.testing.assert_allclose(final.total.eval(DATA), 6 * DATA)
    assert seen.count.eval({x: DATA}).tolist() == [0, 1]


def test_xs_may_be_written_as_lists():
    total, _ = C.scan(lambda s, row: (s + row, None), np.zeros(2), [[1, 2], [3, 4], [5, 6]])
    assert total.eval().tolist() == [9, 12]


def stay(state, _):
    return state, None


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: C.scan(stay, x, length=4, checkpoint=True), "checkpoint is a number of steps"),
        (lambda x: C.scan(stay, x, length=2.0), "length is a number of steps"),
        (lambda x: C.while_loop(C.reduce_sum, C.sin, x, None), "max_steps is a number of steps"),
        (
            lambda x: C.scan(lambda s, _: ({"b": x}, None), {"a": x}, length=2),
            r"keys \['b'\], where a dict with the keys \['a'\] is needed",
        ),
        (
            lambda x: C.scan(lambda s, _: ((x, x), None), ((x, x), x), length=2),
            r"one value at \[0\], where a tuple of 2",
        ),
        (lambda x: C.while_loop(C.reduce_sum, lambda s: None, x, 2), "next state has None"),
        (lambda x: C.scan(lambda s, _: s, (x, x), length=2), r"pair \(state, y\) has one value"),
        (lambda x: C.vmap(C.sin, 1)(x), r"no axis 1 for vmap"),
        (lambda x: C.vmap(C.sin, None)(x), "an operand with an axis"),
        (lambda x: C.vmap(C.sin, (0, 0))(x), r"in_axes has \(0, 0\) for a tuple of 1"),
        (lambda x: C.vmap(C.sin, 0.0)(x), "numbers of static axes"),
        (lambda x: C.vmap(C.sin, 0, 2)(x), "2 in out_axes"),
        (lambda x: C.vmap(C.plus)(x, [1, 2]), r"one length .* not \[3, 2\]"),
        (lambda x: C.vmap(lambda x: None)(x), "must return"),
        (lambda x: C.apply(x * weights(3), [x, x]), "each of the 1 in model.parameters"),
        (lambda x: C.apply(x * weights(3), [x[:2]]), r"a value of shape \(2,\)"),
        (lambda x: C.apply(x * weights(3), {weights(3): x}), "not a parameter of the model"),
        (lambda x: C.cond(1, x, x), "branches are functions"),
        (lambda x: C.gradients(x, []), "but got none"),
        (lambda x: C.jvp(x, [x], []), "tangents has a tuple of 0"),
        (lambda x: C.jacobian([x, x], x), "takes one value"),
        (lambda x: C.numba_op(double, [2, 3])(x), r"double\(x, out\) .* 1 inputs and 2 outputs"),
        (lambda x: C.numba_op(double, 3)(), "at least one input"),
    ],
)
def test_a_slip_is_named_in_the_terms_of_the_call(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(vector())
