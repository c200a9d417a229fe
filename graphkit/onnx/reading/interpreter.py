"""Running an ONNX graph on IR values."""

from __future__ import annotations

import copy
import hashlib
import weakref
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower import Lowering, new_random_stream
from graphkit.graph.nodes import working_dtype
from graphkit.initializer import resolve_seed
from graphkit.ir import FLOAT32, Node, ShapeError
from graphkit.onnx.reading.call import NARROW_RULES, RULES, Call, Unsupported
from graphkit.onnx.reading.gate import Gate
from graphkit.onnx.reading.graphs import nodes_in, operator_of
from graphkit.onnx.reading.known import Known
from graphkit.onnx.reading.operators import (
    attributes_of,
    definition_of,
    fill_in,
    has_narrow_type,
    obstacle,
    require_allowed_types,
    require_whole_numbers,
    schema_for,
)
from graphkit.onnx.reading.standard import defaults_of, protos
from graphkit.onnx.reading.tensors import array_of, name_of
from graphkit.onnx.reading.values import Items, Narrow, Stack, Value

_known: weakref.WeakKeyDictionary[Lowering, Known] = weakref.WeakKeyDictionary()


class State(NamedTuple):
    """What a node keeps between lowerings."""

    #: Its constants, by their content.
    constants: dict[Any, Buffer]
    #: Its random states, by their seeds.
    streams: dict[str, Buffer]
    statistics: dict[str, Buffer]


