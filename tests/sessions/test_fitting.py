import numpy as np
import pytest
import scipy.sparse

import graphkit as C

from .models import FEATURES, LABELS, Classifier, Recorder, reader

DATA = (FEATURES, LABELS)


def train(model, data=DATA, **options):
    return model.criterion.train(data, 4, parameter_learners=[model.learner], **options)


@pytest.mark.parametrize(
    ("options", "epochs", "updates"),
    [
        ({}, [10], [8]),
        ({"max_epochs": 2}, [10, 10], [8, 8]),
        ({"max_samples": 15}, [15], []),
        ({"epoch_size": 6, "max_epochs": 3}, [8, 6, 4], [4, 4, 2, 4, 4]),
        ({"max_epochs": 2, "progress_frequency": 20}, [20], [18]),
        ({"callbacks": [Recorder(1)]}, [10], [4, 4, 2]),
    ],
)
def test_the_history_is_divided_as_in_cntk(options, epochs, updates):
    history = train(Classifier(), **options)
    assert [epoch.samples for epoch in history.epoch_summaries] == epochs
    assert [update.samples for update in history.updates] == updates


def test_arrays_sparse_labels_and_readers_train_like_a_loop(tmp_path):
    by_hand, total = Classifier(), 0
    for rows in (slice(0, 4), slice(4, 8), slice(8, 10)):
        by_hand.trainer.train_minibatch({"x": FEATURES[rows], "y": LABELS[rows]})
        total += by_hand.trainer.previous_minibatch_loss_average * len(LABELS[rows])
    source = reader(tmp_path)
    for data, options in [
        (DATA, {}),
        ((FEATURES.tolist(), scipy.sparse.csr_matrix(LABELS)), {}),
        (source, {"streams": [source["x"], source["y"]], "epoch_size": 10}),
    ]:
        history = train(model := Classifier(), data, **options)
        np.testing.assert_allclose(model.z.W.value, by_hand.z.W.value, rtol=1e-6)
        assert history.epoch_summaries[0].loss == pytest.approx(total / 10)


def test_an_epoch_of_sequences_is_one_pass():
    x, y = C.sequence.input_variable(2), C.input_variable(3)
    loss = C.cross_entropy_with_softmax(C.layers.Dense(3)(C.sequence.last(x)), y)
    data = (np.split(FEATURES, [3, 4, 6]), LABELS[:4])
    history = loss.train(data, 5, parameter_learners=C.sgd(loss.parameters, 0.1), max_epochs=2)
    assert [epoch.samples for epoch in history.epoch_summaries] == [4, 4]


def test_configs_are_callbacks(tmp_path):
    model = Classifier()
    configs = [
        C.CrossValidationConfig(frequency=14, callback=lambda *_: False),
        C.TestConfig(DATA, criterion=model.criterion),
        C.CheckpointConfig(tmp_path / "model"),
    ]
    history = train(model, callbacks=configs, max_epochs=5)
    assert [epoch.samples for epoch in history.epoch_summaries] == [10, 4]
    assert history.test_summary == {"metric": pytest.approx(model.error()), "samples": 10}
    assert (tmp_path / "model.ckp").exists()


def test_a_test_weighs_minibatches_by_size_and_can_be_repeated(tmp_path):
    model, source = Classifier(), reader(tmp_path, max_sweeps=1)
    expected = {"metric": pytest.approx(model.error()), "samples": 10}
    assert model.criterion.test(DATA, 4) == expected
    for _ in range(2):
        assert model.criterion.test(source, 3, None, model.streams(source)) == expected


def test_unclear_requests_are_refused(tmp_path):
    model, source = Classifier(), reader(tmp_path)
    streams = model.streams(source)
    for data, options, message in [
        (DATA, {"max_epochs": 1, "max_samples": 4}, "not both"),
        (DATA, {"streams": list(streams.values())}, "no streams"),
        (DATA, {"callbacks": [print]}, "progress writer"),
        ((FEATURES, LABELS[:3]), {}, "same number"),
        (source, {"max_samples": 4}, "either streams"),
        (source, {"model_inputs_to_streams": streams}, "epoch_size or max_samples"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            train(model, data, **options)
    assert model.seen == 0
