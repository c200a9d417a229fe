"""Attention tile by tile, against its plain formula."""

import numpy as np
import pytest

import graphkit as C
from tests.compiler.listings import compared, kinds

attend = C.scaled_dot_product_attention


def checked(result, feed, rng, tolerance=1e-5):
    loss = C.reduce_sum(C.sin(result))
    wrt = [x for x in feed if x.needs_gradient]

    def run():
        found = [result.eval(feed), *loss.grad(feed, wrt).values()]
        return [np.concatenate(x) for x in found]

    assert {"Attend", "AttendBack"} <= kinds(compared(run, tolerance))


@pytest.mark.parametrize(
    ("queries", "keys", "widths", "causal", "mask", "dtype"),
    [
        (64, 64, (16, 16), True, None, "f"),
        (45, 150, (5, 27), True, None, "f"),
        (100, 33, (16, 16), True, None, "f"),
        (13, 2, (5, 27), False, None, "f"),
        (45, 80, (16, 16), False, (1, 1, 80), "f"),
        (45, 80, (16, 16), True, (3, 45, 80), "f"),
        (45, 80, (16, 16), False, (45, 1), "f"),
        (37, 75, (9, 4), True, (37, 75), "d"),
    ],
)
def test_shapes_and_masks(queries, keys, widths, causal, mask, dtype, rng):
    shapes = (queries, 3 * widths[0]), (keys, 3 * widths[0]), (keys, 3 * widths[1])
    operands = [C.input_variable(x, dtype, needs_gradient=True) for x in shapes]
    feed = {x: rng.normal(size=(2, *x.shape)).astype(dtype) for x in operands}
    if mask:
        operands.append(C.input_variable(mask, dtype))
        feed[operands[-1]] = (rng.random((2, *mask)) < 0.6).astype(dtype)
    checked(
        attend(*operands, num_heads=3, causal=causal), feed, rng, 1e-5 if dtype == "f" else 1e-13
    )


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_of_different_lengths(causal, rng):
    x = C.sequence.input_variable(32, needs_gradient=True)
    y = C.sequence.input_variable(32, needs_gradient=True, sequence_axis=C.Axis("other"))
    feed = {
        variable: [rng.normal(size=(n, 32)).astype("f") for n in lengths]
        for variable, lengths in ((x, (40, 3, 17)), (y, (5, 90, 17)))
    }
    checked(attend(x, y, y, num_heads=2, causal=causal), feed, rng)


def test_large_scores_and_nan(rng):
    x = C.input_variable((40, 16))
    data = (rng.normal(size=(2, 40, 16)) * 300).astype("f")
    result = attend(x, x, x, causal=True)
    compared(lambda: [result.eval(data)])
    data[1, 35, 0] = np.nan
    found = result.eval(data)
    assert np.isnan(found[1, 35:]).all() and np.isfinite(found[0]).all()


def test_second_derivatives(rng):
    x = C.input_variable((14, 4), np.float64, needs_gradient=True)
    slope = C.gradients(C.reduce_sum(C.sin(attend(x, x, x * x, causal=True))), x)
    C.debugging.check_gradients(C.reduce_sum(slope * slope), {x: rng.normal(size=(1, 14, 4))})
