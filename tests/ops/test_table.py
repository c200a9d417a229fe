"""Checks each row of the table for its value and its gradient, on each backend."""

import functools
import inspect

import numpy as np
import pytest

import graphkit as C
from tests.ops.table import CASES

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
STEP = 1e-6

#: Public ops that are no function of their inputs, or have tests of their own elsewhere.
WITHOUT_ROWS = {
    "assign",
    "batch_normalization",
    "dropout",
    "input",
    "input_variable",
    "output_variable",
    "placeholder",
}
MODULES_WITHOUT_ROWS = (
    "graphkit.ops.control",
    "graphkit.ops.functions",
    "graphkit.ops.nn.convolutions",
    "graphkit.ops.nn.poolings",
    "graphkit.ops.nn.regions",
    "graphkit.ops.nn.sampling",
    "graphkit.ops.sequence",
)

each_case = pytest.mark.parametrize("case", CASES, ids=repr)


@functools.cache
def gradient_problem(case, batched):
    """A randomly weighted row, its feed, and the central differences of its sum for each input."""
    function, feed = case.build(np.float64, batched)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, case.expected(feed).shape)
    slopes = {variable: np.zeros_like(x) for variable, x in feed.items() if variable.needs_gradient}
    for variable, slope in slopes.items():
        for index in np.ndindex(slope.shape):
            nudge = np.zeros_like(slope)
            nudge[index] = STEP
            above, below = [
                case.expected(feed | {variable: feed[variable] + x}, case.slope_of)
                for x in (nudge, -nudge)
            ]
            slope[index] = np.sum(weights * (above - below)) / (2 * STEP)
    weight = C.input_variable(function.shape, np.float64, dynamic_axes=function.dynamic_axes)
    return function * weight, feed | {weight: weights}, slopes


@each_case
def test_value(case, backend):
    rows = [case.build(dtype, batched) for dtype in TOLERANCE for batched in case.batched]
    results = C.combine([function for function, _ in rows]).eval(
        {variable: array for _, feed in rows for variable, array in feed.items()}
    )
    for function, feed in rows:
        result, expected = results[C.combine(function).output], case.expected(feed)
        dtype = next(iter(feed.values())).dtype.type
        assert result.dtype == function.dtype == dtype
        assert result.shape == expected.shape
        sample = result.shape[len(function.dynamic_axes) :]
        assert all(n in (m, C.FreeDimension) for n, m in zip(function.shape, sample, strict=True))
        np.testing.assert_allclose(result, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "case", [case for case in CASES if not all(x.is_integer for x in case.operands)], ids=repr
)
def test_gradient(case, backend):
    total, feed, slopes = 0, {}, {}
    for batched in case.batched:
        weighted, own_feed, own_slopes = gradient_problem(case, batched)
        total += C.reduce_sum(weighted, C.Axis.all_axes())
        feed, slopes = feed | own_feed, slopes | own_slopes
    found = total.grad(feed, wrt=list(slopes))
    for variable, slope in slopes.items():
        gradient = found[variable] if len(slopes) > 1 else found
        np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7, strict=True)


def test_every_public_op_has_a_row():
    public = {
        name
        for name, op in inspect.getmembers(C.ops, inspect.isfunction)
        if op.__module__.startswith("graphkit.ops.")
        and not op.__module__.startswith(MODULES_WITHOUT_ROWS)
    }
    assert public - {case.name.split("-")[0] for case in CASES} == WITHOUT_ROWS


def test_rows_have_distinct_names():
    assert len({case.name for case in CASES}) == len(CASES)
