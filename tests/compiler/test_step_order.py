import re

import numpy as np
import pytest

import graphkit as C

L = C.layers


def gradients_and_listing(model, width, rng):
    x = C.sequence.input_variable(width, needs_gradient=True)
    loss = C.reduce_sum_square(model(x))
    feed = {x: [rng.normal(size=(n, width)).astype("f") for n in (5, 2, 7)]}

    def gradients():
        found = loss.grad(feed, [x, *loss.parameters])
        return [np.concatenate(found.pop(x)), *found.values()]

    with C.debugging.use_backend("reference"):
        wanted = gradients()
    with C.debugging.profile() as report:
        for got, want in zip(gradients(), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    return report.listing()


def test_the_gates_of_stacked_cells_are_never_transposed(rng):
    model = L.Sequential([L.Recurrence(L.LSTM(6)), L.Recurrence(L.LSTM(6), go_backwards=True)])
    listing = gradients_and_listing(model, 4, rng)
    assert "float32[steps0, batch, 24]" in listing
    assert not re.search(r"float32\[batch, steps0, 24\]", listing)


@pytest.mark.parametrize("width", [3, 6, 9])
def test_projections_that_widen_or_narrow(width, rng):
    model = L.For(range(3), lambda: L.Recurrence(L.RNNStep(6)))
    assert "turns" in gradients_and_listing(model, width, rng)
