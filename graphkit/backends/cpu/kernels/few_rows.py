"""Matrix products with only a few rows, as when a model answers one request.

Each element of the right matrix is then used once or twice, so the time goes into fetching it.
These kernels read it once, in the order in which it lies in memory.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, fill, sweep
from graphkit.backends.cpu.kernels.block_writer import Arguments
from graphkit.backends.cpu.kernels.merge import copy_stride, merge_kernel
from graphkit.compiler.memory import ALIGNMENT, Temporary
from graphkit.ir import Node

#: The most rows, if the right matrix stays in the cache and if it does not.
_MOST_ROWS, _MOST_UNCACHED_ROWS, _CACHED_BYTES = 3, 12, 2**20
#: So many of its rows or columns are read side by side. They are far apart, so each is one long
#: run of memory, which the processor fetches ahead.
_STREAMS = 8
#: A chunk's results stay in the nearest cache.
_RESULT_BYTES = 2**14
_MIN_LENGTH = 32


class _FewRows(Kernel):
    """A chunk is a block of columns, summed over one part of the depth."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self._dtype = dtype

    def write_chunk(self, code: Code, words: Iterator[Number], chunk: Number, _: Number) -> None:
        self._a = a = Arguments(*[next(words) for _ in Arguments._fields])
        blocks, parts = ceil_div(a.columns, a.block_columns), ceil_div(a.depth, a.part_depth)
        part, column = chunk % parts, chunk // parts % blocks * a.block_columns
        layer, start = chunk // (parts * blocks), part * a.part_depth
        left, right, copies = [x.pointer(self._dtype) for x in (a.left, a.right, a.copies)]
        result = part.equals(0).select(a.result, (copies + (part - 1) * a.copy_stride).address())
        corner = layer * a.right_stack + start * a.right_row + column * a.right_column
        self.write_block(
            code,
            left + (a.left_offset + layer * a.left_stack + start * a.left_column),
            right + (a.right_offset + corner),
            result.pointer(self._dtype) + (layer * a.rows * a.columns + column),
            (
                (a.depth - start).at_most(a.part_depth),
                (a.columns - column).at_most(a.block_columns),
            ),
        )

    def write_block(
        self, code: Code, left: Pointer, right: Pointer, result: Pointer, shape: Sequence[Number]
    ) -> None:
        """`shape` is the block's depth and columns."""
        raise NotImplementedError


class AlongRows(_FewRows):
    """For a right matrix that lies row by row. Multiples of its rows are added to the result."""

    def write_block(
        self, code: Code, left: Pointer, right: Pointer, result: Pointer, shape: Sequence[Number]
    ) -> None:
        a, (depth, columns) = self._a, shape
        with code.loop(0, a.rows) as row:
            fill(code, result + row * a.columns, columns, 0)
        gap, line = depth // _STREAMS, ALIGNMENT // self._dtype.itemsize
        for start, stop, count in ((0, gap, _STREAMS), (gap * _STREAMS, depth, 1)):
            with code.loop(start, stop) as k, code.loop(0, a.rows) as row:
                places = [k + gap * n for n in range(count)]
                factors = [(left + (row * a.left_row + x * a.left_column)).load() for x in places]
                for lanes, column in sweep(code, 0, columns, line):
                    first, *others = [
                        (right + (x * a.right_row + column)).load(lanes) for x in places
                    ]
                    total = first * factors[0]
                    for terms, factor in zip(others, factors[1:], strict=True):
                        total = terms.intrinsic("fmuladd", factor, total)
                    cell = result + (row * a.columns + column)
                    cell.store(cell.load(lanes) + total)


class AlongColumns(_FewRows):
    """For one that lies column by column. Each result is a dot product."""

    def write_block(
        self, code: Code, left: Pointer, right: Pointer, result: Pointer, shape: Sequence[Number]
    ) -> None:
        a, (depth, columns), lanes = self._a, shape, code.machine.lanes(self._dtype)
        gap = ceil_div(columns, _STREAMS)
        with code.loop(0, gap) as first, code.loop(0, a.rows) as row:
            # Columns past the end repeat the last one.
            places = [(first + gap * n).at_most(columns - 1) for n in range(_STREAMS)]
            totals = [code.variable(code.number(0, self._dtype, lanes)) for _ in places]
            whole = depth - depth % lanes

            def add(k: Number, mask: Number | None) -> None:
                factors = (left + (row * a.left_row + k)).load(lanes, mask)
                for place, total in zip(places, totals, strict=True):
                    terms = (right + (place * a.right_column + k)).load(lanes, mask)
                    total.set(terms.intrinsic("fmuladd", factors, total.get()))

            with code.loop(0, whole, lanes, is_hot=True) as k:
                add(k, None)
            with code.when(whole < depth):
                add(whole, code.ramp(lanes) < depth - whole)
            for place, total in zip(places, totals, strict=True):
                (result + (row * a.columns + place)).store(total.get().fold(operator.add))


_along_rows, _along_columns = functools.cache(AlongRows), functools.cache(AlongColumns)


def few_row_launches(
    shape: Sequence[int], left: Sequence[int], right: Sequence[int], buffers: Sequence[Node]
) -> list[Launch] | None:
    """For a product's sizes, and its operands' offsets and strides. None if it has many rows."""
    (stack, rows, depth, columns), dtype = shape, buffers[0].dtype
    is_cached = depth * columns * dtype.itemsize <= _CACHED_BYTES
    if rows > (_MOST_ROWS if is_cached else _MOST_UNCACHED_ROWS):
        return None
    cycles = stack * depth * columns * max(rows, 1 if is_cached else 8) // 8
    wanted = ceil_div(chunk_count(cycles, depth * columns), stack)
    if right[3] == 1 and columns >= _MIN_LENGTH:
        kernel: Kernel = _along_rows(dtype)
        blocks = ceil_div(rows * columns * dtype.itemsize, _RESULT_BYTES)
        parts = max(1, min(wanted // blocks, depth // (32 * rows)))
    elif right[2] == left[3] == 1 and depth >= _MIN_LENGTH:
        kernel, blocks, parts = _along_columns(dtype), wanted, ceil_div(depth, 2**12)
    else:
        return None
    block_columns, part_depth = (
        ceil_div(columns, 16 * blocks) * 16,
        ceil_div(depth, _STREAMS * parts) * _STREAMS,
    )
    parts, size = ceil_div(depth, part_depth), stack * rows * columns
    copies = Temporary((parts - 1) * copy_stride(size) * dtype.itemsize) if parts > 1 else 0
    operands = *buffers, copies, copy_stride(size), rows, depth, columns, *left, *right
    cuts = [block_columns, part_depth]
    chunks = stack * parts * ceil_div(columns, block_columns)
    return [
        Launch(kernel, Arguments(*operands, *cuts), chunks, cycles),
        merge_kernel("add", dtype, dtype).launch(buffers[-1], copies, parts - 1, size),
    ]
