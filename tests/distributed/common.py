import numpy as np

import graphkit as C


def normal(seed, *shape, dtype=np.float32):
    """The same numbers on every rank."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(found, wanted, tolerance=1e-5):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=False)


def state(function):
    """All parameters and constants, as one vector."""
    return np.concatenate([x.value.ravel() for x in (*function.parameters, *function.constants)])


def from_all_ranks(array):
    """A stack of every rank's array."""
    own = C.constant(np.asarray(array)[None], dtype=np.float64)
    return C.distributed.all_gather(own).eval()


def assert_same_on_all_ranks(array):
    assert (from_all_ranks(array) == array).all()
