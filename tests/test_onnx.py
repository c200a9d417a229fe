import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit.onnx.writing import operators as operators_module
from tests.ops.table import CASES


@pytest.fixture
def export(tmp_path):
    def save_and_open(function, **options):
        path = tmp_path / "model.onnx"
        function.save(path, format=C.ModelFormat.ONNX, **options)
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path)

    return save_and_open


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op_runs_in_onnxruntime(case, export):
    for batched in case.batched:
        function, feed = case.build(np.float32, batched)
        session = export(C.combine(function))
        used = {x.name for x in session.get_inputs()}
        (got,) = session.run(None, {x.name: data for x, data in feed.items() if x.name in used})
        wanted = case.expected(feed).astype(np.float32)
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


def test_a_model_keeps_its_names_and_takes_any_batch(export, tmp_path, rng):
    x = C.input_variable(4, name="état: x")
    hidden = C.layers.Dense(8, activation=C.relu)(x)
    model = C.combine(
        C.softmax(C.layers.Dense(3)(hidden), name="policy"), C.layers.Dense(1, name="value")(hidden)
    )
    session = export(model)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("état: x", ["batch", 4])]
    assert [(x.name, x.shape) for x in session.get_outputs()] == [
        ("policy", ["batch", 3]),
        ("value", ["batch", 1]),
    ]
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert sorted(operators) == ["Gemm", "Gemm", "Gemm", "Relu", "Softmax"]
    for size in (1, 17):
        data = rng.normal(size=(size, 4)).astype("f")
        for got, want in zip(session.run(None, {"état: x": data}), model(data), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_repeated_names_and_outputs_stay_apart(export):
    a, b = C.input_variable(1, name="x"), C.input_variable(1, name="x")
    total = C.minus(a, b, name="x_1")
    session = export(C.combine(total, C.alias(total, name="Sub"), C.alias(a)))
    assert [x.name for x in session.get_inputs()] == ["x", "x_2"]
    assert [x.name for x in session.get_outputs()] == ["x_1", "Sub", "output"]
    got = session.run(None, {"x": np.float32([[5]]), "x_2": np.float32([[2]])})
    assert np.ravel(got).tolist() == [3, 3, 5]


@pytest.mark.parametrize("length", [3, 8])
def test_free_lengths_stay_free(length, export, rng):
    x = C.input_variable((C.FreeDimension, 2), name="x")
    y = C.splice(x[::-2], C.reshape(x[1:], (-1, 2)) - C.reduce_mean(x, axis=0), axis=0)
    data = rng.normal(size=(2, length, 2)).astype("f")
    np.testing.assert_allclose(export(y).run(None, {"x": data})[0], y.eval(data), atol=1e-6)


def test_random_draws_have_the_same_distribution(export):
    y = C.random.normal_like(C.input_variable(1000, name="x"), mean=3, scale=2)
    (drawn,) = export(y).run(None, {"x": np.zeros((100, 1000), "f")})
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [3, 2], atol=0.05)


def test_weights_can_go_to_a_second_file(export, tmp_path):
    model = C.layers.Dense(100)(C.input_variable(100, name="x"))
    data = np.ones((2, 100), "f")
    for _ in range(2):
        session = export(model, use_external_files_to_store_parameters=True)
    assert (tmp_path / "model.onnx.data").stat().st_size == model.W.value.nbytes
    np.testing.assert_allclose(session.run(None, {"x": data})[0], model.eval(data), atol=1e-5)


def test_a_refusal_names_the_line_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"assign \(test_onnx.py, line \d+\) cannot be exported"):
        C.assign(C.parameter(2), C.constant([1, 2])).save(path, format=C.ModelFormat.ONNX)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_float64_that_onnxruntime_lacks_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="tan in float64"):
        C.tan(C.input_variable(1, np.float64)).save(tmp_path / "a.onnx", format=C.ModelFormat.ONNX)


