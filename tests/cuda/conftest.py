import pytest

import graphkit as C
from graphkit.backends.codegen import library
from graphkit.backends.cuda import devices
from graphkit.backends.cuda.kernels.machine import machine_for
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime import hardware
from tests.cuda import simulated, simulated_libraries


@pytest.fixture(scope="session")
def libraries():
    return simulated.Libraries()


@pytest.fixture
def simulator(libraries, monkeypatch, request):
    """Puts the simulated libraries in place of NVIDIA's."""
    if request.config.option.gpu:
        pytest.skip("it looks into the simulated driver")
    monkeypatch.setattr(driver, "bindings", libraries.bindings)
    simulated_libraries.install(libraries, monkeypatch)
    emulated, compile_routines = (
        machine_for((9, 0))._replace(cpu="emulated"),
        library.compile_routines,
    )
    monkeypatch.setattr(hardware, "machine_for", lambda capability: emulated)
    monkeypatch.setattr(
        library,
        "compile_routines",
        lambda *job: (simulated.image_of if job[1] == emulated else compile_routines)(*job),
    )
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


@pytest.fixture(params=["cublas", "tiled"])
def gpu_with_either_product(request, gpu, monkeypatch):
    opened = hardware.open_gpu(0)
    if request.param == "tiled":
        monkeypatch.setattr(opened, "chip", opened.chip._replace(libraries=frozenset()))
    return gpu
