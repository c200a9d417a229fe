"""Values from outside the graph's arithmetic: callbacks, other ranks and random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit.ir.floats import float_limits
from graphkit.ir.node import BOOL, FLOAT64, INT64, Composite, Node, Op, TensorType
from graphkit.ir.primitives.elementwise import cast, elementwise, minimum
from graphkit.ir.primitives.sources import Iota
from graphkit.ir.primitives.views import full, reshape
from graphkit.ir.sizes import Shape, product


class HostCall(Op):
    """A call of the Python function in position `callback` of those that a run is given.

    The function takes the inputs and returns arrays of the types in `results`; `Result` nodes
    pick them out. The node's own value is only a token, by which a later call can wait for it.
    The callback after this one is its derivative. It takes the token, the first input and the
    results' gradients, and returns the other inputs' gradients. So the first input can tell it
    which turn of a loop is meant.
    """

    callback: int
    results: tuple[TensorType, ...]
    differentiable: bool
    has_parts = True

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType((), BOOL)

    def vjp(self, grads: dict[Op, Node], out: Node, *inputs: Node) -> Sequence[Node | None]:
        if not self.differentiable:
            raise ValueError("the gradient of a UserFunction cannot be differentiated again.")
        seeds = [
            grads.get(Result(index), full(result.shape, 0, result.dtype))
            for index, result in enumerate(self.results)
        ]
        backward = HostCall(self.callback + 1, tuple(node.type for node in inputs[1:]), False)
        return [None, *results_of(backward(out, inputs[0], *seeds))]


class Collective(HostCall):
    """A call that maps each input linearly to a result, with the help of other ranks.

    The function in position `transpose` does the same for the gradients. The first input is a
    number that is only handed on, by which calls are kept in order.
    """

    callback: int
    results: tuple[TensorType, ...]
    differentiable: bool
    transpose: int

    def vjp(self, grads: dict[Op, Node], out: Node, *inputs: Node) -> Sequence[Node | None]:
        assert self.differentiable
        found = {0: grads.get(Result(0), full((), 0, inputs[0].dtype))}
        found |= {k: grads[Result(k)] for k in range(1, len(inputs)) if Result(k) in grads}
        if len(found) > 1:
            types = tuple(inputs[k].type for k in found)
            back = Collective(self.transpose, types, True, self.callback)
            found = dict(zip(found, results_of(back(*found.values())), strict=True))
        return [found.get(k) for k in range(len(inputs))]


class InParts(Composite):
    """Its first operand. The second is what this rank has of that value in `layout`."""

    layout: Any

    def expand(self, whole: Node, part: Node) -> Node:
        return whole

    def vjp(self, grad: Node, out: Node, whole: Node, part: Node) -> Sequence[Node | None]:
        return [grad, None]


class Watch(Op):
    """Its first operand. Only the reference backend runs it, for debugging.

    `on_value` is called with all operands' arrays, and `on_gradient` with that of the gradient.
    """

    on_value: Callable[..., None] | None
    on_gradient: Callable[..., None] | None

    def infer(self, value: Node, *others: Node) -> TensorType:
        return value.type

    def reference(self, value: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.on_value:
            self.on_value(value, *others)
        return value

    def vjp(self, grad: Node, out: Node, value: Node, *others: Node) -> Sequence[Node | None]:
        check = self.on_gradient
        return [Watch(check, check)(grad) if check else grad, *[None] * len(others)]


class NativeCall(Op):
    """A numba function that writes each sample's results. It has no derivative.

    The results' first `dynamic` axes run over the samples, as do each operand's `leading` ones.
    """

    function: Any
    dynamic: int
    leading: tuple[int, ...]
    results: tuple[TensorType, ...]
    has_parts = True

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType((), BOOL)


class Part(Op):
    """One result of an op that has several. Its operand is that op's node."""


class Result(Part):
    """One result of a `HostCall` or a `NativeCall`."""

    index: int

    def infer(self, call: Node) -> TensorType:
        return call.op.results[self.index]


def results_of(call: Node) -> list[Node]:
    """All results of a call."""
    return [Result(index)(call) for index in range(len(call.op.results))]


class RandomUniform(Composite):
    """Numbers strictly between 0 and 1, decided by an int64 seed and the count of earlier draws.

    Each element hashes its own position, so every backend and thread count draws the same. If the
    seed is an array, its axes are the first of the `shape`.
    """

    shape: Shape
    dtype: np.dtype

    def expand(self, seed: Node, draws: Node) -> Node:
        key = cast(elementwise("hash_to_unit", seed, draws) * 2.0**53, INT64)
        each = self.shape[seed.rank :]
        key = reshape(key, seed.shape + (1,) * len(each)) if seed.rank else key
        counter = reshape(Iota(product(each), INT64)(), each)
        unit = cast(elementwise("hash_to_unit", key, counter), self.dtype)
        # Rounding to a narrower type could reach 1.
        below_one = 1 - float(float_limits(self.dtype).epsneg)
        return unit if self.dtype == FLOAT64 else minimum(unit, below_one)
