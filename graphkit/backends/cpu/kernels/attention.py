"""The kernels for attention. A tile of scores lives in the thread's scratch memory, and no longer.

A tile has a row for each of some keys, and its vectors run along a block of queries. So a query's
maximum and sum are elementwise work. When a later tile raises the maximum, what was summed so far
is scaled down. The gradient computes each tile again. Keys that no query of a block sees are
skipped, which halves the work of causal attention.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.codegen.vector_math import exp_of_negative
from graphkit.backends.cpu.codegen.code import (
    SCRATCH_BYTES,
    Code,
    Kernel,
    Launch,
    chunk_count,
    fill,
    share_of,
)
from graphkit.backends.cpu.kernels.small_products import (
    Matrix,
    copy_back,
    copy_transposed,
    multiply,
)
from graphkit.compiler.attention import FAR_BELOW, MAX_WIDTH, AttendBack, Layout, layout_of
from graphkit.ir import BOOL, INT64, Node
from graphkit.ir.sizes import evaluate

_QUERIES, _KEYS = 32, 72
assert (3 * MAX_WIDTH + 2 * _KEYS + 64) * _QUERIES * 8 <= SCRATCH_BYTES


class _Tiles(Kernel):
    """What both kernels share."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._dtype, self._width, self._value_width, self._flags = layout[:4]
        self._are_added, self._replaces = layout.are_added, layout.replaces

    def _begin(self, code: Code, words: Iterator[Number], scratch: Number) -> None:
        self._code, self._lanes = code, code.machine.lanes(self._dtype)
        self._queries, self._keys, self._sharing, self._flag_count = [next(words) for _ in range(4)]
        self._free = scratch.pointer(self._dtype)
        self._packed, self._scores = self._scratch(self._width), self._scratch(_KEYS)
        integer = np.dtype(f"i{self._dtype.itemsize}")
        self._limits = self._scratch(1).start.address().pointer(integer)

    def _scratch(self, rows: int) -> Matrix:
        """Room for some rows with an element for each query."""
        start, padded = self._free, ceil_div(rows, self._lanes) * self._lanes
        self._free += (padded if rows > 1 else 1) * _QUERIES
        return Matrix(start, _QUERIES)

    def _of_queries(self, address: Number, width: int) -> Matrix:
        row = self._layer * self._queries + self._first
        return Matrix(address.pointer(self._dtype) + row * width, width)

    def _of_keys(self, address: Number, width: int, first: Number | int = 0) -> Matrix:
        row = self._layer * self._keys + first
        return Matrix(address.pointer(self._dtype) + row * width, width)

    @contextmanager
    def _tiles(self, operands: Sequence[Number]) -> Iterator[tuple[Number, Number]]:
        """Loop over the keys that the block sees. It gives the first and the count of each tile."""
        code, (queries, keys, _, limits, *flags) = self._code, operands
        source = self._of_queries(queries, self._width)
        copy_transposed(code, source, self._packed, self._count, self._width)
        own, seen = limits.pointer(INT64) + self._layer * self._queries, code.variable(0)
        with code.loop(0, _QUERIES) as query:
            limit = (own + (self._first + query.at_most(self._count - 1))).load()
            (self._limits + query).store(limit)
            seen.set(seen.get().at_least(limit))
        with code.loop(0, seen.get(), _KEYS) as first:
            count = (seen.get() - first).at_most(_KEYS)

            def keep(key: Number, query: Number, total: Number) -> None:
                score = self._masked(total * self._width**-0.5, first + key, query, flags)
                self._scores.at(key, query).store(score)

            shape = count, self._width, self._count
            multiply(code, self._of_keys(keys, self._width, first), self._packed, shape, keep)
            yield first, count

    def _masked(self, score: Number, key: Number, query: Number, flags: Sequence[Number]) -> Number:
        is_seen = (self._limits + query).load(self._lanes) > key.to(self._limits.dtype)
        if self._are_added:
            bias = self._flags_at(flags[0].pointer(self._dtype), key, query)
            score = ((bias <= FAR_BELOW).select(0, score) if self._replaces else score) + bias
        elif flags:
            is_seen &= self._flags_at(flags[0].pointer(BOOL), key, query)
        return is_seen.select(score, -math.inf)

    def _flags_at(self, flags: Pointer, key: Number, query: Number) -> Number:
        row, code = self._layer // self._sharing % self._flag_count * self._keys + key, self._code
        if not self._flags:
            return (flags + row).load()
        place = flags + (row * self._queries + self._first + query)
        found = code.variable(code.number(0, flags.dtype, self._lanes))
        with code.either(query + self._lanes <= self._count) as (whole, partial):
            with whole:
                found.set(place.load(self._lanes))
            with partial:  # a masked load of bytes is slow
                found.set(place.load(self._lanes, self._existing(query)))
        return found.get()

    def _enter_block(self, layer: Number, first: Number) -> None:
        self._layer, self._first = layer, first
        self._count = (self._queries - first).at_most(_QUERIES)

    def _existing(self, query: Number) -> Number:
        return self._code.ramp(self._lanes) < self._count - query


