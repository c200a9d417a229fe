"""The matrix product: one kernel for each dtype, whatever the sizes and strides.

A chunk is a block of the result. It is cut into tiles that fit the vector registers, and a tile
sums a stretch of the depth at a time, short enough for its operands to stay in the cache. Operands
whose layout would defeat the cache or the vectors are first copied, "packed", into scratch memory.

The left operand is read one element at a time, so for a convolution it can stay a view of windows:
the offsets of a block's rows and of a stretch of its depth are then listed in scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit.backends.cpu.code import PARALLEL_CYCLES, SCRATCH_BYTES, Code, Kernel, Launch
from graphkit.backends.cpu.machine import Machine
from graphkit.backends.cpu.threads import thread_count
from graphkit.backends.cpu.values import Pointer, Value
from graphkit.compiler.schedule import Product
from graphkit.ir import INT64, Node
from graphkit.ir.sizes import evaluate

_TILE_ROWS = 6
#: A packed tile of the left operand has this many rows, so that one vector copies a column of it.
_PACKED_ROWS = 8
_STRETCH = 256
_MAX_BLOCK_ROWS = 44 * _TILE_ROWS
_PANEL_BYTES = _STRETCH * 4 * 64
_NEAREST_CACHE = 2**15
assert _PANEL_BYTES + _MAX_BLOCK_ROWS // _TILE_ROWS * _PACKED_ROWS * _STRETCH * 8 <= SCRATCH_BYTES


class _Arguments(NamedTuple):
    """Integers when a launch is planned, and values when the kernel is written."""

    left: Any
    right: Any
    result: Any
    rows: Any
    depth: Any
    columns: Any
    left_offset: Any
    left_stack: Any
    left_row: Any
    left_column: Any
    right_offset: Any
    right_stack: Any
    right_row: Any
    right_column: Any
    block_rows: Any
    block_columns: Any
    packs_left: Any
    packs_right: Any
    row_levels: Any
    depth_levels: Any


class _Strided(NamedTuple):
    """Part of a matrix: its first element, and the steps to the next row and the next column."""

    start: Pointer
    row: Value
    column: Value


class MatMul(Kernel):
    """A stack of matrix products."""

    def __init__(self, dtype: np.dtype, machine: Machine, is_windowed: bool = False) -> None:
        super().__init__(dtype, is_windowed)
        self.is_windowed = is_windowed
        self.dtype, self.lanes = dtype, machine.lanes(dtype)
        #: The vectors in a row of a wide tile. Its totals take three quarters of the registers.
        self.vectors = machine.vector_registers // 8

    def launch(self, product: Product, buffers: Sequence[Node], sizes: Mapping[str, int]) -> Launch:
        """Choose the blocks. They do not change the order of any sum, so they suit the threads."""
        stack, rows, depth, columns = [evaluate(size, sizes) for size in product[:4]]
        left, right = [[evaluate(size, sizes) for size in side] for side in product[4:6]]
        width, stretch_bytes = self.vectors * self.lanes, min(depth, _STRETCH) * self.dtype.itemsize
        cycles = stack * rows * depth * _ceil(columns, self.lanes)
        packs_left = left[2] == 1 and left[3] * stretch_bytes > _NEAREST_CACHE and columns > width
        row_blocks, column_blocks = _ceil(rows, _MAX_BLOCK_ROWS), _ceil(columns, 4 * width)
        wanted = 1 if cycles < PARALLEL_CYCLES else 4 * thread_count()
        while stack * row_blocks * column_blocks < wanted:
            if columns >= 2 * column_blocks * width:
                column_blocks *= 2
            elif rows >= 8 * row_blocks * _TILE_ROWS:
                row_blocks *= 2
            else:
                break
        block_rows = _ceil(rows, row_blocks * _TILE_ROWS) * _TILE_ROWS
        block_columns = _ceil(columns, column_blocks * width) * width
        is_spread_out = abs(right[2]) > width and abs(right[2]) * stretch_bytes > _NEAREST_CACHE
        packs_right = is_spread_out and rows > 2 * _TILE_ROWS
        blocking = block_rows, block_columns, packs_left, packs_right
        counts = len(product.left_rows), len(product.left_depth)
        arguments = [*buffers, rows, depth, columns, *left, *right, *blocking, *counts]
        levels = [
            evaluate(n, sizes) for axis in (*product.left_rows, *product.left_depth) for n in axis
        ]
        chunks = stack * _ceil(rows, block_rows) * _ceil(columns, block_columns)
        return Launch(self, [*arguments, *levels], chunks, cycles)

    def write_chunk(self, code: Code, words: Iterator[Value], chunk: Value, scratch: Value) -> None:
        arguments = _Arguments(*[next(words) for _ in _Arguments._fields])
        writer = _WindowedBlockWriter if self.is_windowed else _BlockWriter
        writer(self, code, arguments, chunk, scratch).write()


class _BlockWriter:
    """Writes the code for one block of the result."""

    def __init__(self, kernel: MatMul, code: Code, a: _Arguments, chunk: Value, scratch: Value):
        self._code, self._arguments = code, a
        self._dtype, self._lanes, self._vectors = kernel.dtype, kernel.lanes, kernel.vectors
        row_blocks, column_blocks = _ceil(a.rows, a.block_rows), _ceil(a.columns, a.block_columns)
        column = chunk % column_blocks * a.block_columns
        self._first_row = row = chunk // column_blocks % row_blocks * a.block_rows
        layer = chunk // column_blocks // row_blocks
        self._rows = (a.rows - row).at_most(a.block_rows)
        self._columns = (a.columns - column).at_most(a.block_columns)
        left, right, result = [address.pointer(kernel.dtype) for address in a[:3]]
        self._left = left + (a.left_offset + layer * a.left_stack + row * a.left_row)
        self._right = right + (a.right_offset + layer * a.right_stack + column * a.right_column)
        self._result = result + ((layer * a.rows + row) * a.columns + column)
        self._packed_right = scratch.pointer(kernel.dtype)
        self._packed_left = (scratch + _PANEL_BYTES).pointer(kernel.dtype)

    def write(self) -> None:
        code, a, width = self._code, self._arguments, self._vectors * self._lanes
        with code.loop(0, a.depth, _STRETCH) as self._done:
            self._stretch = (a.depth - self._done).at_most(_STRETCH)
            self._prepare_left()
            column = code.variable(0)
            with code.repeat() as only_while:
                remaining = self._columns - column.get()
                only_while(remaining > 0)
                is_wide = remaining >= width
                panel_width = is_wide.select(code.number(width), self._lanes)
                right = self._right_panel(column.get(), panel_width, remaining)
                with code.either(is_wide) as (wide, narrow):
                    with wide:
                        self._panel(right, column.get(), None)
                    with narrow:
                        mask = code.ramp(self._lanes) < remaining
                        self._panel(right, column.get(), mask)
                column.set(column.get() + panel_width)

    def _prepare_left(self) -> None:
        """Find the first tile of this stretch, and the distance to the next."""
        code, a = self._code, self._arguments
        source, packs = self._left + self._done * a.left_column, a.packs_left.differs_from(0)
        packed_stride = self._stretch * _PACKED_ROWS + 16  # staggered across the cache's sets
        tiles = _ceil(self._rows, _TILE_ROWS)
        with code.when(packs), code.loop(0, self._stretch) as k, code.loop(0, tiles) as tile:
            mask = code.ramp(_PACKED_ROWS) < self._rows - tile * _TILE_ROWS
            values = (source + (k * a.left_column + tile * _TILE_ROWS)).load(_PACKED_ROWS, mask)
            (self._packed_left + (tile * packed_stride + k * _PACKED_ROWS)).store(values)
        start = packs.select(self._packed_left.address(), source.address()).pointer(self._dtype)
        self._tile_stride = packs.select(packed_stride, a.left_row * _TILE_ROWS)
        self._tiles = _Strided(start, a.left_row, packs.select(_PACKED_ROWS, a.left_column))

    def _left_row(self, tile: Value, row: Value) -> Pointer:
        return self._tiles.start + (tile * self._tile_stride + row * self._tiles.row)

    def _left_column(self, k: Value) -> Value:
        return k * self._tiles.column

    def _right_panel(self, column: Value, width: Value, remaining: Value) -> _Strided:
        """`width` columns of this stretch, with contiguous rows."""
        code, a, lanes = self._code, self._arguments, self._lanes
        source = self._right + (self._done * a.right_row + column * a.right_column)
        is_full, has_rows = remaining >= width, a.right_column.equals(1)
        packs = a.packs_right.differs_from(0) | ~is_full | ~has_rows
        with code.when(packs):
            by_blocks = is_full & ~has_rows & a.right_row.equals(1)
            transposed = by_blocks.select(self._stretch // lanes * lanes, 0)
            with code.loop(0, width, lanes) as j, code.loop(0, transposed, lanes) as k:
                corner = source + (j * a.right_column + k)
                block = [(corner + a.right_column * n).load(lanes) for n in range(lanes)]
                for n, values in enumerate(_transposed(block)):
                    (self._packed_right + ((k + n) * width + j)).store(values)
            with code.loop(transposed, self._stretch) as k, code.loop(0, width, lanes) as j:
                first = source + (k * a.right_row + j * a.right_column)
                target, mask = self._packed_right + (k * width + j), code.ramp(lanes) < remaining
                with code.when(has_rows & is_full):
                    target.store(first.load(lanes))
                with code.when(has_rows & ~is_full):
                    target.store(first.load(lanes, mask))
                with code.when(~has_rows):
                    target.store((first + code.ramp(lanes) * a.right_column).load(lanes, mask))
        start = packs.select(self._packed_right.address(), source.address()).pointer(self._dtype)
        return _Strided(start, packs.select(width, a.right_row), code.number(1))

    def _panel(self, right: _Strided, column: Value, mask: Value | None) -> None:
        """Every tile down one panel: a wide one, or with `mask` a single vector."""
        code, columns = self._code, self._arguments.columns
        with code.loop(0, _ceil(self._rows, _TILE_ROWS)) as tile:
            rows = (self._rows - tile * _TILE_ROWS).at_most(_TILE_ROWS)
            result = self._result + (tile * _TILE_ROWS * columns + column)
            with code.either(rows > 2) as (many, few):
                with many:
                    # Rows past the end repeat the last one, and are not stored.
                    starts = [
                        self._left_row(tile, (rows - 1).at_most(n)) for n in range(_TILE_ROWS)
                    ]
                    self._tile(starts, right, result, rows, mask)
                with few, code.loop(0, rows) as row:
                    starts = [self._left_row(tile, row)]
                    self._tile(starts, right, result + row * columns, code.number(1), mask)

    def _tile(
        self,
        starts: list[Pointer],
        right: _Strided,
        result: Pointer,
        rows: Value,
        mask: Value | None,
    ) -> None:
        code, lanes = self._code, self._lanes
        offsets = range(0, lanes * (self._vectors if mask is None else 1), lanes)
        zero = code.number(0, self._dtype, lanes)
        totals = [[code.variable(zero) for _ in offsets] for _ in starts]
        with code.loop(0, self._stretch) as k:
            vectors = [(right.start + (k * right.row + offset)).load(lanes) for offset in offsets]
            column = self._left_column(k)
            for start, row_totals in zip(starts, totals, strict=True):
                factor = (start + column).load().spread(lanes)
                for vector, total in zip(vectors, row_totals, strict=True):
                    total.set(factor.intrinsic("fmuladd", vector, total.get()))
        for row, row_totals in enumerate(totals):
            cells = [result + (self._arguments.columns * row + offset) for offset in offsets]
            with code.when(rows > row):
                with code.when(self._done > 0):
                    for cell, total in zip(cells, row_totals, strict=True):
                        total.set(total.get() + cell.load(lanes, mask))
                for cell, total in zip(cells, row_totals, strict=True):
                    cell.store(total.get(), mask)


class _WindowedBlockWriter(_BlockWriter):
    """The same, for a left operand whose lengths and strides follow the other arguments."""

    def write(self) -> None:
        a = self._arguments
        self._levels = self._code.parameters[0].pointer(INT64) + len(a)
        self._row_offsets = self._packed_left.address().pointer(INT64)
        self._column_offsets = self._row_offsets + _MAX_BLOCK_ROWS
        self._list(self._row_offsets, self._first_row, self._rows, self._levels, a.row_levels)
        super().write()

    def _prepare_left(self) -> None:
        levels, count = self._levels + self._arguments.row_levels * 2, self._arguments.depth_levels
        self._list(self._column_offsets, self._done, self._stretch, levels, count)

    def _list(
        self, offsets: Pointer, first: Value, count: Value, levels: Pointer, depth: Value
    ) -> None:
        """Write the offsets of `count` positions, dividing once for each innermost run."""
        code, length, stride = self._code, levels.load(), (levels + 1).load()
        done = code.variable(0)
        with code.repeat() as only_while:
            start = done.get()
            only_while(start < count)
            offset, position = code.variable(0), code.variable(first + start)
            with code.loop(0, depth * 2, 2) as level:
                extent, step = (levels + level).load(), (levels + (level + 1)).load()
                offset.set(offset.get() + position.get() % extent * step)
                position.set(position.get() // extent)
            run = (length - (first + start) % length).at_most(count - start)
            with code.loop(0, run) as k:
                (offsets + (start + k)).store(offset.get() + k * stride)
            done.set(start + run)

    def _left_row(self, tile: Value, row: Value) -> Pointer:
        return self._left + (self._row_offsets + (tile * _TILE_ROWS + row)).load()

    def _left_column(self, k: Value) -> Value:
        return (self._column_offsets + k).load()


def _transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square block, log2(n) times over, transposes it."""
    count, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * count for lane in range(count)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [rows[n].shuffle(part, rows[n + half]) for n in range(half) for part in (low, high)]
    return rows


def _ceil(numerator: Any, denominator: Any) -> Any:
    return (numerator + denominator - 1) // denominator
