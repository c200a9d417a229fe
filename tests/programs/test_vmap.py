"""`vmap` gives what a Python loop over the entries gives."""

import itertools

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from tests.graph.work import largest_values
from tests.ops.table import CASES

L = C.layers
F64 = np.float64
STATIC = {"dynamic_axes": []}


def with_gradients(f, floats):
    def run(*operands):
        y = f(*operands)
        wrt = [operands[k] for k in floats]
        return [y, *(C.gradients(C.sin(y), wrt) if wrt else [])]

    return run


def assert_like_a_loop(f, arrays, in_axes, floats=None, batch=False, tolerance=1e-9):
    """The values, the gradients inside `vmap`, and those through it."""
    floats = range(len(arrays)) if floats is None else floats
    batch = [batch] * len(arrays) if isinstance(batch, bool) else batch
    inputs = [
        C.input_variable(x.shape[has:], F64, **{} if has else STATIC)
        for x, has in zip(arrays, batch, strict=True)
    ]
    count = next(x.shape[axis] for x, axis in zip(inputs, in_axes, strict=True) if axis == 0)

    def entry(x, axis, k):
        return C.alias(x) if axis is None else C.reshape(x[k], x.shape[1:])

    f = with_gradients(f, floats)
    rows = [f(*map(entry, inputs, in_axes, [k] * len(inputs))) for k in range(count)]
    sides = C.vmap(f, in_axes)(*inputs), [C.stack(column) for column in zip(*rows, strict=True)]
    for side in sides if floats else ():
        side += C.gradients([C.sin(side[0])], [inputs[k] for k in floats])
    got, wanted = C.nested.evaluate(sides, dict(zip(inputs, arrays, strict=True)))
    for x, y in zip(got, wanted, strict=True):
        assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op(case, rng):
    has_batch = [case.batched[0] and not x.is_shared for x in case.operands]
    floats = [k for k, x in enumerate(case.operands) if not x.is_integer]
    count = len(case.operands)
    patterns = {(0,) * count, (0, *[None] * (count - 1)), (*[None] * (count - 1), 0)}
    for in_axes in patterns:
        arrays = [
            x.draw(rng, has) if axis is None else np.stack([x.draw(rng, has) for _ in "ab"], +has)
            for x, has, axis in zip(case.operands, has_batch, in_axes, strict=True)
        ]
        with C.debugging.use_backend("reference"):
            assert_like_a_loop(case.op, arrays, in_axes, floats, has_batch)


def halved(x, w):
    return C.while_loop(lambda y: C.reduce_sum(y * y) > 0.1, lambda y: y * C.sigmoid(w), x, 500)


def guarded(x, w):
    """The branch that an entry does not take would give it NaN, or an index that is too large."""
    first = C.reshape(x[0], ())
    table = C.reshape(w, -1)
    return C.cond(
        first > 0, lambda: first**0.5 * C.gather(table, 1 - 9 * (first <= 0)), lambda: first
    )


def overwritten(x, w):
    def step(table, k):
        return C.scatter(table, k, C.gather(table, 2 - k) * C.gather(x, k)), C.reduce_sum(table)

    return C.splice(*C.scan(step, w, [0, 2, 0]))


def recurrent(x, w):
    return L.Fold(lambda h, step: C.tanh(h @ w + step))(C.to_sequence(x))


class Cube(C.UserFunction):
    def infer_outputs(self):
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes) for x in self.inputs]

    def forward(self, x, device=None, outputs_to_retain=None):
        return x, x**3

    def backward(self, x, root_gradients):
        return 3 * x**2 * root_gradients


@C.numba_op(shape=lambda x, w: x, gradient=lambda grad, y, x, w: (grad * w, grad * x))
def native_product(x, w, out):
    out[:] = x * w


