"""`C.quantize` and `graphkit convert --quantize`."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit import layers as L
from graphkit.cli import main

INTEGER_KERNELS = ("QLinearConv", "QGemm", "MatMulIntegerToFloat", "QLinearMatMul")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with C.debugging.use_backend("reference"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


def ragged():
    return [normal(length, 16) for length in (3, 8, 1, 5)]


def run(content, **feed):
    return onnxruntime.InferenceSession(content).run(None, feed)[0]


def relative(got, want):
    got, want = [np.concatenate([np.ravel(row) for row in x]) for x in (got, want)]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def dense():
    layers = [L.Dense(64, C.relu, init_bias=0.1), L.Dense(10, name="y")]
    return L.Sequential(layers)(C.input_variable(32, name="x"))


def convolutional():
    model = L.Sequential(
        [
            *[L.Convolution2D(3, 16, pad=True), L.BatchNormalization(1, name="n"), C.relu],
            L.MaxPooling((2, 2), strides=2),
            L.ResNetBlock(L.Convolution2D(3, 16, pad=True, init_bias=0.1)),
            *[L.Convolution2D(3, 16, C.relu), L.Dropout(0.1), L.Dense(10)],
        ]
    )(C.input_variable((3, 8, 8)))
    model.n.aggregate_variance.value, model.n.aggregate_mean.value = 2, 0.3
    return model


def recurrent(cell):
    return L.Dense(10, name="y")(L.Recurrence(cell)(C.sequence.input_variable(16, name="x")))


def attending():
    words = L.Embedding(32)(C.one_hot(C.input_variable(C.FreeDimension), 100))
    return L.Dense(10, input_rank=1)(L.MultiHeadAttention(32, 4, causal=True)(words))


def upsampling():
    hidden = L.Convolution2D(3, 16)(C.input_variable((8, 6, 6)))
    return L.ConvolutionTranspose2D(3, 16, strides=2)(hidden)


def reusing():
    layer, x = L.Dense(48, bias=False), C.input_variable(48)
    return layer(C.tanh(layer(x))) + x


#: The model, its data, its products with weights, and how many of those can work on integers.
MODELS = {
    "dense": (dense, normal(70, 32), 2, 2),
    "convolutional": (convolutional, normal(20, 3, 8, 8), 4, 4),
    "upsampling": (upsampling, normal(5, 8, 6, 6), 2, 1),
    "reusing": (reusing, normal(9, 48), 2, 2),
    "lstm": (lambda: recurrent(L.LSTM(32)), ragged(), 2, 1),
    "gru": (lambda: recurrent(L.GRU(32)), ragged(), 2, 1),
    "scan": (lambda: recurrent(L.LSTM(32, use_peepholes=True)), ragged(), 3, 2),
    "attention": (attending, np.arange(98, dtype="f").reshape(14, 7), 5, 5),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_the_file_is_small_standard_fused_close_and_loads_again(name, is_calibrated):
    build, data, products, integer_products = MODELS[name]
    model = build()
    result = C.quantize(model, data if is_calibrated else None, "q.onnx")
    model.save("floats.onnx")
    sizes = [Path(x).stat().st_size for x in ("q.onnx", "floats.onnx")]
    assert sizes == [result.size, result.float_size] and sizes[0] < 0.5 * sizes[1]
    onnx.checker.check_model("q.onnx", full_check=True)
    assert [x.domain for x in onnx.load("q.onnx").opset_import] == [""]

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession("q.onnx", options)
    kernels = Counter(x.op_type for x in onnx.load("fused.onnx").graph.node)
    assert sum(kernels[x] for x in INTEGER_KERNELS) == integer_products * is_calibrated
    assert (result.products, result.integer_products) == (
        products,
        integer_products * is_calibrated,
    )

    (change,) = result.changes.values()
    moved = relative(C.load_model("q.onnx").eval(data), model.eval(data))
    assert 0 < moved < 0.03 and 0 < change.relative < 0.03
    if is_calibrated:  # graphkit's arithmetic is exact, so this also shows that nothing saturates
        assert change.relative == pytest.approx(moved, rel=0.05)


def test_the_report_is_what_onnxruntime_gives():
    model, data = dense(), normal(500, 32)
    result = C.quantize(model, data)
    got, want = run(result.content, x=data), model.eval(data)
    same_top = np.mean(got.argmax(1) == want.argmax(1))
    assert same_top < 1 and not list(Path().iterdir())
    expected = np.abs(got - want).max(), relative(got, want), same_top
    assert result.changes["y"] == pytest.approx(expected, rel=1e-3)
    assert f"output 'y': moved by {relative(got, want):.2%}" in str(result)


def test_the_largest_products_do_not_saturate():
    model, data = L.Dense(16, init=1)(C.input_variable(64, name="x")), np.ones((4, 64), "f")
    result = C.quantize(model, data)
    np.testing.assert_allclose(run(result.content, x=data), 64, rtol=1e-5)
    tensors = map(
        onnx.numpy_helper.to_array, onnx.load_from_string(result.content).graph.initializer
    )
    assert 2 * 255 * max(int(x.max()) for x in tensors if x.dtype == np.int8) < 2**15


def test_a_channel_with_next_to_no_weights_keeps_its_bias():
    weights = normal(8, 3) * np.float32([1, 1e-9, 0])
    model = L.Dense(3, init=weights, init_bias=5)(C.input_variable(8, name="x"))
    result = C.quantize(model, normal(9, 8))
    assert result.integer_products == 1
    np.testing.assert_allclose(run(result.content, x=normal(9, 8))[:, 1:], 5, rtol=1e-5)


@pytest.mark.parametrize("outlier", [1e4, np.inf])
def test_a_value_whose_range_is_all_outliers_stays_a_float(outlier):
    model, data = L.Dense(8)(C.input_variable(32, name="x")), normal(50, 32)
    data[0, 0] = outlier
    result = C.quantize(model, data, verify=False)
    assert result.integer_products == 0 and result.changes == {}
    assert relative(run(result.content, x=data[1:]), model.eval(data[1:])) < 0.02


def test_what_a_product_is_added_to_may_be_data_and_lengths_may_choose_a_branch():
    a, b = C.input_variable(32, name="a"), C.input_variable(8, name="b")
    rows = [C.input_variable((C.FreeDimension, 32), name=name) for name in "ab"]
    weights = C.parameter(init=normal(32, 8))
    for model, feed in [
        (a @ weights + b, {"a": normal(9, 32), "b": 5 * normal(9, 8)}),
        ((rows[0] + rows[1]) @ weights, {"a": normal(3, 1, 32), "b": normal(3, 4, 32)}),
    ]:
        assert 0 < relative(run(C.quantize(model, feed).content, **feed), model.eval(feed)) < 0.02


def test_a_table_of_indices_stays_exact():
    table = C.constant(np.arange(1000, 1040, dtype="f").reshape(5, 8))
    model = C.combine(C.gather(table, C.input_variable((), name="k")), dense())
    feed = {"k": np.float32([4, 1]), "x": normal(2, 32)}
    np.testing.assert_array_equal(run(C.quantize(model, feed).content, **feed), table.value[[4, 1]])


def test_all_forms_of_the_data_give_one_file():
    def refilled(data):
        memory = np.empty_like(data[:2])
        for start in (0, 2):
            memory[:] = data[start : start + 2]
            yield memory

    rows, steps = normal(4, 32) * np.float32([[1], [1], [2], [2]]), ragged()
    steps[3] *= 3  # so the second half has the wider range
    for model, data in ((dense(), rows), (recurrent(L.GRU(4)), steps)):
        halves = [data[:2], data[2:]]
        forms = [{"x": data}, list(data), halves, iter(halves), [{"x": x} for x in halves]]
        forms += [refilled(data), data.tolist()] if data is rows else []
        contents = {C.quantize(model, x, verify=False).content for x in (data, *forms)}
        assert len(contents) == 1 and C.quantize(model, halves[0]).content not in contents


def test_bad_input_is_refused_and_the_old_file_stays():
    Path("q.onnx").write_text("old")
    for model, data, message in [
        (dense(), [], "no samples"),
        (dense(), normal(0, 32), "no samples"),
        (dense(), normal(3, 32) * np.nan, "has a NaN"),
        (dense(), normal(3, 31), "shape"),
        (dense(), "q.onnx", "then its data"),
        (C.tanh(C.input_variable(32)), normal(3, 32), "nothing to quantize"),
        (L.Dense(2)(C.reshape(C.input_variable(C.FreeDimension), 5)), None, "or verify=False"),
        (L.Dense(2), normal(3, 32), "placeholders"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            C.quantize(model, data, "q.onnx")
    assert Path("q.onnx").read_text() == "old"


def test_the_command_takes_padded_sequences_or_no_data(capsys):
    (model := recurrent(L.GRU(8))).save("in.model")
    padded = [np.pad(x, [(0, 8 - len(x)), (0, 0)], constant_values=99) for x in ragged()]
    np.savez("data.npz", x=padded, x_lengths=[len(x) for x in ragged()])
    for options, data in (([], None), (["--data", "data.npz"], ragged())):
        assert main(["convert", "in.model", "q.onnx", "--quantize", "--opset=18", *options]) == 0
        wanted = C.quantize(model, data, opset=18)
        assert Path("q.onnx").read_bytes() == wanted.content
        assert capsys.readouterr().out == f"{wanted}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.model --quantize", "only for ONNX"),
        ("out.onnx --data good.npz", "only for --quantize"),
        ("good.npz --format onnx --quantize --data good.npz", "the file that is read"),
        ("out.onnx --quantize --data in.model", "in.model has"),
        ("out.onnx --quantize --data rows.npy", "not an .npz file"),
        ("out.onnx --quantize --data objects.npz", "not an .npz file"),
        ("out.onnx --quantize --data labelled.npz", "has 'labels', but the model's inputs are x"),
    ],
)
def test_the_command_refuses(arguments, message, capsys):
    dense().save("in.model")
    np.savez("good.npz", normal(3, 32))
    np.save("rows.npy", normal(3, 32))
    np.savez("objects.npz", x=np.array([{}]))
    np.savez("labelled.npz", x=normal(3, 32), labels=[1, 2, 3])
    assert main(["convert", "in.model", *arguments.split()]) == 1
    assert message in capsys.readouterr().err and not list(Path().glob("out.*"))
