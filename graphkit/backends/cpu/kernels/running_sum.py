"""The kernel for `RunningSum`, on an array of shape (layers, length, width)."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkit import ir
from graphkit.backends.codegen.numbers import Number
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cpu.codegen.code import (
    Code,
    Kernel,
    Launch,
    chunk_count,
    fill,
    share_of,
    sweep,
)
from graphkit.ir import Node
from graphkit.ir.running_totals import total_dtype
from graphkit.ir.sizes import evaluate

_BLOCK = 1024


class RunningSums(Kernel):
    """An item is a block of the columns of a layer. A single column's total is a register."""

    def __init__(self, dtype: np.dtype, is_exclusive: bool, is_single: bool) -> None:
        super().__init__(dtype, is_exclusive, is_single)
        self._dtype, self._is_exclusive, self._is_single = dtype, is_exclusive, is_single

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        terms, sums = next(words).pointer(self._dtype), next(words).pointer(self._dtype)
        length, width, first, step, items, chunks = [next(words) for _ in range(6)]
        totals, blocks = scratch.pointer(wide := total_dtype(self._dtype)), ceil_div(width, _BLOCK)

        def added(before: Number, place: Number) -> Number:
            after = before + (terms + place).load(before.lanes).to(wide)
            (sums + place).store(before if self._is_exclusive else after)
            return after

        with code.loop(*share_of(chunk, chunks, items)) as item:
            start = item // blocks * length * width + first + item % blocks * _BLOCK
            if self._is_single:
                total = code.variable(code.number(0, wide))
                with code.loop(0, length) as k:
                    total.set(added(total.get(), start + k * step))
                return
            fill(code, totals, count := (width - item % blocks * _BLOCK).at_most(_BLOCK), 0)
            with code.loop(0, length) as k:
                for lanes, j in sweep(code, 0, count, code.machine.lanes(wide)):
                    (totals + j).store(added((totals + j).load(lanes), start + k * step + j))


_running_sums = functools.cache(RunningSums)


def running_sum_launches(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int]
) -> list[Launch]:
    """For the terms and the sums."""
    op = node.op
    parts = node.shape[: op.axis], [node.shape[op.axis]], node.shape[op.axis + 1 :]
    layers, length, width = [evaluate(ir.product(part), sizes) for part in parts]
    items, cycles = layers * ceil_div(width, _BLOCK), layers * length * (4 + width // 2)
    walk = ((length - 1) * width, -width) if op.is_reversed else (0, width)
    kernel = _running_sums(node.dtype, op.is_exclusive, ir.product(parts[2]) == 1)
    chunks = chunk_count(cycles, items)
    return [Launch(kernel, [*buffers, length, width, *walk, items, chunks], chunks, cycles)]
