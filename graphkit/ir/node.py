"""The one node type of the IR, and what an operation owes it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np

from graphkit import system
from graphkit.ir.sizes import Shape, Size, product

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


class ShapeError(ValueError):
    """Operands or data whose shapes do not fit together."""


class TensorType(NamedTuple):
    """What is known of a value before it is computed."""

    shape: Shape
    dtype: np.dtype


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """An operation with its attributes. Calling it on nodes gives a node.

    Subclasses declare attributes as annotated fields, as a frozen dataclass does. Two ops of one
    class with equal attributes are equal.
    """

    # Not `dataclasses`, which would generate code for every op class on each import.
    _fields: tuple[str, ...]
    _key: tuple[Any, ...]

    #: Whether it has several results, which `Part` nodes pick out. Its `vjp` then gets a dict from
    #: those ops to their gradients.
    has_parts = False

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(cls.__annotations__)

    def __init__(self, *values: Any) -> None:
        vars(self).update(zip(self._fields, values, strict=True), _key=(type(self), *values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self._key[1:]))})"

    def __call__(self, *inputs: Node) -> Node:
        """The node for this op on `inputs`. There is only ever one, so `is` compares graphs."""
        key = (self._key, *map(id, inputs))
        node = _interned.get(key)
        if node is None:
            node = Node(self, inputs, *self.infer(*inputs))
            with _interning:
                node = _interned.setdefault(key, node)
        return node

    def infer(self, *inputs: Any, **_: Any) -> TensorType:
        """The type of the result, given the input nodes."""
        raise NotImplementedError

    def reference(self, *arrays: Any, **_: Any) -> np.ndarray:
        """The result in plain NumPy. Symbolic sizes among the attributes are already numbers."""
        raise NotImplementedError

    def vjp(self, *nodes: Any, **_: Any) -> Sequence[Node | None]:
        """Called as `vjp(grad, out, *inputs)`: the gradient for each input, or None for none.

        A gradient may keep the broadcast shape of the result; the caller sums it back.
        """
        raise NotImplementedError(f"{self!r} has no derivative")

    def assumptions(self, *inputs: Any, **_: Any) -> Iterable[Size]:
        """Expressions that must not be negative for the inferred type to hold."""
        return ()

    def map_attributes(self, change: Callable[[Any], Any]) -> Op:
        """The same kind of op with `change` applied to each attribute."""
        return type(self)(*map(change, self._key[1:]))

    def replacing(self, **attributes: Any) -> Self:
        """The same kind of op with other values for some attributes."""
        return type(self)(*[attributes.get(name, getattr(self, name)) for name in self._fields])


def common_dtype(*nodes: Node) -> np.dtype:
    """The dtype that all of `nodes` must have, since a kernel reads their memory as one."""
    if any(node.dtype != nodes[0].dtype for node in nodes):
        raise ShapeError(f"needs operands of one dtype, not {[str(x.dtype) for x in nodes]}.")
    return nodes[0].dtype


class Composite(Op):
    """An op defined by other ops, but kept whole until derivatives and exporters have seen it."""

    def expand(self, *inputs: Any, **_: Any) -> Node:
        """The same value from simpler ops."""
        raise NotImplementedError

    def infer(self, *inputs: Node) -> TensorType:
        """The type of the expansion."""
        if not all(isinstance(size, int) for x in inputs for size in x.shape[1:]):
            return self.expand(*inputs).type  # it may compare symbols
        if (found := _types.get(key := (self, *[x.type for x in inputs]))) is None:
            if len(_types) > _MAX_TYPES:
                _types.clear()
            found = _types[key] = self.expand(*inputs).type
        return found


#: A network repeats a few layers many times.
_types: dict[Hashable, TensorType] = {}
_MAX_TYPES = 4096


class Node:
    """An immutable value: an op applied to other nodes. Create one by calling the op.

    Python's arithmetic, comparison and bitwise operators build elementwise nodes, except for `==`,
    which keeps its meaning of identity.
    """

    __slots__ = ("__weakref__", "dtype", "inputs", "op", "shape", "size")

    #: Set by the module that defines the elementwise primitive, which imports this one.
    elementwise: Callable[..., Node]

    def __init__(self, op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: np.dtype) -> None:
        self.op: Any = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        #: The number of elements.
        self.size = product(shape)

    @property
    def type(self) -> TensorType:
        """The shape and dtype."""
        return TensorType(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op!r}: {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value until it is computed")

    def __neg__(self) -> Node:
        return Node.elementwise("negative", self)

    def __invert__(self) -> Node:
        return Node.elementwise("not", self)

    def __add__(self, other: Node | float) -> Node:
        return Node.elementwise("add", self, other)

    def __radd__(self, other: float) -> Node:
        return Node.elementwise("add", other, self)

    def __sub__(self, other: Node | float) -> Node:
        return Node.elementwise("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return Node.elementwise("subtract", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return Node.elementwise("multiply", self, other)

    def __rmul__(self, other: float) -> Node:
        return Node.elementwise("multiply", other, self)

    def __truediv__(self, other: Node | float) -> Node:
        return Node.elementwise("divide", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return Node.elementwise("divide", other, self)

    def __lt__(self, other: Node | float) -> Node:
        return Node.elementwise("less", self, other)

    def __le__(self, other: Node | float) -> Node:
        return Node.elementwise("less_equal", self, other)

    def __gt__(self, other: Node | float) -> Node:
        return Node.elementwise("less", other, self)

    def __ge__(self, other: Node | float) -> Node:
        return Node.elementwise("less_equal", other, self)

    def __and__(self, other: Node) -> Node:
        return Node.elementwise("and", self, other)

    def __or__(self, other: Node) -> Node:
        return Node.elementwise("or", self, other)


# Keys hold the ids of inputs, which stay valid because a live node holds its inputs. Holding the
# nodes themselves would free a long chain by recursion through the table's callbacks.
_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
system.at_fork(
    before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
)

_T = TypeVar("_T")


def postorder(roots: Iterable[_T], children: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Everything reachable from `roots`, each after its children, without recursion."""
    order: list[_T] = []
    seen: set[_T] = set()
    path: list[_T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def one_of_each_kind(nodes: Iterable[Node]) -> list[Node]:
    """Nodes that differ in their op, or in the types of their operands."""
    return list({(x.op, *[y.type for y in x.inputs]): x for x in nodes}.values())


def toposort(roots: Iterable[Node]) -> list[Node]:
    """The nodes that `roots` need, each after its inputs."""
    return postorder(roots, lambda node: node.inputs)
