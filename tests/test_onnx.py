import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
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
