import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

START = np.arange(6, dtype=np.float32).reshape(3, 2) / 10


class Regression:
    """Rows of a table, picked by index, are fitted to targets."""

    def __init__(self):
        self.index, self.target = C.input_variable((), name="i"), C.input_variable(2, name="y")
        self.table, self.offset = C.parameter(init=START), C.parameter(2)
        self.scale = C.constant(1)
        self.model = C.gather(self.table, self.index) + self.offset

    def trainer(self, learners=None):
        loss = self.scale * C.squared_error(self.model, self.target)
        learners = learners or C.adam([self.table, self.offset], [0.1, 0.05], 0.9, epoch_size=6)
        return C.Trainer(self.model, (loss, C.reduce_sum(self.model)), learners)


def batch(count):
    return {"i": np.arange(count, dtype=np.float32) % 3, "y": np.ones((count, 2), np.float32)}


#: The summed gradients of `batch(3)` at the start.
TABLE_GRADIENT = 2 * (START - 1)
OFFSET_GRADIENT = TABLE_GRADIENT.sum(axis=0)


def test_a_step_reports_values_from_before_the_update(backend):
    task = Regression()
    trainer = task.trainer(C.sgd([task.table], 0.3))
    updated, values = trainer.train_minibatch(batch(3), outputs=[task.model])
    assert updated
    assert_array_equal(values[task.model], START)
    assert trainer.previous_minibatch_loss_average == pytest.approx(((START - 1) ** 2).sum() / 3)
    assert trainer.previous_minibatch_evaluation_average == pytest.approx(START.sum() / 3)
    assert_allclose(task.table.value, START - 0.1 * TABLE_GRADIENT, rtol=1e-6)
    assert_array_equal(task.offset.value, 0)

    trained = task.table.value
    assert trainer.test_minibatch(batch(6)) == pytest.approx(trained.sum() / 3)
    assert_array_equal(task.table.value, trained)
    assert trainer.previous_minibatch_sample_count == trainer.total_number_of_samples_seen == 3


class PythonSgd(C.UserLearner):
    def update(self, gradient_values, training_sample_count, sweep_end):
        for parameter, gradient in gradient_values.items():
            parameter.value -= self.learning_rate() * gradient / training_sample_count
        return True


def graph_sgd(parameters, gradients):
    pairs = zip(parameters, gradients, strict=True)
    return C.combine([C.assign(p, p - 0.2 * g) for p, g in pairs])


@pytest.mark.parametrize(
    ("second", "rate"),
    [
        (lambda p: C.sgd(p, 0.6), 0.2),
        (lambda p: C.sgd(p, 0), 0),
        (lambda p: PythonSgd(p, 0.6), 0.2),
        (lambda p: C.universal(graph_sgd, p), 0.2),
    ],
    ids=["sgd", "paused", "python", "universal"],
)
def test_each_learner_updates_its_own_parameters(second, rate, backend):
    task = Regression()
    assert task.trainer([C.sgd([task.table], 0.3), second([task.offset])]).train_minibatch(batch(3))
    assert_allclose(task.table.value, START - 0.1 * TABLE_GRADIENT, rtol=1e-6)
    assert_allclose(task.offset.value, -rate * OFFSET_GRADIENT, rtol=1e-6)


@pytest.mark.parametrize(("rate", "data"), [(0, batch(3)), (0.1, batch(0)), (0.1, {})])
def test_no_step_at_rate_zero_or_without_samples(rate, data, backend):
    task = Regression()
    trainer = task.trainer(C.sgd([task.table], rate, l2_regularization_weight=1))
    assert trainer.train_minibatch(data) is False
    assert trainer.total_number_of_samples_seen == 0
    assert_array_equal(task.table.value, START)


