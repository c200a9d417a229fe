"""Values that are known before the data is: constants, and arithmetic on sizes.

They are NumPy arrays. Where a size is symbolic, the array holds its polynomial as an object, so
`Reshape(x, Concat(Gather(Shape(x), 0), -1))` keeps the batch free.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.lower import Lowering
from graphkit.ir import Node, Size
from graphkit.ir.comparisons import Comparisons
from graphkit.ir.sizes import Polynomial
from graphkit.onnx.reading.gate import Gate

#: Nothing larger decides a shape, and a file must not make loading compute much.
_MAX_ELEMENTS = 2**16


class Known:
    """Evaluates the nodes of a lowering, and tells it what it has had to guess about symbols."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = weakref.proxy(lowering)
        self.comparisons: Comparisons = ir.exact_comparisons() or Comparisons(lowering.assumed)
        self._values: dict[Node, np.ndarray | None] = {}

    def define(self, node: Node, value: np.ndarray) -> None:
        """Say what an input holds. A truth value may be a size that is 0 or 1."""
        if node.dtype == ir.BOOL and value.dtype.hasobject:
            value = np.vectorize(lambda x: self.comparisons.holds(x - 1), [bool])(value)
        self._values[node] = value

    def value(self, root: Node) -> np.ndarray | None:
        """The node's value, or None if it depends on the data."""

        def pending(node: Node) -> tuple[Node, ...]:
            is_large = not isinstance(node.size, int) or node.size > _MAX_ELEMENTS
            is_source = not node.inputs and not isinstance(
                node.op, (ir.Literal, ir.Iota, ir.SizeValue)
            )
            if node not in self._values and (is_large or is_source or node.op.has_parts):
                self._values[node] = None
            return () if node in self._values else node.inputs

        for node in ir.postorder([root], pending):
            if node not in self._values:
                self._values[node] = self._compute(node)
        return self._values[root]

    def _compute(self, node: Node) -> np.ndarray | None:
        op, operands = node.op, [self._values[operand] for operand in node.inputs]
        if isinstance(op, ir.SizeValue):
            return _plain(np.array(op.size, object), node.dtype)
        if isinstance(op, Gate):
            return operands[0]
        if self._is_length_from_data(node, operands):
            size = np.full((1,) * node.rank, self._lowering.longest(node), object)
            return _plain(size, node.dtype)
        if isinstance(op, ir.RandomUniform) or any(x is None for x in operands):
            return None
        if isinstance(op, ir.Composite):
            return self.value(op.expand(*node.inputs))
        arrays: list[Any] = operands
        with np.errstate(all="ignore"):
            if not any(array.dtype.hasobject for array in arrays):
                return None if _is_symbolic(op) else np.asarray(op.reference(*arrays), node.dtype)
            result = self._symbolic(node, arrays)
        return None if result is None else _plain(np.asarray(result, object), node.dtype)

    def _is_length_from_data(self, node: Node, operands: list[np.ndarray | None]) -> bool:
        """`max(n, 1)` is a size that a program can measure before it runs, whatever n is."""
        is_maximum = node.op == ir.Elementwise("maximum") and (node.size, node.dtype) == (
            1,
            ir.INT64,
        )
        is_from_data = is_maximum and operands[0] is None and self._lowering.step is None
        return is_from_data and np.array_equal(operands[1], 1)  # type: ignore[arg-type]

    def _symbolic(self, node: Node, arrays: list[np.ndarray]) -> Any:
        op = node.op
        if ir.is_float(node.dtype) or _is_symbolic(op):
            return None
        if isinstance(op, ir.Gather) and not arrays[1].dtype.hasobject:
            return op.reference(*arrays)
        objects = [array.astype(object) for array in arrays]
        if isinstance(op, (ir.View, ir.Concatenate)):
            return op.reference(*objects)
        if isinstance(op, ir.Cast):
            return (
                np.frompyfunc(lambda x: not self.comparisons.equal(x, 0), 1, 1)(*objects)
                if op.dtype == ir.BOOL
                else objects[0]
            )
        name = op.combine if isinstance(op, ir.Reduce) else getattr(op, "name", None)
        if (function := self._function(name)) is None:
            return None
        each = np.frompyfunc(function, 2 if isinstance(op, ir.Reduce) else len(objects), 1)
        if not isinstance(op, ir.Reduce):
            return each(*objects)
        for axis in op.axes:
            objects[0] = each.reduce(objects[0], axis, keepdims=True)
        return objects[0]

    def _function(self, name: str | None) -> Callable[..., Any] | None:
        compare, holds = self.comparisons, self.comparisons.holds
        functions: dict[str | None, Callable[..., Any]] = {
            "copy": lambda x: x,
            "negative": operator.neg,
            "abs": lambda x: compare.maximum(x, -x),
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "quotient": self._truncated,
            "maximum": compare.maximum,
            "minimum": compare.minimum,
            "select": lambda flag, x, y: x if flag else y,
            "equal": compare.equal,
            "not_equal": lambda x, y: not compare.equal(x, y),
            "less": lambda x, y: holds(y - x - 1),
            "less_equal": lambda x, y: holds(y - x),
        }
        return functions.get(name)

    def _truncated(self, x: Size, y: Size) -> Size:
        """The quotient, rounded towards 0."""
        if y == 0:
            return 0
        if not self.comparisons.holds(y):
            x, y = -x, -y
        above, below = [self.comparisons.maximum(side, 0) for side in (x, -x)]
        return sum(sign * (part // y) for sign, part in ((1, above), (-1, below)) if part != 0)


def _is_symbolic(op: ir.Op) -> bool:
    """Whether a symbol is among its attributes, or in one that is a shape."""
    items = [x for item in op._key for x in (item if isinstance(item, tuple) else [item])]
    return any(isinstance(item, Polynomial) for item in items)


def _plain(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array if any(isinstance(x, Polynomial) for x in array.flat) else array.astype(dtype)
