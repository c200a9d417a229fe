"""Choosing what runs the graphs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from graphkit import backends
from graphkit.backends.cpu import cache


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, run every graph on "cpu" kernels or on the NumPy "reference".

    It holds for all threads. `GRAPHKIT_BACKEND` makes the same choice for a whole process.
    """
    return running_on(backends.named(name))


@contextmanager
def running_on(backend: backends.Backend) -> Iterator[None]:
    """Internal: `use_backend` for any backend."""
    before, backends.chosen = backends.chosen, backend
    try:
        yield
    finally:
        backends.chosen = before


def compiled_kernel_count() -> int:
    """How many kernels this process has compiled. Those found in the cache do not count."""
    return cache.compiled_count
