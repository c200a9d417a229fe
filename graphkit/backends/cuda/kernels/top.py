"""`TopIndices`: each thread counts the elements that beat its own, which gives that its place."""

import functools
from collections.abc import Mapping

import numpy as np

from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.launches import Launch
from graphkit.backends.cuda.kernels.thread import THREADS, Grid, Kernel
from graphkit.ir import INT64, Node, product
from graphkit.ir.sizes import evaluate


class Top(Kernel):
    """The positions of the largest elements of each row, largest first. NaN is the largest."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__([dtype, INT64], False)

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        (keys, places), (rows, length, count) = buffers, numbers
        with code.each_of(rows * length) as item:
            row, own, key = item // length, item % length, (keys + item).load()
            place, other = code.variable(0), code.variable(0)
            with code.repeat() as only_while:
                only_while((other.get() < length) & (place.get() < count))
                rival = (keys + (row * length + other.get())).load()
                is_nan = rival.differs_from(rival)
                is_tie = rival.equals(key) | (is_nan & key.differs_from(key))
                wins = is_tie.select(other.get() < own, (rival > key) | is_nan)
                place.set(place.get() + wins.to(INT64))
                other.set(other.get() + 1)
            with code.when(place.get() < count):
                (places + (row * count + place.get())).store(own)


_top = functools.cache(Top)


def top_launch(keys: Node, places: Node, sizes: Mapping[str, int]) -> Launch:
    """For the operand and the result."""
    shape = product(keys.shape[:-1]), keys.shape[-1], places.shape[-1]
    rows, length, count = numbers = [evaluate(size, sizes) for size in shape]
    blocks, work = ceil_div(rows * length, THREADS), rows * length * min(length, 16 * count)
    return Launch(_top(keys.dtype), blocks, [keys, places], numbers, [places], work)
