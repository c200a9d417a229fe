"""CTC against a sum over all paths, and the edit distance against the usual table."""

import itertools

import numpy as np
import pytest

import graphkit as C
from tests.sequences.checks import STEP, assert_same, sequence_input, sequences, softmax

BLANK = 2


def marked(steps, starts):
    """Label rows, from the label that starts at each of some steps."""
    rows = np.eye(3)[[0] * steps]
    for step, label in starts.items():
        rows[step:] = np.eye(3)[label]
        rows[step] *= 2
    return rows


def is_in_time(path, starts, delay):
    """Whether each label and the blank before it end soon enough after the next one's start."""
    following, seen = [*list(starts)[1:], np.inf], 0
    for t, token in enumerate(path[:-1]):
        seen += token != BLANK and (t == 0 or token != path[t - 1])
        if token != BLANK:
            deadline = following[seen - 1] + delay
        elif seen < len(starts):
            deadline = following[seen] + delay - 1
        else:
            deadline = delay - 1 if delay else np.inf
        if t > deadline:
            return False
    return True


def loss_over_all_paths(scores, starts, delay):
    chances, total = softmax(scores, 1), 0
    for path in itertools.product(range(3), repeat=len(scores)):
        spelled = [token for token, _ in itertools.groupby(path) if token != BLANK]
        if spelled == list(starts.values()) and (delay < 0 or is_in_time(path, starts, delay)):
            total += chances[range(len(path)), path].prod()
    return -np.log(total)


def ctc(delay=-1, dtype=np.float64):
    labels, scores = C.sequence.input_variable(3, dtype), C.sequence.input_variable(3, dtype, True)
    return labels, scores, C.forward_backward(C.labels_to_graph(labels), scores, BLANK, delay)


@pytest.mark.parametrize("delay", [-1, 0, 1])
def test_ctc_value_and_gradient(delay, backend, rng):
    labels, scores, loss = ctc(delay)
    starts, lengths = [{0: 1, 1: 0, 3: 0}, {0: 1}, {}, {0: 0, 1: 1}], (6, 1, 2, 4)
    data, direction = sequences(rng, lengths, 3), sequences(rng, lengths, 3)

    def expected(step):
        moved = [x + step * d for x, d in zip(data, direction, strict=True)]
        return sum(map(loss_over_all_paths, moved, starts, [delay] * 4))

    feed = {labels: list(map(marked, lengths, starts)), scores: data}
    gradients, value = loss.grad(feed, [scores], [loss.output])
    slope = sum(np.sum(g * d) for g, d in zip(gradients, direction, strict=True))
    assert_same([value], [expected(0)])
    assert_same([slope], [(expected(STEP) - expected(-STEP)) / (2 * STEP)], 1e-6)


def test_ctc_has_no_nan_where_labels_do_not_fit_or_scores_are_extreme(backend):
    labels, scores, loss = ctc(dtype=np.float32)
    sure = np.array([[0, -np.inf, -np.inf], [-1e4, -np.inf, 1e4]])
    feed = {labels: [marked(2, {0: 1, 1: 1}), marked(2, {0: 0})], scores: [np.ones((2, 3)), sure]}
    gradients, value = loss.grad(feed, [scores], [loss.output])
    assert value == np.inf
    assert_same(gradients, np.zeros((2, 2, 3)))
    with pytest.raises(ValueError, match="blank among its labels"):
        loss.eval({labels: [marked(2, {0: BLANK})], scores: [sure]})


def test_ctc_trains_per_step_until_the_edit_distance_is_zero(backend):
    labels, x = C.sequence.input_variable(3, is_sparse=True), C.sequence.input_variable(6)
    scores = C.layers.Dense(3, init=0)(x)
    loss = C.forward_backward(C.labels_to_graph(labels), scores, BLANK)
    error = C.edit_distance_error(scores, labels, squashInputs=True, tokensToIgnore=[BLANK])
    trainer = C.Trainer(scores, (loss, error), C.sgd(scores.parameters, 2))
    feed = {labels: [marked(4, {0: 1, 2: 0}), marked(2, {0: 1})], x: np.split(np.eye(6), [4])}
    assert trainer.test_minibatch(feed) == pytest.approx(2 / 3)
    for _ in range(40):
        trainer.train_minibatch(feed)
    assert trainer.previous_minibatch_sample_count == 6
    assert trainer.test_minibatch(feed) == 0


def count_edits(a, b, subPen=1, delPen=1, insPen=1):
    table = {(i, 0): (i * delPen, i) for i in range(len(a) + 1)}
    table |= {(0, j): (j * insPen, j) for j in range(len(b) + 1)}
    for (i, x), (j, y) in itertools.product(enumerate(a, 1), enumerate(b, 1)):
        ways = [(i - 1, j - 1, subPen), (i, j - 1, insPen), (i - 1, j, delPen)]
        costs = [(table[p, q][0] + penalty, table[p, q][1] + 1) for p, q, penalty in ways]
        table[i, j] = table[i - 1, j - 1] if x == y else min(costs, key=lambda way: way[0])
    return table[len(a), len(b)][1]


@pytest.mark.parametrize(
    ("penalties", "squashes", "ignored"),
    [({}, False, []), ({"subPen": 3}, True, []), ({"delPen": 0.5, "insPen": 2}, True, [0, 3])],
)
def test_edit_distance(penalties, squashes, ignored, backend, rng):
    a, b = sequence_input(5, "a"), sequence_input(5, "b")
    error = C.edit_distance_error(a, b, **penalties, squashInputs=squashes, tokensToIgnore=ignored)

    def tokens(steps):
        classes = steps.argmax(axis=1)
        classes = [token for token, _ in itertools.groupby(classes)] if squashes else classes
        return [token for token in classes if token not in ignored]

    feed = {x: sequences(rng, rng.integers(1, 9, 40), 5) for x in (a, b)}
    pairs = [(tokens(x), tokens(y)) for x, y in zip(feed[a], feed[b], strict=True)]
    rate = sum(count_edits(x, y, **penalties) for x, y in pairs) / sum(len(y) for _, y in pairs)
    assert_same([error.eval(feed)], [rate * sum(map(len, feed[b]))])


def test_edit_distance_takes_samples_as_sequences_of_one_step(backend):
    a, b, rows = C.input_variable(3), C.input_variable(3), np.eye(3)
    assert C.edit_distance_error(a, b).eval({a: rows, b: rows[[0, 2, 1]]}) == 2
