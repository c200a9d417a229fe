"""Imported models in training: dropout, batch normalisation, and gradients through `If`."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from graphkit.onnx.backend import prepare
from graphkit.onnx.reading.node import OnnxNode
from tests.onnx_files.test_control_flow import floats, load, model_of
from tests.onnx_files.test_every_length import exported, in_runtime

L = C.layers
DATA = floats(16, 2) * 3 + 5
NORMALIZING = model_of("""g (float[N, 2] x) => (float[N, 2] y)
    <float[2] scale = {1, 2}, float[2] bias = {0, 1},
     float[2] mean = {1, -1}, float[2] var = {4, 9}>
    { y = BatchNormalization<momentum = 0.75, epsilon = 0.>(x, scale, bias, mean, var) }""")
DROPPING = model_of("""g (float[N, 1000] x) => (float[N, 1000] y) <float rate = {0.25}>
    { y = Dropout(x, rate) }""")
ONES = np.ones((4, 1000), "f")


def normalized(mean, variance):
    return np.float32((DATA - mean) / np.sqrt(variance) * [1, 2] + [0, 1])


AS_IN_FILE = normalized([1, -1], [4, 9])
AFTER_A_STEP = normalized(
    0.75 * np.array([1, -1]) + 0.25 * DATA.mean(0),
    0.75 * np.array([4, 9]) + 0.25 * DATA.var(0, ddof=1),
)


def trainer_of(model, rate=0.0):
    offset = C.parameter((), init=0)
    loss = C.reduce_mean(C.square(model + offset - 1))
    return C.Trainer(model, loss, C.sgd([offset, *model.parameters], rate))


def in_training(model, data):
    """The model's result in a step that changes no parameter."""
    feed = {model.arguments[0]: data}
    return trainer_of(model).train_minibatch(feed, outputs=[model.output])[1][model.output]


def test_batch_normalization_follows_training(backend):
    model = load(NORMALIZING)
    assert_allclose(model.eval(DATA), AS_IN_FILE, atol=1e-5)
    assert_allclose(in_training(model, DATA), normalized(DATA.mean(0), DATA.var(0)), atol=1e-5)
    assert_allclose(model.eval(DATA), AFTER_A_STEP, atol=1e-5)


def test_learnt_statistics_are_saved_copied_and_exported(tmp_path):
    model = load(NORMALIZING)
    in_training(model, DATA)
    model.save(tmp_path / "own")
    restored = load(NORMALIZING)
    restored.eval(DATA)
    restored.restore(tmp_path / "own")
    copies = [C.load_model(tmp_path / "own"), restored, model.clone("clone"), copy.deepcopy(model)]
    copies += [pickle.loads(pickle.dumps(model)), load(written := exported(model, tmp_path))]
    shared = model.clone("share")
    in_training(model, DATA)
    for twin in copies:
        assert_allclose(twin.eval(DATA), AFTER_A_STEP, atol=1e-5)
    assert_allclose(in_runtime(written)(DATA)[0], AFTER_A_STEP, atol=1e-5)
    assert_array_equal(shared.eval(DATA), model.eval(DATA))


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model, folder: C.onnx.with_mode(model, "frozen"),
        lambda model, folder: C.onnx.with_mode(model, "file"),
        lambda model, folder: model.clone("freeze"),
        lambda model, folder: load(exported(C.onnx.with_mode(model, "frozen"), folder)),
    ],
)
def test_a_frozen_model_trains_as_it_evaluates(freeze, tmp_path):
    model = freeze(load(NORMALIZING), tmp_path)
    assert_allclose(in_training(model, DATA), AS_IN_FILE, atol=1e-5)
    assert_allclose(model.eval(DATA), AS_IN_FILE, atol=1e-5)
    assert_array_equal(in_training(freeze(load(DROPPING), tmp_path), ONES), ONES)


def test_freezing_leaves_the_original_alone():
    model = load(NORMALIZING)
    C.onnx.with_mode(model, "frozen")
    in_training(model, DATA)
    assert_allclose(model.eval(DATA), AFTER_A_STEP, atol=1e-5)
    with pytest.raises(ValueError, match="'follow', 'frozen' or 'file'"):
        C.onnx.with_mode(model, "eval")


def test_a_model_saved_without_a_mode_keeps_that_of_its_file(tmp_path, monkeypatch):
    def first_format(node):
        return {"graph": node.graph.SerializeToString(), "opset": node.opset}

    with monkeypatch.context() as patch:
        patch.setattr(OnnxNode, "entry", first_format)
        load(NORMALIZING).save(tmp_path / "old")
    model = C.load_model(tmp_path / "old")
    assert_allclose(in_training(model, DATA), AS_IN_FILE, atol=1e-5)
    model = C.onnx.with_mode(model, "follow")
    in_training(model, DATA)
    assert_allclose(model.eval(DATA), AFTER_A_STEP, atol=1e-5)


