"""Calling one of NVIDIA's C libraries through ctypes, which a CUDA graph can capture."""

import ctypes
from collections.abc import Container, Mapping
from typing import Any

from cuda import pathfinder


def find(name: str) -> Any:
    """The library, or None if it is not installed."""
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


class Functions:
    """Functions that return 0, or the number of an error."""

    def __init__(
        self, library: Any, prototypes: Mapping[str, list[Any]], out_of_memory: Container[int]
    ) -> None:
        self._library, self._out_of_memory = library, out_of_memory
        for name, parameters in prototypes.items():
            getattr(library, name).argtypes = parameters

    def call(self, name: str, *arguments: Any) -> None:
        """An error is an exception."""
        if status := getattr(self._library, name)(*arguments):
            kind = MemoryError if status in self._out_of_memory else RuntimeError
            raise kind(f"{name} failed with status {status}.")

    def created(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        """The handle that a function makes."""
        self.call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
        return handle