PAIRS = {
    "convolution": (lambda x, w: C.convolution(w, x, (1, 2, 1)), (2, 5, 4), (3, 2, 3, 3)),
    "groups": (lambda x, w: C.convolution(w, x, groups=2), (4, 6), (2, 2, 3)),
    "transposed": (lambda x, w: C.convolution_transpose(w, x, (1, 2)), (2, 4), (2, 3, 3)),
    "pooling": (lambda x, w: C.pooling(x * w, C.MAX_POOLING, (2,), (2,)), (2, 6), (6,)),
    "attention": (
        lambda x, w: C.scaled_dot_product_attention(x, w, w, num_heads=2, causal=True),
        (13, 8),
        (13, 8),
    ),
    "while_loop": (halved, (3,), (3,)),
    "large while_loop": (halved, (1100,), (1,)),
    "cond": (guarded, (3,), (3,)),
    "large cond": (guarded, (3,), (1100,)),
    "scatter in scan": (overwritten, (3,), (3,)),
    "recurrence": (recurrent, (4, 3), (3, 3)),
    "nested": (C.vmap(lambda x, w: C.tanh(x @ w), (0, None)), (5, 3), (3, 2)),
    "user function": (lambda x, w: C.user_function(Cube([x * w])), (3,), (3,)),
    "numba": (native_product, (3,), (3,)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_larger_pieces(name, rng, backend):
    for in_axes in [(0, 0), (0, None), (None, 0)][: 3 if backend == "reference" else 1]:
        check_piece(name, in_axes, rng)


def check_piece(name, in_axes, rng):
    f, *shapes = PAIRS[name]
    has_batch = name == "recurrence" or (in_axes != (0, 0) and name not in ("while_loop", "cond"))
    has_batch = has_batch and not name.startswith("large")
    x, w = [rng.normal(size=(4,) * (k == 0) + s) for k, s in zip(in_axes, shapes, strict=True)]
    x = np.stack([x, -0.5 * x]) if has_batch else x
    assert_like_a_loop(f, [x, w], in_axes, batch=[has_batch, False])


def test_axes_follow_structures(rng, backend):
    a, b = rng.normal(size=(2, 3)), rng.normal(size=3)

    def f(pair, scale, label):
        assert label == "kept"
        return {"sum": pair["a"] + pair["b"], "rest": (pair["a"] * scale, 7, None)}

    mapped = C.vmap(f, ({"a": -1, "b": 0}, None, None), {"sum": 1, "rest": 0})
    found = C.nested.evaluate(mapped({"a": a, "b": b}, 2, "kept"))
    assert_allclose(found["sum"], a + b)
    assert_allclose(found["rest"][0], 2 * a.T)
    assert found["rest"][1].tolist() == [7, 7, 7] and found["rest"][2] is None


def test_a_free_length_and_a_traced_function(backend):
    totals = C.Function(lambda x: C.vmap(C.cumsum)(x))(C.input_variable((C.FreeDimension, 2)))
    for length in (3, 1, 0):
        x = np.arange(4 * length, dtype="f").reshape(2, length, 2)
        assert_array_equal(totals.eval(x), x.cumsum(2))


def test_each_entry_and_turn_draws_its_own_numbers(backend):
    shared = C.random.normal(2)

    def turns(_):
        return C.scan(lambda s, _: (s, C.random.uniform(2)), 0, length=3)[1], shared

    own, same = C.vmap(C.vmap(turns))(np.zeros((4, 5)))
    both = C.combine(own, same)
    first, second = both.eval(), both.eval()
    assert len(np.unique([first[own], second[own]])) == 2 * 4 * 5 * 3 * 2
    assert len(np.unique(first[same])) == 2


def test_an_entry_fails_as_it_would_alone(backend):
    starts = C.input_variable(2, **STATIC)
    grow = C.vmap(lambda x: C.while_loop(lambda y: y < 100, lambda y: 2 * y, x, 5))(starts)
    assert grow.eval([60, 4]).tolist() == [120, 128]
    with pytest.raises(ValueError, match="max_steps=5"):
        grow.eval([60, 1])


def test_layers_with_weights_for_each_seed_export(rng, tmp_path):
    x = C.input_variable((2, 6, 6))
    model = L.Sequential([L.Convolution((3, 3), 4, activation=C.relu), L.Dense(3), C.softmax])(x)
    weights = [rng.normal(size=(5, *p.shape)).astype("f") for p in model.parameters]
    ensemble = C.vmap(lambda own: C.apply(model, own) + 0 * C.random.uniform(3))(weights)
    ensemble.save(tmp_path / "ensemble.onnx", format=C.ModelFormat.ONNX)
    session, data = (
        onnxruntime.InferenceSession(tmp_path / "ensemble.onnx"),
        rng.random((3, *x.shape), "f"),
    )
    (exported,) = session.run(None, {session.get_inputs()[0].name: data})
    found = ensemble.eval(data)
    for k in range(5):
        for parameter, values in zip(model.parameters, weights, strict=True):
            parameter.value = values[k]
        assert_allclose([found[:, k], exported[:, k]], [model.eval(data)] * 2, atol=1e-5)


@pytest.mark.parametrize("op", [C.convolution, C.convolution_transpose])
def test_each_sample_may_have_its_own_filters(op, rng, backend):
    filters, x = C.input_variable((2, 2, 3, 3), F64), C.sequence.input_variable((2, 4, 5), F64)
    own, steps = rng.normal(size=(2, *filters.shape)), rng.normal(size=(2, 3, *x.shape))
    found = op(filters, x).eval({filters: own, x: [steps[0], steps[1, :2]]})
    with C.debugging.use_backend("reference"):
        for k, t in itertools.product(range(2), range(2)):
            assert_allclose(found[k][t], op(own[k], steps[k, t]).eval())


def images():
    net = L.Sequential([L.Convolution((3, 3), 2), L.Dropout(0.5), L.MaxPooling((2, 2)), L.Dense(2)])
    return net(C.input_variable((1, 5, 5), F64)), lambda rng, n: rng.normal(size=(n, 1, 5, 5))


def words():
    net = L.Sequential([L.Embedding(3), L.Fold(L.LSTM(2))])
    return net(C.one_hot(C.sequence.input_variable((), F64), 5)), lambda rng, n: [
        rng.integers(5, size=1 + k % 3).astype(F64) for k in range(n)
    ]


def centred():
    y = L.Dense(2, C.tanh)(C.input_variable(3, F64))
    return y - C.reduce_mean(y, C.Axis.default_batch_axis()), lambda rng, n: rng.normal(size=(n, 3))


@pytest.mark.parametrize("make", [images, words, centred])
def test_a_jacobian_for_parameters_has_each_samples_gradient(make, rng, backend):
    with C.default_options(dtype=F64):
        y, draw = make()
    chosen = C.input_variable(2, F64)
    sides = C.jacobian(y, y.parameters), C.gradients(y, y.parameters, chosen)
    # Both sides see one dropout mask.
    both = C.apply(C.combine(C.nested.leaves(sides)), {}, training=True)
    weights = rng.normal(size=(4, 2))
    found = C.nested.evaluate(both, {y.arguments[0]: draw(rng, 4), chosen: weights})
    for each, total in zip(found, found[len(y.parameters) :], strict=False):
        assert_allclose(np.tensordot(weights, each, 2), total, atol=1e-12)


@pytest.mark.parametrize("make", [images, words])
def test_its_work_is_linear_in_the_batch(make, rng):
    with C.default_options(dtype=F64):
        y, draw = make()
    each = C.combine(C.jacobian(C.reduce_sum(y), y.parameters))
    with largest_values() as found, C.debugging.use_backend("reference"):
        each.eval(draw(rng, 6)), each.eval(draw(rng, 60))
    assert found[1] <= 10 * found[0]
    (stages,) = next(iter(each._plans.values()))._general.values()
    loops = [x.op for x in stages.stages[0].program.nodes() if isinstance(x.op, C.ir.Scan)]
    assert not any("batch" in str(loop.length) for loop in loops)


def test_an_entry_has_no_value_outside():
    kept = []
    C.vmap(lambda x: kept.append(x + 1) or x)([1, 2])
    with pytest.raises(ValueError, match="used outside"):
        kept[0].eval()


def test_as_the_step_of_a_recurrence(rng):
    x, data = C.sequence.input_variable(2), rng.normal(size=(1, 3, 2)).astype("f")
    y = L.Recurrence(lambda h, u: C.vmap(C.plus)(h, u), initial_state=C.constant(0, 2))(x)
    assert_allclose(y.eval(data), data.cumsum(1), atol=1e-6)


def test_each_entry_continues_its_own_sequences(rng):
    x, data = C.sequence.input_variable((2, 3)), rng.normal(size=(2, 6, 2, 3)).astype("f")
    y = C.vmap(C.vmap(lambda entry: L.Recurrence(C.plus, initial_state=C.constant(0))(entry)))(x)
    y.eval((data[:, :4], [True, True]))
    continued, fresh = y.eval((data[:, 4:], [False, True]))
    assert_allclose(continued, data[0].cumsum(0)[4:], atol=1e-6)
    assert_allclose(fresh, data[1, 4:].cumsum(0), atol=1e-6)
