"""Writing the code for one block of a matrix product.

A block is cut into tiles that fit the vector registers, and a tile sums a stretch of the depth at a
time, short enough for its operands to stay in the cache. Operands whose layout would defeat the
cache or the vectors are first copied, "packed", into scratch memory. While one panel of tiles is
computed, what the next will pack is prefetched, since it often lies in another core's cache.

The left operand is read one element at a time, so for a convolution it can stay a view of windows:
the offsets of a block's rows and of a stretch of its depth are then listed in scratch memory.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm

from graphkit import ir
from graphkit.backends.codegen.numbers import Number, Pointer, call, llvm_type, transposed
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import SCRATCH_BYTES, Code, sweep
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.compiler.memory import ALIGNMENT
from graphkit.ir import INT64

TILE_ROWS, _LOW = 6, 4
#: A tile takes the lowest of these that holds its rows.
_HEIGHTS = 1, _LOW, TILE_ROWS
#: The usual length of a stretch, and the most. All stretches of a product are about equal.
STRETCH, _MAX_STRETCH = 256, 384
MAX_BLOCK_ROWS = 44 * TILE_ROWS
#: A packed tile of the left operand has this many rows, so that one vector copies a column of it.
_PACKED_ROWS = 8
#: Packed rows or tiles are so many elements further apart, to spread them over the cache's sets.
_STAGGER = 16
_PANEL_BYTES = _MAX_STRETCH * 4 * 64
assert (
    _PANEL_BYTES + MAX_BLOCK_ROWS // TILE_ROWS * _PACKED_ROWS * (_MAX_STRETCH + 2) * 8
    <= SCRATCH_BYTES
)

#: For each vector in a row of a tile: its first column, and which lanes exist unless all do.
_Masks = Mapping[int, Number | None]


def tile_width(dtype: np.dtype, machine: Machine) -> int:
    """The columns of a wide tile. Its totals take three quarters of the registers."""
    return machine.vector_registers // 8 * machine.lanes(dtype)


def stretch_for(depth: int) -> int:
    """A whole number of cache lines, so that no short stretch is left over."""
    count = max(1, (depth + _MAX_STRETCH - STRETCH - 1) // STRETCH)
    return ceil_div(depth, 16 * count) * 16


class Arguments(NamedTuple):
    """Integers when a launch is planned, and values when the kernel is written."""

    left: Any
    right: Any
    result: Any
    #: Where the results of all parts of the depth but the first go, and how far apart.
    copies: Any
    copy_stride: Any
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
    block_columns: Any
    part_depth: Any
    # The rest are only for tiles, which a product of few rows does without.
    #: What a panel's place in the right operand grows by for each column before it.
    right_panel: Any = 0
    block_rows: Any = 0
    stretch: Any = 0
    packs_left: Any = 0
    packs_right: Any = 0
    fetches_right: Any = 0
    row_levels: Any = 0
    depth_levels: Any = 0


class _Strided(NamedTuple):
    """Part of a matrix: its first element, and the steps to the next row and the next column."""

    start: Pointer
    row: Number
    column: Number


class _Runs(NamedTuple):
    """Memory to prefetch: `total` runs of `length` elements, of which a tile asks for `share`."""

    start: Pointer
    total: Number
    share: Number
    stride: Number
    length: Number


class BlockWriter:
    """Writes the code for one block of the result."""

    def __init__(self, code: Code, dtype: np.dtype, a: Arguments, chunk: Number, scratch: Number):
        self._code, self._arguments, self._dtype = code, a, dtype
        self._lanes, self._width = code.machine.lanes(dtype), tile_width(dtype, code.machine)
        places = []
        for length, step in (
            (a.columns, a.block_columns),
            (a.rows, a.block_rows),
            (a.depth, a.part_depth),
        ):
            places.append(chunk % ceil_div(length, step))
            chunk = chunk // ceil_div(length, step)
        column, row = places[0] * a.block_columns, places[1] * a.block_rows
        part, layer = places[2], chunk
        self._first_row, self._rows = row, (a.rows - row).at_most(a.block_rows)
        self._columns = (a.columns - column).at_most(a.block_columns)
        self._start, self._stop = part * a.part_depth, ((part + 1) * a.part_depth).at_most(a.depth)
        self._tile_count = ceil_div(self._rows, TILE_ROWS)
        left, right, copies = [address.pointer(dtype) for address in (a.left, a.right, a.copies)]
        result = part.equals(0).select(a.result, (copies + (part - 1) * a.copy_stride).address())
        self._left = left + (a.left_offset + layer * a.left_stack + row * a.left_row)
        self._right = right + (a.right_offset + layer * a.right_stack + column * a.right_panel)
        self._result = result.pointer(dtype) + ((layer * a.rows + row) * a.columns + column)
        self._packed_right = scratch.pointer(dtype)
        self._packed_left = (scratch + _PANEL_BYTES).pointer(dtype)

    def write(self) -> None:
        """For each stretch, the panels from left to right: wide ones, then narrow for the rest."""
        code, lanes, stretch = self._code, self._lanes, self._arguments.stretch
        with code.loop(self._start, self._stop, stretch) as self._done:
            self._stretch = (self._stop - self._done).at_most(stretch)
            self._prepare_left()
            position = code.variable(0)
            with code.repeat() as only_while:
                remaining = self._columns - (column := position.get())
                only_while(remaining > 0)
                narrow = (remaining > lanes).select(code.number(2 * lanes), lanes)
                width = (remaining >= self._width).select(self._width, narrow)
                right = self._right_panel(column, width, remaining)
                self._ahead = self._needed_after(column + width)
                with code.when(remaining >= self._width):
                    self._panel(right, column, dict.fromkeys(range(0, self._width, lanes)))
                for count in (2 * lanes, lanes):
                    with code.when((remaining < self._width) & width.equals(count)):
                        masks = {
                            k: code.ramp(lanes) < remaining - k for k in range(0, count, lanes)
                        }
                        self._panel(right, column, masks)
                position.set(column + width)

    def _needed_after(self, column: Number) -> list[_Runs]:
        """What is packed for the panel at `column`, which may be the first of the next stretch."""
        a, wraps = self._arguments, column >= self._columns
        done, column = wraps.select(self._done + a.stretch, self._done), wraps.select(0, column)
        stretch = (self._stop - done).at_most(a.stretch).at_least(0)
        right = self._right + (done * a.right_row + column * a.right_panel)
        width = (self._columns - column).at_most(self._width)
        left_stretch = (wraps & a.packs_left.differs_from(0)).select(stretch, 0)
        left = _Strided(self._left + done * a.left_column, a.left_row, a.left_column)
        stretch = a.fetches_right.differs_from(0).select(stretch, 0)
        return [
            self._runs(_Strided(right, a.right_row, a.right_column), stretch, width),
            self._runs(left, self._rows, left_stretch),
        ]

    def _runs(self, where: _Strided, rows: Number, columns: Number) -> _Runs:
        by_rows = where.column.equals(1)
        count, length = by_rows.select(rows, columns), by_rows.select(columns, rows)
        count = (length > 0).select(count, 0)
        stride = by_rows.select(where.row, where.column)
        return _Runs(where.start, count, ceil_div(count, self._tile_count), stride, length)

    def _prefetch(self, tile: Number, result: Pointer, width: int) -> None:
        code, line = self._code, ALIGNMENT // self._dtype.itemsize
        for runs in self._ahead:
            own = tile * runs.share, ((tile + 1) * runs.share).at_most(runs.total)
            with code.loop(*own) as run, code.loop(0, runs.length, line) as k:
                (runs.start + (run * runs.stride + k)).prefetch()
        for row in range(TILE_ROWS):
            for column in range(0, width, line):
                (result + (self._arguments.columns * row + column)).prefetch()

    def _prepare_left(self) -> None:
        """Find the first tile of this stretch, and the distance to the next."""
        code, a = self._code, self._arguments
        source, packs = self._left + self._done * a.left_column, a.packs_left.differs_from(0)
        by_rows, by_columns = packs & a.left_column.equals(1), packs & a.left_column.differs_from(1)
        packed_stride = self._stretch * _PACKED_ROWS + _STAGGER
        with (
            code.when(by_columns),
            code.loop(0, self._stretch) as k,
            code.loop(0, self._tile_count) as tile,
        ):
            first = self._tile_start(tile)
            mask = code.ramp(_PACKED_ROWS) < self._rows - first
            values = (source + (k * a.left_column + first)).load(_PACKED_ROWS, mask)
            (self._packed_left + (tile * packed_stride + k * _PACKED_ROWS)).store(values)
        with code.when(by_rows), code.loop(0, self._rows) as row:
            for count, k in sweep(code, 0, self._stretch, 2 * self._lanes):
                values = (source + (row * a.left_row + k)).load(count)
                (self._packed_left + (row * (_MAX_STRETCH + _STAGGER) + k)).store(values)
        start = packs.select(self._packed_left.address(), source.address()).pointer(self._dtype)
        row = by_rows.select(_MAX_STRETCH + _STAGGER, a.left_row)
        self._tiles = _Strided(start, row, by_columns.select(_PACKED_ROWS, a.left_column))
        self._packed_stride = by_columns.select(packed_stride, 0)

    def _tile_start(self, tile: Number) -> Number:
        """Its first row. One or two rows take as long as four, so 6 and 2 become 4 and 4."""
        is_last = tile.equals(self._tile_count - 1) & (tile > 0)
        is_short = is_last & (self._rows - tile * TILE_ROWS <= TILE_ROWS - _LOW)
        return (tile * TILE_ROWS - is_short.select(TILE_ROWS - _LOW, self._code.number(0))).at_most(
            self._rows
        )

    def _left_row(self, tile: Number, row: Number) -> Pointer:
        stride, step = self._packed_stride, self._tiles.row
        first = stride.equals(0).select(self._tile_start(tile) * step, tile * stride)
        return self._tiles.start + (first + row * step)

    def _left_column(self, k: Number) -> Number:
        return k * self._tiles.column

    def _right_panel(self, column: Number, width: Number, remaining: Number) -> _Strided:
        """`width` columns of this stretch, with contiguous rows."""
        code, a, lanes = self._code, self._arguments, self._lanes
        source = self._right + (self._done * a.right_row + column * a.right_panel)
        is_full, has_rows = remaining >= width, a.right_column.equals(1)
        packs = a.packs_right.differs_from(0) | ~is_full | ~has_rows
        with code.when(packs):
            by_blocks = is_full & ~has_rows & a.right_row.equals(1)
            squares = by_blocks.select(self._stretch // lanes * lanes, 0)
            with code.loop(0, width, lanes) as j, code.loop(0, squares, lanes) as k:
                corner = source + (j * a.right_column + k)
                block = [(corner + a.right_column * n).load(lanes) for n in range(lanes)]
                for n, values in enumerate(transposed(block)):
                    (self._packed_right + ((k + n) * width + j)).store(values)
            is_plain = has_rows & (remaining >= self._width)
            with code.loop(0, is_plain.select(self._stretch, 0)) as k:
                for offset in range(0, self._width, lanes):
                    values = (source + (k * a.right_row + offset)).load(lanes)
                    (self._packed_right + (k * self._width + offset)).store(values)
            done = is_plain.select(self._stretch, squares)
            with code.loop(done, self._stretch) as k, code.loop(0, width, lanes) as j:
                first = source + (k * a.right_row + j * a.right_column)
                target = self._packed_right + (k * width + j)
                mask = code.ramp(lanes) < remaining - j
                with code.when(has_rows):
                    target.store(first.load(lanes, mask))
                with code.when(~has_rows):
                    target.store((first + code.ramp(lanes) * a.right_column).load(lanes, mask))
        start = packs.select(self._packed_right.address(), source.address()).pointer(self._dtype)
        return _Strided(start, packs.select(width, a.right_row), code.number(1))

    def _panel(self, right: _Strided, column: Number, masks: _Masks) -> None:
        """Every tile down one panel."""
        code, columns = self._code, self._arguments.columns
        with code.loop(0, self._tile_count) as tile:
            first = self._tile_start(tile)
            rows, result = (
                self._tile_start(tile + 1) - first,
                self._result + (first * columns + column),
            )
            self._prefetch(tile, result, len(masks) * self._lanes)
            for lower, height in itertools.pairwise((0, *_HEIGHTS)):
                with code.when((rows > lower) & (rows <= height)):
                    # Rows past the end repeat the last one, and are not stored.
                    starts = [self._left_row(tile, (rows - 1).at_most(n)) for n in range(height)]
                    self._tile(starts, right, result, rows, masks)

    def _tile(
        self,
        starts: list[Pointer],
        right: _Strided,
        result: Pointer,
        rows: Number,
        masks: _Masks,
    ) -> None:
        code, lanes = self._code, self._lanes
        zero = code.number(0, self._dtype, lanes)
        totals = [[code.variable(zero) for _ in masks] for _ in starts]
        with code.loop(0, self._stretch, is_hot=True) as k:
            vectors = [(right.start + (k * right.row + offset)).load(lanes) for offset in masks]
            column = self._left_column(k)
            for start, row_totals in zip(starts, totals, strict=True):
                factor = (start + column).load().spread(lanes)
                for vector, total in zip(vectors, row_totals, strict=True):
                    total.set(self._multiply_add(factor, vector, total.get()))
        for row, row_totals in enumerate(totals):
            first = result + self._arguments.columns * row
            cells = list(zip(masks.items(), row_totals, strict=True))
            with code.when(rows > row):
                with code.when(self._done > self._start):
                    for (offset, mask), total in cells:
                        total.set(total.get() + (first + offset).load(lanes, mask))
                for (offset, mask), total in cells:
                    (first + offset).store(total.get(), mask)

    def _multiply_add(self, left: Number, right: Number, total: Number) -> Number:
        return left.intrinsic("fmuladd", right, total)


class PairBlockWriter(BlockWriter):
    """The same, where each element is really two: int16 for an int32, or bfloat16 for a float32."""

    def _multiply_add(self, left: Number, right: Number, total: Number) -> Number:
        builder, lanes, bits = self._code.builder, self._lanes, 32 * self._lanes
        if total.is_float and self._code.machine.has("avx512bf16"):
            pairs = [
                builder.bitcast(x.llvm, llvm.VectorType(_BFloat(), 2 * lanes))
                for x in (left, right)
            ]
            name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
            return total.holding(call(builder, name, total.llvm.type, total.llvm, *pairs))
        # LLVM knows this pattern, and uses one instruction for it where there is one.
        half = ir.BFLOAT16 if total.is_float else np.dtype(np.int16)
        first, second = [
            Number(builder, builder.bitcast(x.llvm, llvm_type(half, 2 * lanes)), half).to(
                total.dtype
            )
            for x in (left, right)
        ]
        terms = first * second
        return total + (
            terms.shuffle(range(0, 2 * lanes, 2)) + terms.shuffle(range(1, 2 * lanes, 2))
        )


class _BFloat(llvm.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    __hash__ = llvm.Type.__hash__


class WindowedBlockWriter(BlockWriter):
    """The same, for a left operand whose lengths and strides follow the other arguments."""

    def write(self) -> None:
        a = self._arguments
        self._levels = self._code.parameters[0].pointer(INT64) + len(a)
        self._row_offsets = self._packed_left.address().pointer(INT64)
        self._column_offsets = self._row_offsets + MAX_BLOCK_ROWS
        self._list(self._row_offsets, self._first_row, self._rows, self._levels, a.row_levels)
        super().write()

    def _prepare_left(self) -> None:
        levels, count = self._levels + self._arguments.row_levels * 2, self._arguments.depth_levels
        self._list(self._column_offsets, self._done, self._stretch, levels, count)

    def _list(
        self, offsets: Pointer, first: Number, count: Number, levels: Pointer, depth: Number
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

    def _left_row(self, tile: Number, row: Number) -> Pointer:
        return self._left + (self._row_offsets + (self._tile_start(tile) + row)).load()

    def _left_column(self, k: Number) -> Number:
        return (self._column_offsets + k).load()
