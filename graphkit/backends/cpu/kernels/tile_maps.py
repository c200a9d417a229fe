"""The kernel for `ToPlanes` and `FromPlanes`. Its vectors run along the channels.

A tile is mapped one axis at a time, through the thread's scratch memory. Pixels outside the image
are read from a line of zeros there, and written to a spare line, so padding needs no copy.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, share_of
from graphkit.compiler.planes import MAX_SIDE, Matrix, Tiles, ToPlanes
from graphkit.ir import FLOAT32, INT32, Node, Size
from graphkit.ir.sizes import evaluate

#: A whole cache line at a time, since the planes may all fall into one set of the cache.
_LANES = 16
_MAX_BLOCK, _MIN_ITEMS = 32 * _LANES, 8


class TileMap(Kernel):
    """An item is a block of the channels: of one row of tiles or, if tiles add up, of an image."""

    def __init__(self, matrices: tuple[Matrix, ...], is_forward: bool, adds: bool, has_rest: bool):
        super().__init__(matrices, is_forward, adds, has_rest)
        self._matrices, self._is_forward = matrices, is_forward
        self._adds, self._has_rest = adds, has_rest

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        images, planes = next(words).pointer(FLOAT32), next(words).pointer(FLOAT32)
        batch, channels, block, items, chunks = [next(words) for _ in range(5)]
        down, across = self._axes = [_Axis(*[next(words) for _ in _Axis._fields]) for _ in range(2)]
        self._code, self._channels, self._scratch = code, channels, scratch
        self._plane = batch * down.tiles * across.tiles * channels
        scratch.pointer(FLOAT32).store(zeros := code.number(0, FLOAT32, _LANES))
        with code.loop(*share_of(chunk, chunks, items)) as item:
            blocks = ceil_div(channels, block)
            first, item = item % blocks * block, item // blocks
            own = first, (first + block).at_most(channels), _LANES
            sample = item if self._adds else item // down.tiles
            rows = (0, down.tiles) if self._adds else (item % down.tiles, item % down.tiles + 1)
            image = images + sample * down.length * across.length * channels
            if self._adds:
                with code.loop(0, down.length * across.length) as pixel, code.loop(*own) as channel:
                    (image + (pixel * channels + channel)).store(zeros, self._mask(channel))
            write = self._to_planes if self._is_forward else self._from_planes
            with code.loop(*rows) as row, code.loop(0, across.tiles) as column:
                corner = down.first_pixel(row), across.first_pixel(column)
                tile = planes + ((sample * down.tiles + row) * across.tiles + column) * channels
                with code.loop(*own) as channel:
                    write(image + channel, tile + channel, corner, self._mask(channel))

    def _mask(self, channel: Number) -> Number | None:
        left = (self._channels - channel).to(INT32)
        return self._code.ramp(_LANES, INT32) < left if self._has_rest else None

    def _to_planes(self, image: Pointer, planes: Pointer, corner: Any, mask: Number | None) -> None:
        code, (down, across) = self._code, self._matrices
        with code.loop(0, len(across[0])) as column:
            pixels = [self._pixel(image, corner, (i, column), 0) for i in range(len(down[0]))]
            for i, value in enumerate(_mapped(down, [x.load(_LANES, mask) for x in pixels])):
                self._halfway(i, column).store(value)
        with code.loop(0, len(down)) as row:
            values = [self._halfway(row, j).load(_LANES) for j in range(len(across[0]))]
            for j, value in enumerate(_mapped(across, values)):
                (planes + (row * len(across) + j) * self._plane).store(value, mask)

    def _from_planes(
        self, image: Pointer, planes: Pointer, corner: Any, mask: Number | None
    ) -> None:
        code, (down, across) = self._code, [tuple(zip(*x, strict=True)) for x in self._matrices]
        width = len(across[0])
        with code.loop(0, len(down[0])) as row:
            places = [planes + (row * width + j) * self._plane for j in range(width)]
            for j, value in enumerate(_mapped(across, [x.load(_LANES, mask) for x in places])):
                self._halfway(row, j).store(value)
        with code.loop(0, len(across)) as column:
            values = [self._halfway(i, column).load(_LANES) for i in range(len(down[0]))]
            for i, value in enumerate(_mapped(down, values)):
                pixel = self._pixel(image, corner, (i, column), 1)
                pixel.store(value + pixel.load(_LANES, mask) if self._adds else value, mask)

    def _halfway(self, row: Any, column: Any) -> Pointer:
        return self._scratch.pointer(FLOAT32) + (2 + row * MAX_SIDE + column) * _LANES

    def _pixel(self, image: Pointer, corner: Any, place: Any, spare_line: int) -> Pointer:
        (down, across), spare = self._axes, self._scratch + spare_line * _LANES * FLOAT32.itemsize
        y, x = [first + a.gap * k for a, first, k in zip(self._axes, corner, place, strict=True)]
        address = (image + (y * across.length + x) * self._channels).address()
        is_inside = y.is_below(down.length) & x.is_below(across.length)
        return is_inside.select(address, spare).pointer(FLOAT32)


class _Axis(NamedTuple):
    length: Any
    tiles: Any
    stride: Any
    gap: Any
    before: Any
    phases: Any

    def first_pixel(self, tile: Number) -> Number:
        return tile // self.phases * self.stride + tile % self.phases - self.before


def _mapped(matrix: Matrix, values: list[Number]) -> Iterator[Number]:
    for row in matrix:
        terms = sorted([x for x in zip(row, values, strict=True) if x[0]], key=lambda x: x[0] != 1)
        total = terms[0][1] * terms[0][0]
        for factor, value in terms[1:]:
            total = value.intrinsic("fmuladd", factor, total)
        yield total


_tile_map = functools.cache(TileMap)


def tile_map_launches(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int]
) -> list[Launch]:
    """For the operand and the result."""
    is_forward = isinstance(node.op, ToPlanes)
    shape = node.inputs[0].shape if is_forward else node.shape
    batch, *lengths, channels = [evaluate(size, sizes) for size in shape]
    axes = [
        _Axis(length, *[evaluate(n, sizes) for n in (x.places * k, x.stride, x.gap, x.before, k)])
        for length, (x, _, k) in zip(lengths, node.op.axes, strict=True)
    ]
    adds = not is_forward and not all(map(_covers_once, node.op.axes, shape[1:3]))
    matrices = tuple(x.matrix for x in node.op.axes)
    rows = batch if adds else batch * axes[0].tiles
    cycles = math.prod([batch, channels, *[x.tiles for x in axes], *map(len, matrices)])
    block = min(_MAX_BLOCK, ceil_div(channels, ceil_div(_MIN_ITEMS, rows) * _LANES) * _LANES)
    items = rows * ceil_div(channels, block)
    chunks = chunk_count(cycles, items)
    kernel = _tile_map(matrices, is_forward, adds, channels % _LANES > 0)
    numbers = [batch, channels, block, items, chunks, *axes[0], *axes[1]]
    return [Launch(kernel, [*buffers[:: 1 if is_forward else -1], *numbers], chunks, cycles)]


def _covers_once(tiles: Tiles, length: Size) -> bool:
    window, _, phases = tiles
    enough = (length + window.stride - 1) // window.stride
    found = window.stride, window.gap, window.before, window.places
    return found == (window.taps * phases, phases, 0, enough)
