"""Questions about the structure of ONNX graphs."""

from collections.abc import Iterator, Sequence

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
    is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    if is_constant and len(node.output) == 1 and [x.name for x in node.attribute] == ["value"]:
        return node.attribute[0].t
    return None


def cast_node(source: str, result: str, element_type: int) -> protos.NodeProto:
    """A `Cast`."""
    to = protos.AttributeProto(name="to", type=protos.AttributeProto.INT, i=element_type)
    return protos.NodeProto(op_type="Cast", input=[source], output=[result], attribute=[to])
