"""Choosing what runs the graphs."""

from __future__ import annotations

from contextlib import AbstractContextManager

from graphkit import backends
from graphkit.backends.cpu import cache
from graphkit.debugging.instruments import switched


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, run every graph on "cpu" or "cuda" kernels, or the "reference".

    It holds for all threads. `GRAPHKIT_BACKEND` makes the same choice for a whole process.
    """
    return switched(backend=backends.named(name))


def compiled_kernel_count() -> int:
    """How many kernels this process has compiled. Those found in the cache do not count."""
    return cache.compiled_count
