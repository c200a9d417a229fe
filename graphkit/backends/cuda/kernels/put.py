"""The kernels for `Put`, which overwrites some slices of a table where it lies.

Of equal positions the last must win. So the positions first elect a writer for each place that they
name, in an array of which nothing else is touched.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from graphkit import ir
from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.launches import Area, Chip, Launch, is_narrow
from graphkit.backends.cuda.kernels.thread import THREADS, Grid, Kernel
from graphkit.compiler.memory import Temporary
from graphkit.ir import INT64, Node
from graphkit.ir.sizes import evaluate


class Election(Kernel):
    """The first round clears the places, and in the second the highest number stays."""

    def __init__(self, positions: np.dtype, is_second: bool) -> None:
        super().__init__([positions, INT64], False, is_second)
        self._is_second = is_second

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        (positions, writers), (total, length, count) = buffers, numbers
        with code.each_of(total) as item:
            cell = writers + (item // count * length + (positions + item).load().to(INT64))
            if self._is_second:
                code.builder.atomic_rmw("max", cell.llvm, item.llvm, "monotonic")
            else:
                cell.store(0)


class PutSlices(Kernel):
    """An item is an element of the new slices."""

    def __init__(
        self, dtype: np.dtype, positions: np.dtype, is_elected: bool, narrow: bool
    ) -> None:
        super().__init__([dtype, positions, dtype, INT64][: 3 + is_elected], narrow)

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        table, positions, slices, *writers = buffers
        total, sharing, length, width, count = [x.to(code.index) for x in numbers]
        with code.each_of(total) as item:
            own, k = item // width // count, item // width % count
            number = own // sharing * count + k
            place, winner = (positions + number).load().to(code.index), number
            if writers:
                winner = (writers[0] + (own // sharing * length + place)).load().to(code.index)
            with code.when(winner.equals(number)):
                target = table + ((own * length + place) * width + item % width)
                target.store((slices + item).load())


_election, _put_slices = functools.cache(Election), functools.cache(PutSlices)


def put_launches(
    put: Node, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> list[Launch]:
    """For the table, the positions and the new slices."""
    (table, positions, slices), axis, shared = buffers[:3], put.op.gather.axis, put.op.gather.shared
    parts = put.shape[:axis], put.shape[shared:axis], [put.shape[axis]], put.shape[axis + 1 :]
    tables, sharing, length, width = [evaluate(ir.product(part), sizes) for part in parts]
    count = evaluate(put.inputs[1].shape[-1], sizes)
    named, total = tables // sharing * count, tables * count * width
    writers = [Temporary(tables // sharing * length * INT64.itemsize)] * (count > 1)
    numbers, blocks = [named, length, count], ceil_div(named, THREADS)
    rounds = [
        Launch(
            _election(positions.dtype, x), blocks, [positions, *writers], numbers, writers, named
        )
        for x in ((False, True) if writers else ())
    ]
    kernel = _put_slices(put.dtype, positions.dtype, count > 1, is_narrow(buffers, sizes))
    operands: list[Area] = [table, positions, slices, *writers]
    numbers = [total, sharing, length, width, count]
    return [*rounds, Launch(kernel, ceil_div(total, THREADS), operands, numbers, [table], total)]
