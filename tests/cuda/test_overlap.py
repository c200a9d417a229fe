"""A training step returns before the GPU has made it, and nobody can tell."""

import copy
import gc

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cuda.runtime import hardware
from tests.cuda.test_training import Job, assert_trained_for, convnet, mlp


@pytest.mark.parametrize("build", [mlp, convnet])
def test_a_step_waits_only_when_its_loss_is_read(build, simulator, gpu):
    job = Job(build).train(gpu, gpu, gpu)
    assert job.trainer.previous_minibatch_loss_average > 0
    before = simulator.clock
    job.train(gpu, gpu)
    assert simulator.clock == before
    assert job.trainer.total_number_of_samples_seen == 10
    assert_trained_for(job, 5, build)
    assert simulator.clock > before


def test_the_host_stays_within_a_few_steps_of_the_gpu(simulator, gpu):
    job, before = Job(), simulator.clock
    job.train(gpu).state()
    each = simulator.clock - before
    job.train(*[gpu] * 10)
    assert simulator.clock - before >= 8 * each


def regression(device, width, rng, writers=None):
    """Each step has other data and another rate, in one array that is reused at once."""
    x, w = C.input_variable(width), C.parameter(width, init=0)
    loss = C.reduce_mean(C.square(w - x))
    rates = C.learning_parameter_schedule([0.3, 0.1, 0.5, 0.2, 0.4], epoch_size=2)
    trainer = C.Trainer(None, (loss, 2 * loss), C.momentum_sgd([w], rates, 0.5), writers)
    data = np.empty((2, width), "f")
    for _ in range(7):
        data[...] = rng.normal(size=data.shape)
        trainer.train_minibatch({x: data}, device=device)
        data[...] = np.nan
    return trainer, w


@pytest.mark.parametrize("width", [3, 10_000])
def test_steps_that_are_under_way_keep_their_own_data_and_rates(width, gpu):
    (found, w), (wanted, v) = [
        regression(device, width, np.random.default_rng(0)) for device in (gpu, C.cpu())
    ]
    for trainer in (found, copy.deepcopy(found)):
        for name in ("previous_minibatch_loss_average", "previous_minibatch_evaluation_average"):
            assert getattr(trainer, name) == pytest.approx(getattr(wanted, name), 1e-5)
    np.testing.assert_allclose(w.value, v.value, 1e-5, 1e-7)


def test_a_large_minibatch_goes_up_beside_the_running_step(simulator, gpu):
    f, data = C.input_variable(10_000) + 1, np.ones((2, 10_000), "f")
    for _ in range(3):
        f.eval(data, device=gpu)
    first, second = [f.eval(k * data, device=gpu, as_numpy=False) for k in (1, 2)]
    before = simulator.clock
    with (opened := first._on_device.gpu).current():
        side = simulator.objects[int(opened.transfers.side_stream)]
        assert len(side.waiting) >= 2
        side.run()
    assert simulator.clock == before
    np.testing.assert_array_equal([first, second], [data + 1, data + 2])


class Reports(C.logging.ProgressWriter):
    def __init__(self, frequency):
        super().__init__(frequency)
        self.seen = []

    def on_write_training_update(self, samples, updates, loss, metric):
        self.seen += [*samples, *updates, *loss, *metric]

    def on_write_training_summary(self, *numbers):
        self.seen += numbers[:-1]


def test_writers_read_the_loss_only_when_they_report(simulator, gpu, monkeypatch):
    def reports(device, frequency):
        trainer, _ = regression(device, 3, np.random.default_rng(0), writer := Reports(frequency))
        is_read = simulator.calls["bytes down"] > 0
        trainer.summarize_training_progress()
        return writer.seen, is_read

    assert not reports(gpu, 100)[1]
    monkeypatch.setattr("graphkit.logging.writer._MAX_UNREAD", 2)
    for frequency in (3, 100):
        np.testing.assert_allclose(reports(gpu, frequency)[0], reports(C.cpu(), frequency)[0], 1e-5)


def test_a_failed_check_is_raised_by_its_own_step_and_counts_for_nothing(gpu):
    def train(device, indices):
        table, index = C.parameter((40, 2), init=1), C.input_variable(1)
        learner = C.adam([table], C.learning_parameter_schedule([0.1, 0.2, 0.3], epoch_size=1), 0.9)
        trainer = C.Trainer(None, C.reduce_sum(C.square(C.gather(table, index))), learner)
        for number in indices:
            if number < 40:
                trainer.train_minibatch({index: [[number]]}, device=device)
                continue
            with pytest.raises(IndexError, match="41"):
                trainer.train_minibatch({index: [[number]]}, device=device)
        counts = learner.total_number_of_minibatches_seen(), learner.learning_rate()
        return [*table.value.ravel(), *counts, trainer.previous_minibatch_loss_average]

    np.testing.assert_allclose(train(gpu, [41, 3, 41, 3, 41]), train(C.cpu(), [3, 3]), 1e-5)


def test_a_result_that_stays_on_the_gpu_is_checked_too(gpu):
    index = C.sequence.input_variable(1)
    table = C.constant(np.ones((4, 1), "f"))
    inside_a_loop = C.layers.Recurrence(lambda h, x: C.reshape(C.gather(table, h + x), 1))(index)
    for f in (C.gather(table, index), inside_a_loop):
        with pytest.raises(IndexError):
            f.eval([[[1], [9]]], device=gpu, as_numpy=False)


def test_a_policy_sees_small_weights_without_fetching_them(simulator, gpu):
    job = Job()
    data = job.feed[job.x]
    for _ in range(3):
        job.model.eval(data, device=gpu)
    for _ in range(2):
        job.train(gpu)
        simulator.calls.clear()
        found = job.model.eval(data, device=gpu)
        assert simulator.calls["cuMemcpyDtoHAsync"] == 1
        np.testing.assert_allclose(found, job.model.eval(data), 1e-5)


def test_memory_is_freed_only_after_the_steps_that_use_it(simulator, gpu):
    Job().train(gpu, gpu)
    gc.collect()
    assert_trained_for(Job().train(gpu), 1)
    assert simulator.calls["cuMemFree"]


def test_a_step_that_is_interrupted_while_the_gpu_makes_it_is_counted(gpu, monkeypatch):
    job, download = Job().train(gpu), hardware.Gpu.download

    def interrupted(*arguments):
        monkeypatch.setattr(hardware.Gpu, "download", download)
        download(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(hardware.Gpu, "download", interrupted)
    with pytest.raises(KeyboardInterrupt):
        job.trainer.train_minibatch(job.feed, job.model.outputs, gpu)
    assert job.trainer.total_number_of_samples_seen == 4
    assert_trained_for(job.train(gpu), 3)
