"""Internal: running IR programs. `reference` is the oracle; `cpu` and `cuda` are the fast ones."""

from __future__ import annotations

import os
from contextvars import ContextVar

from graphkit.backends.buffer import Buffer
from graphkit.backends.cpu.backend import CpuBackend
from graphkit.backends.cuda import devices
from graphkit.backends.interface import Backend, Callback, Executable, Request, Run
from graphkit.backends.reference import ReferenceBackend

_ON_HOST: dict[str, Backend] = {"cpu": CpuBackend(), "reference": ReferenceBackend()}


def named(name: str) -> Backend:
    """The backend called `name`."""
    if name not in (names := [*_ON_HOST, "cuda"]):
        raise ValueError(f"there is no backend called {name!r}: choose from {names}.")
    return _ON_HOST.get(name) or devices.backend(devices.own_gpu())


#: The backend that the user has chosen for everything, or None to leave the choice to graphkit.
chosen: Backend | None = named(_name) if (_name := os.environ.get("GRAPHKIT_BACKEND")) else None
#: The backends of the default device, and of one that the current call names. None is the CPU.
of_default_device: Backend | None = None
of_this_call: ContextVar[Backend | None] = ContextVar("of_this_call")


def in_force() -> Backend | None:
    """The backend that a program must run on, or None for whichever suits the CPU."""
    if chosen is None:
        return of_this_call.get(of_default_device)
    device = of_this_call.get(of_default_device)
    return chosen if device is None else chosen.in_place_of(device)
