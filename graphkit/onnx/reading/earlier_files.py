"""Imported nodes as earlier releases saved them, with their large constants inside."""

from collections.abc import Iterator

import numpy as np

from graphkit.graph.nodes import Constant, Variable
from graphkit.onnx.reading.graphs import nodes_in, tensor_constant
from graphkit.onnx.reading.node import OnnxNode
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import array_of


def operands_held_by(saved: bytes, node: OnnxNode) -> list[Variable]:
    """The node's constants that are inside the `saved` graph, if that is otherwise the node's."""
    graph = protos.GraphProto.FromString(saved)
    if _outline(graph) != _outline(node.graph):
        return []
    given = {x.name for x in graph.input}
    held = [
        x for name, x in zip(node.graph.input, node.inputs, strict=True) if name.name not in given
    ]
    arrays = [*map(array_of, _tensors_in(graph))] if held else []

    def is_inside(x: Variable) -> bool:
        value = x.storage().read() if isinstance(x, Constant) else None
        return value is not None and any(np.array_equal(value, y, equal_nan=True) for y in arrays)

    return held if all(map(is_inside, held)) else []


def _outline(graph: protos.GraphProto) -> list[object]:
    """Its nodes without their inner graphs, and without those that give constants."""
    return [
        (x.op_type, [*x.input], [*x.output], [y for y in x.attribute if not y.HasField("g")])
        for x in nodes_in(graph.node)
        if x.op_type not in ("Constant", "Identity")
    ]


def _tensors_in(graph: protos.GraphProto) -> Iterator[protos.TensorProto]:
    yield from graph.initializer
    for node in nodes_in(graph.node):
        yield from filter(None, [tensor_constant(node)])
        yield from [x for attribute in node.attribute for x in attribute.g.initializer]
