"""`compute` and `sum_over`, against the same formulas run element by element on NumPy arrays."""

import operator
import re
import types
from functools import partial

import numpy as np
import onnxruntime
import pytest

import graphkit as C

RULES = ["zero", "clamp", "wrap", "reflect"]


class Bounded:
    """An array that is read one element at a time, under a boundary rule."""

    def __init__(self, array, boundary):
        self.margin = 0 if boundary == "error" else 24
        mode = {"zero": "constant", "error": "constant", "clamp": "edge"}.get(boundary, boundary)
        self.array = np.pad(array, self.margin, mode) if self.margin else array

    def __getitem__(self, key):
        return self.array[tuple(int(k) + self.margin for k in np.atleast_1d(key))]


LOOPS = types.SimpleNamespace(
    sum_over=lambda shape, f: sum(f(*k) for k in np.ndindex(shape)),
    tanh=np.tanh,
    sin=np.sin,
    element_select=np.where,
    maximum=np.maximum,
)


def by_loops(shape, formula, arrays, boundary="error"):
    tables = [Bounded(array, boundary) for array in arrays]
    values = [formula(LOOPS, *tables, *index) for index in np.ndindex(shape)]
    return np.array(values, np.float64).reshape(shape)


def built(shape, formula, variables, boundary="error"):
    return C.compute(shape, lambda *index: formula(C, *variables, *index), boundary)


def inputs_for(arrays, dtype=np.float64):
    return {
        C.input_variable(x.shape, dtype, x.dtype.kind == "f", dynamic_axes=[]): x.astype(dtype)
        for x in arrays
    }


def draw(rng, operands):
    """A tuple is the shape of random floats, and a list is indices."""
    return [rng.normal(size=x) if isinstance(x, tuple) else np.array(x) for x in operands]


def check(shape, formula, operands, rng, boundary="error"):
    arrays = draw(rng, operands)
    feed = inputs_for(arrays)
    function = built(shape, formula, feed, boundary)
    expected = by_loops(shape, formula, arrays, boundary)
    weights = rng.normal(size=shape)
    wrt = [x for x in feed if x.needs_gradient]
    slopes, value = (function * weights).grad(feed, wrt, outputs=[function])
    np.testing.assert_allclose(value, expected, rtol=1e-12, atol=1e-12, strict=True)
    for k, variable in enumerate(feed):
        if variable.needs_gradient:
            nudge = 1e-6 * rng.normal(size=variable.shape)
            above, below = [
                by_loops(shape, formula, [*arrays[:k], arrays[k] + x, *arrays[k + 1 :]], boundary)
                for x in (nudge, -nudge)
            ]
            slope = slopes[variable] if len(wrt) > 1 else slopes
            change = np.sum(weights * (above - below)) / 2
            assert np.sum(slope * nudge) == pytest.approx(change, rel=1e-6, abs=1e-13)


def convolved(ops, x, w, o, i):
    return ops.sum_over((2, 3), lambda c, k: x[c, 2 * i + k] * w[o, c, k])


def nested(ops, a, b, i):
    return ops.sum_over(3, lambda k: ops.tanh(ops.sum_over(4, lambda m: a[i, m] * b[m, k])) * k)


