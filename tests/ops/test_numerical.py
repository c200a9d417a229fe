"""Special functions, sorting, FFTs, linear systems and einsum, beyond their rows in the table."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import graphkit as C
from graphkit import ir
from graphkit.graph.lower import Tensor
from graphkit.ops.math.contraction import contracted
from graphkit.ops.math.fourier import Fourier

FREE = C.FreeDimension


def given(shape, dtype=np.float64):
    return C.input_variable(shape, dtype, dynamic_axes=[], needs_gradient=dtype == np.float64)


def exported(function, path, *data, **options):
    """What onnxruntime gives, and the file's operators."""
    function.save(path / "model.onnx", **options)
    session = onnxruntime.InferenceSession(path / "model.onnx")
    feed = {x.name: array for x, array in zip(session.get_inputs(), data, strict=True)}
    return session.run(None, feed)[0], {
        x.op_type for x in onnx.load(path / "model.onnx").graph.node
    }


def test_atan2_at_zeros_and_infinities(backend):
    edges = [0.0, -0.0, 1, -1, 1e-200, -1e200, np.inf, -np.inf, np.nan]
    ys, xs = np.array([*itertools.product(edges, repeat=2)]).T
    y, x = given(len(ys)), given(len(xs))
    angle, wanted = C.atan2(y, x).eval({y: ys, x: xs}), np.arctan2(ys, xs)
    assert_allclose(angle, wanted, rtol=1e-15)
    assert_array_equal(np.signbit(angle[wanted == 0]), np.signbit(wanted[wanted == 0]))
    slope = C.atan2(y, x).grad({y: ys, x: xs}, wrt=[y]).reshape(9, 9)
    assert_allclose(slope.diagonal(), [0, 0, 0.5, -0.5, 0.5e200, -0.5e-200, 0, 0, np.nan])


def test_lgamma_and_its_derivatives(backend, rng):
    data = np.concatenate([rng.uniform(-25, 25, 200), 10 ** rng.uniform(-20, 20, 50)])
    x = given(FREE)
    f = C.lgamma(x)
    assert_allclose(f.eval(data), special.gammaln(data), rtol=1e-14, atol=1e-14)
    poles = [0, -0.0, -1, -7, -1e20, np.inf, -np.inf]
    assert_array_equal(f.eval([*poles, np.nan, 1, 2]), [*[np.inf] * 7, np.nan, 0, 0])
    near = 2.0**-40  # the zeros keep their digits
    assert_allclose(
        f.eval([1 + near, 2 - near]) / near, [-np.euler_gamma, np.euler_gamma - 1], 1e-11
    )
    for order in range(3):
        f = C.gradients(f, x)
        assert_allclose(f.eval(data), special.polygamma(order, data), rtol=1e-10, atol=1e-13)


def test_exported_expm1_keeps_its_digits(tmp_path):
    data = np.float32([1e-10, -1e-5, 0.3, 3, -np.inf, np.inf])
    assert_allclose(
        exported(C.expm1(given(6, data.dtype)), tmp_path, data)[0], np.expm1(data), 1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
def test_sorting_is_stable_with_nan_last(dtype, rng):
    x = given((3, FREE), np.dtype(dtype))
    results = C.combine(C.sort(x), C.argsort(x), C.argsort(x, descending=True))
    if np.issubdtype(dtype, np.floating):
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *rng.normal(size=30)]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, high, 0, *rng.integers(low, high, 30)]
    for length in (9, 700):  # by a heap, and by radix
        data = rng.choice(np.array(values, dtype), (3, length))
        ordered, rising, falling = results(data)
        assert_array_equal(ordered, np.sort(data), strict=True)
        assert_array_equal(rising, np.argsort(data, kind="stable"))
        assert_array_equal(falling, length - 1 - np.argsort(data[:, ::-1], kind="stable")[:, ::-1])


def test_scatter_max_shares_ties_and_passes_nan_on(backend, tmp_path):
    table, updates = given(4), given(5)
    f = C.scatter_max(table, [0, 0, 1, 1, 3], updates)
    data = {table: np.array([2, 0, -np.inf, 1]), updates: np.array([2, 1, 5, 5, np.nan])}
    assert_array_equal(f.eval(data), [2, 5, -np.inf, np.nan])
    slopes = f.grad(data, wrt=[table, updates])
    assert_array_equal(slopes[table], [0.5, 0, 1, 0])
    assert_array_equal(slopes[updates], [0.5, 0, 0.5, 0.5, 0])
    result, operators = exported(f, tmp_path, *[data[x] for x in f.arguments])
    assert_array_equal(result, f.eval(data))
    assert "Scan" not in operators


