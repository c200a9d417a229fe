"""Results whose lengths only the data tells, sequences of tensors, and narrow types."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphkit as C
from graphkit.graph.run.plan import Plan
from tests.onnx_files.peers import assert_like_runtime, model_of
from tests.onnx_files.test_control_flow import floats, load, run


@pytest.fixture(autouse=True)
def _reference():
    with C.debugging.use_backend("reference"):
        yield


NUMBERS = {"zero": 0, "one": 1, "back": -2, "first": [0], "ones": [1], "rest": [-1], "down": [-2]}


@pytest.mark.parametrize(
    "body",
    [
        "y = Range(zero, n, one)",
        "y = Range(n, zero, back)",
        "f = Cast<to = 1>(n) t = ReduceMin<keepdims = 0>(x) d = Abs(t) y = Range(t, f, d)",
        "y = ConstantOfShape(size)",
        "r = Flatten<axis = 0>(x) s = Concat<axis = 0>(size, ones) y = Expand(r, s)",
        "s = Concat<axis = 0>(ones, size) y = Tile(x, s)",
        "y = Slice(x, first, size, ones)",
        "s = Neg(size) y = Slice(x, rest, s, ones, down)",
        "y, i = TopK(x, size)",
        "m = Max(size, ones) s = Concat<axis = 0>(first, m, rest) y = Reshape(x, s)",
    ],
)
def test_a_length_from_the_data(body):
    model = model_of("float[N, T] x, int64 n", f"size = Unsqueeze(n, first) {body}", "y", NUMBERS)
    assert_like_runtime(model, *[(floats(2, 6), n) for n in (3, 1, 0)], (floats(3, 4), 4))


@pytest.mark.parametrize(
    ("body", "problem"),
    [("y = ConstantOfShape(n)", "negative length"), ("y = Range(one, zero, n)", "finite number")],
)
def test_lengths_that_there_cannot_be(body, problem):
    function = load(model_of("int64[1] n", body, "y", NUMBERS))
    with pytest.raises(ValueError, match=problem):
        run(function, [-1 if "Shape" in body else 0])


def test_a_measured_length_keeps_its_meaning_when_others_become_numbers():
    """For a length of 1 the model is lowered with numbers, and does not measure the Range."""
    body = """t = Size(x) f = Cast<to = 1>(t) y = Range(low, f, step)
        r = Relu(x) z = NonZero(r) w = Add(x, other)"""
    constants = {"low": np.float32(0), "step": np.float32(1)}
    model = model_of("float[A] x, float[B] other", body, "y, z, w", constants)
    x = np.float32([1, -1, 2, -2, 3])
    assert_like_runtime(model, (x, x), (x, x[:1]), (-abs(x), x[:1]))


def test_an_empty_selection_is_lowered_once_for_all_lengths(monkeypatch):
    body = """m = IsNaN(x) found = NonZero(m) at = Transpose(found) old = GatherND(x, at)
        new = Neg(old) y = ScatterND(x, at, new)"""
    function = assert_like_runtime(model_of("float[N] x", body), [floats(4)])
    monkeypatch.delattr(Plan, "_lower")
    for length in (5, 9):
        np.testing.assert_array_equal(run(function, floats(length))[0], floats(length))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(backend, rng, centred):
    body = (
        f"y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least)"
    )
    inputs = "float[N, B, 4] boxes, float[N, K, B] scores, int64[1] most, float[1] least"
    model = model_of(inputs, body, "y", {"overlap": np.float32([0.2])})
    cases = [
        (
            rng.random((2, 30, 4), "f"),
            rng.random((2, 3, 30), "f").round(1),
            [most],
            np.float32([least]),
        )
        for most, least in ((4, 0.3), (2**62, 0), (5, 2))
    ]
    assert_like_runtime(model, *cases)


@pytest.mark.parametrize("options", ["", "<sorted = 0>", "<axis = 0>", "<axis = 1, sorted = 0>"])
def test_unique(rng, options):
    model = model_of("float[N, T] x", f"y, a, b, c = Unique{options}(x)", "y, a, b, c")
    assert_like_runtime(model, *[[rng.integers(0, 2, x).astype("f")] for x in ((9, 3), (2, 8))])


APPENDING = """none = SequenceEmpty()
    rows = SplitToSequence<keepdims = 0>(x) n = SequenceLength(rows)
    h = ReduceSum<keepdims = 0>(x, first)
    all, last = Loop(n, "", none, h) <body = b (int64 k, bool c, s, u) => (d, t, v) {
        d = Identity(c) row = SequenceAt(rows, k) m = Mul(row, w) a = Add(u, m) v = Tanh(a)
        t = SequenceInsert(s, v) }>"""


@pytest.mark.parametrize(
    "body",
    [
        f"{APPENDING} y = ConcatFromSequence<axis = 1, new_axis = 1>(all)",
        f"{APPENDING} s = SequenceInsert(all, last) y = ConcatFromSequence<axis = 0>(s)",
        "s = SplitToSequence<axis = 1>(x) y = SequenceAt(s, back)",
        "two = Neg(back) y = SplitToSequence<axis = 1>(x, two)",
        "a = SequenceConstruct(x, w) b = SequenceInsert(a, w, zero) y = SequenceErase(b)",
        "s = SequenceConstruct(x, w) y = SequenceMap(s, w) "
        "<body = f (float[] a, float[] b) => (float[] c) { c = Mul(a, b) }>",
        "o = Optional(x) c = OptionalHasElement(o) v = OptionalGetElement(o) y = Where(c, v, w)",
        """t = ReduceMin<keepdims = 0>(x) c = Cast<to = 9>(t) s = If(c) <
            then_branch = t () => (a) { a = SequenceConstruct(x, w) },
            else_branch = e () => (a) { n = Neg(x) a = SequenceConstruct(n, w) }>
            y = Identity(s)""",
    ],
)
def test_sequences_and_optionals(body):
    model = model_of("float[N, 3] x", body, "y", NUMBERS | {"w": floats(3)})
    assert_like_runtime(model, [floats(5, 3)], [np.eye(3, dtype="f")[:2]])


def test_a_sequence_built_in_a_loop_has_a_gradient(backend):
    body = f"{APPENDING} z = ConcatFromSequence<axis = 0>(all) y = ReduceSum<keepdims = 0>(z)"
    function = load(model_of("double[4, 3] x", body, "y", NUMBERS | {"w": np.ones(3)}))
    (w,), feed = function.parameters, {function.arguments[0]: floats(4, 3).astype("d")}

    def moved_by(change):
        w.value = 1 + change
        return function.eval(feed)

    gradient = function.grad(feed, [w])
    slopes = [(moved_by(x) - moved_by(-x)) / 2e-6 for x in np.eye(3) * 1e-6]
    np.testing.assert_allclose(gradient, slopes, atol=1e-7)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = SplitToSequence(x)", "length is not fixed"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "no position 1"),
        ("s = SequenceConstruct(x) y = Relu(s)", "takes a tensor"),
        ("y = SequenceAt(x, zero)", "needs a sequence"),
        ("y = SequenceEmpty()", "only empty"),
    ],
)
def test_refusals(body, problem):
    with pytest.raises(ValueError, match=problem):
        load(model_of("float[N, 3] x", body, "y", NUMBERS))


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_every_float16_is_rounded_to_8_bits_as_ml_dtypes_does(backend, name):
    dtype, x = getattr(ml_dtypes, f"float8_{name}"), np.arange(2**16, dtype="u2").view("f2")
    body = (
        f"y = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}, saturate = 0>(x)"
    )
    with np.errstate(all="ignore"):
        (y,), want = (
            run(load(model_of("float16[N] x", body, opset=21)), x),
            x.astype(dtype).astype("f"),
        )
    np.testing.assert_array_equal(y, want, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn])
def test_weights_of_a_narrow_type(rng, dtype):
    body = "w = DequantizeLinear<axis = 0, block_size = 64>(q, scale) y = MatMul(x, w)"
    constants = {"q": rng.integers(0, 8, (128, 80)).astype(dtype), "scale": abs(floats(2, 80)) / 50}
    function = load(model_of("float[N, 128] x", body, "y", constants, 21))
    weights = constants["q"].astype("f") * constants["scale"].repeat(64, 0)
    np.testing.assert_allclose(
        run(function, floats(3, 128))[0], floats(3, 128) @ weights, atol=1e-5
    )


def test_weights_in_bfloat16(backend):
    w, x = [floats(*shape).astype(ml_dtypes.bfloat16) for shape in ((64, 64), (2, 64))]
    (y,) = run(load(model_of("bfloat16[N, 64] x", "y = MatMul(x, w)", "y", {"w": w})), x)
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y.astype("f"), x.astype("f") @ w.astype("f"), 2**-8, 1e-5)
