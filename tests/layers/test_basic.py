import numpy as np
import pytest

import graphkit as C
from graphkit.layers import Dense, Dropout, Embedding, For, Label, Sequential

ONES = np.ones((4, 500), np.float32)


def test_dropout_draws_a_new_mask_that_the_gradient_shares(backend):
    x = C.input_variable(500, needs_gradient=True)
    y = Dropout(keep_prob=0.25, seed=3)(x)
    gradient, value = y.grad({x: ONES}, outputs=[y.output])
    np.testing.assert_array_equal(gradient, value)
    assert set(value.ravel()) == {0, 4}
    assert np.mean(value == 0) == pytest.approx(0.75, abs=0.04)
    assert not np.array_equal(y.grad({x: ONES}), gradient)
    np.testing.assert_array_equal(Dropout(0.75, seed=3)(x).grad({x: ONES}), gradient)


def test_the_dropout_rate_can_change_after_a_run(backend):
    x = C.input_variable(500, needs_gradient=True)
    y = C.dropout(x)
    assert set(y.grad({x: ONES}).ravel()) == {1}
    y.set_attribute("dropoutRate", 0.5)
    assert set(y.grad({x: ONES}).ravel()) == {0, 2}


def test_dropout_in_a_recurrence_differs_from_step_to_step(backend):
    x = C.sequence.input_variable(500, needs_gradient=True)
    y = C.layers.Recurrence(lambda h, step: C.dropout(0 * h + step, 0.5))(x)
    gradients, values = y.grad({x: [ONES, ONES[:2]]}, outputs=[y.output])
    np.testing.assert_array_equal(np.vstack(gradients), np.vstack(values))
    assert len(np.unique(np.vstack(values), axis=0)) == 6


def test_embedding_of_sparse_rows_has_a_gradient(backend):
    x, table = C.input_variable(3, is_sparse=True), np.arange(12.0).reshape(3, 2, 2)
    y = Embedding((2, 2), init=table)(x)
    gradient, value = y.grad({x: C.Value.one_hot([2, 0, 2], 3)}, [y.E], [y.output])
    np.testing.assert_array_equal(value, table[[2, 0, 2]])
    np.testing.assert_array_equal(gradient[:, 0, 0], [1, 0, 2])


def test_tuples_run_side_by_side(backend):
    model = Sequential([(None, C.square), ([C.negate, Label("negated")], C.sqrt), C.splice], "both")
    y = model(C.input_variable(1))
    assert (y.name, y.negated.shape) == ("both", (1,))
    np.testing.assert_array_equal(y.eval([[3]]), [[-3, 3]])


def test_a_layer_with_two_results_feeds_one_with_two_arguments(backend):
    y = Sequential([lambda x: (x + 1, x - 1), C.element_times])(C.input_variable(1))
    np.testing.assert_array_equal(y.eval([[3]]), [[8]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Dropout, "either"),
        (lambda: Dropout(0.1, 0.9), "either"),
        (lambda: Dropout(keep_prob=0), "below 1"),
        (lambda: C.dropout(C.input_variable(1), 1), "below 1"),
        (Embedding, "needs a shape"),
        (lambda: Embedding(2, weights=np.eye(2)), "not both"),
        (lambda: For(range(2), Dense(2)), "makes a layer"),
        (lambda: Sequential([Dense(2), 3]), "a layer or a function such as C.relu, not 3"),
        (lambda: Sequential([(C.sin, C.cos), (C.sin,) * 3]), "cannot take 2 values"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_star_import_does_not_hide_operations_behind_modules():
    names = {}
    exec("from graphkit import *; from graphkit.layers import *", names)
    assert (names["pooling"], names["convolution"]) == (C.pooling, C.convolution)
    assert names["sequence"].last is C.sequence.last
    assert names["MaxPooling"] is C.layers.layers.MaxPooling
