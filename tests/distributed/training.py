"""Checks of the distributed learners, against one process on the whole minibatch."""

import contextlib
import io
import itertools
import math

import numpy as np
import pytest

import graphkit as C
from tests.distributed.common import (
    assert_close,
    assert_same_on_all_ranks,
    from_all_ranks,
    normal,
    state,
)

parallel, blockwise = C.data_parallel_distributed_learner, C.block_momentum_distributed_learner

#: Each step's number of samples on each rank: uneven, and empty as arrays and as `{}`.
SHARES = {2: [(5, 3), (8, 0), (0, 6), (4, 4)], 3: [(4, 1, 3), (0, 8, 0), (2, 0, 5), (3, 3, 3)]}


def alone(learner):
    return learner


def shares(rank, ranks):
    """For each step: its number, its samples, and the slice of them that is this rank's."""
    for step, counts in enumerate(SHARES[ranks]):
        yield step, sum(counts), slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def adam(parameters):
    return C.adam(parameters, C.learning_parameter_schedule([0.08, 0.04], 8, 16), 0.9, epsilon=1e-3)


def _compare(rank, ranks, make, data, backend="reference", wrap=parallel, learners=(adam,)):
    """`make(seed, is_distributed)` gives a loss, and `data(step, count)` its arguments' data."""
    trainers = []
    for seed, kind in [(rank, wrap), (0, alone)]:
        loss = make(seed, kind is wrap)
        own = [f(loss.parameters[k :: len(learners)]) for k, f in enumerate(learners)]
        trainers.append(C.Trainer(None, (loss, loss * loss), list(map(kind, own))))
    ours, theirs = trainers
    before = state(theirs.loss_function)
    for step, count, own in shares(rank, ranks):
        whole = data(step, count)
        share = dict(zip(ours.loss_function.arguments, [x[own] for x in whole], strict=True))
        with C.debugging.use_backend(backend):
            assert ours.train_minibatch({} if step == 1 and own.start == own.stop else share)
        theirs.train_minibatch(dict(zip(theirs.loss_function.arguments, whole, strict=True)))
        assert ours.previous_minibatch_sample_count == theirs.previous_minibatch_sample_count
        for name in ("previous_minibatch_loss_average", "previous_minibatch_evaluation_average"):
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-5)
    assert not ours.train_minibatch({})
    assert ours.total_number_of_samples_seen == theirs.total_number_of_samples_seen
    assert ours.parameter_learners[0].total_number_of_samples_seen > 0
    assert_close(state(ours.loss_function), state(theirs.loss_function))
    assert_same_on_all_ranks(state(ours.loss_function))
    assert np.abs(state(theirs.loss_function) - before).max() > 0.01


def _dense(seed, *_):
    with C.default_options(init=C.glorot_uniform(seed=seed)):
        model = C.layers.Dense(2)(C.layers.Dense(6, C.tanh)(C.input_variable(3)))
    return C.squared_error(model, C.input_variable(2))


def _rows(step, count):
    return normal(step, count, 3), normal(step + 10, count, 2)


def check_data_parallel_compiled(rank, ranks, _):
    _compare(rank, ranks, _dense, _rows, "cpu")


def check_several_learners_with_clipping_and_python(rank, ranks, _):
    class Plain(C.UserLearner):
        def update(self, gradients, count, sweep_end):
            for parameter, gradient in gradients.items():
                parameter.value = parameter.value - self.learning_rate() * gradient / count
            return True

    def clipped(parameters):
        return C.momentum_sgd(parameters, 0.1, 0.9, gradient_clipping_global_norm=0.2)

    _compare(rank, ranks, _dense, _rows, learners=(clipped, lambda x: Plain(x, 0.1), adam))


def check_synchronized_batch_normalization_compiled(rank, ranks, _):
    def make(seed, sync):
        x = C.input_variable((2, 4, 4))
        with C.default_options(init=C.glorot_uniform(seed=seed), sync=sync, bias=False):
            h = C.layers.BatchNormalization(1)(C.layers.Convolution2D(3, 3)(x))
            h = C.layers.BatchNormalization()(C.layers.Dense(2)(C.tanh(h)))
        return C.squared_error(h, C.input_variable(2))

    def data(step, count):
        return normal(step, count, 2, 4, 4) + 1, normal(step + 10, count, 2)

    _compare(rank, ranks, make, data, "cpu", learners=[lambda x: C.sgd(x, 0.05)])