class Attention(_Tiles):
    """An item is a block of queries."""

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        own = share_of(chunk, next(words), next(words))
        self._begin(code, words, scratch)
        *operands, result, maxima, shares = [
            next(words) for _ in range(7 + (self._flags is not None))
        ]
        lanes, width, blocks = self._lanes, self._value_width, ceil_div(self._queries, _QUERIES)
        sums = self._scratch(width)
        largest, total, shrink = [self._scratch(1).start for _ in range(3)]

        def add(row: Number, query: Number, value: Number) -> None:
            cell = sums.at(row, query)
            cell.store(cell.load(lanes).intrinsic("fmuladd", (shrink + query).load(lanes), value))

        fill(code, shrink, _QUERIES, 0)
        with code.loop(*own) as item:
            self._enter_block(item // blocks, item % blocks * _QUERIES)
            fill(code, sums.start, width * _QUERIES, 0)
            fill(code, total, _QUERIES, 0)
            fill(code, largest, _QUERIES, float(np.finfo(self._dtype).min))
            with self._tiles(operands) as (first, count):
                with code.loop(0, self._count, lanes) as query:
                    before = (largest + query).load(lanes)
                    after, added = self._exponentiate(query, count, before)
                    (largest + query).store(after)
                    (shrink + query).store(factor := exp_of_negative(before - after))
                    (total + query).store((total + query).load(lanes) * factor + added)
                values = self._of_keys(operands[2], width, first)
                multiply(code, values.T, self._scores, (width, count, self._count), add)
            with code.loop(0, self._count, lanes) as query:
                whole, mask = (total + query).load(lanes), self._existing(query)
                share = whole.equals(0).select(0, 1 / whole)
                self._of_queries(maxima, 1).at(query).store((largest + query).load(lanes), mask)
                self._of_queries(shares, 1).at(query).store(share, mask)
                with code.loop(0, width) as row:
                    sums.at(row, query).store(sums.at(row, query).load(lanes) * share)
            copy_back(code, sums, self._of_queries(result, width), self._count, width)

    def _exponentiate(self, query: Number, count: Number, before: Number) -> tuple[Number, Number]:
        """The new maximum of a vector of queries, and the sum of their weights in this tile."""
        code, largest = self._code, self._code.variable(before)
        with code.loop(0, count) as key:
            largest.set(largest.get().at_least(self._scores.at(key, query).load(self._lanes)))
        total = code.variable(before.like(0))
        with code.loop(0, count) as key:
            cell = self._scores.at(key, query)
            cell.store(weight := exp_of_negative(cell.load(self._lanes) - largest.get()))
            total.set(total.get() + weight)
        return largest.get(), total.get()


class AttentionGradients(_Tiles):
    """An item is one head of one sample, since all its queries add to the gradients of its keys."""

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        own = share_of(chunk, next(words), next(words))
        self._begin(code, words, scratch)
        grad, *statistics = [next(words) for _ in range(4)]
        operands = [next(words) for _ in range(4 + (self._flags is not None))]
        for_queries, for_keys, for_values = [next(words) for _ in range(3)]
        (queries, keys, values), width, value_width = operands[:3], self._width, self._value_width
        packed_grad, sums, slopes = map(self._scratch, (value_width, width, _KEYS))
        with code.loop(*own) as self._layer:
            for address, length in ((for_keys, width), (for_values, value_width)):
                fill(code, self._of_keys(address, length).start, self._keys * length, 0)
            with code.loop(0, self._queries, _QUERIES) as start:
                self._enter_block(self._layer, start)
                block, grads = self._count, self._of_queries(grad, value_width)
                copy_transposed(code, grads, packed_grad, block, value_width)
                fill(code, sums.start, width * _QUERIES, 0)
                with self._tiles(operands) as (first, count):
                    of_keys = functools.partial(self._of_keys, first=first)
                    multiply(
                        code,
                        of_keys(values, value_width),
                        packed_grad,
                        (count, value_width, block),
                        lambda key, query, value: slopes.at(key, query).store(value),
                    )
                    self._differentiate(count, slopes, statistics)
                    shape = count, block, value_width
                    _add_product(code, of_keys(for_values, value_width), self._scores, grads, shape)
                    rows, shape = self._of_queries(queries, width), (count, block, width)
                    _add_product(code, of_keys(for_keys, width), slopes, rows, shape)
                    _add_product(code, sums, of_keys(keys, width).T, slopes, (width, count, block))
                copy_back(code, sums, self._of_queries(for_queries, width), block, width)

    def _differentiate(self, count: Number, slopes: Matrix, statistics: Sequence[Number]) -> None:
        """Turn scores into weights, and the weights' gradients into those of the scores."""
        code, lanes = self._code, self._lanes
        with code.loop(0, self._count, lanes) as query:
            places = [self._of_queries(address, 1).at(query) for address in statistics]
            largest, share, mean = [x.load(lanes, self._existing(query)) for x in places]
            with code.loop(0, count) as key:
                score, slope = self._scores.at(key, query), slopes.at(key, query)
                score.store(weight := exp_of_negative(score.load(lanes) - largest) * share)
                slope.store(weight * (slope.load(lanes) - mean) * self._width**-0.5)


def _add_product(code: Code, target: Matrix, left: Matrix, right: Matrix, shape: Any) -> None:
    def add(row: Number, column: Number, value: Number) -> None:
        target.at(row, column).store(target.at(row, column).load(value.lanes) + value)

    multiply(code, left, right, shape, add)


_forward, _backward = functools.cache(Attention), functools.cache(AttentionGradients)


def attention_launches(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int]
) -> list[Launch]:
    """For the operands and the results."""
    is_back, (layout, counts) = isinstance(node.op, AttendBack), layout_of(node)
    layers, *numbers = [evaluate(size, sizes) for size in counts]
    items = layers if is_back else layers * ceil_div(numbers[0], _QUERIES)
    cycles = layers * numbers[0] * numbers[1] * (layout.width + layout.value_width + 16) // 8
    kernel, chunks = (_backward if is_back else _forward)(layout), chunk_count(cycles, items)
    return [Launch(kernel, [chunks, items, *numbers, *buffers], chunks, cycles)]
