import functools

import numpy as np
import pytest

import graphkit as C

from .models import FEATURES, LABELS, Classifier, Recorder, reader

SWEEP, MINIBATCH = C.DataUnit.sweep, C.DataUnit.minibatch


@pytest.mark.parametrize(
    ("frequency", "max_samples", "expected"),
    [
        (None, 14, [14]),
        (0, 14, []),
        (6, 22, [8, 4, 8, 2]),
        (8, 16, [8, 8]),
        ((2, MINIBATCH), 18, [8, 8, 2]),
        ((1, SWEEP), 26, [12, 8]),
    ],
)
def test_summaries_come_when_cntk_gives_them(tmp_path, frequency, max_samples, expected):
    model = Classifier(writer := Recorder())
    model.session(reader(tmp_path), progress_frequency=frequency, max_samples=max_samples)
    assert [samples for samples, _, _ in writer.summaries] == expected
    assert model.seen == max_samples


def test_minibatch_sizes_follow_their_schedule(tmp_path):
    model = Classifier(writer := Recorder(1))
    model.session(reader(tmp_path, max_sweeps=2), C.minibatch_size_schedule([(2, 2), 5], 3))
    assert [end - start for (start, end), _, _ in writer.updates] == [2, 2, 2, 5, 5, 4]


def test_a_readers_sweep_end_advances_schedules(tmp_path):
    model, source = Classifier(rate=[0.1, 0.2, 0.3]), reader(tmp_path)
    rates = []
    for is_sweep_end in (None, None, None, False):
        minibatch = source.next_minibatch(6, model.streams(source))
        model.trainer.train_minibatch(minibatch, is_sweep_end=is_sweep_end)
        rates.append(model.learner.learning_rate())
    assert rates == [0.1, 0.2, 0.2, 0.2]


def test_a_rate_of_zero_ends_the_session(tmp_path):
    model = Classifier(rate=C.learning_parameter_schedule([0.1, 0], epoch_size=8))
    model.session(reader(tmp_path))
    assert model.seen == 8


def test_cross_validation_rereads_its_data_and_can_stop_training(tmp_path):
    model, calls = Classifier(writer := Recorder()), []

    def callback(index, error, samples, minibatches):
        assert error == pytest.approx(model.error(7))
        calls.append((index, samples, minibatches, model.seen))
        return index < 2

    validation = C.CrossValidationConfig(reader(tmp_path), 6, 4, callback, max_samples=7)
    test = C.TestConfig((FEATURES, LABELS), criterion=model.criterion)
    model.session(reader(tmp_path), cv_config=validation, test_config=test)
    assert calls == [(0, 7, 2, 8), (1, 7, 2, 12), (2, 7, 2, 20)]
    assert writer.tests[-1] == (10, 1, pytest.approx(10 * model.error()))


def test_a_subclass_hears_of_cross_validation_without_a_source(tmp_path):
    model, source, calls = Classifier(), reader(tmp_path), []

    class Session(C.TrainingSession):
        def on_cross_validation_end(self, *result):
            calls.append(result)

    config = C.CrossValidationConfig(frequency=4)
    Session(model.trainer, source, 4, model.streams(source), 10, None, None, config, None).train()
    assert calls == [(index, 0, 0, 0) for index in range(3)]


def noisy_session(folder, name, callback=None, **options):
    rate = C.learning_parameter_schedule([0.4, 0.2, 0.1], minibatch_size=1)
    model = Classifier(rate=rate, dropout=0.3, learner=functools.partial(C.adam, momentum=0.9))
    model.session(
        reader(folder, randomize=True),
        C.minibatch_size_schedule([3, 4], 12),
        max_samples=45,
        checkpoint_config=C.CheckpointConfig(folder / name, 7, **options),
        cv_config=C.CrossValidationConfig(frequency=1, callback=callback),
    )
    return model.z.W.value.tobytes() + model.z.b.value.tobytes()


def crash_after(samples):
    def callback(index, *_):
        if index >= samples:
            raise KeyboardInterrupt

    return callback


def test_a_resumed_session_continues_bit_for_bit(tmp_path, capsys):
    whole, indices = noisy_session(tmp_path, "whole"), []
    for samples in (9, 28):
        with pytest.raises(KeyboardInterrupt):
            noisy_session(tmp_path, "broken", crash_after(samples))
    assert noisy_session(tmp_path, "broken", lambda index, *_: indices.append(index)) == whole
    assert indices[0] == 28
    assert capsys.readouterr().err.count("Restoring") == 2


def test_the_highest_preserved_checkpoint_stands_in_for_a_lost_one(tmp_path, capsys):
    whole = noisy_session(tmp_path, "m[1]", preserve_all=True)
    for name in ("m[1].ckp", "m[1]6.ckp", "m[1]5.ckp"):
        (tmp_path / name).unlink()
    assert noisy_session(tmp_path, "m[1]") == whole
    assert "m[1]4'" in capsys.readouterr().err


def test_the_last_checkpoint_has_all_the_training(tmp_path):
    config = C.CheckpointConfig(tmp_path / "model", (1, SWEEP), restore=False)
    for max_samples in (30, 14):
        Classifier().session(reader(tmp_path), max_samples=max_samples, checkpoint_config=config)
    model = Classifier()
    model.trainer.restore_from_checkpoint(tmp_path / "model")
    assert model.seen == 14


def test_the_trace_level_decides_what_a_session_says(tmp_path, capsys):
    config, said = C.CheckpointConfig(tmp_path / "model"), []
    try:
        for samples, level in ((4, 2), (8, C.logging.TraceLevel.Error)):
            C.logging.set_trace_level(level)
            Classifier().session(reader(tmp_path), max_samples=samples, checkpoint_config=config)
            said.append(capsys.readouterr().err[:5])
    finally:
        C.logging.set_trace_level(C.logging.TraceLevel.Warning)
    assert said == ["Saved", ""]


def test_bad_settings_are_refused_before_training(tmp_path):
    model, source = Classifier(), reader(tmp_path)
    endless = C.io.MinibatchSourceFromData({"x": FEATURES, "y": LABELS})
    for options, message in [
        ({"cv_config": C.CrossValidationConfig(source)}, "never ends"),
        ({"test_config": C.TestConfig(endless)}, "never ends"),
        ({"size": 0}, "minibatch size"),
        ({"progress_frequency": -1}, "frequency"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.session(source, max_samples=4, **options)
    with pytest.raises(ValueError, match="needs a criterion"):
        C.TestConfig((FEATURES, LABELS))
    assert model.seen == 0


def test_a_session_does_not_resume_from_another_whose_name_ends_in_a_number(tmp_path):
    for name, samples in (("model2", 12), ("model", 4)):
        model, config = Classifier(), C.CheckpointConfig(tmp_path / name)
        model.session(reader(tmp_path), max_samples=samples, checkpoint_config=config)
        assert model.seen == samples


@pytest.mark.parametrize("length", [{}, {"epoch_size": 4}, {"max_samples": 4}], ids=str)
def test_each_train_call_trains_and_resumes_on_its_own(tmp_path, length):
    def script(*names):
        x, w = C.input_variable(1), C.parameter(1)
        loss, learners = w * x, [C.sgd([w], 1)]
        for name in names:
            saving = name and C.CheckpointConfig(tmp_path / name)
            data = np.ones((4, 1), np.float32)
            loss.train(data, 2, parameter_learners=learners, callbacks=[saving], **length)
        return -w.value.item()

    assert script(None, None, None) == 6
    assert [script("a"), script("a", "b"), script("a", "b"), script("b")] == [2, 4, 4, 4]
