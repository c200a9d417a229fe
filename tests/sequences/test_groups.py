"""A very ragged minibatch costs its real steps, and gives what a padded one does."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import graphkit as C
from graphkit.graph.run import grouping, groups, plan
from tests.graph.work import largest_values

L, S = C.layers, C.sequence
RUN = groups.InGroups._run
LENGTHS = [3, 2, 90, 4, 3, 17, 2, 2, 5, 3, 16, 4]


@contextlib.contextmanager
def running(in_groups):
    """Small models are grouped too, or else nothing is. Gives a spy on the grouped runs."""
    with (
        mock.patch.multiple(grouping, _CALL=0, _TURN=0, _MOST_SHARE=1),
        mock.patch.object(plan, "is_very_ragged", lambda x: in_groups and bool(x.lengths)),
        mock.patch.object(groups.InGroups, "_run", autospec=True, side_effect=RUN) as spy,
        C.default_options(init=C.normal(0.3, seed=1), dtype=np.float64),
    ):
        yield spy


def sequences(rng, lengths=LENGTHS, width=3):
    return [rng.normal(size=(length, width)) for length in lengths]


def flat(value):
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [array for item in items for array in flat(item)]
    return [np.array(value)]


def compare(job):
    """Runs `job` both ways, and returns how many of its calls ran in groups."""
    with running(False):
        expected = flat(job(np.random.default_rng(0)))
    with running(True) as spy:
        found = flat(job(np.random.default_rng(0)))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)
    return spy.call_count


def lstm(x, **options):
    return L.Recurrence(L.LSTM(4), **options)(x)


def with_dropout_in_the_cell(x):
    layer = L.Dense(3, activation=C.tanh)
    return L.Recurrence(lambda h, x: layer(C.dropout(h + x, 0.3, seed=3)))(x)


def clipping_gradient(x):
    return C.custom_gradient(lambda x: x, lambda grad, *_: C.clip(grad, -0.1, 0.1))(x)


BATCH = C.Axis.default_batch_axis()
INDEPENDENT = {
    "tagger": lambda x: L.Dense(2)(lstm(x)),
    "classifier": lambda x: L.Dense(2)(
        C.splice(S.last(lstm(x)), S.first(lstm(x, go_backwards=True)))
    ),
    "pooled": lambda x: S.reduce_max(L.Dense(2)(x)) + S.reduce_sum(S.softmax(L.Dense(1)(x)) * x[0]),
    "delays": lambda x: L.Dense(2)(C.splice(S.past_value(x, 1, 2), S.future_value(lstm(x)))),
    "sliced": lambda x: S.slice(lstm(x), 1, 0),
    "gathered": lambda x: S.gather(lstm(x), C.element_or(S.is_first(x), x[0] > 0)),
    "convolution": lambda x: L.SequentialConvolution(3, 2, pad=True)(x),
    "normalised": lambda x: L.LayerNormalization()(lstm(x)),
    "dropout": lambda x: C.dropout(S.last(C.dropout(lstm(x), 0.5, seed=1)), 0.2, seed=2),
    "dropout in a cell": with_dropout_in_the_cell,
    "scan": lambda x: C.scan(lambda s, _: (L.Dense(3)(C.tanh(s)), None), x, length=3)[0],
    "self-attention": lambda x: C.scaled_dot_product_attention(L.Dense(3)(x), x, x),
    "cuDNN's cells": lambda x: C.optimized_rnnstack(
        x, C.parameter((C.InferredDimension, 3), init=C.normal(0.3, seed=1)), 2, 2, True
    ),
    "own gradient": lambda x: clipping_gradient(lstm(x)),
    "clipped sum of gradients": lambda x: x * clipping_gradient(C.parameter(3, init=1)),
}
ENTANGLED = {
    "batch statistics": lambda x: L.BatchNormalization()(S.last(lstm(x))),
    "centred": lambda x: (y := S.last(lstm(x))) - C.reduce_mean(y, BATCH),
    "function of a mean": lambda x: C.reduce_mean(S.last(lstm(x)), C.Axis.all_axes()),
    "largest of all": lambda x: C.reduce_max(lstm(x), C.Axis.all_axes()),
    "reversed batch": lambda x: (
        C.to_batch(C.flip(C.unpack_batch(S.last(lstm(x))), 0)) * S.last(x)[0]
    ),
    "padding in sight": lambda x: C.reduce_mean(S.unpack(lstm(x), 1, no_mask_output=True), 0),
    "neighbours": lambda x: C.cosine_distance_with_negative_samples(*[S.last(lstm(x))] * 2, 1, 2),
}


def training(model, learner=lambda x: C.momentum_sgd(x, 0.01, 0.5)):
    def job(rng):
        x = S.input_variable(3, np.float64)
        y = model(x)
        trainer = C.Trainer(y, (C.sin(y), C.abs(y)), learner(y.parameters))
        seen = []
        for lengths in (LENGTHS, LENGTHS[::-1]):
            seen.append(trainer.train_minibatch({x: sequences(rng, lengths)}, y.outputs))
            seen += trainer.previous_minibatch_loss_average, trainer.previous_minibatch_sample_count
        return seen, [parameter.value for parameter in y.parameters]

    return job


@pytest.mark.parametrize("name", INDEPENDENT)
def test_training_in_groups_changes_nothing(name, backend):
    assert compare(training(INDEPENDENT[name])) == 2


@pytest.mark.parametrize("name", ENTANGLED)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_samples_that_meet_stay_together(name, backend):
    assert compare(training(ENTANGLED[name])) == 0


@pytest.mark.parametrize(
    "learner",
    [
        lambda x: C.adam(x, 0.01, 0.9, gradient_clipping_threshold_per_sample=0.01),
        lambda x: C.sgd(x, 0.01, l2_regularization_weight=0.1),
        lambda x: C.universal(lambda w, g: C.combine([*map(C.assign, w, map(C.tanh, g))]), x),
    ],
)
def test_a_learner_updates_once(learner, backend):
    assert compare(training(INDEPENDENT["tagger"], learner)) == 2


@pytest.mark.parametrize("samples", [S.last, C.alias])
def test_a_mean_loss_is_over_the_whole_batch(samples, backend):
    def job(rng):
        x = S.input_variable(3, np.float64)
        loss = C.reduce_mean(C.square(samples(lstm(x))), C.Axis.all_axes())
        trainer = C.Trainer(None, (loss, loss), C.sgd(loss.parameters, 1))
        data = {x: sequences(rng)}
        trainer.train_minibatch(data)
        return trainer.test_minibatch(data), [parameter.value for parameter in loss.parameters]

    assert compare(job) == 2


def test_values_and_gradients_come_back_in_order(backend):
    def job(rng):
        x = S.input_variable(3, np.float64, needs_gradient=True)
        other = S.input_variable(3, np.float64, sequence_axis=C.Axis("other"))
        scale = C.input_variable(4, np.float64, needs_gradient=True)
        common = C.input_variable(4, np.float64, needs_gradient=True, dynamic_axes=[])
        y = C.dropout(lstm(x), 0.5, seed=1) * S.last(lstm(other)) * scale + C.square(common)
        data = {x: sequences(rng), other: sequences(rng, np.roll(LENGTHS, 1) % 7 + 1)}
        data |= {scale: rng.normal(size=(len(LENGTHS), 4)), common: rng.normal(size=4)}
        state, values = y.forward(data, keep_for_backward=y.outputs)
        backward = y.backward(state, values, [x])
        return y.eval(data), y.grad(data, [x, scale, common, *y.parameters]), values, backward

    assert compare(job) == 3


def test_sequences_continue_from_their_own_states(backend):
    def job(rng):
        x = S.input_variable(3, np.float64)
        y = lstm(x)
        starts = [[True] * 12, [False, True] * 6, [False] * 12]
        lengths = [LENGTHS, LENGTHS[::-1], [2] * 12]
        return [
            y.eval((sequences(rng, n), flags)) for n, flags in zip(lengths, starts, strict=True)
        ]

    assert compare(job) == 3


@pytest.mark.parametrize("longest_row", [3, 500])
def test_sparse_steps(longest_row, backend):
    def job(rng):
        x = S.input_variable(500, np.float64, is_sparse=True)
        y = lstm(L.Embedding(3)(x))
        data = [steps * (steps > 2.5) for steps in sequences(rng, width=500)]
        data[1][-1, :longest_row] = 0.1
        return y.grad({x: list(map(scipy.sparse.csr_matrix, data))}, y.parameters, y.outputs)

    assert compare(job) == 1


def test_an_error_in_the_last_group_changes_nothing(backend):
    with running(True) as spy:
        x, table = S.input_variable(()), C.parameter((5, 2), init=1)
        y = C.dropout(L.Recurrence(C.plus)(C.gather(table, x)), 0.5)
        trainer = C.Trainer(None, y, C.sgd([table], 1))
        with pytest.raises(IndexError, match="index 7"):
            trainer.train_minibatch({x: [np.full(n, 7 if n == 90 else 1) for n in LENGTHS]})
    assert spy.call_count == 1
    assert (table.value == 1).all()
    assert trainer.total_number_of_samples_seen == 0


def test_batches_of_two_sizes_are_refused(rng):
    x, scale = S.input_variable(3), C.input_variable(3)
    with running(True), pytest.raises(ValueError, match="same number of samples"):
        (x * scale).eval({x: sequences(rng), scale: np.ones((20, 3))})


@pytest.fixture
def tagger():
    x = S.input_variable(8)
    y = L.Dense(1)(L.Recurrence(L.LSTM(32))(x))
    with C.debugging.use_backend("reference"):
        yield x, y, C.Trainer(y, (C.square(y), y), C.sgd(y.parameters, 1e-6))


def test_one_long_sequence_costs_only_its_steps(tagger, rng):
    x, y, trainer = tagger
    lengths = [4] * 255 + [200]
    data = {x: sequences(rng, lengths, 8)}
    for call in (trainer.train_minibatch, trainer.test_minibatch, y.eval):
        with largest_values() as largest:
            call(data)
        assert sum(largest) < 1.5 * sum(lengths) * 4 * 32
    with largest_values() as largest:
        y.grad(data, y.parameters)
    assert sum(largest) < 1.5 * sum(lengths) * 4 * 32


def test_an_ordinary_minibatch_stays_whole(tagger, rng):
    x, _, trainer = tagger
    with mock.patch.object(groups.InGroups, "lowered") as lowered:
        trainer.train_minibatch({x: sequences(rng, rng.integers(5, 30, size=64), 8)})
    lowered.assert_not_called()


def test_a_table_gets_only_the_rows_that_were_used(rng):
    x = S.input_variable(100_000, is_sparse=True)
    y = L.Recurrence(C.plus)(L.Embedding(2)(x))
    with running(True):
        trainer = C.Trainer(None, y, C.sgd(y.parameters, 1))
        trainer.train_minibatch({x: C.Value.one_hot([[7] * n for n in LENGTHS], 100_000)})
    ((grouped,),) = [plan._grouped.values() for plan in trainer._step.plans.values()]
    assert not any(100_000 in node.shape for node in grouped._cut.for_group.outputs)
