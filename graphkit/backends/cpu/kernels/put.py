"""The kernel for `Put`, which overwrites some slices of a table where it lies."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkit import ir
from graphkit.backends.codegen.numbers import Number
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, share_of, sweep
from graphkit.ir import INT64, Node
from graphkit.ir.sizes import evaluate


class PutSlices(Kernel):
    """A chunk has a range of the slices. It takes the positions in order, so the last wins."""

    def __init__(self, dtype: np.dtype, positions: np.dtype) -> None:
        super().__init__(dtype.itemsize, positions)
        self._bits, self._positions = np.dtype(f"u{dtype.itemsize}"), positions

    def write_chunk(self, code: Code, words: Iterator[Number], chunk: Number, _: Number) -> None:
        table, positions, slices = [
            next(words).pointer(x) for x in (self._bits, self._positions, self._bits)
        ]
        total, sharing, length, width, count, chunks = [next(words) for _ in range(6)]
        start, stop = share_of(chunk, chunks, total)
        with code.loop(start // length, ceil_div(stop, length)) as own, code.loop(0, count) as k:
            place = own * length + (positions + (own // sharing * count + k)).load().to(INT64)
            with code.when((place - start).is_below(stop - start)):
                source = slices + (own * count + k) * width
                for lanes, column in sweep(code, 0, width, code.machine.lanes(self._bits)):
                    (table + (place * width + column)).store((source + column).load(lanes))


_put_slices = functools.cache(PutSlices)


def put_launches(put: Node, buffers: Sequence[Node], sizes: Mapping[str, int]) -> list[Launch]:
    """For the table, the positions and the new slices."""
    axis, shared = put.op.gather.axis, put.op.gather.shared
    parts = put.shape[:axis], put.shape[shared:axis], [put.shape[axis]], put.shape[axis + 1 :]
    tables, sharing, length, width = [evaluate(ir.product(part), sizes) for part in parts]
    count = evaluate(put.inputs[1].shape[-1], sizes)
    cycles = tables * count * (8 + width // 2)
    chunks = chunk_count(cycles, max(tables, min(length, width // 4)))
    arguments = [*buffers[:3], tables * length, sharing, length, width, count, chunks]
    return [Launch(_put_slices(put.dtype, put.inputs[1].dtype), arguments, chunks, cycles)]
