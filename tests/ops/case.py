"""One row of the table of ops, and how to make a graph and data from it."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import graphkit as C

BATCH_SIZE = 3


class Operand(NamedTuple):
    """An input, whose elements are spread evenly between `low` and `high` and then shuffled."""

    shape: tuple[int, ...]
    low: float = -2.0
    high: float = 2.0
    #: Whole numbers, such as indices. They are not differentiated.
    is_integer: bool = False
    #: Has no batch axis even where the other operands have one, as a weight does.
    is_shared: bool = False

    def draw(self, rng, has_batch):
        shape = (BATCH_SIZE,) * has_batch + self.shape
        size = int(np.prod(shape))
        # One element to each interval, so that none is within a finite difference of another.
        places = (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / size
        values = (self.low + (self.high - self.low) * places).reshape(shape)
        return np.floor(values) if self.is_integer else values


class Case:
    """`op` builds on variables what `formula` computes from the arrays of one sample.

    A formula that mixes samples is marked `whole_batch`, and sees the batch axis. `batched` lists
    whether the row is run with a batch axis, without one, or both. `slope_of` replaces the formula
    in finite differences where the op's gradient is by design not its derivative.
    """

    def __init__(
        self, name, op, formula, *operands, batched=(True, False), whole_batch=False, slope_of=None
    ):
        self.name: str = name
        self.op: Callable = op
        self.formula: Callable = formula
        self.operands = [x if isinstance(x, Operand) else Operand(x) for x in operands]
        self.batched = (True,) if whole_batch else batched
        self.whole_batch = whole_batch
        self.slope_of = slope_of or formula

    def __repr__(self):
        return self.name

    def build(self, dtype=np.float32, batched=None):
        """A new function with one output, and its feed in the order of the operands."""
        batched = self.batched[0] if batched is None else batched
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        feed = {}
        for position, operand in enumerate(self.operands):
            has_batch = batched and not operand.is_shared
            variable = C.input_variable(
                operand.shape,
                dtype,
                needs_gradient=not operand.is_integer,
                dynamic_axes=[C.Axis.default_batch_axis()] * has_batch,
                name=f"x{position}",
            )
            feed[variable] = np.asarray(operand.draw(rng, has_batch), dtype)
        return self.op(*feed), feed

    def expected(self, feed, formula=None):
        """What the function from `build` should give for `feed`, in float64."""
        formula = formula or self.formula
        arrays = [np.asarray(array, np.float64) for array in feed.values()]
        has_batch = [bool(variable.dynamic_axes) for variable in feed]
        if self.whole_batch or not any(has_batch):
            return np.asarray(formula(*arrays), np.float64)
        samples = [
            formula(*[x[k] if split else x for x, split in zip(arrays, has_batch, strict=True)])
            for k in range(len(arrays[has_batch.index(True)]))
        ]
        return np.array(samples, np.float64)
