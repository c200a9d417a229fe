"""What is put on a GPU's stream. Buffers are named here, and get their addresses later."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from graphkit.backends.cuda.kernels.source import Kernel
from graphkit.compiler.memory import Temporary
from graphkit.ir import Node

Area: TypeAlias = Node | Temporary

#: How many checks have failed in this run, with the bound of the first; and the first bad value.
#: After a failure every kernel does nothing, so no bad index is used and no parameter is updated.
FAILED, CULPRIT = Temporary(16), Temporary(8)


class Chip(NamedTuple):
    """What kernels are planned for."""

    #: The threads of a block: a power of 4.
    threads: int
    #: How many blocks keep it busy.
    blocks: int
    has_blas: bool


class Launch(NamedTuple):
    """A kernel on a grid."""

    kernel: Kernel
    blocks: int
    threads: int
    buffers: Sequence[Area]
    numbers: Sequence[int]


class Clear(NamedTuple):
    """Fills its one buffer with zeros."""

    buffers: Sequence[Area]


def ceil_div(numerator: int, denominator: int) -> int:
    """The quotient, rounded up."""
    return -(-numerator // denominator)