BAD_DATA = {
    "wrong-shape": (batch(3) | {"y": np.ones((3, 5))}, C.ShapeError, r"'y'.*\(3, 5\).*samples, 2"),
    "missing-input": ({"i": batch(3)["i"]}, ValueError, "no data for.*'y'"),
    "unknown-name": (batch(3) | {"z": [1]}, ValueError, "no input is named 'z'"),
    "batch-sizes": (batch(3) | {"y": np.ones((1, 2))}, C.ShapeError, "same number of samples"),
    "text": (batch(3) | {"i": ["a", "b", "c"]}, TypeError, "must be real numbers"),
    "large-index": (batch(3) | {"i": np.float32([0, 1, 7])}, IndexError, "7"),
    "nan-index": (batch(3) | {"i": np.float32([0, 1, np.nan])}, IndexError, "nan"),
}


@pytest.mark.parametrize("fault", BAD_DATA)
def test_a_refused_minibatch_leaves_no_trace(fault, backend):
    data, error, message = BAD_DATA[fault]
    task, twin = Regression(), Regression()
    trainer, undisturbed = task.trainer(), twin.trainer()
    for _ in range(3):  # the later steps would show any change to Adam's state or the schedule
        trainer.train_minibatch(batch(4))
        undisturbed.train_minibatch(batch(4))
        with pytest.raises(error, match=message):
            trainer.train_minibatch(data)
        assert_array_equal(task.table.value, twin.table.value)
        assert_array_equal(task.offset.value, twin.offset.value)
        for name in ("previous_minibatch_loss_average", "total_number_of_samples_seen"):
            assert getattr(trainer, name) == getattr(undisturbed, name)


def test_only_a_new_program_compiles():
    task = Regression()
    trainer = task.trainer()
    trainer.train_minibatch(batch(4))
    compiled = C.debugging.compiled_kernel_count()
    assert compiled > 0

    for count in (1, 7, 33, 1000):
        trainer.train_minibatch(batch(count))
    assert C.debugging.compiled_kernel_count() == compiled, "a new batch size"

    trainer.parameter_learners[0].reset_learning_rate(0.003)
    trainer.train_minibatch(batch(4))
    assert C.debugging.compiled_kernel_count() == compiled, "a new rate"

    task.scale.value = 0
    trainer.train_minibatch(batch(4))
    assert trainer.previous_minibatch_loss_average == 0
    assert C.debugging.compiled_kernel_count() == compiled, "a changed constant"

    task.trainer().train_minibatch(batch(4))
    Regression().trainer().train_minibatch(batch(4))
    assert C.debugging.compiled_kernel_count() == compiled, "the same loss and Trainer again"


def test_a_dropped_trainer_frees_its_graph(backend):
    task = Regression()
    trainer = task.trainer()
    trainer.train_minibatch(batch(4))
    watched = [trainer, *trainer.parameter_learners, task.table, task.table.storage()]
    references = list(map(weakref.ref, watched))
    del task, trainer, watched
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_network_learns_exclusive_or():
    x, y = C.input_variable(2), C.input_variable(2)
    with C.default_options(init=C.glorot_uniform(seed=1)):
        scores = C.layers.Dense(2)(C.layers.Dense(16, C.tanh)(x))
    criterion = C.cross_entropy_with_softmax(scores, y), C.classification_error(scores, y)
    learner = C.adam(scores.parameters, 0.05, 0.9, minibatch_size=C.IGNORE)
    trainer = C.Trainer(scores, criterion, learner)
    data = {x: [[0, 0], [0, 1], [1, 0], [1, 1]], y: np.eye(2)[[0, 1, 1, 0]]}
    for _ in range(200):
        trainer.train_minibatch(data)
    assert trainer.previous_minibatch_loss_average < 0.01
    assert trainer.test_minibatch(data) == 0
    assert C.Evaluator(1 - criterion[1]).test_minibatch(data) == 1


REFUSED = {
    "has two learners": lambda t: t.trainer([C.sgd([t.table], 1), C.sgd([t.table], 1)]),
    "is not in the model": lambda t: t.trainer(C.sgd([C.parameter(1)], 1)),
    "must be a learner": lambda t: t.trainer([t.table]),
    "has no metric": lambda t: C.Trainer(None, t.model, C.sgd([t.table], 1)).test_minibatch({}),
    "minibatch is empty": lambda t: t.trainer().test_minibatch(batch(0)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_misuse_is_explained(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message](Regression())
