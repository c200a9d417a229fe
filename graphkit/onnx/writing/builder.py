"""Internal: an ONNX graph under construction. It owns the names."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphkit.ir import INT64, Input, Node, Shape, Size
from graphkit.onnx.writing.lengths import Lengths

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
        self._lengths = Lengths(self.op, self.constant)
        self._tensors: dict[str, np.ndarray] = {}
        self._trained: set[str] = set()
        self._constants: dict[tuple[Any, ...], str] = {}
        self._by_array: dict[int, str] = {}
        self._taken: set[str] = set()
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def nested(self) -> Builder:
        """A builder for the body of a loop. Names, tensors and sizes stay this one's."""
        body = copy.copy(self)
        body.values, body._nodes = {}, []
        return body

    def branch(self) -> Builder:
        """A builder for a branch of an `If`, in which symbols may stand for other things."""
        branch = self.nested()
        branch._lengths = Lengths(branch.op, branch.constant)
        return branch

    def alarm(self, is_wrong: Node | str, problem: str) -> str:
        """Int64 zeros if nothing `is_wrong`. Otherwise the run fails.

        ONNX has no operator for that, but a `Gather` must refuse an index that is out of range.
        The node is named after the problem, and a runtime's message names the node.
        """
        index = self.op("Cast", is_wrong, to=element_type(INT64))
        zeros = self.op("Gather", self.constant([0]), index)
        self._nodes[-1].name = self.name(problem)
        return self.op("Add", zeros, index)  # 1 in a runtime that clamps indices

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
        if id(array) not in self._by_array:
            self._tensors[name := self.name(wish)] = array
            self._trained.update([name] if is_trained else [])
            self._by_array[id(array)] = name
        return self._by_array[id(array)]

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

    def define_symbol(self, symbol: str, write: Callable[[], str]) -> None:
        """Say how to write a vector whose one element a size symbol is, when that is needed."""
        self._lengths.symbols.setdefault(symbol, write)

    def sizes(self, sizes: Sequence[Size]) -> str:
        """Sizes as a vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        parts = [self._lengths.vector(size) for size in sizes]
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
