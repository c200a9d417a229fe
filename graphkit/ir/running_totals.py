"""Running sums and products. They are kept in float64, or a long sum loses its small terms."""

from collections.abc import Sequence

import numpy as np

from graphkit.ir.floats import is_float
from graphkit.ir.loops import Loop
from graphkit.ir.node import FLOAT64, Composite, Node, TensorType
from graphkit.ir.primitives.elementwise import cast, elementwise
from graphkit.ir.primitives.reductions import identity_of
from graphkit.ir.primitives.views import full, move_axis


def total_dtype(dtype: np.dtype) -> np.dtype:
    """What the total of such terms is kept in."""
    return FLOAT64 if is_float(dtype) else dtype


def running_total(combine: str, x: Node, axis: int, is_exclusive: bool, is_reversed: bool) -> Node:
    """As a loop along `axis`. An exclusive total leaves out its own term."""
    if x.size == 0:
        return x
    terms, wide = move_axis(x, axis, 0), total_dtype(x.dtype)
    loop = Loop(terms.shape[0], is_reversed)
    before = loop.state(full(terms.shape[1:], identity_of(combine, wide), wide))
    after = elementwise(combine, before, cast(loop.slice(terms), wide))
    loop.update(before, after)
    (totals,), _ = loop.finish([cast(before if is_exclusive else after, x.dtype)])
    return move_axis(totals, 0, axis)


class RunningSum(Composite):
    """The same for sums, as one op."""

    axis: int
    is_exclusive: bool
    is_reversed: bool

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, x: Node) -> Node:
        return running_total("add", x, self.axis, self.is_exclusive, self.is_reversed)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        # Each term is in every later sum, so gradients add up the other way.
        return [RunningSum(self.axis, self.is_exclusive, not self.is_reversed)(grad)]
