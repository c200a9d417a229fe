"""Checks of values that are laid out across the ranks, against the same graphs without layouts."""

import itertools

import numpy as np
import pytest

import graphkit as C
from graphkit import distributed as D
from graphkit.distributed import Partial, Replicated, Split, job
from tests.distributed.common import (
    assert_close,
    assert_same_on_all_ranks,
    from_all_ranks,
    normal,
    state,
)

LAYOUTS = [Replicated(), Split(0), Split(1), Partial()]
R, S0, S1, P = LAYOUTS

#: A function of two (6, 12) values, their layouts, and the layout that must result.
CASES = [
    (lambda a, b: C.tanh(a) * b, S0, R, S0),
    (lambda a, b: a * b, S0, S1, S0),
    (lambda a, b: a * b, P, S1, S1),
    (lambda a, b: a * b[0], S0, R, S0),
    (lambda a, b: a / (2 + C.reduce_max(C.abs(b), 1)), S1, S0, S1),
    (lambda a, b: a - b, P, P, P),
    (lambda a, b: a * b, P, P, R),
    (lambda a, b: a + b, P, R, R),
    (lambda a, b: C.splice(a, b, axis=0), S1, R, S1),
    (lambda a, b: C.splice(a, b, axis=-3), S0, S1, S1),
    (lambda a, b: C.splice(a, b, axis=1), S1, S1, R),
    (lambda a, b: C.splice(a, b), P, P, P),
    (lambda a, b: C.times(a, D.to_layout(C.transpose(b, (1, 0)), S1)), R, R, S1),
    (lambda a, b: C.times(a, D.to_layout(C.transpose(b, (1, 0)), S0)), P, R, P),
    (lambda a, b: C.times(a, C.transpose(b, (1, 0))), S1, R, P),
    (lambda a, b: C.times(a, C.transpose(b, (1, 0))), S0, R, S0),
    (lambda a, b: C.times(a, C.reshape(b, (12, 2, 3)), 2), S0, R, S0),
    (lambda a, b: C.times(a, C.reshape(b, (6, 12, 1))), S0, R, P),
    (lambda a, b: C.reduce_sum(a * b, 0), S0, S0, P),
    (lambda a, b: C.reduce_sum(a + b, 1), P, P, P),
    (lambda a, b: C.reduce_mean(a * b), S1, R, P),
    (lambda a, b: C.reduce_l1(a, 1) + C.reduce_sum_square(b, 1), S1, S1, P),
    (lambda a, b: C.reduce_mean(a * b, 1, keepdims=False), S0, R, S0),
    (lambda a, b: C.reduce_max(a * b, 0, keepdims=False), S1, R, S0),
    (lambda a, b: C.reduce_sum(a * b, C.Axis.default_batch_axis()), S1, R, S1),
    (lambda a, b: C.reduce_min(a) + C.reduce_log_sum_exp(b, 1), S0, S1, R),
    (lambda a, b: C.reduce_l2(a, 0) * C.reduce_prod(b, 0), S0, S0, R),
    (lambda a, b: C.argmax(a, 1) * C.argmin(a, 0) * b, S1, R, S1),
    (lambda a, b: C.softmax(a, 1) + C.reshape(C.reshape(b, -1), (6, 12)), S1, P, R),
]


def _operands():
    inputs = [C.input_variable((6, 12), np.float64, needs_gradient=True) for _ in range(2)]
    return inputs, dict(zip(inputs, normal(0, 2, 2, 6, 12, dtype=np.float64) / 2, strict=True))


def _assert_alike(spread, plain, inputs, data):
    """In value, in gradient, and in the gradient of the gradient."""
    found = []
    for y in (spread, plain):
        first = C.gradients(C.sin(y), inputs)
        second = C.gradients(first[0] * first[0] + C.sin(first[1]), inputs)
        found.append(list(C.combine(y, *first, *second).eval(data).values()))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs, 1e-9)


