"""bfloat16 as the dtype of variables: stored in 16 bits, and computed in float32."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import scipy.sparse
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from tests.ops.table import CASES

#: A position in the batch may be too large for 16 bits, so it is an integer.
IN_FLOATS = [x for x in CASES if x.name != "argmax-batch"]


def assert_same(found, wanted):
    assert found.dtype == bfloat16
    assert_array_equal(found.astype("f"), np.asarray(wanted, bfloat16).astype("f"), strict=True)


def value_and_slopes(function, feed):
    smooth = [x for x in feed if x.needs_gradient]
    everything = C.combine([function, *(C.gradients(function, smooth) if smooth else [])])
    found = everything.eval(feed)
    return [found[x] for x in everything.outputs] if isinstance(found, dict) else [found]


@pytest.mark.parametrize(
    ("name", "case"),
    [("reference", x) for x in IN_FLOATS] + [("cpu", x) for x in IN_FLOATS[::7]],
    ids=str,
)
def test_each_op_and_its_gradient_are_near_those_of_float32(name, case):
    (narrow, feed), (wide, inputs) = case.build(bfloat16), case.build(np.float32)
    with C.debugging.use_backend(name):
        found = value_and_slopes(narrow, feed)
        wanted = value_and_slopes(wide, dict(zip(inputs, feed.values(), strict=True)))
    for got, want in zip(found, wanted, strict=True):
        assert got.dtype == bfloat16
        assert_allclose(got.astype("f"), want, 0, 2**-6 * max(1, np.abs(want).max()))


def test_it_is_summed_wide_and_has_the_range_of_float32(backend):
    x = C.input_variable(4096, "bfloat16", needs_gradient=True)
    total, data = C.reduce_sum(x * 3), np.full((1, 4096), 2.0**100, bfloat16)
    assert total.dtype is bfloat16
    assert_same(total.eval(data), [3 * 2.0**112])
    assert_same(total.grad({x: data}), np.full((1, 4096), 3))


def test_casts(backend):
    x = C.input_variable(3)
    narrow = C.cast(x, "bfloat16")
    assert_same(narrow.eval([[257, 259, np.nan]]), [[256, 260, np.nan]])
    assert C.cast(narrow, np.float16).eval([[257, -1.5, 0]]).tolist() == [[256, -1.5, 0]]
    assert C.cast(narrow, np.int32).eval([[257, -1.5, 0]]).tolist() == [[256, -1, 0]]
    with pytest.raises(C.ShapeError, match="one dtype"):
        narrow + C.cast(x, np.float16)


def test_arrays_and_scalars_keep_their_dtype():
    data = np.array([1.5, -2], bfloat16)
    assert_same(C.parameter(init=data).value, data)
    assert_same(C.negate(C.constant(data)).eval(), -data)
    assert_same(C.Value(data[None]).asarray(), data[None])
    x = C.input_variable(2, bfloat16)
    assert_same((x * bfloat16(2) + (x == bfloat16(-2))).eval([data]), [[3, -3]])
    assert C.input_variable(**C.layers.typing.Tensor[bfloat16, 2]).dtype is bfloat16
    assert C.negate(C.input_variable(2)).eval([list(data)]).tolist() == [[-1.5, 2]]


def test_an_index_is_never_rounded():
    index = C.input_variable((), "bfloat16")
    with pytest.raises(ValueError, match="257, which is used as an index"):
        C.gather(C.constant(np.arange(300), dtype="bfloat16"), index).eval([257])
    x = C.input_variable(300, "bfloat16")
    assert C.argmax(x).eval(np.eye(300)[[257]]).item() == 257


def test_sparse_rows(backend):
    x, table = C.input_variable(3, "bfloat16", is_sparse=True), np.array([[1], [2], [4]], bfloat16)
    w = C.parameter(init=table)
    data = scipy.sparse.csr_matrix(np.float32([[0, 3, 1]]))
    assert_same(C.times(x, w).eval(data), [[10]])
    C.Trainer(None, C.times(x, w), C.sgd([w], 0.25)).train_minibatch({x: data})
    assert_same(w.value, [[1], [1.25], [3.75]])


def images(x):
    maps = C.layers.BatchNormalization(map_rank=1)(C.layers.Convolution2D(3, 4)(x))
    return C.layers.MaxPooling((2, 2))(C.layers.Dropout(0.1)(C.relu(maps)))


def steps(x):
    states = C.layers.Recurrence(C.layers.LSTM(4))(x)
    return C.sequence.last(C.scaled_dot_product_attention(states, states, states))


MODELS = {
    "dense": (C.input_variable, (5,), C.tanh, (8, 5)),
    "images": (C.input_variable, (2, 6, 6), images, (8, 2, 6, 6)),
    "steps": (C.sequence.input_variable, (3,), steps, (8, 14, 3)),
}


def trainer_and_data(name, dtype="bfloat16"):
    declare, shape, features, data_shape = MODELS[name]
    with C.default_options(dtype=dtype, init=C.glorot_uniform(seed=1)):
        x = declare(shape, name="x")
        model = C.layers.Dense(2)(features(x))
    learner = C.adam(model.parameters, 0.05, 0.9, minibatch_size=C.IGNORE)
    data = np.random.default_rng(0).normal(size=data_shape).astype(bfloat16)
    return C.Trainer(model, C.reduce_sum(C.square(model - 1)), learner), data


@pytest.mark.parametrize("name", MODELS)
def test_training_and_checkpoints(name, backend, tmp_path):
    def train(count):
        for _ in range(count):
            trainer.train_minibatch(data)
        return trainer.previous_minibatch_loss_average

    trainer, data = trainer_and_data(name)
    first = train(1)
    trainer.save_checkpoint(tmp_path / "model", {"scale": bfloat16(1.5)})
    last = train(30)
    assert last < first / 4
    trained = [x.value.copy() for x in trainer.model.parameters]
    state = trainer.restore_from_checkpoint(tmp_path / "model")
    assert (type(state["scale"]), state["scale"]) == (bfloat16, 1.5)
    assert train(30) == last
    for parameter, wanted in zip(trainer.model.parameters, trained, strict=True):
        assert_array_equal(parameter.value.astype("f"), wanted.astype("f"))


@pytest.mark.parametrize("name", MODELS)
def test_files_and_copies(name, tmp_path):
    trainer, data = trainer_and_data(name)
    trainer.train_minibatch(data)
    model = trainer.model
    wanted = model.eval(data)
    model.save(tmp_path / "model")
    twins = (
        C.load_model(tmp_path / "model"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    )
    for twin in twins:
        assert_same(twin.eval(data), wanted)
    for is_external in (False, True):
        path = tmp_path / f"{is_external}.onnx"
        model.save(path, C.ModelFormat.ONNX, is_external, verify=True)
        onnx.checker.check_model(path, full_check=True)
        found = C.load_model(path).eval(data)
        assert found.dtype == bfloat16
        assert_allclose(found.astype("f"), wanted.astype("f"), 2**-6, 2**-6)


def test_an_imported_model_has_gradients(tmp_path):
    x, w = C.input_variable(2, "bfloat16"), C.parameter((2, 1), 1, "bfloat16")
    C.times(x, w).save(tmp_path / "model.onnx")
    model = C.load_model(tmp_path / "model.onnx")
    assert_same(model.grad({model.arguments[0]: [[3, 5]]}, model.parameters), [[3], [5]])


def test_stopping_at_nan():
    x = C.input_variable(2, "bfloat16")
    with C.debugging.stop_at_nan(), pytest.raises(FloatingPointError, match="exp"):
        C.exp(x).eval([[1000, 0]])


@pytest.mark.parametrize(
    "first_use",
    ["C.load_model(sys.argv[1])", "C.Value.one_hot([[1]], 2, 'bfloat16')", "C.cast(1, 'bfloat16')"],
)
def test_ml_dtypes_is_imported_on_first_use(first_use, tmp_path):
    C.negate(C.parameter(2, 1, "bfloat16")).save(tmp_path / "model")
    script = f"""
import sys, graphkit as C
C.set_precision("bfloat16")
C.times([[1, 2]], [[3], [4]]).eval()
assert "ml_dtypes" not in sys.modules
{first_use}
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)
