import pytest

import graphkit as C
from graphkit.backends.codegen import library
from graphkit.backends.cuda import devices, trust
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
    monkeypatch.setattr(trust, "trusted", lambda chip, _: chip)  # a test of its own covers that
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