def check_an_empty_share_adds_nothing(rank, ranks, _):
    """Statistics and means of no samples must not leave a NaN in the gradients."""

    def make(seed, _):
        with C.default_options(init=C.glorot_uniform(seed=seed)):
            h = C.layers.BatchNormalization()(C.layers.Dense(2, C.tanh)(C.input_variable(3)))
        return C.reduce_mean(C.square(h - 1), C.Axis.all_axes())

    losses = make(rank, True), make(0, False)
    for loss, wrap in zip(losses, (parallel, alone), strict=True):
        trainer = C.Trainer(None, loss, wrap(C.sgd(loss.parameters, 0.5)))
        for step in range(2):
            trainer.train_minibatch({} if rank and wrap is parallel else normal(step, 5, 3))
    for ours, theirs in zip(losses[0].parameters, losses[1].parameters, strict=True):
        assert_close(ours.value, theirs.value)


def check_reductions_span_the_whole_minibatch(rank, ranks, _):
    batch, everything = C.Axis.default_batch_axis(), C.Axis.all_axes()
    for pooled in [
        lambda y: C.reduce_mean(y, everything),
        lambda y: C.reduce_sum(y, batch) / 4 + C.reduce_sum(C.square(y.parameters[0])),
        lambda y: C.square(y - C.reduce_mean(y, batch)),
        lambda y: C.sqrt(C.reduce_sum_square(y, batch)) + C.reduce_l2(y, everything),
        lambda y: C.weighted_binary_cross_entropy(C.sigmoid(y), y * 0, y * 0 + 1),
    ]:
        _compare(rank, ranks, lambda seed, _, pooled=pooled: pooled(_dense(seed)), _rows)

    def over_steps(seed, _):
        y = C.layers.Dense(2, init=C.glorot_uniform(seed=seed))(C.sequence.input_variable(3))
        return C.reduce_mean(C.square(y), everything)

    _compare(rank, ranks, over_steps, lambda step, n: [[normal(k, k + 1, 3) for k in range(n)]])


def check_reductions_beside_loops_and_derivatives(rank, ranks, _):
    batch = C.Axis.default_batch_axis()

    def centred(y):
        return y - C.reduce_mean(y, batch)

    def looped(step, first):
        return C.scan(lambda state, _: (step(state), None), first, length=2)[0]

    def after_an_inner_step(y):
        slopes = C.gradients(C.square(y), list(y.parameters))
        return y * (C.reduce_l2(slopes[0]) + C.reduce_l2(slopes[1]))

    def slope_after_centring(y):
        z = centred(y)
        return y * C.gradients(C.sin(z), z)

    for pooled in [
        lambda y: y * looped(C.tanh, centred(y)),
        lambda y: y * looped(C.reduce_mean(y, batch).__add__, y),
        after_an_inner_step,
        slope_after_centring,
    ]:
        _compare(rank, ranks, lambda seed, _, pooled=pooled: pooled(_dense(seed)), _rows)

    y = _dense(0)
    for loss in [looped(centred, y), y * C.gradients(C.reduce_mean(y * y, batch), y)]:
        trainer = C.Trainer(None, loss, parallel(C.sgd(y.parameters, 1)))
        with pytest.raises(ValueError, match=r"reduce_mean .* within a loop, a branch or a deriv"):
            trainer.train_minibatch(dict(zip(loss.arguments, _rows(0, 3), strict=True)))


def check_extremes_and_hand_made_sums_of_a_minibatch(rank, ranks, _):
    x, w, batch = C.input_variable(1), C.parameter(1, 1), C.Axis.default_batch_axis()
    own = np.float32([[rank], [rank + 0.5]])
    largest = C.reduce_max(w * x, batch)
    assert C.Evaluator(largest).test_minibatch(own, distributed=True) == pytest.approx(
        (ranks - 0.5) / (2 * ranks)
    )
    C.Trainer(None, largest, parallel(C.sgd([w], 2 * ranks))).train_minibatch(own)
    assert_close(w.value, [1 - (ranks - 0.5)])
    centred = x - C.distributed.all_reduce(C.reduce_sum(x, batch)) / (2 * ranks)
    assert C.Evaluator(centred).test_minibatch(own, distributed=True) == pytest.approx(0, abs=1e-6)
    loss = C.reduce_mean(C.unpack_batch(w * x))
    with pytest.raises(ValueError, match=r"unpack_batch \(.*training.py.* cannot give one value"):
        C.Trainer(None, loss, parallel(C.sgd([w], 1))).train_minibatch(own)


