"""Layers, derivatives, statistics and Python code inside loops and recurrences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

L = C.layers
BATCH = C.Axis.default_batch_axis()


def repeated(kind, body, first):
    """`body` three times, in one of the forms that have a body."""
    if kind == "scan":
        return C.scan(lambda x, _: (body(x), None), first, length=3, checkpoint=2)[0]
    if kind == "while_loop":
        return C.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, body(s[1])), (0, first), 99)[1]
    for _ in range(3):
        first = body(first) if kind == "plain" else C.cond(C.constant(1), body, C.negate, first)
    return first


each_form = pytest.mark.parametrize("kind", ["scan", "while_loop", "cond"])


@each_form
def test_a_gradient_through_layers_and_blocks(kind, rng, backend):
    net, x = (
        L.Sequential([L.Dense(4, C.tanh), L.LayerNormalization(), L.Dense(1)]),
        C.input_variable(2),
    )
    force = C.BlockFunction("Force", "")(lambda y: y - 0.1 * C.gradients(net(y), y))
    got, wanted = C.nested.evaluate(
        [repeated(k, force, x) for k in (kind, "plain")], rng.random((3, 2))
    )
    assert_allclose(got, wanted, rtol=1e-4)


@each_form
def test_batch_normalization_trains_as_if_unrolled(kind, rng, backend):
    data, results = rng.normal(size=(8, 2)), []
    for form in (kind, "plain"):
        x, layer = C.input_variable(2), L.BatchNormalization(normalization_time_constant=20)
        y = repeated(form, lambda y, layer=layer: C.sin(layer(y)) + y, x)
        trainer = C.Trainer(y, C.reduce_sum(y * y), C.sgd(y.parameters, 0.1))
        for _ in range(2):
            trainer.train_minibatch({x: data})
        results.append([y.eval(data), *[v.value for v in (*layer.parameters, *layer.constants)]])
    for got, wanted in zip(*results, strict=True):
        assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_batch_normalization_is_refused_where_samples_stop_apart():
    x, layer = C.input_variable(()), L.BatchNormalization()
    y = C.cond(x > 0, lambda: layer(x * [1]), lambda: x * [1])
    y.eval([1, -1])
    with pytest.raises(C.ShapeError, match="mixes the samples"):
        y.grad([1, -1], y.parameters)


def test_batch_normalization_in_vmap_keeps_the_mean_of_the_entries_statistics(rng):
    x, layer = C.input_variable((3, 2)), L.BatchNormalization()
    data = rng.normal(size=(50, 3, 2)) + np.array([[0], [1], [5]])
    found = C.vmap(lambda row: C.apply(layer, {}, row, training=True))(x).eval(data)
    assert_allclose(found, (data - data.mean(0)) / data.std(0), atol=1e-4)
    assert_allclose(layer.aggregate_mean.value, data.mean((0, 1)), rtol=1e-5)
    assert layer.aggregate_count.value == 50


def test_batch_normalization_in_a_recurrence_sees_the_sequences_that_go_on(rng, backend):
    with C.default_options(dtype=np.float64):
        x, layer = C.sequence.input_variable(2), L.BatchNormalization()
    y = L.Recurrence(lambda h, step: C.exp(layer(h + step)))(x)
    data = [rng.normal(size=(n, 2)) * 9 for n in (4, 3, 3, 1)]
    slopes, found = y.grad(data, y.parameters, outputs=[y])
    states = np.zeros((4, 2))
    for t, count in enumerate((4, 3, 3, 1)):
        z = states[:count] + [steps[t] for steps in data[:count]]
        states = np.exp((z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5))
        assert_allclose([steps[t] for steps in found[:count]], states, rtol=1e-6)
    assert layer.aggregate_count.value == 11
    layer.scale.value += [1e-6, 0]
    moved = y.grad(data, y.parameters, outputs=[y])[1]
    change = (np.concatenate(moved).sum() - np.concatenate(found).sum()) / 1e-6
    assert_allclose(slopes[layer.scale][0], change, rtol=1e-4)


class Square(C.UserFunction):
    """It counts its calls, and its gradient needs the state of the right one."""

    def __init__(self, x, calls):
        super().__init__([x])
        self.calls = calls

    def infer_outputs(self):
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes) for x in self.inputs]

    def forward(self, x, device=None, outputs_to_retain=None):
        self.calls.append(x)
        if len(self.calls) > 20:
            raise KeyError("enough")
        return np.array(x), np.square(x)

    def backward(self, x, root_gradients):
        return 2 * x * np.array(root_gradients)


@each_form
def test_a_user_function_runs_once_in_each_turn(kind, backend):
    x, calls = C.input_variable(2, needs_gradient=True), []
    y = repeated(kind, lambda y: C.user_function(Square(y, calls)), x)
    data = np.float32([[1, 2], [0.5, -1]])
    assert_allclose(y.eval(data), data**8)
    assert_allclose(y.grad(data), 8 * data**7)
    assert_allclose(C.gradients(y, x).eval(data), 8 * data**7)
    state, _ = y.forward(data, keep_for_backward=y.outputs)
    assert_allclose(y.backward(state, np.ones((2, 2), "f"), [x])[x], 8 * data**7)
    assert_allclose(calls, [data, data**2, data**4] * 4)


def test_a_user_function_in_a_recurrence_gets_one_step_of_each_sequence(backend):
    x, calls = C.sequence.input_variable(1, needs_gradient=True), []
    y = L.Recurrence(lambda h, step: C.user_function(Square(h + step, calls)))(x)
    slopes, found = y.grad([[[1], [2]], [[3]]], outputs=[y])
    assert [steps.ravel().tolist() for steps in found] == [[1, 9], [9]]
    assert [steps.ravel().tolist() for steps in slopes] == [[14, 6], [6]]
    assert np.shape(calls) == (2, 2, 1, 1)


def test_its_error_leaves_the_model_whole(backend):
    w = C.parameter(1, init=0.5)
    y = C.scan(lambda y, _: (C.user_function(Square(y, [])), None), w, length=30)[0]
    x = C.input_variable(1)
    with pytest.raises(KeyError, match="enough"):
        C.Trainer(None, (y + w) * x, C.sgd([w], 1)).train_minibatch({x: [[1]]})
    assert w.value == 0.5


def test_a_recurrence_may_ignore_its_input(backend):
    x, data = C.sequence.input_variable(3), [np.ones((3, 3)), np.ones((2, 3))]
    counter = L.Recurrence(lambda h, _: h + 1)(x)
    assert [steps.ravel().tolist() for steps in counter.eval(data)] == [[1, 2, 3], [1, 2]]
    layer = L.Dense(2, init=1, bias=False)
    grown = L.Fold(lambda h, _: layer(h), initial_state=C.constant([1, 2]))(x)
    assert grown.eval(data).tolist() == [[12, 12], [6, 6]]


@pytest.mark.parametrize(
    "add",
    [
        lambda s, x: C.Function(lambda y: y + s)(x),
        lambda s, x: C.BlockFunction("Add", "")(lambda y: y + 1 * s)(x),
        lambda s, x: (s + x).clone("clone", {x: x}),
        lambda s, x: L.Fold(lambda h, y: s + y, name="named")(C.to_sequence(C.reshape(x, (1, 1)))),
    ],
)
def test_a_copy_inside_a_body_still_sees_the_state(add):
    x = C.input_variable(1)
    assert C.scan(lambda s, _: (add(s, x), None), 10 * x, length=3)[0].eval([[1]]) == 13


def test_a_value_that_a_step_function_captures_has_its_gradient():
    x, w = C.sequence.input_variable(1), C.parameter(1, init=1) * 2
    y = L.Fold(lambda h, step: h + w * step)(x)
    assert C.gradients(y, w).eval([[[1], [2]]]) == 3


def descent(w, x, extra=lambda: 0):
    def step(w, _):
        return w - 0.1 * C.gradients(C.square(w * x), w) + extra(), None

    return C.scan(step, w, length=1)[0]


def test_a_gradient_keeps_its_meaning_or_is_refused():
    w, x, data = C.parameter(init=1), C.input_variable(()), [1, 2]
    assert_allclose(descent(w, x).eval(data), 0, atol=1e-7)
    assert_allclose(C.Function(lambda x: descent(w, x))(x).eval(data), 0, atol=1e-7)
    assert_allclose(descent(C.reconcile_dynamic_axes(w, x), x).eval(data), [0.8, 0.2], rtol=1e-6)
    for unclear in (
        descent(w, x, lambda: 0 * x),
        C.Function(lambda x: descent(w, x, lambda: 0 * x))(x),
        C.scan(
            lambda s, _: ((s[0] - C.gradients(s[0] * s[1], s[0]), s[1] + x), None), (1, 1), length=2
        )[0][0],
    ):
        with pytest.raises(C.ShapeError, match=r"gradients \(test_loop.* or one for each"):
            unclear.eval(data)
    pushed = C.scan(lambda s, _: (s - 0.25 * C.gradients(s * s, s) + x, None), 4, length=2)[0]
    assert pushed.eval(data).tolist() == [2.5, 4]


def test_a_model_is_trained_through_its_own_adaptation(backend):
    x, query = C.input_variable(1), C.input_variable(1)
    net = L.Dense(1, bias=False, init=2)(x)
    stepped = {net.W: net.W - 0.1 * C.gradients(C.square(net), net.W)}
    for adapted in (net.clone("share", stepped | {x: query}), C.apply(net, stepped, query)):
        slope, value = adapted.grad({x: [[1]], query: [[3]]}, [net.W], outputs=[adapted])
        assert_allclose([value.item(), slope.item()], [4.8, 2.4], rtol=1e-6)


def test_apply_sets_the_mode_for_its_part_alone():
    x, layer = C.input_variable(1000, needs_gradient=True), L.Dropout(0.5)
    data = np.ones((1, 1000), "f")
    dropped, kept = C.nested.evaluate([C.apply(layer, {}, x, training=True), layer(x)], data)
    assert set(dropped.ravel()) == {0, 2}
    assert_array_equal(kept, data)
    assert_array_equal(C.apply(layer, {}, x, training=False).grad(data), data)


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_a_reverse_scan_keeps_each_y_at_its_x(checkpoint, backend):
    found = C.scan(lambda s, x: (10 * s + x, s), 0, [1, 2, 3, 4, 5], None, checkpoint, reverse=True)
    final, ys = C.nested.evaluate(found)
    assert (final, ys.tolist()) == (54321, [5432, 543, 54, 5, 0])


def test_a_dict_state_is_matched_by_its_keys():
    def step(s):
        return {"b": [s["b"][0] * 2, None], "a": s["a"] + 1}

    final = C.while_loop(lambda s: s["a"] < 3, step, {"a": 0, "b": [C.constant([1, 2]), None]}, 9)
    found = C.nested.evaluate(C.cond(1, lambda s: s, step, final))
    assert (found["a"], found["b"][0].tolist(), found["b"][1]) == (3, [8, 16], None)


def test_a_model_in_a_fixed_mode_continues_and_shortens_sequences():
    x, ones = C.sequence.input_variable(1), np.ones((1, 3, 1), "f")
    y = C.apply(C.sequence.slice(L.Recurrence(C.plus)(x), 1, 0), [], x, training=False)
    y.eval((ones, [True]))
    assert_array_equal(y.eval((ones, [False]))[0], [[5], [6]])
