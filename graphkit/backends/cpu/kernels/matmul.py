"""The matrix product: one kernel for each dtype, whatever the sizes and strides.

A chunk is a block of the result, summed over one part of the depth. This file chooses the blocks
and parts, and `block_writer` writes the code for one.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkit.backends.codegen.numbers import Number
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import PARALLEL_CYCLES, Code, Kernel, Launch, tapered
from graphkit.backends.cpu.codegen.machine import Machine, host
from graphkit.backends.cpu.kernels.block_writer import (
    MAX_BLOCK_ROWS,
    STRETCH,
    TILE_ROWS,
    Arguments,
    BlockWriter,
    PairBlockWriter,
    WindowedBlockWriter,
    stretch_for,
    tile_width,
)
from graphkit.backends.cpu.kernels.few_rows import few_row_launches
from graphkit.backends.cpu.kernels.merge import copy_stride, merge_kernel
from graphkit.compiler.memory import Temporary
from graphkit.compiler.steps import Matrices, Product
from graphkit.ir import Node
from graphkit.ir.sizes import evaluate

_NEAREST_CACHE, _SECOND_CACHE = 2**15, 2**19
_SMALL_SIDE = 128
#: Rows that are a multiple of so many bytes apart all fall into a few of the cache's sets.
_CROWDING_STRIDE = 2**11


class MatMul(Kernel):
    """A stack of matrix products."""

    def __init__(
        self, dtype: np.dtype, machine: Machine, writer: type[BlockWriter] = BlockWriter
    ) -> None:
        super().__init__(dtype, writer.__name__)
        self._dtype, self._writer = dtype, writer
        self._lanes, self._width = machine.lanes(dtype), tile_width(dtype, machine)

    def launches(
        self, product: Product, buffers: Sequence[Node], sizes: Mapping[str, int], threads: int
    ) -> list[Launch]:
        """This kernel, then the merge of the parts."""
        stack, rows, depth, columns = [evaluate(size, sizes) for size in product[:4]]
        left, right = [[evaluate(size, sizes) for size in side] for side in product[4:6]]
        shape, (first, second, *panels, result) = (stack, rows, depth, columns), buffers
        buffers, width, itemsize = (first, second, result), self._width, self._dtype.itemsize
        if self._writer is BlockWriter and (few := few_row_launches(shape, left, right, buffers)):
            return few
        if panels:
            buffers, right = (first, *panels, result), [0, 0, width, 1]
        cycles = stack * rows * depth * ceil_div(columns, self._lanes)
        part_depth = depth if cycles < PARALLEL_CYCLES else _part_depth(stack, rows, depth, columns)
        parts = ceil_div(depth, part_depth)
        wanted = 1 if cycles < PARALLEL_CYCLES else ceil_div(2 * threads, stack * parts)
        block_rows, block_columns = self._block(rows, columns, wanted)
        stretch = stretch_for(part_depth)
        stretch_bytes = min(depth, stretch) * itemsize
        # In a small product, too few tiles read a packed operand to pay for its copy.
        reach = _NEAREST_CACHE * (3 if max(rows, columns) < _SMALL_SIDE else 1)
        packs_left = left[2] == 1 and left[3] * stretch_bytes > reach and columns > width
        is_crowded = left[3] == 1 and left[2] * itemsize % _CROWDING_STRIDE == 0
        packs_left |= is_crowded and block_rows > 8 * TILE_ROWS and block_columns >= _SMALL_SIDE
        is_spread_out = abs(right[2]) > width and abs(right[2]) * stretch_bytes > reach
        is_cached = stack * depth * columns * itemsize <= _SECOND_CACHE
        packs_right = is_spread_out and rows > (8 if is_cached else 2) * TILE_ROWS
        fetches_right = not (is_cached and panels)  # a loop's last turn has read them
        size, panel = stack * rows * columns, depth if panels else right[3]
        copies = Temporary((parts - 1) * copy_stride(size) * itemsize) if parts > 1 else 0
        operands = *buffers, copies, copy_stride(size), rows, depth, columns, *left, *right
        tiling = panel, block_rows, stretch, packs_left, packs_right, fetches_right
        level_counts = len(product.left_rows), len(product.left_depth)
        arguments = Arguments._make([*operands, block_columns, part_depth, *tiling, *level_counts])
        levels = [
            evaluate(n, sizes) for axis in (*product.left_rows, *product.left_depth) for n in axis
        ]
        chunks = stack * parts * ceil_div(rows, block_rows) * ceil_div(columns, block_columns)
        merge = merge_kernel("add", self._dtype, self._dtype)
        return [
            Launch(self, [*arguments, *levels], chunks, cycles),
            merge.launch(buffers[-1], copies, parts - 1, size),
        ]

    def _block(self, rows: int, columns: int, wanted: int) -> tuple[int, int]:
        """Blocks change the order of no sum, so they may suit the threads.

        Each reads its rows and its columns, so square ones move the least memory.
        """
        down, across = ceil_div(rows, MAX_BLOCK_ROWS), ceil_div(columns, 512)
        while down * across < wanted:
            can_narrow, can_shorten = columns > across * self._width, rows >= 4 * down * TILE_ROWS
            if can_narrow and (columns * down > rows * across or not can_shorten):
                across *= 2
            elif can_shorten:
                down *= 2
            else:
                break
        block_rows = ceil_div(rows, down * TILE_ROWS) * TILE_ROWS
        return block_rows, ceil_div(columns, across * self._width) * self._width

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        arguments = Arguments(*[next(words) for _ in Arguments._fields])
        self._writer(code, self._dtype, arguments, chunk, scratch).write()


_matmul = functools.cache(MatMul)


def product_launches(
    product: Product, buffers: Sequence[Node], sizes: Mapping[str, int], threads: int
) -> list[Launch]:
    """For the left operand, the right one, perhaps the same in panels, and the result."""
    writer = WindowedBlockWriter if product.left_rows else BlockWriter
    return _matmul(buffers[0].dtype, host(), writer).launches(product, buffers, sizes, threads)


def pair_launches(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int], threads: int
) -> list[Launch]:
    """The same for a `PairProduct`."""
    (rows, columns), depth = node.shape, node.inputs[1].shape[1]
    product = Product(1, rows, depth, columns, Matrices(0, 0, depth, 1), Matrices(0, 0, 0, 0))
    buffers = (*buffers[:2], *buffers[1:])  # its right operand is always in panels
    return _matmul(node.dtype, host(), PairBlockWriter).launches(product, buffers, sizes, threads)


def _part_depth(stack: int, rows: int, depth: int, columns: int) -> int:
    """A deep product, such as a weight's gradient, is cut along its depth.

    A thread then reads the samples that it has just worked on. The partial results stay small
    beside the operands, and the cut depends on shapes alone, as the order of a sum must.
    """
    affordable = depth * (rows + columns) // (8 * rows * columns)
    parts = max(1, tapered(stack * min(depth // STRETCH, affordable), 16) // stack)
    return ceil_div(depth, 1 << parts.bit_length() - 1)