class Interpreter:
    """One scope of names."""

    def __init__(self, lowering: Lowering, opset: int, mode: str, state: State) -> None:
        self.lowering, self._opset, self.mode, self._state = lowering, opset, mode, state
        self.statistics = state.statistics
        self.stored: dict[Node, Buffer] = {}
        #: For each of the node's operands, whether it is the same for all data.
        self.operands: dict[Node, bool] = {}
        self.known = _known.get(lowering) or _known.setdefault(lowering, Known(lowering))
        self.is_wanted: Node | None = None
        self.may_measure = True
        self._values: ChainMap[str, Any] = ChainMap()

    def _with(self, values: ChainMap[str, Any], opset: int) -> Interpreter:
        inner = copy.copy(self)
        inner._values, inner._opset = values, opset
        return inner

    @contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """Within it, what is built is computed in any case, but fails only if `condition` holds."""
        before = self.is_wanted
        self.is_wanted = condition if before is None else before & condition
        try:
            yield
        finally:
            self.is_wanted = before

    def constant(self, array: np.ndarray) -> Node:
        """An array as a node whose value is known."""
        if array.size == 1:
            return ir.full(array.shape, array.item(), array.dtype)
        key = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        if key not in self._state.constants:
            self._state.constants[key] = Buffer(array)
        node = ir.cast(self.lowering.read(self._state.constants[key]), array.dtype)
        self.known.define(node, array)
        return node

    def random_uniform(self, shape: ir.Shape, dtype: np.dtype, seed: float | None) -> Node:
        """Fresh numbers in (0, 1) on every run."""
        streams, key = self._state.streams, f"seed {seed}"
        if key not in streams:
            bits = None if seed is None else int(np.float32(seed).view(np.uint32))
            streams[key] = new_random_stream(resolve_seed(bits))
        return self.lowering.random_uniform(streams[key], shape, dtype)

    def is_fixed(self, root: Node) -> bool:
        """Whether a value follows from parameters and constants alone."""

        def sources(node: Node) -> Sequence[Node]:
            return () if node in self.operands else node.inputs[: 1 if node.op == Gate() else None]

        leaves = [node for node in ir.postorder([root], sources) if not sources(node)]
        return all(self.operands.get(x, isinstance(x.op, (ir.Input, ir.Literal))) for x in leaves)

    def run_if(self, condition: Node, graph: protos.GraphProto) -> list[Any]:
        """A branch's outputs. Unless `condition` holds, it raises nothing and adds no gradient."""
        floats = {
            name: x
            for name, x in self._values.items()
            if isinstance(x, Node) and ir.is_float(x.dtype)
        }
        gated = {name: Gate()(x, condition) for name, x in floats.items()}
        self.stored.update(
            {x: self.stored[x.inputs[0]] for x in gated.values() if x.inputs[0] in self.stored}
        )
        lists = {
            name: _gated(x, condition)
            for name, x in self._values.items()
            if isinstance(x, (Items, Stack))
        }
        with self.only_if(condition):
            return self._with(self._values.new_child({**gated, **lists}), self._opset).run(
                graph, []
            )

    def run(self, graph: protos.GraphProto, inputs: Sequence[Value]) -> list[Any]:
        """The outputs of a graph, which also sees the names of this scope."""
        values: dict[str, Value] = {x.name: self.constant(array_of(x)) for x in graph.initializer}
        values.update(zip([x.name for x in graph.input], inputs, strict=True))
        inner = self._with(self._values.new_child(values), self._opset)
        return inner._run_nodes(graph.node, [x.name for x in graph.output])

    def _run_nodes(self, nodes: Sequence[protos.NodeProto], outputs: Sequence[str]) -> list[Node]:
        for node in nodes:
            results = self._apply(
                node, [self._values[name] if name else None for name in node.input]
            )
            if any(node.output[len(results) :]):
                raise Unsupported(f"has {node.op_type} with more than {len(results)} outputs")
            self._values.update(zip(node.output, results, strict=False))
        return [self._values[name] for name in outputs]

    def apply(self, node: protos.NodeProto, inputs: list[Any], opset: int) -> Sequence[Any]:
        """The results of a node that is in no graph."""
        return self._with(self._values, opset)._apply(node, inputs)

    def _apply(self, node: protos.NodeProto, inputs: list[Any]) -> Sequence[Value]:
        if problem := obstacle(node, self._opset):
            raise Unsupported(f"is defined by {node.op_type}, which {problem}")
        operator = operator_of(node)
        require_allowed_types(operator, self._opset, inputs)
        require_whole_numbers(node, self._opset)
        call = Call(node.op_type, self._opset, len(node.output), self, node)
        if operator in NARROW_RULES and has_narrow_type(node, inputs):
            return [NARROW_RULES[operator](call, *inputs, **attributes_of(node))]
        others = [x for x in inputs if x is not None and not isinstance(x, Node)]
        if others and not (operator in RULES and RULES[operator].sees_all):
            if isinstance(others[0], Narrow):
                raise Unsupported(f"has elements of type {name_of(others[0].element_type)}")
            raise ShapeError(f"has a sequence or an optional where {operator} takes a tensor.")
        if operator not in RULES:
            return self._through_definition(node, inputs)
        function, _, sees_halves, _ = RULES[operator]
        floats = [x.dtype for x in inputs if isinstance(x, Node) and ir.is_float(x.dtype)]
        if not sees_halves:
            inputs = [x if x is None else ir.cast(x, working_dtype(x.dtype)) for x in inputs]
        found = function(call, *inputs, **attributes_of(node))
        results: Sequence[Any] = found if isinstance(found, (list, tuple)) else [found]
        if floats and ir.is_half(floats[0]) and not sees_halves:
            return [ir.cast(x, floats[0]) if x.dtype == FLOAT32 else x for x in results]
        return results

    def _through_definition(self, node: protos.NodeProto, inputs: list[Node | None]) -> list[Node]:
        schema = schema_for(node.op_type, self._opset, node.domain)
        body = definition_of(schema, node, inputs, self._opset)
        attributes = defaults_of(schema) | {x.name: x for x in node.attribute}
        given = {name: x for name, x in zip(body.input, inputs, strict=False) if x is not None}
        for inner in nodes_in(body.node):
            inner.input[:] = ["" if x in body.input and x not in given else x for x in inner.input]
            fill_in(inner, attributes)
        opset = next((x.version for x in body.opset_import if not x.domain), self._opset)
        wanted = [inner for inner, outer in zip(body.output, node.output, strict=False) if outer]
        results = iter(self._with(ChainMap(given), opset)._run_nodes(body.node, wanted))
        return [next(results) if name else ir.literal(0, FLOAT32) for name in node.output]


def _gated(sequence: Items | Stack, condition: Node) -> Value:
    def gated(x: Node) -> Node:
        return Gate()(x, condition) if ir.is_float(x.dtype) else x

    if isinstance(sequence, Stack):
        return Stack(gated(sequence.array))
    return Items(tuple(map(gated, sequence.items)))
