"""Internal: whole graphs as ONNX nodes, with each loop as a `Scan` and a graph for its body."""

from __future__ import annotations

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import Node
from graphkit.ir.program import body_of, parts_by_owner
from graphkit.onnx.writing.builder import Builder
from graphkit.onnx.writing.normalization import RECOGNISE
from graphkit.onnx.writing.operators import TO_ONNX_OPS, write
from graphkit.onnx.writing.recurrent import write_cell


def in_onnx_ops(roots: Sequence[Node]) -> list[Node]:
    """The same values from ops that can be written."""
    return TO_ONNX_OPS.apply(RECOGNISE.apply(roots))


def write_graph(graph: Builder, roots: Sequence[Node]) -> list[str]:
    """Write whatever `roots` need, and return their values. The inputs have theirs."""
    roots = in_onnx_ops(roots)
    order = ir.postorder(roots, lambda node: () if node in graph.values else node.inputs)
    order = [node for node in order if node not in graph.values]
    parts = parts_by_owner(order)
    for node in order:
        if isinstance(node.op, ir.Scan):
            if not write_cell(graph, node, parts[node], write_graph):
                _write_scan(graph, node, parts[node])
        elif node not in graph.values:
            graph.values[node] = write(node.op, graph, node)
    return [graph.values[root] for root in roots]


def _write_scan(graph: Builder, scan: Node, parts: list[Node]) -> None:
    op, program = scan.op, body_of(scan, parts)
    states = [target for target, _ in program.updates]
    first_constant = len(op.updates) + op.sliced
    declared = [*states, *program.inputs[len(op.updates) : first_constant]]
    operands = [graph.values[scan.inputs[node.op.slot]] for node in declared]
    if not op.sliced:  # a Scan takes its length from what it slices
        declared.append(ir.Input(len(program.inputs), (), ir.INT64)())
        operands += write_graph(graph, [ir.Iota(op.length, ir.INT64)()])

    body = graph.nested()
    body.values |= {node: body.name("state" if node in states else "step") for node in declared}
    for inner, outer in zip(
        program.inputs[first_constant:], scan.inputs[first_constant:], strict=True
    ):
        body.values[inner] = graph.values[outer]
    inputs = [(body.values[node], node) for node in declared]
    results = [*[value for _, value in program.updates], *program.outputs]
    outputs = [(body.name("result"), node) for node in results]
    proto = body.finish("body", inputs, outputs, write_graph(body, results))

    sliced, stacks = len(declared) - len(states), [x for x in parts if isinstance(x.op, ir.Stacked)]
    directions = {"scan_input_directions": [int(op.is_reversed)] * sliced}
    if stacks:
        directions["scan_output_directions"] = [int(op.is_reversed)] * len(stacks)
    values = graph.op_with_outputs(
        "Scan", len(results), *operands, body=proto, num_scan_inputs=sliced, **directions
    )
    finals = [ir.Final(state.op.slot)(scan) for state in states]
    graph.values.update(zip([*finals, *stacks], values, strict=True))
