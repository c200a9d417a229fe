import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

WEIGHTS = np.float32([1, 2, 0, 3, 4])
SHARES = WEIGHTS / 10


def test_draws_with_duplicates_follow_the_weights(backend):
    rows = C.random_sample(WEIGHTS, 20_000, True, seed=1).eval().toarray()
    assert rows.shape == (20_000, 5)
    assert_array_equal(np.sort(rows), np.broadcast_to([0, 0, 0, 0, 1], rows.shape))
    assert_allclose(rows.mean(0), SHARES, rtol=0.08)


def test_draws_without_duplicates_follow_the_remaining_weights(backend):
    sample = C.random_sample(WEIGHTS, 2, False, seed=1)
    draws = np.array([sample.eval().toarray() for _ in range(1500)])
    assert draws.sum(1).max() == 1
    odds = SHARES / (1 - SHARES)
    assert_allclose(draws.mean(0), [SHARES, SHARES * (odds.sum() - odds)], atol=0.04)
    assert not draws[..., 2].any()


@pytest.mark.parametrize("allow_duplicates", [True, False])
def test_the_seed_decides_the_series_on_every_backend(allow_duplicates):
    def series(backend, seed):
        with C.debugging.use_backend(backend):
            sample = C.random_sample(WEIGHTS, 2, allow_duplicates, seed)
            return np.array([sample.eval().toarray() for _ in range(10)])

    assert_array_equal(series("cpu", 1), series("reference", 1))
    assert (series("cpu", 1) != series("cpu", 2)).any()


@pytest.mark.parametrize(
    ("weights", "count", "allow_duplicates", "expected"),
    [
        (WEIGHTS, 3, True, 3 * SHARES),
        (WEIGHTS[None], 3, True, 3 * SHARES[None]),
        (WEIGHTS, 1, False, SHARES),
        ([1, 1, 1, 1, 1], 2, False, [0.4] * 5),
        ([1e9, 1, 1, 1, 1], 2, False, [1] + [0.25] * 4),
        ([1, 0, 0, 50, 0], 2, False, [1, 0, 0, 1, 0]),
    ],
)
def test_inclusion_frequency(weights, count, allow_duplicates, expected, backend):
    found = C.random_sample_inclusion_frequency(np.float32(weights), count, allow_duplicates).eval()
    assert_allclose(found, np.float32(expected), rtol=1e-5, strict=True)


def test_inclusion_frequency_without_duplicates_is_near_the_true_one(backend):
    odds = SHARES / (1 - SHARES)
    found = C.random_sample_inclusion_frequency(WEIGHTS, 2, False).eval()
    assert_allclose(found, SHARES * (1 + odds.sum() - odds), rtol=0.02)


@pytest.mark.parametrize("op", [C.random_sample, C.random_sample_inclusion_frequency])
@pytest.mark.parametrize("values", [[1, -1, 3], [0, 0, 0]])
def test_invalid_weights_that_are_fed_give_nan(op, values, backend):
    weights = C.input_variable(3, dynamic_axes=[])
    result = op(weights, 2, True).eval({weights: np.float32(values)}, as_numpy=False)
    assert np.isnan(result.asarray()).all()


@pytest.mark.parametrize(
    ("weights", "count", "allow_duplicates", "message"),
    [
        (WEIGHTS, 0, True, "at least one sample"),
        (WEIGHTS, 6, False, "6 different classes out of 5"),
        (WEIGHTS, 5, False, "at least 5 positive"),
        (WEIGHTS - 1, 1, True, "no negative"),
        (WEIGHTS[:, None], 1, True, "one vector"),
        (C.input_variable(5), 1, True, "one vector"),
    ],
)
def test_refusals(weights, count, allow_duplicates, message):
    with pytest.raises(ValueError, match=message):
        C.random_sample(weights, count, allow_duplicates)
