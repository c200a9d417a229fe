"""Running something on the compiled kernels and on NumPy, and seeing which steps it took."""

import numpy as np

import graphkit as C


def compared(run, tolerance=1e-5):
    """The steps of `run`. Its arrays must agree on both backends, relative to the largest."""
    with C.debugging.use_backend("reference"):
        wanted = run()
    with C.debugging.profile() as report:
        found = run()
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
    return [kernel.summary for kernel in report.kernels]


def kinds(steps):
    return {step.split()[0] for step in steps}
