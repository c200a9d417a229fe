"""Internal: an ONNX graph under construction. It owns the names and computes symbolic sizes."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphkit.ir import INT64, Input, Node, Shape, Size
from graphkit.ir.sizes import evaluate

#: The inputs or outputs of a graph: each name, with a node of its type.
Interface = Sequence[tuple[str, Node]]


def element_type(dtype: np.dtype) -> int:
    """ONNX's number for a dtype."""
    return helper.np_dtype_to_tensor_dtype(dtype)


class Builder:
    """Collects nodes and tensors. A value is its name, and no two share one."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        #: The value of each IR node that has been written.
        self.values: dict[Node, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._outermost = self
        self._tensors: dict[str, np.ndarray] = {}
        self._trained: set[str] = set()
        self._constants: dict[tuple[Any, ...], str] = {}
        self._symbols: dict[str, _Length] = {}
        self._sizes: dict[Size, str] = {}
        self._taken: set[str] = set()
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def nested(self) -> Builder:
        """A builder for the body of a loop. Names, tensors and sizes stay this one's."""
        body = copy.copy(self)
        body.values, body._nodes = {}, []
        return body

    def name(self, wish: str) -> str:
        """Reserve `wish`, or if it is taken, `wish` with a number after it."""
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._suffixes[wish])}"
        self._taken.add(name)
        return name

    def op(self, operator: str, *inputs: Node | str, **attributes: Any) -> str:
        """The output of a new node."""
        return self.op_with_outputs(operator, 1, *inputs, **attributes)[0]

    def op_with_outputs(
        self, operator: str, count: int, *inputs: Node | str, **attributes: Any
    ) -> list[str]:
        """The outputs of a new node that has several."""
        names = [x if isinstance(x, str) else self.values[x] for x in inputs]
        outputs = [self.name(operator) for _ in range(count)]
        self._nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return outputs

    def tensor(self, array: np.ndarray, wish: str, is_trained: bool = False) -> str:
        """A stored value of its own, such as a parameter."""
        self._tensors[name := self.name(wish)] = array
        self._trained.update([name] if is_trained else [])
        return name

    def fixed_value(self, node: Node) -> np.ndarray | None:
        """What a node holds, if it is a constant."""
        name = self.values.get(node, "")
        return None if name in self._trained else self._tensors.get(name)

    def source(self, value: str, shape: Shape, dtype: np.dtype) -> Node:
        """A node to stand for a value that has been written."""
        node = Input(-len(self._taken), shape, dtype)()
        self.values[node] = value
        return node

    def constant(self, value: Any, dtype: np.dtype = INT64) -> str:
        """A small value that an operator needs. Equal ones are stored once."""
        array = np.asarray(value, dtype)
        key = array.shape, array.dtype, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.tensor(array, "constant")
        return self._constants[key]

    def define_symbol(self, symbol: str, vector: str) -> None:
        """Say that a size symbol is the one element of a vector."""
        self._symbols.setdefault(symbol, _Length(self, vector))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """Sizes as a vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        for size in sizes:
            if size not in self._sizes:
                self._sizes[size] = _Length(self._outermost, "").of(evaluate(size, self._symbols))
        parts = [self._sizes[size] for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def size(self, size: Size) -> str:
        """A size as a scalar."""
        return (
            self.constant(size) if isinstance(size, int) else self.op("Squeeze", self.sizes([size]))
        )

    def finish(
        self,
        name: str,
        inputs: Interface,
        outputs: Interface,
        results: Sequence[str],
        wishes: Mapping[str, str] | None = None,
    ) -> onnx.GraphProto:
        """The graph of what it takes to compute each of `results` under its output's name.

        `wishes` has better names for other values.
        """
        computed = {name for node in self._nodes for name in node.output}
        renamed: dict[str, str] = {}
        for (output, _), value in zip(outputs, results, strict=True):
            if value not in computed or value in renamed:
                value = self.op("Identity", value)
            renamed[value] = output
        needed, kept = set(renamed), []
        for value, wish in (wishes or {}).items():
            if value in computed and value not in renamed:
                renamed[value] = self.name(wish)
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                for inner in _with_bodies(node):
                    needed.update(inner.input)
                    inner.input[:] = [renamed.get(name, name) for name in inner.input]
                node.output[:] = [renamed.get(name, name) for name in node.output]
                kept.append(node)
        takes, gives = [[_declared(*item) for item in side] for side in (inputs, outputs)]
        return helper.make_graph(kept[::-1], name, takes, gives)

    def tensors_used_by(self, graph: onnx.GraphProto) -> dict[str, np.ndarray]:
        """What a finished graph needs as initializers."""
        used = {name for node in graph.node for inner in _with_bodies(node) for name in inner.input}
        return {name: array for name, array in self._tensors.items() if name in used}


def _with_bodies(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_bodies(inner)


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in node.shape]
    return helper.make_tensor_value_info(name, element_type(node.dtype), shape)


class _Length:
    """A one-element int64 vector, with the arithmetic that evaluating a size needs."""

    def __init__(self, builder: Builder, value: str) -> None:
        self._builder, self._value = builder, value

    def of(self, operand: _Length | int) -> str:
        return self._builder.constant([operand]) if isinstance(operand, int) else operand._value

    def _apply(self, operator: str, left: _Length | int, right: _Length | int) -> _Length:
        return _Length(self._builder, self._builder.op(operator, self.of(left), self.of(right)))

    def __add__(self, other: _Length | int) -> _Length:
        return self._apply("Add", self, other)

    def __mul__(self, other: _Length | int) -> _Length:
        return self._apply("Mul", self, other)

    def __floordiv__(self, other: _Length | int) -> _Length:
        return self._apply("Div", self, other)

    def __rfloordiv__(self, other: int) -> _Length:
        return self._apply("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__
