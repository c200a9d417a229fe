"""The kernel for a loop nest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphkit.backends.codegen.numbers import Number
from graphkit.backends.cpu.codegen.code import (
    Code,
    Kernel,
    Launch,
    chunk_count,
    fill,
    share_of,
    tapered,
)
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.backends.cpu.kernels.merge import copy_stride, merge_kernel
from graphkit.backends.cpu.kernels.nest_writer import NestWriter
from graphkit.backends.cpu.kernels.tiling import choose_tiling, with_short_sums_unrolled
from graphkit.compiler.memory import Temporary
from graphkit.compiler.nest import Nest
from graphkit.ir import identity_of, product
from graphkit.ir.sizes import evaluate


class Fused(Kernel):
    """A loop nest. Its arguments: the buffers, the private copies, the sizes, the chunk count."""

    def __init__(self, nest: Nest, machine: Machine) -> None:
        super().__init__(nest)
        nest = nest if nest.extents else nest._replace(extents=(1,))
        self._nest = nest = with_short_sums_unrolled(nest, machine)
        self._tiling = tiling = choose_tiling(nest, machine)
        self._size_symbols = nest.size_symbols()
        self._items = product(nest.extents[loop] for loop in tiling.outer) * tiling.strips
        self._dtypes = nest.dtypes()
        self._private = {
            x.address.buffer: x for x in nest.writes if x.address.buffer in tiling.private
        }

    def launches(self, buffers: Sequence[Any], sizes: Mapping[str, int]) -> list[Launch]:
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
            worth, knee = (16, 64) if write.address.lookup is None else (2, 8)
            affordable = updates // (worth * evaluate(write.size, sizes))
            chunks = max(1, min(chunks, tapered(affordable, knee)))
        copies, merges = [], []
        for buffer, write in self._private.items():
            merge = merge_kernel(str(write.combine), tiling.private[buffer], self._dtypes[buffer])
            size, count = evaluate(write.size, sizes), chunks - merge.is_in_place
            copies.append(Temporary(count * copy_stride(size) * tiling.private[buffer].itemsize))
            merges.append(merge.launch(buffers[buffer], copies[-1], count, size))
        arguments = [*buffers, *copies, *[sizes[name] for name in self._size_symbols], chunks]
        return [Launch(self, arguments, chunks, cycles), *merges]

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        buffers = [next(words).pointer(self._dtypes[n]) for n in range(len(self._dtypes))]
        copies = {n: next(words).pointer(self._tiling.private[n]) for n in self._private}
        sizes = {name: next(words) for name in self._size_symbols}
        for buffer, write in self._private.items():
            size, dtype = code.number(evaluate(write.size, sizes)), copies[buffer].dtype
            if dtype == buffers[buffer].dtype:  # then the first chunk uses the buffer itself
                copy = (copies[buffer] + (chunk - 1) * copy_stride(size)).address()
                own = chunk.equals(0).select(buffers[buffer].address(), copy).pointer(dtype)
            else:
                own = copies[buffer] + chunk * copy_stride(size)
            fill(code, own, size, identity_of(str(write.combine), dtype))
            buffers[buffer] = own
        writer = NestWriter(code, self._nest, self._tiling, buffers, sizes, scratch)
        writer.write_items(*share_of(chunk, next(words), evaluate(self._items, sizes)))