def test_fft_of_a_free_length(rng, tmp_path):
    x = given((2, FREE))
    f = C.rfft(x)
    for length in (1, 6, 61, 134, 720):  # matrices; a prime that is too large; small factors
        data = rng.normal(size=(2, length))
        assert_allclose(f.eval(data) @ [1, 1j], np.fft.rfft(data), atol=1e-12)
    for opset in (17, 21):
        result, operators = exported(f, tmp_path, data, opset=opset)
        assert_allclose(result @ [1, 1j], np.fft.rfft(data), atol=1e-9)
        assert "DFT" in operators
    assert_allclose(C.load_model(tmp_path / "model.onnx").eval(data), result, atol=1e-9)


@pytest.mark.parametrize("n", [4, 5, 8, 13])
def test_irfft_cuts_and_pads(n, rng):
    data = rng.normal(size=(5, 2))
    with C.debugging.use_backend("reference"):
        found = C.irfft(given((FREE, 2)), n, norm="forward").eval(data)
    assert_allclose(found, np.fft.irfft(data @ [1, 1j], n, norm="forward"), atol=1e-12)


def multiplications(result):
    products = [x for x in ir.toposort([result]) if isinstance(x.op, ir.MatMul)]
    return sum(x.size * x.inputs[0].shape[-1] for x in products)


@pytest.mark.parametrize("n", [2**20, 1_000_003, 2 * 500_009])
def test_fft_takes_n_log_n(n):
    work = multiplications(Fourier().expand(ir.Input(0, (n, 2), ir.FLOAT32)()))
    assert n < work < 150 * n * np.log2(n)


def test_einsum_chooses_its_order():
    shapes = [(100, 100), (100, 100), (100, 100), (100,)]
    operands = [Tensor(ir.Input(k, shape, ir.FLOAT32)()) for k, shape in enumerate(shapes)]
    assert multiplications(contracted("ij,kl,jk,l->i", operands).node) == 3 * 100 * 100


def test_solve_pivots_and_marks_singular_matrices(backend, rng):
    a, b = given((FREE, FREE, FREE)), given(FREE)
    f = C.solve(a, b)
    matrices = [[[1e-30, 1], [1, 1]], [[1, 2], [2, 4]], [[0, 1], [0, 1]]]
    assert_allclose(f.eval({a: matrices, b: [1, 2]}), [[1, 1], [np.nan] * 2, [np.nan] * 2])
    matrices, vector = rng.normal(size=(2, 40, 40)), rng.normal(size=40)
    assert_allclose(f.eval({a: matrices, b: vector}), np.linalg.solve(matrices, vector), atol=1e-10)


def test_cholesky_reads_one_triangle_and_marks_matrices_without_a_factor(backend):
    matrices = [[[4, 2], [np.nan, 10]], [[1, 2], [2, 1]], [[0, 0], [0, 1]], [[1, 1], [1, 1]]]
    found = C.cholesky(given((4, 2, 2)), upper=True).eval(matrices)
    assert_array_equal(found[0], [[2, 1], [0, 3]])
    assert np.isnan(found[1:]).all()


