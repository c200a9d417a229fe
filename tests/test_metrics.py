from math import nan

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphkit as C


def evaluate(metric, *data, **options):
    arrays = [np.float32(values) for values in data]
    inputs = [C.input_variable(array.shape[1:]) for array in arrays]
    return metric(*inputs, **options).eval(dict(zip(inputs, arrays, strict=True)))


PIXELS = [[[3, 1, 2], [0, 2, 5]]], [[[1, 0, 0], [0, 1, 0]]]
TIES = [[1, 1, 0]] * 3, [[1, 0, 0], [0, 1, 0], [1, 1, 0]]

# Each row: scores, targets, options, and the result.
ERRORS = {
    "the first of equal scores counts": (*TIES, {}, [[0], [1], [0]]),
    "a soft target": ([[2, 1, 0]], [[0.75, 0.25, 0]], {}, [[0.25]]),
    "each row": (*PIXELS, {}, [[[0], [1]]]),
    "the mean of the rows": (*PIXELS, {"axis": 1}, [0.5]),
    "the mean of the columns": (*PIXELS, {"axis": 0}, [1 / 3]),
    "the whole sample": (*PIXELS, {"axis": None}, [1]),
    "over the batch": (PIXELS[0][0], PIXELS[1][0], {"axis": C.Axis.default_batch_axis()}, 1 / 3),
    "with an axis, a tie must be in the target": (*TIES, {"axis": 0}, [1, 1, 0]),
    "with an axis, NaN": ([[nan, 1, 0]], [[0, 1, 0]], {"axis": 0}, [nan]),
    "top 2": ([[1, 4, 3, 2]] * 5, np.eye(4)[[0, 1, 2, 3, 3]], {"topN": 2}, 3),
    "top 2 of equal scores": ([[1, 1, 1, 1]] * 3, np.eye(4)[[0, 1, 2]], {"topN": 2}, 1),
    "top 2 and a soft target": ([[4, 3, 2, 1]], [[0.3, 0, 0.7, 0]], {"topN": 2}, 1),
    "top 2 and NaN": ([[4, 3, nan, 1]], [[1, 0, 0, 0]], {"topN": 2}, nan),
    "top 2 of a matrix": ([[[3, 1], [4, 5]]], [[[1, 0], [0, 0]]], {"topN": 2}, 1),
}


@pytest.mark.parametrize("case", ERRORS)
def test_classification_error(case, backend):
    scores, targets, options, expected = ERRORS[case]
    error = evaluate(C.classification_error, scores, targets, **options)
    assert_allclose(error, np.float32(expected), rtol=1e-6, strict=True)


# Each row: scores, gains, groups, and the mean share of the best gain.
@pytest.mark.parametrize(
    ("scores", "gains", "groups", "share"),
    [
        ([1, 2, 0.5], [7, 3, 1], [0, 0, 0], 3 / 7),
        ([1, 2, 0.5], [1, 3, 7], [0, 0, 0], 3 / 7),
        ([1, 1, 1], [7, 3, 1], [0, 0, 0], 1 / 7),
        ([1, 2, 0.5, 0.7], [7, 3, 0, 0], [0, 0, 1, 1], 3 / 7 / 2),
        ([1, 2, 5, 0, 3], [7, 3, 2, 5, 1], [0, 0, 1, 0, 0], (3 / 7 + 1 + 1 / 5) / 3),
        ([1, nan], [7, 3], [0, 0], nan),
    ],
)
def test_ndcg_at_1(scores, gains, groups, share, backend):
    expected = np.float32(100 * len(scores) * share)
    assert_allclose(evaluate(C.ndcg_at_1, scores, gains, groups), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (1, {}, "one_hot"),
        (1, {"topN": 2}, "one_hot"),
        (3, {"topN": 0}, "at least 1"),
        (3, {"topN": 4}, "top 4 of 3"),
        (3, {"topN": 2, "axis": 0}, "topN with an axis"),
    ],
)
def test_classification_error_refusals(labels, options, message):
    with pytest.raises(ValueError, match=message):
        C.classification_error(C.input_variable(3), C.input_variable(labels), **options)
