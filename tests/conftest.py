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


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a real GPU, not on the CPU")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and not any(
        "backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ):
        names = ["cuda"] if metafunc.config.option.gpu else ["cpu", "reference"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def _same_draws_in_any_order():
    """A test's weights and data must not depend on which tests its process ran before it."""
    C.cntk_py.reset_random_seed()
    np.random.seed(0)


@pytest.fixture
def backend(request):
    """Runs a test on the compiled kernels and on NumPy, or with --gpu on CUDA."""
    with C.debugging.use_backend(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