def check_a_replaced_constant_is_reported(rank, ranks, _):
    x, w = C.input_variable(1), C.parameter(1)
    trainer = C.Trainer(None, w * x * C.constant(rank + 1, name="own"), parallel(C.sgd([w], 1)))
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        trainer.train_minibatch(np.ones((1, 1), np.float32))
    assert_close(w.value, [-1])
    assert ("'own'" in printed.getvalue()) == (rank > 0)


def check_sequences_and_sparse_words(rank, ranks, _):
    def make(seed, sync):
        words = C.sequence.input_variable(7, is_sparse=True)
        with C.default_options(init=C.glorot_uniform(seed=seed)):
            h = C.layers.Embedding(4)(words)
            h = C.layers.BatchNormalization(blend_time_constant=10, sync=sync)(h)
            return C.reduce_sum(C.square(C.layers.Recurrence(C.layers.GRU(3))(h) - 1))

    def data(step, count):
        rows = np.eye(7, dtype=np.float32)
        return [[rows[np.arange(k, 2 * k + 1 + step) % 7] for k in range(count)]]

    _compare(rank, ranks, make, data)


def check_a_dry_rank_learns_the_shapes(rank, ranks, _):
    x = C.input_variable((C.InferredDimension, C.FreeDimension))
    loss = C.reduce_sum(C.layers.Convolution1D(3, 1, init=1, bias=False)(x))
    trainer = C.Trainer(None, loss, parallel(C.sgd(loss.parameters, 0.5)))
    trainer.train_minibatch({x: np.ones((4, 2, 5), np.float32)} if rank == 1 else {})
    assert_close(loss.parameters[0].value, np.full((1, 2, 3), 1 - 0.5 * 3))


def _linear(wrap, size=1, momentum=0.5):
    """A trainer whose gradient is the sum of its data."""
    x, w = C.input_variable(size), C.parameter(size)
    rate = C.learning_parameter_schedule_per_sample(0.1)
    learner = wrap(C.momentum_sgd([w], rate, momentum, unit_gain=False))
    return C.Trainer(None, C.reduce_sum(w * x), learner), w


def check_distributed_after(rank, ranks, _):
    trainer, w = _linear(lambda x: parallel(x, distributed_after=3), momentum=0)
    for seen, weight in [(2, -0.2), (4, -0.4), (4 + 2 * ranks, -0.4 - 0.1 * ranks * (ranks + 1))]:
        trainer.train_minibatch(np.full((2, 1), rank + 1, np.float32))
        assert trainer.total_number_of_samples_seen == seen
        assert_close(w.value, [weight])


def check_quantized_gradients_arrive_late_but_whole(rank, ranks, folder):
    gradients, errors = normal(0, 40, ranks, 1, 700), []
    wanted = -0.1 * gradients.sum((0, 1, 2))
    for bits in (1, 2, 4, 8, 16):
        trainer, w = _linear(lambda x, bits=bits: parallel(x, 0, bits), 700, momentum=0)
        for step in gradients:
            trainer.train_minibatch(step[rank])
        errors.append(np.abs(w.value - wanted).max())
        assert_same_on_all_ranks(w.value)
        trainer.save_checkpoint(folder / "model")
        trainer, w = _linear(lambda x, bits=bits: parallel(x, 0, bits), 700, momentum=0)
        trainer.restore_from_checkpoint(folder / "model")
        for _ in range(30):
            trainer.train_minibatch(np.zeros((1, 700), np.float32))
        unsent = from_all_ranks(trainer.parameter_learners[0]._memory).sum(0)
        assert_close(w.value - 0.1 * unsent, wanted)
        assert np.abs(w.value - wanted).mean() < max(errors[-1] / 100, 1e-6)
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-4 < 0.1 < errors[0]


