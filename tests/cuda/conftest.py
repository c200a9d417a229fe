import sys

import pytest

import graphkit as C
from graphkit.backends.cuda import devices
from graphkit.backends.cuda.kernels import ptx
from graphkit.backends.cuda.libraries import blas, driver
from graphkit.backends.cuda.runtime import hardware
from tests.cuda import simulated


@pytest.fixture(scope="session")
def libraries():
    return simulated.Libraries()


@pytest.fixture
def simulator(libraries, monkeypatch, request):
    """Puts the simulated libraries in place of NVIDIA's."""
    if request.config.option.gpu:
        pytest.skip("it looks into the simulated driver")
    monkeypatch.setattr(driver, "bindings", libraries.bindings)
    monkeypatch.setattr(blas, "find_library", lambda: libraries.library)
    monkeypatch.setattr(ptx, "compiled", simulated.image_of)
    monkeypatch.setattr(hardware, "_BLOCKS_PER_PROCESSOR", 2)
    monkeypatch.setattr(blas, "WORKSPACE_BYTES", 64)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # the simulator polls for its threads at every barrier
    libraries.calls.clear()
    yield libraries
    sys.setswitchinterval(interval)
    devices.backend.cache_clear()
    hardware.open_gpu.cache_clear()


@pytest.fixture
def gpu(request):
    """The simulated GPU, or with --gpu the real one."""
    if not request.config.option.gpu:
        request.getfixturevalue("simulator")
    return C.gpu(0)


@pytest.fixture(params=["cublas", "tiled"])
def gpu_with_either_product(request, gpu, monkeypatch):
    opened = hardware.open_gpu(0)
    monkeypatch.setattr(opened, "chip", opened.chip._replace(has_blas=request.param == "cublas"))
    return gpu
