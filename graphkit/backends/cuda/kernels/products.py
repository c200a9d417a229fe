"""The tiled matrix product, for what NVIDIA's libraries do not take.

A block makes a tile of the result. It copies a slab of each operand to shared memory, and each
thread multiplies the two for a few rows and columns, which it holds in registers. The rows and the
depth of the left operand may each run over several axes, so it does convolutions too.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.thread import THREADS, Grid, Kernel, vector_at

#: The threads of a block are a square with this side, which is also the depth of a slab.
SIDE = 16
assert SIDE * SIDE == THREADS


class Operand(NamedTuple):
    """Its lines are the rows of the left operand, or the columns of the right."""

    #: How many lines a thread holds: 4 or 8.
    held: int
    line_levels: int
    depth_levels: int
    #: Whether neighbours in memory are along the depth.
    is_along_depth: bool

    @property
    def tile(self) -> int:
        """How many lines a block has."""
        return self.held * SIDE


class Tiled(Kernel):
    """Its numbers: the stack, rows, depth, columns and parts of the depth, then each `_Slab`'s."""

    can_be_linked = False

    def __init__(
        self,
        dtypes: tuple[np.dtype, np.dtype],
        left: Operand,
        right: Operand,
        is_aligned: bool,
        is_narrow: bool,
    ) -> None:
        super().__init__([dtypes[0], *dtypes], is_narrow, left, right, is_aligned)
        self._left, self._right, self._is_aligned = left, right, is_aligned

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        words = (x.to(code.index) for x in numbers)
        stack, rows, depth, columns, parts = itertools.islice(words, 5)
        left = _Slab(code, "left", self._left, buffers[0], self.dtypes[2], rows, words)
        right = _Slab(code, "right", self._right, buffers[1], self.dtypes[2], columns, words)
        down, across = ceil_div(rows, self._left.tile), ceil_div(columns, self._right.tile)
        high, low = code.place // SIDE, code.place % SIDE
        with code.loop(code.block, parts * stack * down * across, code.blocks) as tile:
            layer = tile // across // down  # of the result, in which each part has a whole stack
            top, start = tile // across % down * self._left.tile, tile % across * self._right.tile
            left.move_to(layer % stack, top)
            right.move_to(layer % stack, start)
            zero = code.number(0, self.dtypes[2], 4)
            places = itertools.product(range(self._left.held), range(self._right.held // 4))
            totals = {place: code.variable(zero) for place in places}
            with code.loop(layer // stack * SIDE, depth, parts * SIDE) as done:
                fetched = [slab.fetch(done, depth) for slab in (left, right)]
                code.barrier()
                for slab, values in zip((left, right), fetched, strict=True):
                    slab.keep(values)
                code.barrier()
                with code.loop(0, SIDE) as k:
                    factors, vectors = left.held(k, high), right.held(k, low)
                    for (i, j), total in totals.items():
                        factor = factors[i // 4].lane(i % 4)
                        total.set(vectors[j].intrinsic("fmuladd", factor, total.get()))
            for (i, j), total in totals.items():
                row = top + high * 4 + (i // 4 * 4 * SIDE + i % 4)
                column = start + low * 4 + j * 4 * SIDE
                cell = buffers[2] + ((layer * rows + row) * columns + column)
                for lane in range(1 if self._is_aligned else 4):
                    with code.when((row < rows) & (column + lane < columns)):
                        if self._is_aligned:
                            vector_at(cell, 4).store(total.get())
                        else:
                            (cell + lane).store(total.get().lane(lane))


class _Slab:
    """An operand. Its numbers: the offset, the stack's stride, each level's length and stride."""

    def __init__(
        self,
        code: Grid,
        name: str,
        form: Operand,
        buffer: Pointer,
        dtype: np.dtype,
        lines: Number,
        words: Iterator[Number],
    ) -> None:
        self._code, self._form, self._lines = code, form, lines
        self._start, self._stack_stride = buffer + next(words), next(words)
        self._line_levels, self._depth_levels = [
            [(next(words), next(words)) for _ in range(count)]
            for count in (form.line_levels, form.depth_levels)
        ]
        # The extra width puts threads that write along the depth on different banks of the memory.
        self._width = form.tile + 4
        self._memory = code.shared(name, SIDE * self._width, dtype)
        high, low = code.place // SIDE, code.place % SIDE
        self._level, self._line = (low, high) if form.is_along_depth else (high, low)

    def move_to(self, matrix: Number, first: Number) -> None:
        """Find the lines that this thread copies. Those past the end repeat the last."""
        lines = [
            (first + self._line + k * SIDE).at_most(self._lines - 1) for k in range(self._form.held)
        ]
        self._offsets = [matrix * self._stack_stride + _offset(x, self._line_levels) for x in lines]

    def fetch(self, done: Number, depth: Number) -> list[Number]:
        """This thread's elements of a slab, which are 0 past the depth."""
        level = done + self._level
        along = _offset(level.at_most(depth - 1), self._depth_levels)
        values = [(self._start + (x + along)).load().to(self._memory.dtype) for x in self._offsets]
        return [(level < depth).select(x, 0) for x in values]

    def keep(self, values: Sequence[Number]) -> None:
        for k, value in enumerate(values):
            (self._memory + (self._level * self._width + self._line + k * SIDE)).store(value)

    def held(self, level: Number, place: Number) -> list[Number]:
        """The lines of the thread at `place` along this side, in fours."""
        first = self._memory + (level * self._width + place * 4)
        return [vector_at(first + k * SIDE, 4).load(4) for k in range(0, self._form.held, 4)]


def _offset(position: Number, levels: Sequence[tuple[Number, Number]]) -> Number:
    offset = position.like(0)
    for length, stride in levels[:-1]:
        offset, position = offset + position % length * stride, position // length
    return offset + position * levels[-1][1]
