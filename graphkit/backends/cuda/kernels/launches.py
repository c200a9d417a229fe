"""A kernel with what it takes to run it. Buffers are named here, and get their addresses later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphkit.backends.cuda.kernels.thread import Kernel
from graphkit.compiler.memory import Temporary, byte_count
from graphkit.ir import Node

Area: TypeAlias = Node | Temporary

#: How many checks have failed in this run, then the bound and the value of the first.
FAILED = Temporary(24)

_BLOCKS_PER_PROCESSOR = 8


class Chip(NamedTuple):
    """What work is planned for. Without any `processors`, that is a single block of a chain."""

    processors: int
    #: The names of NVIDIA's libraries that may be called.
    libraries: frozenset[str] = frozenset()
    #: Asks a library how it would do a problem.
    method_for: Any = None

    @property
    def blocks(self) -> int:
        """How many keep it busy."""
        return max(1, _BLOCKS_PER_PROCESSOR * self.processors)


class Launch(NamedTuple):
    """`blocks` is the most that have work to do, and `work` a rough count of elements."""

    kernel: Kernel
    blocks: int
    buffers: Sequence[Area]
    numbers: Sequence[int]
    writes: Sequence[Area]
    work: int


def is_narrow(buffers: Iterable[Area], sizes: Mapping[str, int], *counts: int) -> bool:
    """Whether 32 bits hold every offset into the buffers and every count, with room to spare."""
    elements = [
        byte_count(x, sizes) // (x.dtype.itemsize if isinstance(x, Node) else 1) for x in buffers
    ]
    return max(*elements, *counts, 0) < 2**30