L = C.layers


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda: L.Recurrence(L.LSTM(4, init_bias=0.3)), {"LSTM": 1}),
        (lambda: L.Fold(L.LSTM(4), go_backwards=True, initial_state=(0.1, 0.3)), {"LSTM": 1}),
        (lambda: L.Recurrence(L.GRU(4, init_bias=0.2), go_backwards=True), {"GRU": 1}),
        (lambda: L.Recurrence(L.LSTM(4, use_peepholes=True)), {"Scan": 1, "LSTM": 0}),
        (lambda: L.Recurrence(L.LSTM(4, activation=C.softsign)), {"Scan": 1, "LSTM": 0}),
        (lambda: L.LayerNormalization(epsilon=0.5), {"LayerNormalization": 1}),
        (
            lambda: (
                lambda x: C.optimized_rnnstack(x, C.parameter((-1, 1), C.normal(0.5)), 3, 2, True)
            ),
            {"LSTM": 4},
        ),
    ],
)
def test_sequence_models_use_the_operator_for_them_and_ignore_padding(
    build, wanted, export, tmp_path, rng
):
    model = build()(C.sequence.input_variable(5, name="x"))
    session = export(model, verify=True)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert {name: operators.count(name) for name in wanted} == wanted
    data = rng.normal(size=(2, 6, 5)).astype("f")
    data[0, 2:] = np.nan
    got = session.run(None, {"x": data, "x_lengths": np.array([2, 6])})[0]
    want = model.eval([data[0, :2], data[1]], as_numpy=False).asarray()
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_an_image_model_takes_any_size(export, tmp_path, rng):
    image = C.input_variable((3, C.FreeDimension, C.FreeDimension), name="image")
    convolved = L.Convolution2D(3, 4, pad=True, strides=2)(image)
    model = L.Sequential([L.BatchNormalization(map_rank=1), L.MaxPooling((2, 2), 2)])(convolved)
    session = export(L.ConvolutionTranspose2D(3, 2, strides=2)(model), verify=True)
    operators = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert operators >= {"Conv", "BatchNormalization", "MaxPool", "ConvTranspose"}
    assert session.run(None, {"image": np.zeros((2, 3, 12, 17), "f")})[0].shape == (2, 2, 7, 9)


def test_a_mismatch_is_refused_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(operators_module._FUNCTIONS, "add", "Sub")
    with pytest.raises(ValueError, match="in onnxruntime"):
        (C.input_variable(2) + 1).save(tmp_path / "a.onnx", format=C.ModelFormat.ONNX, verify=True)
    assert not list(tmp_path.iterdir())


def test_an_imported_model_is_an_ordinary_graph(tmp_path, rng, backend):
    x = C.input_variable(4, name="x")
    frozen = L.Dense(5, activation=C.tanh, name="features")(x).clone("freeze", {x: x})
    L.Dense(2, name="scores")(frozen).save(tmp_path / "a.onnx", format=C.ModelFormat.ONNX)
    model = C.load_model(tmp_path / "a.onnx", format=C.ModelFormat.ONNX)
    assert (model.name, model.shape, [p.shape for p in model.parameters]) == (
        "scores",
        (2,),
        [(5, 2), (2,)],
    )
    data = rng.normal(size=(3, 4)).astype("f")
    np.testing.assert_allclose(
        C.combine(model.find_by_name("features")).eval(data), frozen.eval(data), atol=1e-6
    )

    trainer = C.Trainer(model, C.reduce_sum_square(model), C.sgd(model.parameters, 0.1))
    before = np.abs(model.eval(data)).sum()
    trainer.train_minibatch(data)
    assert np.abs(model.eval(data)).sum() < before
    model.save(tmp_path / "own")
    np.testing.assert_array_equal(C.load_model(tmp_path / "own").eval(data), model.eval(data))


def test_integer_inputs_stay_exact_and_refuse_fractions(tmp_path, backend):
    text = """<ir_version: 10, opset_import: ["" : 21]>
        twice (int64[n] x) => (int64[n] y) { y = Add(x, x) }"""
    model = C.load_model(
        onnx.parser.parse_model(text).SerializeToString(), format=C.ModelFormat.ONNX
    )
    model.save(tmp_path / "own")
    assert C.load_model(tmp_path / "own").eval([2**60 + 1]).tolist() == [2**61 + 2]
    with pytest.raises(ValueError, match=r"has 1\.5, which int64 cannot hold"):
        model.eval([1.5])
    with pytest.raises(ValueError, match=r"C\.cast"):
        C.times(model, [1.0])
    assert (C.cast(model, np.float32) / 4).eval([3]).tolist() == [1.5]


def test_a_layer_on_a_comparison(export):
    model = L.Dense(1, init=1)(C.input_variable(3, name="x") > 0)
    assert model.eval([[1, -1, 2]]).tolist() == [[2]]
    assert export(model).run(None, {"x": np.float32([[1, -1, 2]])})[0].tolist() == [[2]]
