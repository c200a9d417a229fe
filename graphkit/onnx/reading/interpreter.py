"""Running an ONNX graph on IR values."""

from __future__ import annotations

import copy
import functools
import hashlib
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower import Lowering, new_random_stream
from graphkit.graph.nodes import working_dtype
from graphkit.initializer import resolve_seed
from graphkit.ir import FLOAT32, Node, ShapeError
from graphkit.onnx.reading import rules  # noqa: F401 (it fills RULES)
from graphkit.onnx.reading.call import NARROW_RULES, RULES, Call, Unsupported, dtype_of
from graphkit.onnx.reading.gate import Gate
from graphkit.onnx.reading.graphs import nodes_in, operator_of
from graphkit.onnx.reading.known import Known
from graphkit.onnx.reading.narrow_types import NARROW_TYPES
from graphkit.onnx.reading.rules.unofficial import UNOFFICIAL
from graphkit.onnx.reading.standard import defaults_of, has_schema, protos, schema_of
from graphkit.onnx.reading.tensors import array_of, element_type_of, name_of
from graphkit.onnx.reading.values import Items, Narrow, Stack, Value

_KINDS = {"(float": "f", "(double": "f", "(int": "i", "(uint": "u", "(bool": "b"}
_ATTRIBUTES: dict[int, Callable[[Any], Any]] = {
    protos.AttributeProto.FLOAT: lambda x: x.f,
    protos.AttributeProto.INT: lambda x: x.i,
    protos.AttributeProto.STRING: lambda x: x.s.decode(),
    protos.AttributeProto.TENSOR: lambda x: array_of(x.t),
    protos.AttributeProto.GRAPH: lambda x: x.g,
    protos.AttributeProto.TYPE_PROTO: lambda x: x.tp,
    protos.AttributeProto.FLOATS: lambda x: list(x.floats),
    protos.AttributeProto.INTS: lambda x: list(x.ints),
    protos.AttributeProto.STRINGS: lambda x: [item.decode() for item in x.strings],
}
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
        _require_allowed_types(operator, self._opset, inputs)
        call = Call(node.op_type, self._opset, len(node.output), self, node)
        if operator in NARROW_RULES and _has_narrow_type(node, inputs):
            return [NARROW_RULES[operator](call, *inputs, **_attributes(node))]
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
        found = function(call, *inputs, **_attributes(node))
        results: Sequence[Any] = found if isinstance(found, (list, tuple)) else [found]
        if floats and ir.is_half(floats[0]) and not sees_halves:
            return [ir.cast(x, floats[0]) if x.dtype == FLOAT32 else x for x in results]
        return results

    def _through_definition(self, node: protos.NodeProto, inputs: list[Node | None]) -> list[Node]:
        schema = _schema(node.op_type, self._opset, node.domain)
        body = _definition(schema, node, inputs, self._opset)
        attributes = defaults_of(schema) | {x.name: x for x in node.attribute}
        given = {name: x for name, x in zip(body.input, inputs, strict=False) if x is not None}
        for inner in nodes_in(body.node):
            inner.input[:] = ["" if x in body.input and x not in given else x for x in inner.input]
            _fill_in(inner, attributes)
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


@functools.lru_cache(1024)
def _schema(operator: str, opset: int, domain: str) -> Any:
    """That of the opset, or in another domain the newest. None if ONNX has none."""
    key = (operator, opset, "") if domain in ("", "ai.onnx") else (operator, domain)
    return schema_of(*key) if has_schema(*key) else None


def _has_narrow_type(node: protos.NodeProto, inputs: Sequence[Value | None]) -> bool:
    wanted = [x.i for x in node.attribute if x.name == "output_dtype"]
    return any(isinstance(x, Narrow) for x in inputs) or any(x in NARROW_TYPES for x in wanted)


def obstacle(node: protos.NodeProto, opset: int) -> str | None:
    """Why a node cannot be run, as far as that shows without its inputs."""
    operator, schema = operator_of(node), _schema(node.op_type, opset, node.domain)
    if operator == node.op_type and schema is None and operator not in UNOFFICIAL:
        return f"is not an operator of opset {opset}"
    if operator not in RULES:
        if schema is None:
            return f"is from the domain {node.domain!r}, and is not implemented"
        has_definition = schema.has_function or schema.has_context_dependent_function
        return None if has_definition else "is not implemented"
    if unknown := [x.name for x in node.attribute if x.name not in RULES[operator].attributes]:
        is_text = unknown[0].endswith("_strings")
        return f"has the attribute {unknown[0]!r}{', and strings are not supported' * is_text}"
    try:
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                dtype_of(attribute.t.data_type)
    except Unsupported as error:
        return str(error)
    return None


def _require_allowed_types(operator: str, opset: int, inputs: Sequence[Value | None]) -> None:
    """Rules trust a flag to be boolean, a count to be an integer, and so on."""
    if _schema(operator, opset, "") is None:
        return
    for position, x in enumerate(inputs):
        if isinstance(x, Node) and _kind_of(x.dtype) not in _allowed_kinds(
            operator, opset, position
        ):
            raise ShapeError(
                f"has {x.dtype} for input {position} of {operator}, which ONNX forbids."
            )


def _kind_of(dtype: np.dtype) -> str:
    return "f" if ir.is_float(dtype) else dtype.kind


@functools.cache
def _allowed_kinds(operator: str, opset: int, position: int) -> set[str]:
    """NumPy's letters for them. Exporters often used a type before ONNX allowed it."""
    kinds = set()
    for schema in (schema_of(operator, opset), schema_of(operator)):
        for formal in schema.inputs[position : position + 1] or schema.inputs[-1:]:
            kinds |= {k for name, k in _KINDS.items() if any(name in x for x in formal.types)}
            if formal.type_str == "Tind":  # a clone may get its indices from graphkit's own ops
                kinds.add("f")
    return kinds


def _attributes(node: protos.NodeProto) -> dict[str, Any]:
    return {x.name: _attribute(x) for x in node.attribute}


def _attribute(attribute: protos.AttributeProto) -> Any:
    if attribute.ref_attr_name or attribute.type not in _ATTRIBUTES:
        raise ShapeError(f"has no usable value for the attribute {attribute.name!r}.")
    return _ATTRIBUTES[attribute.type](attribute)


def _definition(
    schema: Any, node: protos.NodeProto, inputs: list[Node | None], opset: int
) -> protos.FunctionProto:
    versions = schema.all_function_opset_versions
    version = max([x for x in versions if x <= opset], default=min(versions))
    if version in schema.function_opset_versions:
        return protos.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [b"" if x is None else _type(x).SerializeToString() for x in inputs]
    build = schema.get_context_dependent_function_with_opset_version
    body = protos.FunctionProto.FromString(build(version, node.SerializeToString(), types))
    if not body.node:
        raise Unsupported("has inputs or attributes for which ONNX gives no definition")
    return body


def _type(node: Node) -> protos.TypeProto:
    dims = [{"dim_value": n} if isinstance(n, int) else {"dim_param": str(n)} for n in node.shape]
    tensor: Any = {"elem_type": element_type_of(node.dtype), "shape": {"dim": dims}}
    return protos.TypeProto(tensor_type=tensor)


def _fill_in(node: protos.NodeProto, given: dict[str, protos.AttributeProto]) -> None:
    """Replace the attributes that refer to those of the caller."""
    for attribute in [x for x in node.attribute if x.ref_attr_name]:
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            node.attribute.remove(attribute)
