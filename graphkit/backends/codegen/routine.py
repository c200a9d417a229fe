"""`Routine`: a function that can write its own code."""

import functools
import hashlib
from typing import Any

from llvmlite import ir as llvm


class Routine:
    """A native function. Its class and its description say everything about its code."""

    def __init__(self, *description: object) -> None:
        self._description = description

    @functools.cached_property
    def name(self) -> str:
        """The symbol. It is made from the content, so equal routines are compiled once."""
        digest = hashlib.sha256(repr(self._description).encode()).hexdigest()
        return f"{type(self).__name__}_{digest[:32]}"

    def __repr__(self) -> str:
        return self.name

    def define(self, module: llvm.Module, machine: Any) -> None:
        """Add the function to a module."""
        raise NotImplementedError
