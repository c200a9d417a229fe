"""Putting the simulated driver and libraries in place of NVIDIA's."""

import functools

import pytest

from graphkit.backends.codegen import library
from graphkit.backends.cuda import devices, trust
from graphkit.backends.cuda.kernels.machine import machine_for
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime import hardware
from tests.cuda import simulated, simulated_libraries


def install(libraries, monkeypatch):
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


@functools.cache
def emulated_backend():
    """For the rest of this process."""
    install(simulated.Libraries(), pytest.MonkeyPatch())
    return devices.backend(0)
