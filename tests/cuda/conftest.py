import pytest

import graphkit as C
from graphkit.backends.cuda import devices
from graphkit.backends.cuda.runtime import hardware
from tests.cuda import simulated
from tests.cuda.installing import install


@pytest.fixture(scope="session")
def libraries():
    return simulated.Libraries()


@pytest.fixture
def simulator(libraries, monkeypatch, request):
    """Puts the simulated libraries in place of NVIDIA's."""
    if request.config.option.gpu:
        pytest.skip("it looks into the simulated driver")
    install(libraries, monkeypatch)
    libraries.calls.clear()
    yield libraries
    devices.backend.cache_clear()
    hardware.open_gpu.cache_clear()


@pytest.fixture
def gpu(request):
    """The simulated GPU, or with --gpu the real one."""
    if not request.config.option.gpu:
        request.getfixturevalue("simulator")
    return C.gpu(0)


@pytest.fixture
def chip(gpu, monkeypatch):
    """A function that changes what work is planned for."""
    opened = devices.backend(0).gpu
    return lambda **changes: monkeypatch.setattr(opened, "chip", opened.chip._replace(**changes))


@pytest.fixture(params=["libraries", "own kernels"])
def gpu_with_either_product(request, gpu, chip):
    if request.param == "own kernels":
        chip(libraries=frozenset())
    return gpu
