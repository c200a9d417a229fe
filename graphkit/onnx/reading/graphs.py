"""Questions about the structure of ONNX graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

from graphkit.onnx.reading.standard import protos


def nodes_in(nodes: Sequence[protos.NodeProto]) -> Iterator[protos.NodeProto]:
    """The nodes, and those in the graphs that they hold."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g.node)


def names_used(node: protos.NodeProto) -> list[str]:
    """The node's inputs, and the values from outside that its graphs use."""
    names = list(node.input)
    for graph in [attribute.g for attribute in node.attribute if attribute.HasField("g")]:
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [
            *[x for inner in graph.node for x in names_used(inner)],
            *[x.name for x in graph.output],
        ]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def needed_nodes(graph: protos.GraphProto) -> list[protos.NodeProto]:
    """Those that the outputs depend on."""
    wanted, nodes = {x.name for x in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(names_used(node))
            nodes.append(node)
    return nodes[::-1]


def tensor_constant(node: protos.NodeProto) -> protos.TensorProto | None:
    """The tensor that the node stands for, if it is a `Constant` with one."""
    is_constant = operator_of(node) == "Constant"
    if is_constant and len(node.output) == 1 and [x.name for x in node.attribute] == ["value"]:
        return node.attribute[0].t
    return None


def node_of(
    operator: str, inputs: Sequence[str], outputs: Sequence[str], /, **attributes: Any
) -> protos.NodeProto:
    """A node whose attributes are numbers, strings, or lists of integers."""
    domain, _, name = operator.rpartition(".")
    node = protos.NodeProto(op_type=name, input=inputs, output=outputs)
    if domain:
        node.domain = domain
    kinds = protos.AttributeProto
    for key, value in attributes.items():
        if isinstance(value, str):
            node.attribute.add(name=key, type=kinds.STRING, s=value.encode())
        elif isinstance(value, float):
            node.attribute.add(name=key, type=kinds.FLOAT, f=value)
        elif isinstance(value, int):
            node.attribute.add(name=key, type=kinds.INT, i=value)
        else:
            node.attribute.add(name=key, type=kinds.INTS, ints=value)
    return node


def operator_of(node: protos.NodeProto) -> str:
    """The node's operator, after its domain unless that is the default."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
