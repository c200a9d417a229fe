"""What a backend offers: program, then sizes, then data, each step cached by the caller."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphkit.backends.buffer import Buffer
from graphkit.ir import Program, failure, index_error

#: The Python side of a `HostCall`. It may keep the arrays it is given. But on a GPU, a `Collective`
#: is lent device arrays for the length of the call, and may return some.
Callback: TypeAlias = Callable[..., Sequence[np.ndarray]]

#: From the fed arrays, which have the program's shapes and dtypes, to new arrays of its outputs.
Run: TypeAlias = Callable[[Sequence[np.ndarray], Sequence[Callback]], list[np.ndarray]]


class Request(list[Any]):
    """Fed arrays, with the wish that the first `kept` outputs, or with None all, stay on a GPU.

    Those then come as device arrays, which the GPU may still have to write. Other backends see a
    plain list.
    """

    def __init__(self, arrays: Iterable[Any], kept: int | None = None) -> None:
        super().__init__(arrays)
        self.kept = kept


class InterruptedAfterRun(KeyboardInterrupt):
    """Ctrl-C came too late to stop a run, so its updates have been made."""


class Backend:
    """Something that runs programs."""

    def load(self, program: Program, residents: Sequence[Buffer]) -> Executable:
        """`residents` are the program's last inputs. Each run reads them, and may update them."""
        raise NotImplementedError

    def in_place_of(self, device: Backend) -> Backend:
        """What runs a call on a GPU's backend, while this one is chosen for everything."""
        return self


class Executable:
    """A program on a backend."""

    def __init__(self, program: Program, residents: Sequence[Buffer]) -> None:
        self.program, self.residents = program, residents
        #: How many inputs come before the residents.
        self.fed_count = len(program.inputs) - len(residents)
        #: The residents that a run overwrites.
        slots = [target.op.slot - self.fed_count for target, _ in program.updates]
        self.updated = [residents[slot] for slot in slots if slot >= 0]

    def for_sizes(self, sizes: Mapping[str, int]) -> Run:
        """The program for these values of its size symbols."""
        raise NotImplementedError

    def times(self) -> str:
        """A table of its kernels' times, if it has been asked to keep them."""
        return ""


def check_error(value: float, bound: int) -> Exception:
    """The error for a value that failed a nest's `Check`."""
    return failure(-bound, value) if bound < 0 else index_error(value, bound)