SMOOTH = {
    "solve": lambda x: C.solve(x + 4 * np.eye(3), x[:, :2]),
    "cholesky": lambda x: C.cholesky(x + 6 * np.eye(3)),
    "fft": lambda x: C.irfft(C.square(C.rfft(x, 4))),
    "atan2": lambda x: C.atan2(x, C.flip(x)),
    "resize": lambda x: C.resize(x, (2, 5), mode="cubic", antialias=True),
    "scatter_max": lambda x: C.scatter_max(x, [0, 0, 2], C.flip(x) * 1.1),
    "huber_loss": lambda x: C.huber_loss(x, 0.1, delta=0.5),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives_in_forward_mode(name, rng):
    x, data, direction = given((3, 3)), rng.normal(size=(3, 3)), rng.normal(size=(3, 3))
    slope = C.gradients(C.sin(SMOOTH[name](x)), x)
    with C.debugging.use_backend("reference"):
        above, below = [slope.eval(data + step * direction) for step in (1e-6, -1e-6)]
        found = C.jvp(slope, x, C.constant(direction, dtype=np.float64)).eval(data)
    assert_allclose(found, (above - below) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"size": 3}, [0, 1, 9]),
        ({"size": 3, "mode": "nearest-exact"}, [0, 4, 16]),
        ({"size": 3, "mode": "linear", "align_corners": True}, [0, 4, 16]),
        ({"scale_factor": 0.5, "mode": "linear"}, [0.5, 6.5]),
        ({"scale_factor": 0.5, "mode": "linear", "antialias": True}, [1, 7]),
        ({"scale_factor": 0.5, "mode": "cubic"}, [0.21875, 6.125]),
    ],
)
def test_resize_of_a_free_length(options, wanted):
    with C.debugging.use_backend("reference"):
        assert_allclose(C.resize(given(FREE), **options).eval(np.arange(5) ** 2), wanted)


def test_rotary_embedding_of_sequences_heads_and_late_positions(rng):
    data, options = rng.normal(size=(3, 12)).astype("f"), {"interleaved": True, "rotary_dim": 4}

    def wanted(positions):
        heads = data.astype(float).reshape(3, 2, 3, 2) @ [1, 1j]
        heads[..., :2] *= np.exp(1j * np.reshape(positions, (3, 1, 1)) * [1, 0.01])
        return heads.view(float).reshape(3, 12)

    steps = C.rotary_embedding(C.sequence.input_variable(12), num_heads=2, **options)
    short, long = steps.eval([data[:2], data])
    assert_allclose(long, wanted(range(3)), atol=1e-6)
    assert_array_equal(short, long[:2])
    late = 2**24 + np.arange(3)
    found = C.rotary_embedding(data, C.constant(late, dtype=np.int64), 2, **options).eval()
    assert_allclose(found, wanted(late), atol=1e-6)


def test_huber_loss_is_linear_beyond_delta(backend):
    x = given(4)
    loss = C.huber_loss(x, [1, 1, 1, 1], delta=2)
    assert loss.eval([2, -1, 6, -3]) == 0.5 + 2 + 8 + 6
    assert loss.grad([2, -1, np.inf, -3]).tolist() == [1, -2, 2, -2]


AT = np.s_


@pytest.mark.parametrize(
    "key",
    [AT[:, 0], AT[2, 1, -1], AT[..., None, 1], AT[1:2:-1], AT[0, :, [1, 2]], AT[:, 1, [3, 0]]],
    ids=str,
)
def test_numpys_subscripts(key):
    data = np.arange(120, dtype="f").reshape(2, 3, 4, 5)
    with C.debugging.use_backend("reference"):
        found = C.input_variable((3, 4, 5)).np[key].eval(data)
    assert_array_equal(found, np.stack([sample[key] for sample in data]), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: C.stack([x, x[:1]]), "one shape"),
        (lambda x: C.stack(x, 1), "as a list"),
        (lambda x: x.np[[0], [1]], "one list at most"),
        (lambda x: C.einsum("ij,ij,j", x, x), "for 2 operands"),
        (lambda x: C.einsum("ij,jk", x, x), r"\[3, 2\] of 'j'"),
        (lambda x: C.einsum("ij->k", x), "only such letters"),
        (C.fft, "last axis of length 2"),
        (lambda x: C.rfft(x, 0), "at least one point"),
        (lambda x: C.rfft(x, norm="unit"), "no norm"),
        (C.cholesky, "square"),
        (lambda x: C.solve(x[:, :2], [1, 2, 3]), "as many rows"),
        (C.resize, "either a size or"),
        (lambda x: C.resize(x, 1.5), "whole numbers"),
        (lambda x: C.resize(x, scale_factor=0.1), "empty"),
        (lambda x: C.resize(x, 2, align_corners=True), "only in the modes"),
        (C.rotary_embedding, "in pairs"),
        (lambda x: C.rotary_embedding(x[:, :2], np.zeros((2, 1))), "one for each row"),
        (lambda x: C.huber_loss(x, x, 0), "positive delta"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(C.input_variable((2, 3)))
