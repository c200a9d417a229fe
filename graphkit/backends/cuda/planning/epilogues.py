"""Giving cuBLASLt the nest after a product, if that only adds a bias and perhaps applies ReLU."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphkit.backends.cuda.kernels.launches import Area, Chip
from graphkit.backends.cuda.libraries.blas import DATA_TYPES, Gemm
from graphkit.backends.cuda.libraries.blas_lt import ALIGNMENT, Affine, Problem
from graphkit.backends.cuda.planning.nests import Part
from graphkit.backends.cuda.planning.products import TERMS_PER_ELEMENT
from graphkit.compiler.memory import byte_count
from graphkit.compiler.nest import Address, Compute, Constant, Load, Nest, Write, loop_name
from graphkit.ir import FLOAT32, symbol
from graphkit.ir.sizes import evaluate


def with_epilogues(
    items: Sequence[Any], kept: Iterable[Area], sizes: Mapping[str, int], chip: Chip
) -> list[Any]:
    """The same work. A product that is `kept`, or read again, stays by itself."""
    uses, found = Counter([*kept, *[x for item in items for x in set(item.buffers)]]), list[Any]()
    for item in items:
        gemm = found[-1] if found else None
        is_pair = isinstance(gemm, Gemm) and isinstance(item, Part) and uses[gemm.buffers[2]] == 2
        if is_pair and (call := _joined(found[-1], item, sizes, chip)):
            found[-1] = call
        else:
            found.append(item)
    return found


def _joined(gemm: Gemm, part: Part, sizes: Mapping[str, int], chip: Chip) -> Affine | None:
    (left, right, product), nest = gemm.buffers, part.stage.nest
    has_relu = len(nest.body) > 3
    if ("cuBLASLt's ReLU" if has_relu else "cuBLASLt's bias") not in chip.libraries:
        return None
    if [evaluate(size, sizes) for size in nest.extents] != [gemm.rows, gemm.columns]:
        return None
    if nest != _epilogue(nest, has_relu) or part.buffers[0] is not product:
        return None
    buffers = [right, left, *part.buffers[1:]]
    if gemm.stack > 1 or gemm.left.offset or gemm.right.offset or len(set(buffers)) < 4:
        return None
    if any(byte_count(x, sizes) % ALIGNMENT for x in buffers):  # a loop's slice would be unaligned
        return None
    # cuBLAS reads by columns, so it is asked for the transposed product.
    first, second = [
        (*shape[:: -1 if x.is_transposed else 1], x.leading)
        for x, shape in (
            (gemm.right, (gemm.columns, gemm.depth)),
            (gemm.left, (gemm.depth, gemm.rows)),
        )
    ]
    matrices = first, second, (gemm.columns, gemm.rows, gemm.columns)
    types, flips = (
        (DATA_TYPES[left.dtype.name], gemm.arithmetic),
        (gemm.right.is_transposed, gemm.left.is_transposed),
    )
    method = chip.method_for(Problem._make([*matrices, flips, *types, has_relu]))
    return method and Affine(
        method, buffers, gemm.rows * gemm.depth * gemm.columns // TERMS_PER_ELEMENT
    )


def _epilogue(like: Nest, has_relu: bool) -> Nest:
    """What the compiler writes for `product + bias`, or the ReLU of that, over the same loops."""
    row, column = symbol(loop_name(0)), symbol(loop_name(1))
    place = row * like.extents[1] + column
    body = (
        *[Load(Address(k, offset), None, FLOAT32) for k, offset in enumerate((place, column))],
        Compute("add", (0, 1), FLOAT32),
        *(Constant(bytes(4), FLOAT32), Compute("maximum", (2, 3), FLOAT32)) * has_relu,
    )
    write = Write(Address(2, place), len(body) - 1, None, like.extents[0] * like.extents[1])
    return Nest(like.extents, body, (write,))