AFFINE = {
    "transpose": ((3, 2), lambda ops, a, i, j: a[j, i], [(2, 3)]),
    "stencil": ((3, 4), lambda ops, u, i, j: u[i, j] * ops.tanh(u[i + 2, j + 1]), [(5, 5)]),
    "reversed": ((4,), lambda ops, u, i: u[3 - i] * u[-2 * i + 7], [(8,)]),
    "diagonal": ((3,), lambda ops, a, i: a[i, i] * a[2 - i, i + 1], [(3, 4)]),
    "band": ((3, 2), lambda ops, a, i, k: a[i, -1, i + k], [(3, 2, 4)]),
    "rotated": ((3, 2), lambda ops, a, i, j: a[i + j, i - j + 1], [(4, 4)]),
    "toeplitz": ((4, 3), lambda ops, c, i, j: c[i - j + 2], [(6,)]),
    "three_terms": ((2, 3, 2), lambda ops, u, i, j, k: u[3 * i + j - 2 * k + 2], [(9,)]),
    "convolution": ((2, 3), convolved, [(2, 8), (2, 2, 3)]),
    "nested_sums": ((2,), nested, [(2, 4), (4, 3)]),
    "unused_indices": ((2, 3), lambda ops, u, i, j: ops.sum_over(4, lambda k: u[j]), [(3,)]),
    "empty_sum": ((2,), lambda ops, u, i: u[i] + ops.sum_over(0, lambda k: u[k + i]), [(2,)]),
    "scalar": ((), lambda ops, a: ops.sum_over(3, lambda k: a[k, k]) * a[0, 1], [(3, 3)]),
    "numbers": ((3, 2), lambda ops, u, i, j: ops.sin(0.1 * i + j) * u[i] / (i % 2 + 1), [(3,)]),
    "mask": ((3, 3), lambda ops, u, i, j: ops.element_select(i == j, u[i], i < j), [(3,)]),
}
GATHERED = {
    "rows": ((4, 2), lambda ops, p, near, i, j: p[near[i], j + 1], [(3, 3), [2, 0, -1, 1]]),
    "labels": ((3,), lambda ops, a, label, i: a[i, label[i]], [(3, 4), [3, 0, 3]]),
    "offsets": ((2, 3), lambda ops, u, start, i, j: u[start[i] + j], [(6,), [3, 1]]),
    "divided": ((6, 2), lambda ops, a, i, j: a[i // 2, j, (i - 4) % 3], [(3, 2, 3)]),
    "product": ((3, 3), lambda ops, u, i, j: u[i * j] + u[ops.maximum(i - j, 0)], [(5,)]),
}


def beyond(ops, u, single, shift, i, j):
    stencil = u[i - 1, j] * u[i + 1, j + 2] + u[3 * i - 11, 9 - j] + u[i + j, i - 1]
    return stencil + single[i - 1] + u[shift[i], j - 1] + u[i // 2 - 1, 2 * j - i] + single[j * j]


@pytest.mark.parametrize("name", AFFINE | GATHERED)
def test_value_and_gradient(name, backend, rng):
    check(*(AFFINE | GATHERED)[name], rng)


@pytest.mark.parametrize("boundary", RULES)
def test_boundaries(boundary, backend, rng):
    check((4, 3), beyond, [(4, 3), (1,), [-9, -1, 2, 4]], rng, boundary)


def test_random_affine_indices(rng):
    for _ in range(150):
        shape, table = [tuple(rng.integers(1, 4, rng.integers(1, 4)).tolist()) for _ in range(2)]
        terms = rng.integers(-2, 3, (len(table), len(shape) + 1)).tolist()

        def formula(ops, a, *index, terms=terms):
            return a[tuple(sum(map(lambda c, i: c * i, row, (*index, 1))) for row in terms)]

        with C.debugging.use_backend("reference"):
            check(shape, formula, [table], rng, str(rng.choice(RULES)))


def listing(shape, formula, operands, rng, boundary="error"):
    feed = inputs_for(draw(rng, operands))
    function = built(shape, formula, feed, boundary)
    with C.debugging.profile() as report:
        function.grad(feed, outputs=[function])
    return report.listing()


def test_only_irregular_indices_are_looked_up(rng):
    def looks_up(*case):
        return bool(re.search(r"gather|scatter|index\(", listing(*case)))

    def stencil(ops, u, i, j):
        return u[i - 1, j] * u[i, 2 * j + 1]

    assert looks_up(*GATHERED["divided"], rng)
    assert not [name for name, case in AFFINE.items() if looks_up(*case, rng)]
    assert not [rule for rule in RULES if looks_up((4, 3), stencil, [(4, 3)], rng, rule)]


def test_batches_and_sequences(backend, rng):
    steps, table = C.sequence.input_variable(3), C.input_variable((4, 3), needs_gradient=True)
    function = C.compute(3, lambda i: table[steps[i], i] + steps[i + 1], "wrap")
    tables = rng.normal(size=(2, 4, 3)).astype(np.float32)
    data = [rng.integers(-6, 6, (n, 3)).astype(np.float32) for n in (3, 1)]
    slope, values = function.grad({steps: data, table: tables}, outputs=[function])
    for k, rows in enumerate(data):
        chosen = rows.astype(int) % 4
        np.testing.assert_allclose(values[k], tables[k][chosen, range(3)] + np.roll(rows, -1, 1))
        np.testing.assert_array_equal(slope[k], np.eye(4)[chosen].sum(0).T)


def test_in_a_traced_function_and_a_loop(backend):
    @C.Function
    def step(state, x):
        return C.compute(
            3, lambda i: C.sum_over(2, lambda k: state[i - k]) + 0.1 * i * x[i], "zero"
        )

    x = C.sequence.input_variable(3, np.float64)
    data, state, expected = np.arange(12.0).reshape(4, 3), np.zeros(3), []
    for row in data:
        state = state + np.r_[0, state[:-1]] + 0.1 * np.arange(3) * row
        expected.append(state)
    np.testing.assert_allclose(C.layers.Recurrence(step)(x).eval([data])[0], expected, rtol=1e-14)


def test_functions_and_blocks_apply_to_elements():
    u, scale = C.input_variable(3), C.input_variable(1)
    block = C.Function(lambda x, y: C.relu(x) * y + 1, make_block=True)
    doubled = C.Function(lambda x: C.compute(3, lambda k: 2 * x[k]))
    function = C.compute((2, 3), lambda i, j: block(u[j], scale) + block(i, doubled(u)[j]))
    result = function.eval({u: np.float32([[-1, 2, 3]]), scale: np.float32([[10]])})
    np.testing.assert_array_equal(result, [[[2, 22, 32], [0, 26, 38]]])


def test_free_lengths(backend):
    u = C.input_variable(C.FreeDimension)
    data = np.float32([[1, 2, 4]])
    wrapped = C.compute(4, lambda i: u[i - 1] + 10 * u[-1], "wrap")
    np.testing.assert_array_equal(wrapped.eval(data), [[44, 41, 42, 44]])
    differences = C.compute(2, lambda i: u[i + 1] - u[i])
    np.testing.assert_array_equal(differences.eval(data), [[1, 2]])
    with pytest.raises(IndexError, match="from 1 to 2"):
        differences.eval(data[:, :2])


def test_dtypes():
    table = C.constant(np.float64([1, 2]))
    assert C.compute(2, lambda i: i / 3).dtype == np.float32
    assert C.compute(2, lambda i: 5).eval().tolist() == [5, 5]
    assert C.compute(2, lambda i: i / 3, dtype=np.float64).eval()[1] == 1 / 3
    assert C.sum_over(2, lambda i: table[i] * i / 3).eval() == 2 / 3


@pytest.mark.parametrize("boundary", RULES)
def test_saving_cloning_and_onnx(boundary, rng, tmp_path):
    arrays = draw(rng, [(4, 3), (1,), [-9, -1, 2, 4]])
    function = built((4, 3), beyond, inputs_for(arrays, np.float32), boundary)
    expected = by_loops((4, 3), beyond, arrays, boundary)
    function.save(tmp_path / "model")
    function.save(tmp_path / "model.onnx", format=C.ModelFormat.ONNX)
    by_shape = {x.shape: np.float32(x) for x in arrays}
    with C.debugging.use_backend("reference"):
        for twin in (function.clone("clone"), C.load_model(tmp_path / "model")):
            result = twin.eval({x: by_shape[x.shape] for x in twin.arguments})
            np.testing.assert_allclose(result, expected, atol=1e-5)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (result,) = session.run(None, {x.name: by_shape[*x.shape] for x in session.get_inputs()})
    np.testing.assert_allclose(result, expected, atol=1e-5)


def leaking(u, use):
    kept = []
    total = C.sum_over(3, lambda k: kept.append(use(k)) or u[k])
    return total + kept[0]


MISUSE = [
    (lambda u, i: u[i - 1], IndexError, "from -1 to 1"),
    (lambda u, i: u[i + 1], IndexError, "from 1 to 3.*length 3"),
    (lambda u, i: u[i // 2 - 1], IndexError, "from -1 to 0"),
    (lambda u, i: u[i, i], C.ShapeError, "2 indices for 1 axes"),
    (lambda u, i: u[i, :], TypeError, "subscript in a formula"),
    (lambda u, i: u[i][i], TypeError, "all indices at once"),
    (lambda u, i: u[i] * u, C.ShapeError, "needs one number"),
    (lambda u, i: u[u], C.ShapeError, "needs one number"),
    (lambda u, i: u, C.ShapeError, "needs one number"),
    (lambda u, i: C.softmax(u[i]), TypeError, "softmax.*not elementwise"),
    (lambda u, i: u[C.reduce_max(u[i])], TypeError, "reduce_max.*not elementwise"),
    (lambda u, i: u[i] if i else 0, TypeError, "element_select"),
    (lambda u, i: u[i] if i == 0 else 0, TypeError, "element_select"),
    (lambda u, i: np.ones(3)[i], TypeError, "C.constant"),
    (lambda u, i: [u[i], u[i]], TypeError, "one value"),
    (lambda u, i: u[i // 0], TypeError, "not 0"),
    (lambda u, i: C.sum_over(i, lambda k: u[k]), TypeError, "mask the terms"),
    (lambda u, i: C.sum_over((2, 2), lambda k: u[k]), TypeError, "2 indices"),
    (lambda u, i: C.sum_over(3, lambda k: u[k], "mirror"), ValueError, "boundary is one of"),
    (lambda u, i: C.compute(3, lambda j: u[i])[i], ValueError, "outside the formula"),
    (lambda u, i: C.compute(3, partial(operator.mul, u[i]))[i], ValueError, "outside the formula"),
    (lambda u, i: C.compute(3, partial(operator.getitem, u[i]))[i], TypeError, "is one number"),
    (lambda u, i: leaking(u, lambda k: k), ValueError, "outside the formula"),
    (lambda u, i: leaking(u, lambda k: u[k]), ValueError, "outside the formula"),
]


@pytest.mark.parametrize(("formula", "error", "message"), MISUSE)
def test_misuse(formula, error, message):
    u = C.input_variable(3)
    with pytest.raises(error, match=message):
        C.compute(3, lambda i: formula(u, i))


def test_misuse_that_shows_later(backend):
    u = C.input_variable(3)
    unindexed = C.Function(lambda x: C.compute(3, lambda i: x[i] * x))
    with pytest.raises(C.ShapeError, match="needs one number"):
        unindexed(u)
    with pytest.raises(C.ShapeError, match="known lengths"):
        C.Function(lambda x: C.compute(x.shape, lambda i: x[i]))
    for boundary, bad in [("error", 3), ("zero", np.nan)]:
        with pytest.raises(IndexError, match="out of range"):
            C.compute(3, lambda i: u[u[i]], boundary).eval(np.float32([[0, bad, 1]]))


def test_second_derivatives(rng):
    u = C.input_variable((3, 3), np.float64, needs_gradient=True)
    written = C.scatter(C.cumsum(C.sin(u)), [2, 0, 2], u * u)
    field = C.compute(
        3, lambda i: C.sum_over(2, lambda k: written[i + k, i] * u[i // 2, k]), "wrap"
    )
    C.debugging.check_gradients(C.gradients(C.square(field), u), rng.normal(size=(2, 3, 3)))