def check_layouts_propagate(rank, ranks, _):
    (a, b), data = _operands()
    for number, (function, left, right, result) in enumerate(CASES):
        y = function(D.to_layout(a, left), D.to_layout(b, right))
        assert D.layout_of(y) == result, number
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(D, "to_layout", lambda x, _: x)
            plain = function(a, b)
        _assert_alike(y, plain, [a, b], data)


def check_every_conversion(rank, ranks, _):
    (a, b), data = _operands()
    for first, second in itertools.product(LAYOUTS, repeat=2):
        y = D.to_layout(D.to_layout(a * b, first), second)
        assert D.layout_of(y) == second
        _assert_alike(
            D.from_local(D.to_local(y, second), second) if second != R else y, a * b, [a, b], data
        )
    assert_close(D.to_local(a, S1).eval(data[a]), np.split(data[a], ranks, 2)[rank])
    assert_close(D.from_local(C.constant(rank), P).eval(), sum(range(ranks)))


def _two_layers(is_split, x):
    w1, b1, w2, b2 = normal(1, 5, 12), normal(2, 12), normal(3, 12, 4), normal(4, 4)
    if is_split:
        hidden = D.SplitDense(5, 12, "outputs", C.tanh, w1, b1)(x)
        return hidden, D.SplitDense(12, 4, "inputs", None, w2, b2)(hidden)
    hidden = C.layers.Dense(12, C.tanh, w1, init_bias=b1)(x)
    return hidden, C.layers.Dense(4, init=w2, init_bias=b2)(hidden)


def _by_layer(model, values):
    return [values[x] for x in sorted(model.parameters, key=lambda x: x.serial)]


def _own_parts(wholes, rank, ranks):
    w1, b1, w2, b2 = wholes
    return [*[np.split(x, ranks, axis)[rank] for x, axis in [(w1, 1), (b1, 0), (w2, 0)]], b2]


def check_a_split_network(rank, ranks, folder):
    x, y = C.input_variable(5, needs_gradient=True), C.input_variable(4)
    data = {x: normal(5, 7, 5), y: np.eye(4, dtype=np.float32)[np.arange(7) % 4]}
    (hidden, split), (_, plain) = _two_layers(True, x), _two_layers(False, x)
    assert D.layout_of(hidden) == S0
    results = []
    for model, backend in [(split, "cpu"), (plain, "reference")]:
        loss = C.cross_entropy_with_softmax(model, y)
        if model is split and rank:  # what is replicated must start as on rank 0
            bias = _by_layer(model, {p: p for p in model.parameters})[-1]
            bias.value = bias.value + 1
        trainer = C.Trainer(model, loss, C.momentum_sgd(model.parameters, 0.1, 0.9))
        with C.debugging.use_backend(backend):
            gradients, value = loss.grad(data, [x, *model.parameters], model)
        for _ in range(3):
            trainer.train_minibatch(data)
        trained = _by_layer(model, {p: p.value for p in model.parameters})
        results.append((trainer, [value, gradients[x]], _by_layer(model, gradients), trained))
    (trainer, *ours), (_, outside, gradients, trained) = results
    theirs = [outside, _own_parts(gradients, rank, ranks), _own_parts(trained, rank, ranks)]
    for found, wanted in zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True):
        assert_close(found, wanted)

    trainer.save_checkpoint(folder / "model")
    saved = split.eval(data[x])
    trainer.train_minibatch(data)
    trainer.restore_from_checkpoint(folder / "model")
    assert_close(split.eval(data[x]), saved, 0)
    with pytest.raises(ValueError, match=f"has the part of rank {(rank + 1) % ranks}"):
        C.load_model(folder / f"rank{(rank + 1) % ranks}" / "model")


def check_a_pair_of_split_layers_sends_only_its_result(rank, ranks, _):
    x, sent = C.input_variable(5), []
    loss = C.reduce_sum(C.square(_two_layers(True, x)[1]))
    trainer = C.Trainer(None, loss, C.sgd(loss.parameters, 0.1))

    def recorded(exchange):
        return lambda array: sent.append(array.shape) or exchange(array)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("summed", "stacked", "own_row_summed"):
            patch.setattr(job, name, recorded(getattr(job, name)))
        trainer.train_minibatch(normal(0, 7, 5))
    assert sent == [(7, 4)]


