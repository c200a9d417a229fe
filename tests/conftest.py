import os
import tempfile

import numpy as np
import pytest

# Every run compiles its own kernels, so a stale cache can hide nothing and the user's stays clean.
_cache = tempfile.TemporaryDirectory(prefix="graphkit-tests-")
os.environ.setdefault("GRAPHKIT_CACHE_DIR", _cache.name)

import graphkit as C  # noqa: E402


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    """Runs a test once on the compiled kernels and once on NumPy."""
    with C.debugging.use_backend(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