def assert_drops_a_quarter(result):
    assert_allclose(np.unique(result), [0, 4 / 3], rtol=1e-6)
    assert abs((result == 0).mean() - 0.25) < 0.03


def test_dropout_follows_training(tmp_path):
    native = L.Dropout(0.25)(C.input_variable(1000))
    for model in load(DROPPING), *[load(exported(x, tmp_path)) for x in (load(DROPPING), native)]:
        assert_array_equal(model.eval(ONES), ONES)
        assert_drops_a_quarter(in_training(model, ONES))


def test_the_backend_keeps_the_mode_of_the_file():
    model = model_of("""g (float[N, 2] x) => (float[N, 2] y) <float[2] scale = {1, 2},
        float[2] bias = {0, 1}, float[2] mean = {1, -1}, float[2] var = {4, 9}> {
        y, m, v = BatchNormalization<training_mode = 1, epsilon = 0.>(x, scale, bias, mean, var)
    }""")
    assert_allclose(prepare(model).run([DATA])[0], normalized(DATA.mean(0), DATA.var(0)), atol=1e-5)
    assert_allclose(load(model).eval(DATA), AS_IN_FILE, atol=1e-5)


def rows():
    return C.input_variable(3), floats(8, 3) + 2


def images():
    return C.input_variable((2, 3, 3)), floats(4, 2, 3, 3) + 2


def sequences():
    return C.sequence.input_variable(3), [floats(n, 3) + 2 for n in (2, 5, 1)]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (rows, {}),
        (rows, {"normalization_time_constant": 20, "blend_time_constant": 10}),
        (images, {"map_rank": 1}),
        (images, {}),
        (sequences, {}),
    ],
)
def test_an_exported_model_goes_on_training_like_the_original(source, options, tmp_path):
    x, data = source()
    native = L.BatchNormalization(**options)(x * C.parameter(x.shape, init=C.normal(1, seed=1)))
    native = C.sequence.reduce_sum(native) if source is sequences else native
    trainer_of(native, 0.05).train_minibatch({x: data})
    imported = load(exported(native, tmp_path, verify=True))
    losses = {native: [], imported: []}
    for model in losses:
        trainer = trainer_of(model, 0.05)
        for _ in range(3):
            trainer.train_minibatch({model.arguments[0]: data})
            losses[model].append(trainer.previous_minibatch_loss_average)
    assert_allclose(losses[imported], losses[native], rtol=1e-4)
    assert_allclose(imported.eval(data), native.eval(data), rtol=1e-3, atol=1e-4)


def test_a_checkpoint_continues_exactly(tmp_path):
    def build():
        native = L.Sequential([L.Dense(4, init=0.3), L.BatchNormalization(), L.Dropout(0.5)])
        model = load(exported(native(C.input_variable(2)), tmp_path))
        return model, trainer_of(model, 0.1)

    (model, trainer), (other, resumed) = build(), build()
    trainer.train_minibatch(DATA)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    resumed.restore_from_checkpoint(tmp_path / "checkpoint")
    for each in (trainer, resumed):
        each.train_minibatch(DATA)
    assert_array_equal(other.eval(DATA), model.eval(DATA))


@pytest.mark.parametrize("unsafe", ["a = Sqrt(h)", "a = Log(h)", "r = Sqrt(h) a = Mul(r, w)"])
def test_an_untaken_branch_adds_nothing_to_a_gradient(unsafe, backend):
    model = load(
        model_of(f"""g (float[1] x) => (float[1] y) <float[1] w = {{1}}, float zero = {{0}}> {{
        h = Mul(x, w) c = Greater(h, zero)
        y = If(c) <then_branch = t () => (a) {{ {unsafe} }},
            else_branch = e () => (a) {{ a = Neg(h) }}> }}""")
    )
    assert model.grad({"x": np.float32([-2])}, model.parameters) == 2
    assert model.grad({"x": np.float32([0])}, model.parameters) == 0
    slope = {"a = Sqrt(h)": 1, "a = Log(h)": 1}.get(unsafe, 3)
    assert_allclose(model.grad({"x": np.float32([4])}, model.parameters), [slope])


def test_a_float64_normalization_keeps_every_digit_of_its_epsilon(tmp_path):
    with C.default_options(dtype=np.float64):
        model = L.BatchNormalization(epsilon=0.1)(C.input_variable(2))
    model.save(tmp_path / "m.onnx")
    assert_allclose(C.load_model(tmp_path / "m.onnx").eval(DATA), model.eval(DATA), rtol=1e-14)
