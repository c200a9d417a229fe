"""The forms of data, and what does not depend on how a minibatch is made up."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_matrix

import graphkit as C
from graphkit import layers as L
from graphkit import sequence as S
from tests.sequences.checks import assert_same, column, sequences

A, B = np.eye(3, dtype=np.float32)[[2, 0]], np.eye(3, dtype=np.float32)[[1]]

FORMS = {
    "arrays": ([A, B], [A, B]),
    "lists": ([A.tolist(), B.tolist()], [A, B]),
    "one array for equal lengths": (np.stack([A, A]), [A, A]),
    "one sequence": (A, [A]),
    "sparse matrices": ([csr_matrix(A), csr_matrix(B)], [A, B]),
    "one_hot": (C.Value.one_hot([[2, 0], [1]], 3), [A, B]),
    "flat one_hot": (C.Value.one_hot([2, 0], 3), [A]),
    "a skipped index": (C.Value.one_hot([[1, C.Value.ONE_HOT_SKIP]], 3), [np.r_[B, 0 * B]]),
}


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form, is_sparse, backend):
    data, meaning = FORMS[form]
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    y = C.times(S.input_variable(3, is_sparse=is_sparse), table)
    assert_same(y.eval(data), [steps @ table for steps in meaning])


def test_steps_of_one_number_may_be_given_as_a_vector():
    assert_same(C.alias(S.input_variable(1)).eval([[1, 2], np.ones(1)]), column([1, 2], [1]))


def test_a_result_as_a_value(backend):
    x = S.input_variable(3)
    value = (2 * x).eval([A, B], as_numpy=False)
    assert (value.shape, value.mask.tolist()) == ((2, 2, 3), [[2, 1], [2, 0]])
    assert_same((x + 1).eval(value), [2 * A + 1, 2 * B + 1])


def test_backward_takes_ragged_gradients(backend):
    x = S.input_variable(1, needs_gradient=True)
    y = L.Recurrence(C.plus)(x)
    state, _ = y.forward(column([1, 2, 3], [4]), keep_for_backward=[y.output])
    assert_same(y.backward(state, column([1, 10, 100], [5]), [x])[x], column([111, 110, 100], [5]))
    with pytest.raises(ValueError, match="lengths"):
        y.backward(state, column([1], [5, 6, 7]), [x])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([A, A], "sequence 1 has 1 steps"),
        ([A], "same number of samples"),
        ([A, B[:0]], "sequence 1 .* is empty"),
        ([A, B[:, :2]], "different shapes"),
        ([A[:, :2], B[:, :2]], r"\(steps, 3\) is needed"),
    ],
)
def test_bad_data(second, message):
    x, y = S.input_variable(3), S.input_variable(3)
    with pytest.raises(ValueError, match=message):
        (x + y).eval({x: [A, B], y: second})


def pooled_model():
    x = S.input_variable(2, needs_gradient=True)
    steps = C.splice(L.Recurrence(L.GRU(2))(x), L.Recurrence(C.plus, go_backwards=True)(x))
    return x, S.reduce_sum(S.softmax(steps) * S.future_value(steps))


def test_a_sequence_does_not_depend_on_its_neighbours(backend, rng):
    x, y = pooled_model()
    (own,) = sequences(rng, [3], 2)
    gradients, values = y.grad([own], [x], [y.output])
    crowd = [np.full((7, 2), np.nan), own, np.full((1, 2), np.inf)]
    with np.errstate(all="ignore"):
        among_gradients, among_values = y.grad(crowd, [x], [y.output])
    assert_same([among_gradients[1], among_values[1]], [gradients[0], values[0]], 1e-6)


def test_new_lengths_and_batch_sizes_compile_nothing(rng):
    x, y = pooled_model()
    with C.debugging.use_backend("cpu"):
        y.grad(sequences(rng, (2, 3), 2), [x], [y.output])
        compiled = C.debugging.compiled_kernel_count()
        for lengths in [(1,), (40, 1, 17), (5,) * 33]:
            y.grad(sequences(rng, lengths, 2), [x], [y.output])
    assert C.debugging.compiled_kernel_count() == compiled


def test_a_large_embedding_trains_without_one_hot_rows(backend, rng):
    words, label = S.input_variable(100_000, is_sparse=True), C.input_variable(4)
    embedding = L.Embedding(4)
    loss = C.squared_error(S.reduce_sum(embedding(S.slice(words, 1, 0))), label)
    trainer = C.Trainer(None, loss, C.sgd(loss.parameters, 0.01))
    indices = [rng.integers(100_000, size=length) for length in rng.integers(20, 60, 50)]
    data = {words: C.Value.one_hot(indices, 100_000), label: np.ones((50, 4), np.float32)}
    before = embedding.E.value
    trainer.train_minibatch({words: C.Value.one_hot([indices[0]], 100_000), label: np.ones(4)})
    tracemalloc.start()
    trainer.train_minibatch(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # the rows would take 800 MB
    changed = np.flatnonzero((embedding.E.value != before).any(axis=1))
    assert set(changed) == {word for sentence in indices for word in sentence[1:]}
