import tracemalloc

import numpy as np
import pytest

import graphkit as C


def test_a_loss_summed_over_everything_counts_its_steps(backend):
    x = C.sequence.input_variable(2)
    z = C.layers.Dense(1)(x)
    trainer = C.Trainer(z, C.reduce_sum(z, C.Axis.all_axes()), C.sgd(z.parameters, 0.1))
    trainer.train_minibatch({x: [np.ones((length, 2)) for length in (3, 1, 4)]})
    assert trainer.previous_minibatch_sample_count == 8


@pytest.mark.parametrize("steps", [1, 2, -1, -3])
@pytest.mark.parametrize("initial", [0, 0.5])
def test_a_delay_of_sparse_rows_equals_that_of_dense_ones(steps, initial, backend, rng):
    table, data = (
        C.parameter(init=rng.normal(size=(5, 3)).astype("f")),
        C.Value.one_hot([[4, 0, 2, 2], [1]], 5),
    )
    results = []
    for is_sparse in (True, False):
        x = C.sequence.input_variable(5, is_sparse=is_sparse)
        y = C.tanh(C.times(C.sequence.delay(x, initial, steps), table))
        results.append([np.concatenate(y.eval({x: data})), y.grad({x: data}, [table])])
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_delayed_word_is_still_looked_up():
    x = C.sequence.input_variable(100_000, is_sparse=True)
    y = C.layers.Embedding(2)(C.sequence.past_value(x))
    y.eval({x: C.Value.one_hot([[1]], 100_000)})
    tracemalloc.start()
    y.eval({x: C.Value.one_hot([range(500)] * 2, 100_000)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # the rows would take 400 MB
