"""Partial results: chunks that would write to one buffer get private copies, which are merged."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphkit.backends.codegen.functions import FUNCTIONS
from graphkit.backends.codegen.numbers import Number
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, share_of, sweep
from graphkit.compiler.memory import Temporary
from graphkit.ir import Node

#: Private copies start this many elements apart, or a multiple, so threads share no cache line.
_COPY_ALIGNMENT = 16


class Merge(Kernel):
    """Folds private copies into their buffer. Copies of the buffer's dtype join what it holds."""

    def __init__(self, combine: str, partial: np.dtype, result: np.dtype) -> None:
        super().__init__(combine, partial, result)
        self._combine, self._partial, self._result = combine, partial, result
        self.is_in_place = partial == result

    def launch(self, buffer: Node, copies: Temporary | int, count: int, size: int) -> Launch:
        """Without copies it has no chunks, but it is compiled: another size may need it."""
        cycles = count * size // 2
        chunks = chunk_count(cycles, copy_stride(size) // _COPY_ALIGNMENT) if count else 0
        return Launch(self, [buffer, copies, count, size, chunks], chunks, cycles)

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        buffer, copies = next(words).pointer(self._result), next(words).pointer(self._partial)
        count, size, chunks = next(words), next(words), next(words)
        blocks = share_of(chunk, chunks, copy_stride(size) // _COPY_ALIGNMENT)
        start, stop = [(block * _COPY_ALIGNMENT).at_most(size) for block in blocks]
        for lanes, position in sweep(code, start, stop, code.machine.lanes(self._partial)):
            total = code.variable(((buffer if self.is_in_place else copies) + position).load(lanes))
            with code.loop(0 if self.is_in_place else 1, count) as copy:
                part = (copies + (copy * copy_stride(size) + position)).load(lanes)
                total.set(FUNCTIONS[self._combine](total.get(), part))
            (buffer + position).store(total.get())


merge_kernel = functools.cache(Merge)


def copy_stride(size: Any) -> Any:
    """How many elements apart the copies of a buffer of `size` elements are."""
    return ceil_div(size, _COPY_ALIGNMENT) * _COPY_ALIGNMENT
