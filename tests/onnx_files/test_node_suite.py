"""ONNX's own node tests, and what they leave out: free lengths, old opsets and gradients."""

import unittest

import numpy as np
import onnx
import onnx.backend.test
import pytest

import graphkit.onnx.backend as onnx_backend
from tests.onnx_files import node_suite
from tests.onnx_files.test_control_flow import assert_agrees, floats, load, model_of, run


@pytest.fixture(scope="module")
def cases():
    return node_suite.all_cases()


@pytest.mark.parametrize(("name", "every"), [("reference", 1), ("cpu", 10)])
def test_each_node_test_passes_or_is_refused(cases, name, every):
    passed, _, wrong = node_suite.outcomes(cases[::every], name)
    assert not wrong
    assert len(passed) >= 0.9 * len(cases[::every])


@pytest.mark.usefixtures("cases")
def test_the_runner_of_onnx_accepts_the_backend():
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    tests, result = runner.test_cases["OnnxBackendNodeModelTest"], unittest.TestResult()
    unittest.TestSuite(map(tests, ["test_relu_cpu", "test_top_k_cpu"])).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (2, [], [], [])


def node(inputs, outputs, body, constants=""):
    return f"g ({inputs}) => ({outputs}) {f'<{constants}>' if constants else ''} {{ {body} }}"


def exactly(text, *cases, opset=18):
    assert_agrees(text, *cases, opset=opset, tolerance=0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_adds_and_crops_on_free_axes(backend, mode):
    text = node(
        "float[N, T] x, float v",
        "float[A, B] y",
        f'y = Pad<mode = "{mode}">(x, pads, v)',
        "int64[4] pads = {1, -1, 0, 2}",
    )
    exactly(text, *[(floats(*x), np.float32(7)) for x in ((3, 6), (2, 4))], opset=19)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pad_may_be_wider_than_the_axis(backend, mode):
    body = f'y = Pad<mode = "{mode}">(x, pads)'
    function = load(model_of(node("float[N] x", "float[A] y", body, "int64[2] pads = {7, 5}"), 19))
    for x in (floats(3), floats(1)):
        np.testing.assert_array_equal(run(function, x)[0], np.pad(x, (7, 5), mode))


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Pad<pads = [0, 1, 2, -1], value = 3.0>(x)", "float[A, B] y"),
        ("y, i = TopK<k = 2, axis = 0>(x)", "float[A, B] y, int64[A, B] i"),
        ("i = ArgMax(x) u = ReduceMin<axes = [0]>(x) y = Scatter(x, i, u)", "float[A, B] y"),
        ("y = EyeLike<k = -1, dtype = 7>(x)", "int64[A, B] y"),
    ],
    ids=["Pad", "TopK", "Scatter", "EyeLike"],
)
def test_opset_9(backend, body, outputs):
    exactly(node("float[N, T] x", outputs, body), (floats(4, 3),), opset=9)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_indices(backend, reduction):
    elements = f'y = ScatterElements<axis = -1, reduction = "{reduction}">(x, i, u)'
    indices = [[0, 3, 0, -4, 3], [1, 1, 2, -3, 1]]
    text = node("float[N, 4] x, int64[M, K] i, float[M, K] u", "float[N, 4] y", elements)
    assert_agrees(text, (floats(3, 4), indices, floats(2, 5)))
    rows = f'y = ScatterND<reduction = "{reduction}">(x, i, u)'
    text = node("float[N, 2, 3] x, int64[M, 2] i, float[M, 3] u", "float[N, 2, 3] y", rows)
    assert_agrees(text, (floats(4, 2, 3), [[3, 1], [0, 0], [-1, -1]], floats(3, 3)))


def test_a_plain_scatter_copies_bits(backend):
    text = node("float[N] x, int64[M] i, float[M] u", "float[N] y", "y = ScatterElements(x, i, u)")
    x, updates = np.float32([np.nan, np.inf, -0.0, 1, 2]), np.float32([3, -np.inf, -0.0, np.nan])
    (y,) = run(load(model_of(text)), x, [0, 1, 3, 4], updates)
    assert y.tobytes() == np.float32([3, -np.inf, -0.0, -0.0, np.nan]).tobytes()


@pytest.mark.parametrize(
    "body",
    [
        "y = GatherElements(x, i)",
        "y = GatherND(x, i)",
        "u = Cast<to = 1>(i) y = ScatterElements(x, i, u)",
        "u = GatherND(x, first) y = ScatterND(x, i, u)",
        "n = ReduceMax<keepdims = 0>(i, axis) y = ReverseSequence(x, n)",
    ],
)
def test_an_index_outside_the_data_is_an_error(backend, body):
    constants = "int64[1, 2] first = {0, 0}, int64[1] axis = {0}"
    function = load(model_of(node("float[3, 2] x, int64[1, 2] i", "float[A] y", body, constants)))
    with pytest.raises(IndexError):
        run(function, floats(3, 2), [[0, 4]])


