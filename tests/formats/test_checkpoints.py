"""A run that is resumed from a checkpoint goes on bit for bit."""

import pathlib
import subprocess
import sys

import numpy as np
import pytest

import graphkit as C


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


def noisy_adam(parameters):
    rate = C.warmup_schedule(C.cosine_schedule(0.1, 100), 12)
    return C.adam(parameters, rate, 0.9, gaussian_noise_injection_std_dev=0.01)


def universal_momentum(parameters, gradients):
    updates = []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        velocity = C.constant(0, parameter.shape)
        step = C.assign(velocity, 0.9 * velocity + 0.01 * gradient)
        updates.append(C.assign(parameter, parameter - step))
    return C.combine(updates)


class Slowing(C.UserLearner):
    divisor = 10

    def update(self, gradients, count, sweep_end):
        self.divisor += 1
        for parameter, gradient in gradients.items():
            parameter.value -= gradient * self.learning_rate() / self.divisor
        return True

    def create_checkpoint(self):
        return super().create_checkpoint() | {"divisor": self.divisor}

    def restore_from_checkpoint(self, checkpoint):
        super().restore_from_checkpoint(checkpoint)
        self.divisor = checkpoint["divisor"]


LEARNERS = {
    "adam": noisy_adam,
    "adamw": lambda ps: C.adamw(ps, 0.1),
    "fsadagrad": lambda ps: C.fsadagrad(ps, 0.1, C.momentum_schedule([0.5, 0.9], 20)),
    "rmsprop": lambda ps: C.rmsprop(ps, 0.1, 0.9, 1.2, 0.7, 10, 0.01),
    "two": lambda ps: [C.momentum_sgd(ps[:1], 0.1, 0.9), C.adagrad(ps[1:], 0.1)],
    "universal": lambda ps: C.universal(universal_momentum, ps),
    "user": lambda ps: Slowing(ps, C.learning_parameter_schedule([0.1, 0.05], epoch_size=20)),
}


class Run:
    """Trains on pieces of two endless sequences, each of which continues the one before."""

    def __init__(self, learner=noisy_adam, width=2):
        self.x = C.sequence.input_variable(3)
        self.dropped = C.dropout(self.x, 0.3)
        self.model = C.layers.Recurrence(C.layers.RNNStep(width))(self.dropped)
        loss = C.reduce_sum(C.square(self.model - 0.3))
        self.trainer = C.Trainer(self.model, (loss, loss * 2), learner(self.model.parameters))

    def train(self, *steps):
        for step in steps:
            data = list(np.random.default_rng(step).normal(size=(2, 4, 3)).astype(np.float32))
            self.trainer.train_minibatch({self.x: (data, [step == 0] * 2)})
        return np.concatenate([x.value.ravel() for x in self.model.parameters]).tolist()


@pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
@pytest.mark.parametrize("done", [0, 2])
def test_resuming(learner, done, tmp_path):
    run, fresh = Run(learner), Run(learner)
    run.train(*range(done))
    run.trainer.save_checkpoint(tmp_path / "run")
    expected = run.train(done, done + 1)
    for resumed in (run, fresh):
        assert resumed.trainer.restore_from_checkpoint(tmp_path / "run") == {}
        assert resumed.train(done, done + 1) == expected
        assert resumed.trainer.total_number_of_samples_seen == 8 * (done + 2)


def test_resuming_in_a_new_process_after_rates_were_changed(tmp_path):
    run = Run()
    run.train(0)
    run.trainer.parameter_learners[0].reset_learning_rate(C.cosine_schedule(0.5, 40))
    run.dropped.set_attribute("dropoutRate", 0.6)
    run.train(1)
    run.trainer.save_checkpoint(tmp_path / "run")
    script = (
        "import sys; from tests.formats.test_checkpoints import C, Run\n"
        "run = Run(); run.trainer.restore_from_checkpoint(sys.argv[1])\n"
        "with C.debugging.use_backend('reference'): print(run.train(2, 3))"
    )
    command, top = (
        [sys.executable, "-c", script, tmp_path / "run"],
        pathlib.Path(__file__).parents[2],
    )
    assert subprocess.check_output(command, cwd=top, text=True).strip() == str(run.train(2, 3))


def test_external_state_keeps_its_types(tmp_path):
    state = {
        "text": ["é\n\ud800", b"\xff", None, True, 2**80, -0.0, float("-inf"), {3}],
        (1, "a"): {2: (np.float32(0.1), np.uint64(2**64 - 1), np.array(3, np.int8))},
        "$array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
    }
    trainer = Run().trainer
    trainer.save_checkpoint(tmp_path / "run", state)
    assert repr(trainer.restore_from_checkpoint(tmp_path / "run")) == repr(state)


def test_the_first_file_is_the_model_and_then_the_criterion(tmp_path):
    run = Run()
    run.trainer.save_checkpoint(tmp_path / "run")
    functions = run.model, run.trainer.loss_function, run.trainer.evaluation_function
    loaded = C.load_model(tmp_path / "run")
    assert [x.uid for x in loaded.outputs] == [x.output.uid for x in functions]
    with pytest.raises(ValueError, match="is a checkpoint, not a model"):
        C.load_model(tmp_path / "run.ckp")


@pytest.mark.parametrize(("doomed", "done"), [("run.ckp", 1), ("run", 2)])
def test_a_crash_leaves_one_whole_checkpoint(doomed, done, tmp_path, monkeypatch):
    def replace(path, target, really=pathlib.Path.replace):
        if target.name == doomed:
            raise KeyboardInterrupt
        return really(path, target)

    run, fresh = Run(), Run()
    run.train(0)
    run.trainer.save_checkpoint(tmp_path / "run", 1)
    run.train(1)
    monkeypatch.setattr(pathlib.Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        run.trainer.save_checkpoint(tmp_path / "run", 2)
    assert fresh.trainer.restore_from_checkpoint(tmp_path / "run") == done
    assert fresh.train(*range(done, 3)) == run.train(2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Run(LEARNERS["two"], width=3), "another graph"),
        (lambda: Run(), "has 1 learners, not 2"),
        (lambda: Run(lambda ps: [C.momentum_sgd(ps[:1], 1, 0.9), C.sgd(ps[1:], 1)]), "of sgd"),
        (lambda: Run(lambda ps: [C.momentum_sgd(ps[:2], 1, 0), C.adagrad(ps[2:], 1)]), "other par"),
    ],
)
def test_a_mismatch_changes_nothing(other, message, tmp_path):
    other().trainer.save_checkpoint(tmp_path / "other")
    run = Run(LEARNERS["two"])
    run.train(0)
    run.trainer.save_checkpoint(tmp_path / "own")
    with pytest.raises(ValueError, match=message):
        run.trainer.restore_from_checkpoint(tmp_path / "other")
    after_failure = run.train(1)
    run.trainer.restore_from_checkpoint(tmp_path / "own")
    assert run.train(1) == after_failure


def test_a_compiled_step_sees_what_is_restored(tmp_path):
    with C.debugging.use_backend("cpu"):
        run = Run()
        run.train(0, 1)
        run.trainer.save_checkpoint(tmp_path / "run")
        expected = run.train(2, 3)
        run.trainer.restore_from_checkpoint(tmp_path / "run")
        assert run.train(2, 3) == expected
