"""The kernel for a loop nest, and the one that merges its chunks' private copies."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.backends.cpu.code import (
    Code,
    Kernel,
    Launch,
    chunk_count,
    fill,
    share_of,
    sweep,
)
from graphkit.backends.cpu.functions import FUNCTIONS
from graphkit.backends.cpu.machine import Machine
from graphkit.backends.cpu.nest_writer import NestWriter
from graphkit.backends.cpu.tiling import choose_tiling
from graphkit.backends.cpu.values import Value
from graphkit.compiler.memory import Temporary
from graphkit.compiler.nest import Load, Nest
from graphkit.ir import Node, identity_of, product
from graphkit.ir.sizes import evaluate

#: Private copies start this many elements apart, or a multiple, so threads share no cache line.
_COPY_ALIGNMENT = 16


class Fused(Kernel):
    """A loop nest. Its arguments: the buffers, the private copies, the sizes, the chunk count."""

    def __init__(self, nest: Nest, machine: Machine) -> None:
        super().__init__(nest)
        self._nest = nest = nest if nest.extents else nest._replace(extents=(1,))
        self._tiling = tiling = choose_tiling(nest, machine)
        self._size_symbols = nest.size_symbols()
        self._items = product(nest.extents[loop] for loop in tiling.outer) * tiling.strips
        self._dtypes = {x.address.buffer: x.dtype for x in nest.body if isinstance(x, Load)}
        self._dtypes |= {x.address.buffer: nest.body[x.value].dtype for x in nest.writes}
        self._private = {
            x.address.buffer: x for x in nest.writes if x.address.buffer in tiling.private
        }

    def launches(self, buffers: Sequence[Node], sizes: Mapping[str, int]) -> list[Launch]:
        """This kernel, then a merge for each private buffer."""
        nest, tiling = self._nest, self._tiling
        elements, row = (
            evaluate(product(nest.extents), sizes),
            evaluate(nest.extents[tiling.vector], sizes),
        )
        cycles = elements // row * -(-row // tiling.lanes) * tiling.cycles
        chunks = chunk_count(cycles, evaluate(self._items, sizes))
        for buffer, write in self._private.items():
            # Clearing and merging the copies must stay cheap beside the work that fills them.
            updates = elements * sum(other.address.buffer == buffer for other in nest.writes)
            worth = 16 if write.address.lookup is None else 2
            most = 64 if write.address.lookup is None else 8
            chunks = max(1, min(chunks, most, updates // (worth * evaluate(write.size, sizes))))
        copies, merges = [], []
        for buffer, write in self._private.items():
            merge = _merge(str(write.combine), tiling.private[buffer], self._dtypes[buffer])
            size, count = evaluate(write.size, sizes), chunks - merge.is_in_place
            copies.append(Temporary(count * _padded(size) * tiling.private[buffer].itemsize))
            merges.append(merge.launch(buffers[buffer], copies[-1], count, size))
        arguments = [*buffers, *copies, *[sizes[name] for name in self._size_symbols], chunks]
        return [Launch(self, arguments, chunks, cycles), *merges]

    def write_chunk(self, code: Code, words: Iterator[Value], chunk: Value, scratch: Value) -> None:
        buffers = [next(words).pointer(self._dtypes[n]) for n in range(len(self._dtypes))]
        copies = {n: next(words).pointer(self._tiling.private[n]) for n in self._private}
        sizes = {name: next(words) for name in self._size_symbols}
        for buffer, write in self._private.items():
            size, dtype = code.number(evaluate(write.size, sizes)), copies[buffer].dtype
            if dtype == buffers[buffer].dtype:  # then the first chunk uses the buffer itself
                copy = (copies[buffer] + (chunk - 1) * _padded(size)).address()
                own = chunk.equals(0).select(buffers[buffer].address(), copy).pointer(dtype)
            else:
                own = copies[buffer] + chunk * _padded(size)
            fill(code, own, size, identity_of(str(write.combine), dtype))
            buffers[buffer] = own
        writer = NestWriter(code, self._nest, self._tiling, buffers, sizes, scratch)
        writer.write_items(*share_of(chunk, next(words), evaluate(self._items, sizes)))


class Merge(Kernel):
    """Folds private copies into their buffer. Copies of the buffer's dtype join what it holds."""

    def __init__(self, combine: str, partial: np.dtype, result: np.dtype) -> None:
        super().__init__(combine, partial, result)
        self._combine, self._partial, self._result = combine, partial, result
        self.is_in_place = partial == result

    def launch(self, buffer: Node, copies: Temporary, count: int, size: int) -> Launch:
        """Without copies it has no chunks, but it is compiled: another size may need it."""
        cycles = count * size // 2
        chunks = chunk_count(cycles, _padded(size) // _COPY_ALIGNMENT) if count else 0
        return Launch(self, [buffer, copies, count, size, chunks], chunks, cycles)

    def write_chunk(self, code: Code, words: Iterator[Value], chunk: Value, scratch: Value) -> None:
        buffer, copies = next(words).pointer(self._result), next(words).pointer(self._partial)
        count, size, chunks = next(words), next(words), next(words)
        blocks = share_of(chunk, chunks, _padded(size) // _COPY_ALIGNMENT)
        start, stop = [(block * _COPY_ALIGNMENT).at_most(size) for block in blocks]
        for lanes, position in sweep(code, start, stop, code.machine.lanes(self._partial)):
            total = code.variable(((buffer if self.is_in_place else copies) + position).load(lanes))
            with code.loop(0 if self.is_in_place else 1, count) as copy:
                part = (copies + (copy * _padded(size) + position)).load(lanes)
                total.set(FUNCTIONS[self._combine](total.get(), part))
            (buffer + position).store(total.get())


_merge = functools.cache(Merge)


def _padded(size: Any) -> Any:
    return (size + (_COPY_ALIGNMENT - 1)) // _COPY_ALIGNMENT * _COPY_ALIGNMENT
