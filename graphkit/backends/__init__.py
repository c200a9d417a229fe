"""Internal: running IR programs. `reference` is the oracle, and `cpu` is the fast one."""

from __future__ import annotations

import os

from graphkit.backends import reference
from graphkit.backends.cpu import executable
from graphkit.backends.interface import Backend, Callback, Run, RunFactory, aligned_empty

BY_NAME: dict[str, Backend] = {"cpu": executable.load, "reference": reference.load}


def named(name: str) -> Backend:
    """The backend called `name`."""
    if name not in BY_NAME:
        raise ValueError(f"there is no backend called {name!r}: choose from {list(BY_NAME)}.")
    return BY_NAME[name]


#: The backend that the user has chosen for everything, or None to leave the choice to graphkit.
chosen: Backend | None = named(_name) if (_name := os.environ.get("GRAPHKIT_BACKEND")) else None
