"""Matrix products: by cuBLAS where it can read the operands, and otherwise by a tiled kernel.

The kernel also does convolutions, whose left operand is a view of windows with several strides.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphkit.backends.cuda.kernels.launches import Area, Chip, Clear, Launch, ceil_div
from graphkit.backends.cuda.kernels.nests import merge_launches
from graphkit.backends.cuda.kernels.source import Kernel, Source, constant, element, type_name
from graphkit.backends.cuda.libraries.blas import Gemm, as_gemm
from graphkit.compiler.memory import Temporary
from graphkit.compiler.steps import Matrices, Product
from graphkit.ir import Node, Size
from graphkit.ir.sizes import evaluate, symbols_of

#: Each thread holds this many rows and columns of the result in registers.
_HELD = 4
#: Blocks share the depth of a product with few results only if each gets this much of it.
_MIN_DEPTH = 256

_Levels = Sequence[tuple[Size, Size]]


def product_launches(
    work: Product, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> list[Launch | Clear | Gemm]:
    """For the left operand, the right one and the result."""
    if chip.has_blas and (gemm := as_gemm(work, buffers, sizes)):
        return [gemm]
    stack, rows, depth, columns = [evaluate(size, sizes) for size in work[:4]]
    dtype, tile = buffers[0].dtype, _HELD * math.isqrt(chip.threads)
    tiles = stack * ceil_div(rows, tile) * ceil_div(columns, tile)
    parts = max(1, min(chip.blocks // max(tiles, 1), depth // _MIN_DEPTH))
    arrays: list[Area] = list(buffers)
    merges: list[Launch | Clear] = []
    if parts > 1:
        arrays[-1] = partial = Temporary(parts * stack * rows * columns * dtype.itemsize)
        merges = merge_launches("add", dtype, partial, buffers[-1], parts, chip)
    numbers = [parts, *[sizes[name] for name in _symbols(work)]]
    grid = max(1, min(tiles * parts, chip.blocks)), chip.threads
    return [Launch(_tiled(work, dtype, chip.threads), *grid, arrays, numbers), *merges]


def _symbols(work: Product) -> list[str]:
    levels = itertools.chain(*work.left_rows, *work.left_depth)
    return sorted(symbols_of(*work[:4], *work.left, *work.right, *levels))


@functools.lru_cache(maxsize=1024)
def _tiled(work: Product, dtype: np.dtype, threads: int) -> Kernel:
    """A block stages a slab of each operand in shared memory, and multiplies the two."""
    source = Source(dict.fromkeys(["left", "right", "out"], dtype), ["parts"], _symbols(work))
    side, name = math.isqrt(threads), type_name(dtype)
    tile, held = _HELD * side, list(itertools.product(range(_HELD), repeat=2))
    stack, rows, depth, columns = map(source.size, work[:4])
    source.add(
        # The odd width keeps threads that write down a column on different memory banks.
        f"left_slab = cuda.shared.array(({side}, {tile + 1}), {name})",
        f"right_slab = cuda.shared.array(({side}, {tile + 1}), {name})",
        f"low, high = np.uint32(cuda.threadIdx.x % {side}), np.uint32(cuda.threadIdx.x // {side})",
    )
    down, across = [(size + tile - 1) // tile for size in (work.rows, work.columns)]
    tiles = source.size(work.stack * down * across)
    with source.block(f"for tile in range(cuda.blockIdx.x, {tiles} * parts, cuda.gridDim.x)"):
        digits = [("across", across), ("down", down), ("matrix", work.stack), ("part", 0)]
        source.split("tile", digits)
        source.add(*[f"total{i}{j} = {constant(0, dtype)}" for i, j in held])
        with source.block(f"for start in range(part * {side}, {depth}, parts * {side})"):
            left_rows = work.left_rows or [(work.rows, work.left.row_stride)]
            left_depth = work.left_depth or [(work.depth, work.left.column_stride)]
            right = (
                [(work.columns, work.right.column_stride)],
                [(work.depth, work.right.row_stride)],
            )
            _stage(source, "left", "down", work.left, left_rows, left_depth, side, dtype)
            _stage(source, "right", "across", work.right, *right, side, dtype)
            source.add("cuda.syncthreads()")
            with source.block(f"for k in range({side})"):
                for i in range(_HELD):
                    source.add(f"a{i} = left_slab[k, high + {i * side}]")
                    source.add(f"b{i} = right_slab[k, low + {i * side}]")
                source.add(*[f"total{i}{j} = {name}(total{i}{j} + a{i} * b{j})" for i, j in held])
            source.add("cuda.syncthreads()")
        for i, j in held:
            source.add(f"row = down * {tile} + np.int64(high) + {i * side}")
            source.add(f"column = across * {tile} + np.int64(low) + {j * side}")
            with source.block(f"if row < {rows} and column < {columns}"):
                place = f"((part * {stack} + matrix) * {rows} + row) * {columns} + column"
                source.add(f"{element('out', place)} = total{i}{j}")
    return source.kernel()


def _stage(
    source: Source,
    operand: str,
    which: str,
    where: Matrices,
    lines: _Levels,
    depth: _Levels,
    side: int,
    dtype: np.dtype,
) -> None:
    """Copy a slab to shared memory. `lines` are the left operand's rows or the right's columns."""
    # Neighbouring threads read along whichever is consecutive.
    along_depth, along_lines = ("low", "high") if depth[0][1] == 1 else ("high", "low")
    first = f"{source.size(where.offset)} + matrix * {source.size(where.stack_stride)}"
    source.add(f"level = start + np.int64({along_depth})")
    source.add(f"first = {first} + {_offset(source, 'level', depth)}")
    counts = [source.size(math.prod(length for length, _ in x)) for x in (lines, depth)]
    for i in range(_HELD):
        source.add(f"line = {which} * {_HELD * side} + np.int64({along_lines}) + {i * side}")
        value = element(operand, f"first + {_offset(source, 'line', lines)}")
        source.add(
            f"{operand}_slab[{along_depth}, {along_lines} + {i * side}] = {value} "
            f"if line < {counts[0]} and level < {counts[1]} else {constant(0, dtype)}"
        )


def _offset(source: Source, position: str, levels: _Levels) -> str:
    source.split(position, [(f"digit{k}", length) for k, (length, _) in enumerate(levels)])
    return " + ".join(f"digit{k} * {source.size(step)}" for k, (_, step) in enumerate(levels))
