"""Formulas over free lengths give what they give over fixed ones."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import graphkit as C

FORMULAS = {
    "differences": lambda u, n: C.compute((n - 1, 3), lambda i, j: u[i + 1, j] - u[i, j]),
    "stencil": lambda u, n: C.compute((n, 3), lambda i, j: u[i - 1, j] * u[i + 2, j + 1], "wrap"),
    "zero": lambda u, n: C.compute(n + 1, lambda i: u[i, 0] * u[2 * i - 1, i], "zero"),
    "reversed": lambda u, n: C.compute(2 * n, lambda i: u[n - 1 - i // 2, i % 3]),
    "numbers": lambda u, n: C.compute((n, 3), lambda i, j: (0.1 * i + j) * u[i, j] / n),
    "pairs": lambda u, n: C.compute(
        (n, n), lambda i, k: C.sum_over(3, lambda j: u[i, j] * u[k, j]) * (i <= k)
    ),
    "sum": lambda u, n: C.compute(3, lambda j: C.sum_over(n, lambda k: u[k, j] + 1)),
    "window": lambda u, n: C.compute(n - 2, lambda i: C.sum_over(3, lambda k: u[i + k, k])),
    "from_data": lambda u, n: C.compute(n, lambda i: u[i, (u[i, 0] > 0) * 2]),
    "trace": lambda u, n: (lambda m: C.sum_over(n, lambda k: m[k, k]))(C.times_transpose(u, u)),
}


def built(name, length):
    u = C.input_variable((length, 3), np.float64, needs_gradient=True, name="u")
    return FORMULAS[name](u, C.shape_of(u)[0])


@pytest.mark.parametrize("name", FORMULAS)
def test_values_gradients_and_files(name, rng, tmp_path):
    free = built(name, C.FreeDimension)
    free.save(tmp_path / "model")
    free.save(tmp_path / "model.onnx")
    loaded = C.load_model(tmp_path / "model")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for length in (5, 3):
        data = rng.normal(size=(2, length, 3))
        with C.debugging.use_backend("reference"):
            wanted, slope = built(name, length).eval(data), built(name, length).grad(data)
            assert_allclose(free.grad(data), slope, strict=True)
        assert_allclose(loaded.eval(data), wanted, strict=True)
        assert_allclose(session.run(None, {"u": data})[0], wanted, strict=True)


def test_a_length_that_leaves_nothing_gives_an_empty_result():
    assert built("window", C.FreeDimension).eval(np.ones((2, 1, 3))).shape == (2, 0)


def test_indices_are_checked_against_free_lengths():
    u, v = C.input_variable(C.FreeDimension), C.input_variable(C.FreeDimension)
    (n,) = C.shape_of(u)
    for shift in (-1, 1):
        with pytest.raises(IndexError, match="boundary rule"):
            C.compute(n, lambda i, shift=shift: u[i + shift])
    for formula in (lambda i: v[i], lambda i: u[1 - i] + v[0]):
        f = C.compute(n, formula)
        with pytest.raises(IndexError, match="out of range"):
            f.eval({u: [[1, 2, 3]], v: [[1, 2]]})
    assert C.compute(n, lambda i: v[i]).eval({u: [[1]], v: [[7, 8]]}).tolist() == [[7]]
    with pytest.raises(C.ShapeError, match=r"C\.shape_of"):
        C.compute(u.shape, lambda i: u[i])