def check_a_split_model_has_one_minibatch_and_one_dropout_mask(rank, ranks, _):
    x = C.input_variable(5)
    dropped = C.dropout(_two_layers(True, x)[1], 0.5, seed=rank)
    trainer = C.Trainer(None, C.reduce_sum(dropped), C.sgd(dropped.parameters, 0.1))
    for backend in ("reference", "cpu"):
        with C.debugging.use_backend(backend):
            _, values = trainer.train_minibatch(normal(0, 7, 5), [dropped])
            before = state(dropped)
            with pytest.raises(ValueError, match="the same minibatch on all ranks"):
                trainer.train_minibatch(normal(rank, 7, 5), [dropped])
        assert_same_on_all_ranks(values[dropped.output])
        assert_close(state(dropped), before, 0)


def check_eval_and_grad_refuse_data_that_differs(rank, ranks, _):
    x, y = C.input_variable(5), C.input_variable(4)
    model = _two_layers(True, x)[1]
    with pytest.raises(ValueError, match="the same minibatch on all ranks"):
        model.eval(normal(rank, 7, 5))
    with pytest.raises(ValueError, match="the same minibatch on all ranks"):
        (model * y).grad({x: normal(0, 7, 5), y: normal(rank, 7, 4)}, model.parameters)
    # What a rank uses on its own part may differ.
    a, ones = C.input_variable(4 * ranks), np.ones((1, 4 * ranks), np.float32)
    own = D.to_local(D.to_layout(a, S0), S0) * y
    mine = normal(rank, 1, 4)
    assert_close(own.eval({a: ones, y: mine}), mine)
    whole = D.from_local(own, S0).eval({a: ones, y: mine})
    assert_close(whole, np.concatenate([normal(k, 1, 4) for k in range(ranks)], 1))


def check_split_sequences_and_sparse_rows(rank, ranks, _):
    words, table = C.sequence.input_variable(9, is_sparse=True), normal(6, 9, 6)
    data = C.Value.one_hot([[1, 8, 3], [4]], 9)
    results = []
    for weights in (D.split_parameter((9, 6), 1, table), C.parameter(init=table)):
        y = C.layers.Fold(lambda h, x: C.tanh(h + x))(C.tanh(C.times(words, weights)))
        results.append(y.grad({words: data}, y.parameters, y))
    assert_close(results[0][1], results[1][1])
    assert_close(results[0][0], np.split(results[1][0], ranks, 1)[rank])


def check_parts_are_drawn_like_the_whole(rank, ranks, _):
    whole = D.split_parameter((300, 60), 0, C.glorot_normal())
    (part,) = whole.parameters
    assert (whole.shape, part.shape) == ((300, 60), (300 // ranks, 60))
    assert whole.eval().std() == pytest.approx((2 / 360) ** 0.5, rel=0.03)
    assert len(set(from_all_ranks(part.value[0, 0]))) == ranks
    assert_same_on_all_ranks(whole.eval())


def check_what_split_models_refuse(rank, ranks, _):
    with pytest.raises(ValueError, match="equal parts"):
        D.SplitDense(3, 7)
    with pytest.raises(TypeError, match="a layout is"):
        D.to_layout(C.input_variable(6), 0)
    loss = C.reduce_sum(D.SplitDense(3, 6)(C.input_variable(3)))
    with pytest.raises(ValueError, match="gradient_clipping_global_norm needs whole gradients"):
        C.Trainer(None, loss, C.sgd(loss.parameters, 1, gradient_clipping_global_norm=1))
    with pytest.raises(ValueError, match="ordinary learners"):
        C.Trainer(None, loss, C.data_parallel_distributed_learner(C.sgd(loss.parameters, 1)))
