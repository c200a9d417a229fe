"""NaN and infinity do not replace a good checkpoint."""

import os

import numpy as np
import pytest

import graphkit as C


@pytest.fixture(autouse=True)
def _in_a_folder_without_compiling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with C.debugging.use_backend("reference"):
        yield


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_session_stops_and_keeps_its_checkpoint(bad):
    x, w, data = C.input_variable(1), C.parameter(1, name="w"), np.ones((8, 1), np.float32)
    data[5] = bad
    saving = C.CheckpointConfig("c", 2, preserve_all=True)
    with pytest.raises(ValueError, match=r"diverged: Parameter\('w'.* 'c' is left as it was"):
        (w * x).train(data, 2, parameter_learners=[C.sgd([w], 1)], callbacks=[saving])
    assert C.load_model("c").w.value == -2
    assert sorted(os.listdir()) == ["c", "c.ckp", "c0", "c0.ckp", "c1", "c1.ckp"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_first_checkpoint_does_not_poison_the_next_run(bad):
    def train(second):
        x, w = C.input_variable(1), C.parameter(1, name="w")
        mask = C.parameter(init=[0, -np.inf])
        loss, learner = w * x + C.softmax(mask)[0], C.sgd([w, mask], 1)
        data, saving = np.float32([[1], [second]]), C.CheckpointConfig("c")
        loss.train(data, 2, parameter_learners=[learner], callbacks=[saving])

    with pytest.raises(ValueError, match=r"diverged: Parameter\('w'.* 'c' is not written"):
        train(bad)
    assert not os.listdir()
    train(1)
    assert C.load_model("c").w.value == -1


def with_statistics(x, w):
    return C.combine(w * 1, C.layers.BatchNormalization()(x)), C.sgd([w], 1), "Constant"


def with_squares(x, w):
    return w * x, C.adam([w], 0.1, 0.9), "the state of adam"


@pytest.mark.parametrize("build", [with_statistics, with_squares])
def test_finite_parameters_are_not_enough(build):
    x, w = C.input_variable(1), C.parameter(1)
    criterion, learner, culprit = build(x, w)
    trainer = C.Trainer(None, criterion, learner)
    trainer.save_checkpoint("c", "good")
    trainer.train_minibatch({x: [[1e30], [0]]})
    assert np.isfinite(w.value).all()
    with pytest.raises(ValueError, match=culprit):
        trainer.save_checkpoint("c", "bad")
    trainer.save_checkpoint("to look into")
    assert trainer.restore_from_checkpoint("c") == "good"


def test_infinities_that_are_meant_are_saved():
    x, w = C.input_variable(3), C.parameter(init=[0, 0, -np.inf])
    C.Trainer(None, other := C.parameter(1) * 1, C.sgd(other.parameters, 1)).save_checkpoint("c")
    finite = C.parameter(3)
    masked = C.softmax(x * finite + C.constant([0, -np.inf, 0]))[0]
    for loss, name in ((masked, "c"), (C.softmax(x + w)[0], "d")):
        trainer = C.Trainer(None, loss, C.sgd(loss.parameters, 1))
        for step in range(2):
            trainer.train_minibatch({x: [[1, 2, 3]]})
            trainer.save_checkpoint(name, step)
        assert trainer.restore_from_checkpoint(name) == 1
