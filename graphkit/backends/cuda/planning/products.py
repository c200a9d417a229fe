"""From a matrix product to a library's call, or to launches."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.launches import Area, Chip, Launch, is_narrow
from graphkit.backends.cuda.kernels.products import SIDE, Operand, Tiled
from graphkit.backends.cuda.libraries.blas import Gemm, as_gemm
from graphkit.backends.cuda.planning.nests import merge_launches, nest_launches
from graphkit.compiler.memory import Temporary
from graphkit.compiler.nest import Address, Compute, Load, Nest, Write, loop_name
from graphkit.compiler.steps import Product
from graphkit.ir import FLOAT32, FLOAT64, Node, Size, product, symbol
from graphkit.ir.sizes import contiguous_strides, divides, dot, evaluate

#: Blocks share the depth of a product with few results only if each gets this much of it.
_MIN_DEPTH = 256
#: A product with fewer terms is a loop nest, which can join a chain.
_FEW_TERMS = 2**15
#: In tiles, this many terms cost as much as an element of a loop nest.
TERMS_PER_ELEMENT = 16

_tiled = functools.cache(Tiled)


def product_launches(
    work: Product, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> Sequence[Launch | Gemm]:
    """For the left operand, the right one and the result."""
    stack, rows, depth, columns = shape = [evaluate(size, sizes) for size in work[:4]]
    dtype, terms = buffers[2].dtype, stack * rows * depth * columns
    if not chip.processors or terms <= _FEW_TERMS or dtype not in (FLOAT32, FLOAT64):
        launches = nest_launches(_as_nest(work, buffers[0].dtype, dtype), buffers, sizes, chip)
        return [x._replace(work=x.work // 4) for x in launches]  # a term is a single instruction
    if "cuBLAS" in chip.libraries and (gemm := as_gemm(work, buffers, sizes)):
        return [gemm]
    is_large = dtype == FLOAT32 and stack * rows * columns >= chip.processors * (8 * SIDE) ** 2
    levels = _levels(work)
    left, right = [
        Operand(8 if is_large and count > 4 * SIDE else 4, len(x), len(y), y[0][1] == 1)
        for count, (x, y) in zip((rows, columns), levels, strict=True)
    ]
    tiles = stack * ceil_div(rows, left.tile) * ceil_div(columns, right.tile)
    parts = max(1, min(chip.blocks // 2 // tiles, depth // _MIN_DEPTH))
    result: Area = buffers[2]
    merges: list[Launch] = []
    if parts > 1:
        result = Temporary(parts * stack * rows * columns * dtype.itemsize)
        merges = merge_launches("add", dtype, result, buffers[2], sizes, chip)
    numbers = [*shape, parts]
    for where, (lines, along) in zip((work.left, work.right), levels, strict=True):
        own = where.offset, where.stack_stride, *itertools.chain(*lines, *along)
        numbers += [evaluate(size, sizes) for size in own]
    operands = [*buffers[:2], result]
    narrow = is_narrow(operands, sizes, *shape)
    kernel = _tiled((buffers[0].dtype, dtype), left, right, divides(4, work.columns), narrow)
    own_work = terms // TERMS_PER_ELEMENT
    return [Launch(kernel, tiles * parts, operands, numbers, [result], own_work), *merges]


def _levels(work: Product) -> list[tuple[Any, Any]]:
    """For each operand, the lengths and strides of its lines and of its depth, innermost first."""
    return [
        (
            work.left_rows or [(work.rows, work.left.row_stride)],
            work.left_depth or [(work.depth, work.left.column_stride)],
        ),
        ([(work.columns, work.right.column_stride)], [(work.depth, work.right.row_stride)]),
    ]


def _as_nest(work: Product, operands: np.dtype, dtype: np.dtype) -> Nest:
    """A loop for the stack, for each level of the rows and the depth, and for the columns."""
    extents: list[Size] = []

    def loops(levels: Sequence[tuple[Size, Size]]) -> tuple[Size, Size]:
        """The position along some levels, and its offset."""
        lengths, strides = zip(*reversed(levels), strict=True)
        counters = []
        for length in lengths:
            counters.append(0 if length == 1 else symbol(loop_name(len(extents))))
            extents.extend([length] * (length != 1))
        return dot((*counters,), contiguous_strides(lengths)), dot((*counters,), strides)

    (layer, _), (row, of_row), (k, of_k), (column, _) = [
        loops(x) for x in ([(work.stack, 0)], *_levels(work)[0], [(work.columns, 0)])
    ]
    in_left = work.left.offset + layer * work.left.stack_stride + of_row + of_k
    in_right = work.right.offset + dot((layer, k, column), work.right[1:])
    loads = [Load(Address(n, x), None, operands) for n, x in enumerate((in_left, in_right))]
    place = Address(2, (layer * work.rows + row) * work.columns + column)
    write = Write(
        place, 4, None if k == 0 else "add", product([work.stack, work.rows, work.columns])
    )
    factors = [Compute("cast", (n,), dtype) for n in range(2)]
    return Nest((*extents,), (*loads, *factors, Compute("multiply", (2, 3), dtype)), (write,))