def test_gathers_on_free_axes(backend):
    body = "y = GatherElements<axis = 1>(x, i) z = GatherND<batch_dims = 1>(x, i)"
    text = node("float[N, T, 3] x, int64[N, K, 2] i", "float[N, K, 2] y, float[N, K] z", body)
    exactly(text, (floats(2, 4, 3), [[[3, -1], [0, 2]], [[-4, 1], [1, 1]]]))


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "double"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_orders_extremes_and_ties(backend, dtype, largest):
    limits = np.finfo(dtype) if dtype == "double" else np.iinfo(dtype)
    x = np.array([1, limits.max, limits.min, 1, limits.max - 1, 0], dtype)
    body = f"y, i = TopK<largest = {largest}>(x, k)"
    text = node(f"{dtype}[N] x", f"{dtype}[K] y, int64[K] i", body, "int64[1] k = {5}")
    sign = -1 if largest else 1
    order = sorted(range(6), key=lambda k: sign * x[k].item())[:5]
    values, places = run(load(model_of(text)), x)
    assert (values.tolist(), places.tolist()) == (x[order].tolist(), order)


def test_non_zero_and_compress_may_find_nothing(backend):
    body = """r = Relu(x) y = NonZero(r) top = ReduceMax<keepdims = 0>(r, axis)
        keep = Cast<to = 9>(top) z = Compress<axis = 0>(x, keep)"""
    text = node("float[N, 3] x", "int64[2, A] y, float[B, 3] z", body, "int64[1] axis = {1}")
    exactly(text, (floats(5, 3),), (-abs(floats(2, 3)),), (floats(2, 3),))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab, bc, cd -> da", [(2, 3), (3, 4), (4, 5)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("iii", [(3, 3, 3)]),
        ("bA,c", [(2, 3), (4,)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("i...,->...", [(2, 3), ()]),
    ],
)
def test_einsum_with_free_lengths(backend, equation, shapes):
    inputs = [
        f"float[{', '.join('?' * len(x))}] x{k}".replace("[]", "") for k, x in enumerate(shapes)
    ]
    body = f'y = Einsum<equation = "{equation}">({", ".join(x.split()[-1] for x in inputs)})'
    operands = [floats(*shape) for shape in shapes]
    (got,) = run(load(model_of(node(", ".join(inputs), "float y", body))), *operands)
    np.testing.assert_allclose(got, np.einsum(equation, *operands), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_quantizing_rounds_to_even_and_saturates(backend, opset):
    body = "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)"
    text = node("float[N] x", "int8[N] q, float[N] y", body, "float scale = {0.5}, int8 zero = {3}")
    exactly(text, (np.float32([0.25, 0.75, -0.25, -1.25, 1e3, -1e3]),), opset=opset)


def test_integer_products_with_a_setting_for_each_column(backend, rng):
    constants = """uint8 az = {7}, uint8[3] bz = {1, 200, 90}, float as = {0.01},
        float[3] bs = {0.02, 0.013, 0.007}, float ys = {2.3}, uint8 yz = {100}"""
    body = "p = MatMulInteger(a, b, az, bz) y = QLinearMatMul(a, as, az, b, bs, bz, ys, yz)"
    text = node(
        "uint8[N, 2000] a, uint8[2000, 3] b", "int32[N, 3] p, uint8[N, 3] y", body, constants
    )
    exactly(text, [rng.integers(0, 256, shape, np.uint8) for shape in ((4, 2000), (2000, 3))])


def test_random_operators_have_their_moments_and_draw_afresh(backend):
    body = """u = RandomUniformLike<low = 2.0, high = 4.0, seed = 1.0>(x)
        n = RandomNormal<shape = [40000], mean = 1.0, scale = 3.0, seed = 2.0>()
        b = Bernoulli<seed = 3.0>(x)"""
    function = load(model_of(node("float[N] x", "float[N] u, float[M] n, float[N] b", body)))
    first, second = [run(function, np.full(40000, 0.2, np.float32)) for _ in range(2)]
    moments = [(x.mean(), x.std()) for x in first]
    np.testing.assert_allclose(moments, [(3, 3**-0.5), (1, 3), (0.2, 0.4)], rtol=0.05)
    assert not any(map(np.array_equal, first, second))


@pytest.mark.parametrize(
    "body",
    [
        'y = Pad<mode = "reflect">(w, pads)',
        "y = CumSum<exclusive = 1, reverse = 1>(w, axis)",
        "y = CumProd(w, axis)",
        "y = Trilu(w)",
        "y, places = TopK<largest = 0>(w, two)",
        'y = Einsum<equation = "ij,kj,ki->i">(w, w, square)',
        *[
            f'u = Mul(w, w) y = ScatterElements<axis = 1, reduction = "{x}">(w, i, u)'
            for x in ("none", "add", "mul", "max", "mean")
        ],
    ],
)
def test_gradients_match_finite_differences(backend, body):
    constants = """double[2, 3] w = {0.3, -1.2, 0, 2.1, 0.7, -0.4}, int64 axis = {1},
        double[2, 2] square = {1, 2, 3, 4}, int64[4] pads = {1, 2, 0, 1}, int64[1] two = {2},
        int64[2, 3] i = {0, 0, 1, 2, 1, 2}"""
    ending = "s = Sin(y) total = ReduceSum<keepdims = 0>(s)"
    function = load(model_of(node("", "double total", f"{body} {ending}", constants), 29))
    (w,) = [x for x in function.parameters if x.name == "w"]
    start, step = w.value.copy(), 1e-6
    gradient = function.grad({}, [w])

    def moved_by(change):
        w.value = start + change
        return function.eval()

    slopes = [(moved_by(x) - moved_by(-x)) / (2 * step) for x in np.eye(6).reshape(6, 2, 3) * step]
    np.testing.assert_allclose(gradient, np.reshape(slopes, (2, 3)), atol=1e-7)