def check_block_momentum(rank, ranks, _):
    for constant, looks_ahead, resets in itertools.product(
        [None, 20], [True, False], [True, False]
    ):
        options = 4 * ranks, constant, looks_ahead, resets, 0.7
        trainer, w = _linear(lambda x, options=options: blockwise(x, *options))
        local, velocities, start, block, samples = np.zeros(ranks), np.zeros(ranks), 0, 0, 0
        for step, count, own in [*shares(rank, ranks)] * 2:
            assert trainer.train_minibatch(np.ones((count, 1), np.float32)[own])
            counts = np.array(SHARES[ranks][step])
            velocities = np.where(counts, 0.5 * velocities + 0.1 * counts, velocities)
            local, samples = local - velocities * (counts > 0), samples + count
            if samples >= 4 * ranks:
                m = (
                    math.exp(-samples / 20)
                    if constant
                    else (1 - 1 / ranks) ** (samples / 4 / ranks)
                )
                block = m * block + (1 - m) * 0.7 * (local - start).sum()
                start += block * (1 + m * looks_ahead)
                local[:], samples, velocities = start, 0, velocities * (not resets)
            assert_close(w.value, local[rank : rank + 1])
        assert trainer.total_number_of_samples_seen == 2 * np.sum(SHARES[ranks])
        assert not trainer.train_minibatch({})
        assert_same_on_all_ranks(w.value)


def check_block_momentum_with_synchronized_statistics(rank, ranks, folder):
    """A rank without samples updates nothing, but the others need it in the backward pass."""
    loss = C.squared_error(C.layers.BatchNormalization(sync=True)(_dense(rank)), 1)
    printer = C.logging.ProgressPrinter(log_to_file=folder / "log", rank=rank, distributed_freq=1)
    trainer = C.Trainer(None, loss, blockwise(C.sgd(loss.parameters, 0.1), 14), printer)
    for step, count, own in shares(rank, ranks):
        trainer.train_minibatch(loss.argument_map(*[x[own] for x in _rows(step, count)]))
    assert_same_on_all_ranks(state(loss))
    assert "#Syncs elapsed = 1, #Samples elapsed = 16" in (folder / f"logrank{rank}").read_text()


def check_each_rank_drops_out_other_units(rank, ranks, _):
    x, w = C.input_variable(64), C.parameter(64, 1)
    kept = C.dropout(x * w, 0.5, seed=1)
    trainer = C.Trainer(None, C.reduce_sum(kept), parallel(C.sgd([w], 0.1)))
    _, values = trainer.train_minibatch(np.ones((1, 64), np.float32), [kept])
    assert len(np.unique(from_all_ranks(values[kept.output][0]), axis=0)) == ranks


def check_metrics_are_summed(rank, ranks, _):
    x = C.input_variable(1)
    evaluator, rows = C.Evaluator(x * x), normal(0, 9, 1)
    for step, count, own in shares(rank, ranks):
        share = {} if step == 1 and own.start == own.stop else {x: rows[own]}
        found = evaluator.test_minibatch(share, distributed=True)
        assert found == pytest.approx((rows[:count] ** 2).mean())
    with pytest.raises(ValueError, match="empty"):
        evaluator.test_minibatch({}, distributed=True)


def check_what_learners_refuse(rank, ranks, _):
    loss = _dense(0)
    first, second = (C.sgd(loss.parameters[k::2], 0.1) for k in range(2))
    for learners in ([parallel(first), second], [parallel(first), blockwise(second, 8)]):
        with pytest.raises(ValueError, match="all"):
            C.Trainer(None, loss, learners)
    with pytest.raises(ValueError, match="1, 2, 4, 8, 16 or 32, not 3"):
        parallel(first, num_quantization_bits=3)
    with pytest.raises(ValueError, match="not supported"):
        parallel(first, use_async_buffered_parameter_update=True)
    trainer, _ = _linear(parallel)
    trainer.parameter_learners[0].reset_learning_rate(0.25 if rank else 0.5)
    with pytest.raises(RuntimeError, match=r"learning rate 0\.5; rank 1 .* learning rate 0\.25"):
        trainer.train_minibatch(np.ones((1, 1), np.float32))


def check_bfloat16_parameters(rank, ranks, _):
    x, w = C.input_variable(2, "bfloat16"), C.parameter(2, rank + 1, "bfloat16")
    rate = C.learning_parameter_schedule_per_sample(0.25)
    trainer = C.Trainer(None, C.reduce_sum(x * w), parallel(C.sgd([w], rate)))
    trainer.train_minibatch({x: [[1, 2]]})
    assert w.value.tolist() == [1 - ranks / 4, 1 - ranks / 2]
    own = C.input_variable(1, "bfloat16", dynamic_axes=[])
    assert C.distributed.all_gather(own).eval([rank]).tolist() == list(range(ranks))
