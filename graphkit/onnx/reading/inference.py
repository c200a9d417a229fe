"""The shapes of a node's results, with a free length wherever the data has a say."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphkit.ir import Shape, Size, is_float
from graphkit.ir.comparisons import derived, guessed, in_each_case
from graphkit.ir.sizes import symbol

#: A node with more ways to answer its comparisons of sizes has free lengths only.
_MAX_CASES = 64


class Outline(NamedTuple):
    """What is known of a value before the data is."""

    shape: Shape
    dtype: np.dtype
    #: Its elements, which may be sizes, or None.
    value: np.ndarray | None
    #: Its elements for typical sizes, if they vary with the sizes but cannot be written in them.
    guess: np.ndarray | None = None

    def is_same(self, other: Outline) -> bool:
        """Whether the two are known to agree, without a look at any element."""
        return self[:2] == other[:2] and self.value is other.value and self.guess is other.guess

    def changed(self, change: Callable[[Size], Size]) -> Outline:
        """With `change` applied to each size."""
        value = self.guess if self.value is None else self.value
        if value is not None and value.dtype.hasobject:
            value = np.asarray(np.frompyfunc(change, 1, 1)(value), object)
            if all(isinstance(size, int) for size in value.flat):
                value = value.astype(self.dtype)
        return Outline(tuple(map(change, self.shape)), self.dtype, value)


_Run = Callable[[Sequence[Outline]], list[Outline]]


def infer(run: _Run, operands: Sequence[Outline]) -> list[Outline]:
    """What holds in each case in which `run` succeeds. The ranks are those for typical sizes."""
    attempts = in_each_case(lambda: run(operands), shortest=1)
    found = [result for _, result in itertools.islice(attempts, _MAX_CASES + 1)]
    cases = [result for result in found if not isinstance(result, ValueError)]
    if len(found) <= _MAX_CASES and cases and cases[0] is found[0]:
        results = [_common(outlines) for outlines in zip(*cases, strict=True)]
        if all(operand.guess is None for operand in operands):
            return results
        pairs = zip(results, run([operand.changed(guessed) for operand in operands]), strict=True)
        return [x._replace(guess=y.value) if x.value is None else x for x, y in pairs]
    # A rule may need a number that only the data settles. It gets that when it runs.
    results = run([operand.changed(guessed) for operand in operands])
    return [Outline(tuple(map(_unsure, x.shape)), x.dtype, None, x.value) for x in results]


def _unsure(size: Size) -> Size:
    return derived("either", [size, symbol("unknown")], size)


def _common(outlines: Sequence[Outline]) -> Outline:
    first = outlines[0]
    if len(outlines) == 1:
        return first
    shapes = [x.shape for x in outlines if len(x.shape) == len(first.shape)]
    shape = tuple(map(_either, *shapes))
    values = [x.value.astype(object) for x in outlines if x.value is not None]
    if len(values) < len(outlines) or len({value.shape for value in values}) > 1:
        return Outline(shape, first.dtype, None, first.value)
    if all(np.array_equal(value, values[0]) for value in values):
        return Outline(shape, first.dtype, first.value)
    if is_float(first.dtype):
        return Outline(shape, first.dtype, None, first.value)
    columns = zip(*[value.flat for value in values], strict=True)
    sizes = [_either(*[size + 0 for size in column]) for column in columns]  # True + 0 is 1
    return Outline(shape, first.dtype, np.array(sizes, object).reshape(values[0].shape))


def _either(*sizes: Size) -> Size:
    return derived("either", sizes, sizes[0])
