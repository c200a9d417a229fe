"""An exported file is right at every length, or fails where graphkit does."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import graphkit as C
from graphkit.onnx import verification
from graphkit.onnx.writing import export as export_module
from tests.onnx_files.test_control_flow import floats, load, model_of, run

L, FREE = C.layers, C.FreeDimension
RUNTIME_ERRORS = runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException
LENGTHS = [*range(1, 10), 127, 128, 129, 199, 200, 201, 300]


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


def in_runtime(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def exported(function, folder, **options):
    function.save(folder / "out.onnx", **options)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    return onnx.load(folder / "out.onnx")


def assert_same(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4, strict=True)


def on_columns(nodes):
    """`t` is the number of columns, and `cN` and `mN` are the vectors [N] and [-N]."""
    numbers = [f"int64[1] c{n} = {{{n}}}, int64[1] m{n} = {{{-n}}}" for n in (0, 1, 2, 3, 5, 200)]
    return model_of(f"""g (float[N, T] x) => (y) <{", ".join(numbers)}> {{
        t = Shape<start = 1>(x) {nodes} }}""")


def branching(condition, then="a = Neg(x)", otherwise="a = Abs(x)", result="y"):
    return f"""{result} = If({condition}) <then_branch = p () => (a) {{ {then} }},
        else_branch = q () => (a) {{ {otherwise} }}>"""


PAD_BY_E = "p = Concat<axis = 0>(c0, c0, c0, e) y = Pad(x, p)"
IMPORTED = {
    "first-200": "y = Slice(x, c0, c200, c1)",
    "first-5": "y = Slice(x, c0, c5, c1)",
    "last-200": "y = Slice(x, m200, t, c1)",
    "from-200": "y = Slice(x, c200, t, c1)",
    "inner": "y = Slice(x, c3, m2, c1, c2)",
    "backwards": "y = Slice(x, c200, c2, c1, m3)",
    "back-from-the-end": "y = Slice(x, m5, m200, c1, m1)",
    "of-the-batch": "y = Slice(x, c0, c2, c0)",
    "mean-of-a-slice": "s = Slice(x, c0, c200, c1) y = ReduceMean(s, c1)",
    "slice-twice": "s = Slice(x, c2, c200, c1) y = Slice(s, m5, m1, c1)",
    "length-of-a-slice": "s = Slice(x, c0, c200, c1) y = Shape(s)",
    "pad-or-crop": "e = Sub(c5, t) " + PAD_BY_E,
    "pad-to-200": "d = Sub(c200, t) e = Max(d, c0) " + PAD_BY_E,
    "pad-to-a-multiple": "n = Neg(t) e = Mod(n, c5) " + PAD_BY_E,
    "truncated": "d = Sub(t, c200) h = Div(d, c3) a = Abs(h) y = ConstantOfShape(a)",
    "range": "n = Squeeze(t) a = Squeeze(c200) s = Squeeze(m3) y = Range(n, a, s)",
    "where": "c = Less(t, c200) n = Where(c, c2, c3) r = Concat<axis = 0>(c1, n) y = Tile(x, r)",
    "if-greater": "c = Greater(t, c200) " + branching("c"),
    "if-equal": "c = Equal(t, c200) " + branching("c"),
    "if-typical": "k = Constant<value_ints = [128]>() c = Equal(t, k) " + branching("c"),
    "if-odd": "r = Mod(t, c2) c = Equal(r, c1) " + branching("c"),
    "if-longer": "c = Less(t, c5) " + branching("c", "a = Concat<axis = 1>(x, x)"),
    "if-square": "n = Shape<end = 1>(x) c = Equal(n, t) " + branching("c", "a = Transpose(x)"),
    "two-ifs": "c = Less(t, c5) d = Less(t, c200) "
    + branching("c", result="z")
    + branching("d", "a = Exp(z)", "a = Concat<axis = 1>(z, x)"),
    "broadcast": "s = Slice(x, c0, c1, c1) y = Add(x, s)",
    "loop": """d = Sub(t, c5) n = Squeeze(d) y = Loop(n, "", x) <
        body = b (int64 i, bool on, float[N, T] h) => (bool go, float[N, T] k) {
            go = Identity(on) k = Sin(h) }>""",
    "same-pooling": """u = Unsqueeze(x, c1)
        y = MaxPool<kernel_shape = [3], strides = [3], auto_pad = "SAME_UPPER">(u)""",
}


@pytest.mark.parametrize("name", IMPORTED)
def test_an_imported_model_is_exported_for_every_length(name, tmp_path):
    original = on_columns(IMPORTED[name])
    function, peer = load(original), in_runtime(original)
    written = exported(function, tmp_path, verify=True)
    again, in_file = load(written), in_runtime(written)
    for data in [floats(3, length) for length in LENGTHS] + [floats(1, 4)]:
        wanted = peer(data)
        assert_same(run(function, data), wanted)
        assert_same(in_file(data), wanted)
        assert_same(run(again, data), wanted)
        shape = wanted[0].shape[len(function.dynamic_axes) :]
        assert all(said in (FREE, n) for said, n in zip(function.shape, shape, strict=True))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("first-5", (FREE,)), ("from-200", (FREE,)), ("mean-of-a-slice", (1,)), ("where", (FREE,))],
)
def test_a_reported_shape_holds_no_guess(name, shape):
    assert load(on_columns(IMPORTED[name])).shape == shape


NATIVE = {
    "first": lambda x: x[:5],
    "last": lambda x: x[-200:],
    "inner": lambda x: x[3:-2:2],
    "backwards": lambda x: x[6:1:-2],
    "back-from-the-end": lambda x: x[-4::-1],
    "element": lambda x: x[4],
    "element-from-the-end": lambda x: x[-4],
    "mean-of-a-slice": lambda x: C.reduce_mean(x[:200], axis=0),
    "difference": lambda x: x[1:] - x[:-1],
    "halves": lambda x: x[::2] + x[1::2],
    "pairs": lambda x: C.reshape(x, (-1, 2)),
    "fixed-shape": lambda x: C.reshape(x, (2, 2)),
    "squeeze": lambda x: C.squeeze(C.reshape(x, (-1, 1)), 0),
    "stencil": lambda x: C.compute((3,), lambda i: x[2 * i + 1]),
    "transposed-convolution": lambda x: C.convolution_transpose(
        C.constant(floats(1, 1, 3)),
        C.reshape(x, (1, -1)),
        2,
        auto_padding=[False],
        output_shape=(1, 8),
    ),
    "top": lambda x: C.combine(C.top_k(x, 3)[0]),
    "fixed-operand": lambda x: x + np.arange(4, dtype="f"),
    "reflect": lambda x: C.pad(x, [(3, 2)], mode=C.ops.REFLECT_PAD),
    "symmetric": lambda x: C.pad(x, [(3, 2)], mode=C.ops.SYMMETRIC_PAD),
    "gather": lambda x: C.gather(x, C.constant([4, 0])),
    "cumsum": lambda x: C.cumsum(x[:200], axis=0),
    "convolution": lambda x: L.Convolution1D(4, 2, strides=3)(C.reshape(x, (1, -1))),
    "padded-convolution": lambda x: L.Convolution1D(2, 2, strides=3, pad=True)(
        C.reshape(x, (1, -1))
    ),
    "pooling": lambda x: C.pooling(C.reshape(x, (1, -1)), C.MAX_POOLING, (4,), (3,)),
    "padded-pooling": lambda x: C.pooling(C.reshape(x, (1, -1)), C.AVG_POOLING, (4,), (3,), [True]),
    "ceiling": lambda x: C.pooling(
        C.reshape(x, (1, -1)), C.MAX_POOLING, (3,), (2,), ceil_out_dim=True
    ),
}


def assert_right_or_fails_too(function, in_file, *arrays):
    try:
        wanted = run(function, *arrays)
    except (ValueError, IndexError):
        with pytest.raises(RUNTIME_ERRORS):
            in_file(*arrays)
    else:
        assert_same(in_file(*arrays), wanted)


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_model_is_exported_for_every_length(name, tmp_path):
    function = NATIVE[name](C.input_variable(FREE))
    in_file = in_runtime(exported(function, tmp_path))
    for length in LENGTHS:
        assert_right_or_fails_too(function, in_file, floats(2, length))


@pytest.mark.parametrize("combine", [C.plus, lambda a, b: C.reduce_mean(a * b, axis=0)])
def test_a_free_length_of_one_broadcasts(combine, tmp_path):
    function = combine(C.input_variable(FREE), C.input_variable(FREE))
    in_file = in_runtime(exported(function, tmp_path))
    for lengths in itertools.product([1, 2, 3], repeat=2):
        assert_right_or_fails_too(function, in_file, *[floats(2, n) for n in lengths])


def test_an_imported_window_must_fit(tmp_path):
    pooling = "u = Unsqueeze(x, c1) y = MaxPool<kernel_shape = [4], strides = [3]>(u)"
    function = load(on_columns(pooling))
    in_file = in_runtime(exported(function, tmp_path))
    for length in range(1, 9):
        assert_right_or_fails_too(function, in_file, floats(2, length))


def test_too_many_cases_are_refused_with_the_cure(tmp_path):
    nodes = "z0 = Identity(x) "
    for k in range(20):
        nodes += f"k{k} = Constant<value_ints = [{3 * k + 2}]>() less{k} = Less(t, k{k}) "
        nodes += branching(f"less{k}", f"a = Neg(z{k})", f"a = Sin(z{k})", f"z{k + 1}")
    function = load(on_columns(nodes + " y = Identity(z20)"))
    with pytest.raises(ValueError, match="Give the inputs fixed lengths"):
        function.save(tmp_path / "out.onnx")
    fixed = function.clone("share", {function.arguments[0]: C.input_variable(30)})
    data = floats(2, 30)
    assert_same(in_runtime(exported(fixed, tmp_path))(data), run(function, data))


@pytest.mark.parametrize("name", ["first-200", "if-greater", "if-equal"])
def test_verifying_tries_both_sides_of_a_threshold(name, tmp_path, monkeypatch):
    tried, draw = set(), verification.sample_feed

    def recording(*arguments):
        feed = draw(*arguments)
        tried.update(array.shape[1] for array in feed.values())
        return feed

    monkeypatch.setattr(verification, "sample_feed", recording)
    exported(load(on_columns(IMPORTED[name])), tmp_path, verify=True)
    assert tried >= {199, 200, 201}


def test_verifying_finds_a_lost_branch(tmp_path, monkeypatch):
    cases_of = export_module.cases_of
    monkeypatch.setattr(export_module, "cases_of", lambda *given: cases_of(*given)[:1])
    with pytest.raises(ValueError, match="onnxruntime"):
        exported(load(on_columns(IMPORTED["if-greater"])), tmp_path, verify=True)


def test_verifying_finds_the_batch_inside_a_state(tmp_path):
    text = """g (float[N, T] x, float[2, N, 1] state) => (y) <int64 zero = {0}> {
        h = Gather(state, zero) y = Concat<axis = 1>(x, h) }"""
    in_file = in_runtime(exported(load(model_of(text)), tmp_path, verify=True))
    assert in_file(floats(4, 5), floats(2, 4, 1))[0].shape == (4, 6)
