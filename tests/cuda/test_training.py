"""Training steps on a GPU, and what crosses to it and back."""

import copy
import ctypes

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cuda import devices
from graphkit.layers import (
    LSTM,
    BatchNormalization,
    Convolution2D,
    Dense,
    MaxPooling,
    Recurrence,
    Sequential,
)

LABELS = np.eye(2, dtype="f")


def mlp(rng):
    x = C.input_variable(9)
    return Sequential([Dense(8, C.tanh), Dense(2)])(x), rng.normal(size=(2, 9))


def convnet(rng):
    x = C.input_variable((2, 4, 4))
    layers = [Convolution2D(3, 2, pad=True, bias=False), BatchNormalization(map_rank=1), C.relu]
    return Sequential([*layers, MaxPooling((2, 2), 2), Dense(2)])(x), rng.normal(size=(2, 2, 4, 4))


def lstm(rng):
    x = C.sequence.input_variable(2)
    model = Sequential([Recurrence(LSTM(2)), C.sequence.last, Dense(2)])(x)
    return model, [rng.normal(size=(length, 2)) for length in (3, 2)]


class Job:
    """The same model, weights and data every time."""

    def __init__(self, build=mlp):
        rng = np.random.default_rng(0)
        self.model, data = build(rng)
        for parameter in self.model.parameters:
            parameter.value = rng.normal(0, 0.5, parameter.shape).astype("f")
        self.x, self.label = self.model.arguments[0], C.input_variable(2)
        self.feed = {self.x: data, self.label: LABELS}
        loss = C.cross_entropy_with_softmax(self.model, self.label)
        learner = C.adam(self.model.parameters, 0.05, 0.9)
        self.trainer = C.Trainer(self.model, (loss, None), learner)

    def train(self, *devices):
        for device in devices:
            self.trainer.train_minibatch(self.feed, device=device)
        return self

    def state(self):
        values = [x.value.ravel() for x in (*self.model.parameters, *self.model.constants)]
        return np.concatenate([*values, [self.trainer.previous_minibatch_loss_average]])


def assert_trained_for(job, steps, build=mlp):
    with C.debugging.use_backend("reference"):
        wanted = Job(build).train(*[None] * steps).state()
    np.testing.assert_allclose(job.state(), wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("build", [mlp, convnet, lstm])
def test_training_steps(build, gpu):
    assert_trained_for(Job(build).train(gpu, gpu, gpu), 3, build)


def test_a_step_is_captured_once_and_weights_stay_on_the_device(simulator, gpu):
    job = Job().train(gpu, gpu)
    assert simulator.calls["cuStreamBeginCapture"] == 1
    simulator.calls.clear()
    job.train(gpu, gpu)
    assert simulator.calls["cuGraphLaunch"] == simulator.calls["cuMemcpyHtoDAsync"] == 2
    assert not any(simulator.calls[x] for x in ("cuLaunchKernel", "cuMemAlloc", "bytes down"))


def test_training_moves_between_devices(gpu):
    assert_trained_for(Job().train(gpu, C.cpu(), gpu, C.cpu()), 4)


def test_checkpoints_move_between_devices(gpu, tmp_path):
    Job().train(gpu).trainer.save_checkpoint(path := str(tmp_path / "checkpoint"))
    resumed = Job().train(gpu, gpu)
    resumed.trainer.restore_from_checkpoint(path)
    assert_trained_for(resumed.train(gpu, C.cpu()), 3)


@pytest.mark.parametrize("format", [C.ModelFormat.CNTKv2, C.ModelFormat.ONNX])
def test_saved_and_copied_models_have_the_weights_of_the_device(format, gpu, tmp_path):
    job = Job().train(gpu)
    job.model.save(path := str(tmp_path / "model"), format)
    loaded, data = C.load_model(path, format=format), job.feed[job.x]
    np.testing.assert_allclose(loaded.eval(data), job.model.eval(data), 1e-5)
    for copied in (copy.deepcopy, lambda model: model.clone("freeze")):
        found = copied(job.train(gpu).model).eval(data)
        np.testing.assert_allclose(found, job.model.eval(data), 1e-5)


def test_a_value_set_on_the_host_reaches_the_device(gpu):
    w = C.parameter(100, init=1)
    total = C.reduce_sum(w)
    assert total.eval(device=gpu) == 100
    w.value = np.full(100, 2, "f")
    assert total.eval(device=gpu) == 200


def test_a_bad_index_changes_nothing(gpu):
    table, index = C.parameter((40, 2), init=1), C.input_variable(1)
    loss = C.reduce_sum(C.gather(table, index))
    trainer = C.Trainer(loss, (loss, None), C.sgd([table], 1))
    for _ in range(2):
        trainer.train_minibatch({index: [[3]]}, device=gpu)
    before = table.value
    with pytest.raises(IndexError, match=r"41.*40"):
        trainer.train_minibatch({index: [[41]]}, device=gpu)
    np.testing.assert_array_equal(table.value, before)
    trainer.train_minibatch({index: [[3]]}, device=gpu)
    np.testing.assert_array_equal(table.value[2:4], [[1, 1], [-2, -2]])


def test_running_out_of_memory_leaves_the_model(simulator, gpu, monkeypatch):
    job = Job().train(gpu)
    monkeypatch.setattr(simulator, "capacity", sum(map(len, simulator.memory.values())) + 10_000)
    with pytest.raises(MemoryError, match="GPU 0 has no room"):
        large = {job.x: np.zeros((10**5, 9)), job.label: np.zeros((10**5, 2))}
        job.trainer.train_minibatch(large, device=gpu)
    assert_trained_for(job.train(gpu), 2)


def test_a_user_function_runs_between_kernels(gpu):
    class Doubled(C.UserFunction):
        def infer_outputs(self):
            (x,) = self.inputs
            return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

        def forward(self, argument, device=None, outputs_to_retain=None):
            return None, 2 * argument

        def backward(self, state, root_gradients):
            return 2 * root_gradients

    x = C.input_variable(2, needs_gradient=True)
    y = C.square(C.user_function(Doubled([x + 1])))
    np.testing.assert_array_equal(y.grad([[1, 2]], device=gpu), [[16, 24]])


def test_the_default_device_is_used(simulator, gpu):
    assert C.use_default_device() == C.cpu()
    assert C.all_devices() == (gpu, C.gpu(1), C.cpu())
    assert C.try_set_default_device(gpu)
    try:
        Job().train(None)
    finally:
        C.try_set_default_device(C.cpu())
    assert simulator.calls["cuLaunchKernel"]


def test_what_is_missing_is_named(simulator, monkeypatch):
    with pytest.raises(ValueError, match="the driver finds 2"):
        C.gpu(2)
    monkeypatch.setattr(simulator, "version", 12040)
    with pytest.raises(ValueError, match="for CUDA 12, and CUDA 13 is needed"):
        C.gpu(0)
    monkeypatch.setattr(simulator, "cuInit", lambda flags: ctypes.CDLL("no-such-driver.so"))
    with pytest.raises(ValueError, match=r"driver .* is not installed"):
        C.gpu(0)
    assert devices.gpu_count() == 0
