"""The kernels for attention, which store no scores.

A group of threads holds one row of its own in registers: a query, or for the gradients of the keys
and values, a key. The rows of the other side pass through shared memory, a tile at a time. When a
score raises a query's maximum, what was summed so far is scaled down.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import Mutable, ceil_div
from graphkit.backends.codegen.vector_math import exp_of_negative
from graphkit.backends.cuda.kernels.launches import Chip, Launch, is_narrow
from graphkit.backends.cuda.kernels.thread import THREADS, Grid, Kernel, gathered, vector_at
from graphkit.compiler.attention import AttendBack, Layout, layout_of
from graphkit.ir import BOOL, INT64, Node
from graphkit.ir.sizes import evaluate

#: A thread holds this many elements of a row, in fours.
_HELD, _TILE_BYTES = 16, 2**13


class _Rows(Kernel):
    """Its buffers: queries, keys, values, limits and any flags, then `extra` of the same dtype."""

    extra: int
    can_be_linked = False

    def __init__(self, layout: Layout, is_narrow: bool) -> None:
        dtype, flags = layout.dtype, [BOOL] * (layout.flags is not None)
        super().__init__([*[dtype] * 3, INT64, *flags, *[dtype] * self.extra], is_narrow, layout)
        self._layout, self._widths = layout, (layout.width, layout.value_width)
        self.group = 1 << (ceil_div(max(self._widths), _HELD) - 1).bit_length()
        self._fours = ceil_div(max(self._widths), 4 * self.group)

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        self._code, self._operands = code, buffers[: -self.extra]
        layers, self._queries, self._keys, *self._flags = [x.to(code.index) for x in numbers]
        count, slots = (
            self._keys if isinstance(self, ForKeys) else self._queries,
            THREADS // self.group,
        )
        self._member, tiles = code.place % self.group, ceil_div(count, slots)
        with code.loop(code.block, layers * tiles, code.blocks) as item:
            self._layer, self._first = item // tiles, item % tiles * slots
            own = self._first + code.place // self.group
            self._is_busy, self._own = own < count, own.at_most(count - 1)
            self._write_row(self._layer * count + self._own, *buffers[-self.extra :])

    def _write_row(self, row: Number, *buffers: Pointer) -> None:
        raise NotImplementedError

    def _columns(self) -> list[Number]:
        return [(self._member + k * self.group) * 4 for k in range(self._fours)]

    def _four(self, matrix: Pointer, row: Number, column: Number, width: int) -> Number:
        """Elements past the width are 0."""
        if width % 4 == 0:
            cell = matrix + (row * width + column.at_most(width - 4))
            return (column < width).select(vector_at(cell, 4).load(4), 0)
        cells = [matrix + (row * width + (column + k).at_most(width - 1)) for k in range(4)]
        return gathered([(column + k < width).select(x.load(), 0) for k, x in enumerate(cells)])

    def _load(self, matrix: Pointer, row: Number, width: int) -> list[Number]:
        return [self._four(matrix, row, column, width) for column in self._columns()]

    def _store(self, matrix: Pointer, row: Number, width: int, values: Sequence[Number]) -> None:
        for column, value in zip(self._columns(), values, strict=True):
            for lane in range(4 if width % 4 else 1):
                with self._code.when(self._is_busy & (column + lane < width)):
                    cell = matrix + (row * width + column + lane)
                    cell.store(value.lane(lane)) if width % 4 else vector_at(cell, 4).store(value)

    def _sums(self) -> list[Mutable]:
        return [
            self._code.variable(self._code.number(0, self.dtypes[0], 4)) for _ in self._columns()
        ]

    @contextmanager
    def _others(
        self, matrices: Sequence[Pointer], length: Number, stop: Number
    ) -> Iterator[tuple[Number, list[Number], list[Number]]]:
        """Loop over the first `stop` of a layer's rows. It gives the number and the two rows."""
        code, dtype, padded = self._code, self.dtypes[0], 4 * self._fours * self.group
        height = _TILE_BYTES // (padded * dtype.itemsize)
        tiles = [code.shared(name, height * padded, dtype) for name in ("first", "second")]
        with code.loop(0, stop, height) as start:
            code.barrier()
            with code.loop(code.place * 4, height * padded, THREADS * 4) as place:
                row = self._layer * length + (start + place // padded).at_most(length - 1)
                for tile, matrix, width in zip(tiles, matrices, self._widths, strict=True):
                    vector_at(tile + place, 4).store(self._four(matrix, row, place % padded, width))
            code.barrier()
            with code.loop(0, (stop - start).at_most(height)) as k:
                first, second = [
                    [vector_at(tile + (k * padded + x), 4).load(4) for x in self._columns()]
                    for tile in tiles
                ]
                yield start + k, first, second

    def _dot(self, left: Sequence[Number], right: Sequence[Number]) -> Number:
        total = left[0] * right[0]
        for x, y in zip(left[1:], right[1:], strict=True):
            total = x.intrinsic("fmuladd", y, total)
        return self._code.fold_across(total.fold(Number.__add__), "add", self.group)

    def _limit(self, query: Number) -> Number:
        return (self._operands[3] + (self._layer * self._queries + query)).load().to(query.dtype)

    def _score(self, query: Number, key: Number, *rows: Sequence[Number]) -> Number:
        is_seen, (sharing, count) = key < self._limit(query), self._flags
        if self._layout.flags is not None:
            place = self._layer // sharing % count * self._keys + key
            place = place * self._queries + query if self._layout.flags else place
            is_seen &= (self._operands[4] + place).load()
        return is_seen.select(self._dot(*rows) * self._layout.width**-0.5, -math.inf)

    def _seen_by_the_block(self) -> Number:
        return self._code.fold_across(self._limit(self._own), "maximum", THREADS)

    def _slopes(
        self, score: Number, for_weight: Number, row: Number, statistics: Sequence[Pointer]
    ) -> tuple[Number, Number]:
        """A weight, and the gradient for its product of a query and a key."""
        largest, share, mean = [(x + row).load() for x in statistics]
        weight = exp_of_negative(score - largest) * share
        return weight, weight * (for_weight - mean) * self._layout.width**-0.5


def _add(sums: Sequence[Mutable], factor: Number, row: Sequence[Number]) -> None:
    for total, vector in zip(sums, row, strict=True):
        total.set(vector.intrinsic("fmuladd", factor, total.get()))


class Attention(_Rows):
    """It writes the result and the two statistics."""

    extra = 3

    def _write_row(self, row: Number, *buffers: Pointer) -> None:
        code, (result, maxima, shares), dtype = self._code, buffers, self.dtypes[0]
        query, sums = self._load(self._operands[0], row, self._layout.width), self._sums()
        largest = code.variable(code.number(float(np.finfo(dtype).min), dtype))
        total, seen = code.variable(code.number(0, dtype)), self._seen_by_the_block()
        with self._others(self._operands[1:3], self._keys, seen) as (number, key, value):
            score = self._score(self._own, number, query, key)
            with code.when(score > largest.get()):
                shrink = exp_of_negative(largest.get() - score)
                for held in (total, *sums):
                    held.set(held.get() * shrink)
                largest.set(score)
            weight = exp_of_negative(score - largest.get())
            total.set(total.get() + weight)
            _add(sums, weight, value)
        share = total.get().equals(0).select(0, 1 / total.get())
        self._store(result, row, self._layout.value_width, [x.get() * share for x in sums])
        with code.when(self._is_busy & self._member.equals(0)):
            (maxima + row).store(largest.get())
            (shares + row).store(share)


class ForQueries(_Rows):
    """From the result's gradient and three statistics, it writes that for the queries."""

    extra = 5

    def _write_row(self, row: Number, *buffers: Pointer) -> None:
        (grads, *statistics, result), (width, value_width) = buffers, self._widths
        query, grad = self._load(self._operands[0], row, width), self._load(grads, row, value_width)
        sums, seen = self._sums(), self._seen_by_the_block()
        with self._others(self._operands[1:3], self._keys, seen) as (number, key, value):
            score = self._score(self._own, number, query, key)
            _add(sums, self._slopes(score, self._dot(grad, value), row, statistics)[1], key)
        self._store(result, row, width, [x.get() for x in sums])


class ForKeys(_Rows):
    """The same for the keys and the values."""

    extra = 6

    def _write_row(self, row: Number, *buffers: Pointer) -> None:
        (grads, *statistics), results = buffers[:4], buffers[4:]
        key, value = map(self._load, self._operands[1:3], (row, row), self._widths)
        sums, others = (self._sums(), self._sums()), (self._operands[0], grads)
        with (
            self._others(others, self._queries, self._queries) as (number, query, grad),
            self._code.when(self._limit(number) > self._first),
        ):
            score, place = self._score(number, self._own, query, key), self._layer * self._queries
            weight, slope = self._slopes(score, self._dot(grad, value), place + number, statistics)
            _add(sums[0], slope, query)
            _add(sums[1], weight, grad)
        for result, width, totals in zip(results, self._widths, sums, strict=True):
            self._store(result, row, width, [x.get() for x in totals])


_kernel: Any = functools.cache(lambda kind, *description: kind(*description))


def attention_launches(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> list[Launch]:
    """For the operands and the results."""
    layout, counts = layout_of(node)
    layers, queries, keys, *_ = numbers = [evaluate(size, sizes) for size in counts]
    work = layers * queries * keys * (layout.width + layout.value_width)

    def launch(
        kind: type[_Rows], rows: int, reads: Sequence[Node], writes: Sequence[Node]
    ) -> Launch:
        kernel = _kernel(kind, layout, is_narrow(buffers, sizes))
        blocks = layers * ceil_div(rows * kernel.group, THREADS)
        return Launch(kernel, blocks, [*reads, *writes], numbers, writes, work)

    if not isinstance(node.op, AttendBack):
        return [launch(Attention, queries, buffers[:-3], buffers[-3:])]
    reads = [*buffers[4:-3], *buffers[:4]]
    return [
        launch(ForQueries, queries, reads, buffers[-3:-2]),
        launch(ForKeys, keys, reads, buffers[-2:]),
    ]
