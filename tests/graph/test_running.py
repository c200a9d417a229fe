"""Feeding data, and `eval`, `grad`, `forward` and `backward`."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

X = np.float32([[1, 2, 3], [4, 5, 6]])

FEEDS = {
    "variable": lambda x: {x: X},
    "name": lambda x: {"x": X},
    "bare": lambda x: X,
    "lists": lambda x: {x: X.tolist()},
    "rows": lambda x: {x: list(X)},
    "float64": lambda x: {x: X.astype(np.float64)},
    "integers": lambda x: {x: X.astype(np.int64)},
    "big-endian": lambda x: {x: X.astype(">f4")},
    "column-major": lambda x: {x: np.asfortranarray(X)},
    "strided": lambda x: {x: X.repeat(2, axis=1)[:, ::2]},
    "unit-axis": lambda x: {x: X[:, None]},
    "value": lambda x: {x: C.Value.create(x, X.tolist())},
    "unused-input": lambda x: {x: X, C.input_variable(1): [[0]]},
}


@pytest.mark.parametrize("form", FEEDS)
def test_every_form_of_data_gives_the_same(form, backend):
    x = C.input_variable(3, name="x")
    double, data = x * 2, FEEDS[form](x)
    for _ in range(2):  # the second call takes the short path
        assert_array_equal(double.eval(data), 2 * X, strict=True)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"x": X.T, "y": X}, C.ShapeError, r"'x'.*\(3, 2\), where \(samples, 3\)"),
        ({"x": X, "y": X[:1]}, C.ShapeError, "same number of samples.*has 2.*has 1"),
        ({"x": X}, ValueError, "no data for.*'y'"),
        ({"x": X, "y": [[1, 2, 3], [4]]}, ValueError, "'y'.*rows of different lengths"),
        ({"x": X, "y": None}, TypeError, "'y'.*must be real numbers"),
        (X, ValueError, "must be a dict"),
    ],
)
def test_bad_data_is_explained_even_after_good_data(data, error, message, backend):
    total = C.input_variable(3, name="x") + C.input_variable(3, name="y")
    total.eval({"x": X, "y": X})
    with pytest.raises(error, match=message):
        total.eval(data)
    assert_array_equal(total.eval({"x": X, "y": X}), 2 * X)


def test_a_lone_sample_gains_a_batch_axis(backend):
    assert_array_equal((C.input_variable(3) * 2)(X[0]), 2 * X[:1], strict=True)


def test_a_free_length_may_change_but_an_inferred_one_may_not(backend):
    free = C.reduce_sum(C.input_variable(C.FreeDimension))
    assert_array_equal([free.eval(X), free.eval(X[:, :2])], [[6, 15], [3, 9]])
    inferred = C.layers.Dense(1, init=1)(C.input_variable(C.InferredDimension))
    assert_array_equal(inferred.eval(X), [[6], [15]])
    with pytest.raises(C.ShapeError, match=r"\(samples, 3\)"):
        inferred.eval(X[:, :2])


def test_results_are_found_by_function_or_by_variable(backend):
    x = C.input_variable(3)
    double, square = x * 2, x * x
    both = C.combine(double, square)
    results = both.eval(X, outputs=[square, double.output])
    assert_array_equal(results[square], X * X)
    assert results[double] is results[double.output]
    assert double != square and double != both and double in both.outputs
    assert_array_equal(both(X), (2 * X, X * X))


@pytest.mark.parametrize("samples", [2, 100_000])
def test_returned_arrays_belong_to_the_caller(samples, backend):
    x, p = C.input_variable(3), C.parameter(3, 1)
    function = C.combine(x * p, x, p, C.assign(p, p + 1))
    data = np.ones((samples, 3), np.float32)
    first, value = function(data), p.value
    data[:] = 7
    for array in function(data):
        array[:] = -1
    assert [np.unique(array).tolist() for array in (*first, value)] == [[1], [1], [1], [2], [2]]
    assert_array_equal(data, 7)
    assert_array_equal(p.value, 3)


def test_assignments_all_read_the_old_values(backend):
    a, b = C.parameter(2, 1), C.constant(2, (2,))
    C.combine(C.assign(a, b), C.assign(b, a)).eval()
    assert_array_equal([a.value, b.value], [[2, 2], [1, 1]])


def test_grad_sums_over_elements_and_samples(backend):
    x, p = C.input_variable(3, needs_gradient=True), C.parameter(3, 2)
    f = x * x * p
    assert_array_equal(f.grad(X), 4 * X)
    gradients, value = f.grad(X, wrt=[x, p], outputs=[f])
    assert_array_equal(gradients[p], (X * X).sum(axis=0))
    assert_array_equal(value, 2 * X * X)
    with pytest.raises(ValueError, match="not an input or a parameter"):
        f.grad(X, wrt=[C.parameter(3)])


def test_backward_differentiates_at_the_point_of_forward(backend):
    x, p = C.input_variable(3, needs_gradient=True), C.parameter(3, 2)
    f, data = x * x * p, X.copy()
    state, _ = f.forward({x: data}, keep_for_backward=f.outputs)
    data[:], p.value = 0, 0
    assert_array_equal(f.backward(state, {f.output: X}, [x])[x], 4 * X * X)
    assert_array_equal(f.backward(state, X, [p])[p], (X**3).sum(axis=0))
    with pytest.raises(C.ShapeError):
        f.backward(state, X[:1], [x])


class Cube(C.UserFunction):
    def infer_outputs(self):
        (x,) = self.inputs
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

    def forward(self, x, device=None, outputs_to_retain=None):
        return x, x**3

    def backward(self, x, root_gradients):
        return 3 * x**2 * root_gradients


@pytest.mark.parametrize(
    "cube",
    [
        lambda x: C.user_function(Cube([x])),
        lambda x: Cube([x]),
        lambda x: C.user_function(Cube([C.placeholder()]))(x),
    ],
    ids=["wrapped", "bare", "cloned"],
)
def test_a_user_function_between_compiled_operations(cube, backend):
    x = C.input_variable(3, needs_gradient=True)
    f = cube(x + 1) * 2
    assert_allclose(f.eval(X), 2 * (X + 1) ** 3)
    assert_allclose(f.grad(X), 6 * (X + 1) ** 2)


def test_a_user_function_has_a_jacobian(backend):
    x = C.input_variable(3)
    found = C.jacobian(C.user_function(Cube([x])), x).eval(X)
    assert_allclose(found, 3 * X[:, None] ** 2 * np.eye(3))


def test_a_user_function_of_the_wrong_shape_is_named(backend):
    class Short(Cube):
        def forward(self, x, device=None, outputs_to_retain=None):
            return None, x[:, :2]

    with pytest.raises(C.ShapeError, match=r"Short\.forward has shape \(2, 2\)"):
        C.user_function(Short([C.input_variable(3)])).eval(X)


def test_a_long_chain_needs_no_recursion():
    p = C.placeholder()
    chain, one = p, C.constant(1)
    for _ in range(20_000):
        chain = chain + one
    chain = chain(C.input_variable(3, needs_gradient=True, name="x"))
    assert chain.find_by_name("x") is chain.arguments[0]
    with C.debugging.use_backend("reference"):
        gradient, value = chain.grad(X, outputs=[chain])
    assert_array_equal(value, X + 20_000)
    assert_array_equal(gradient, 1)


def test_a_dropped_graph_is_freed_while_its_leaves_live_on(backend):
    x, p = C.input_variable(3), C.parameter(3, 2)
    f, data = C.tanh(x * p), X.copy()
    f.eval({x: data})
    f.grad({x: data}, wrt=[p])
    references = [weakref.ref(item) for item in (f, f.output, data)]
    del f, data
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
