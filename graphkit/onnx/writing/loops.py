"""Internal: whole graphs as ONNX nodes. A loop is a `Scan` or a `Loop`, with a graph inside."""

import itertools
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
            if node.op.length == 0:
                _write_no_turns(graph, node, parts[node])
            elif node.op.can_stop:
                _write_loop(graph, node, parts[node])
            elif not write_cell(graph, node, parts[node], write_graph):
                _write_scan(graph, node, parts[node])
        elif node not in graph.values:
            graph.values[node] = write(node.op, graph, node)
    return [graph.values[root] for root in roots]


def _write_no_turns(graph: Builder, scan: Node, parts: list[Node]) -> None:
    """onnxruntime refuses a `Scan` of no turns."""
    values = [
        scan.inputs[x.op.state] if isinstance(x.op, ir.Final) else ir.full(x.shape, 0, x.dtype)
        for x in parts
    ]
    graph.values.update(zip(parts, write_graph(graph, values), strict=True))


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


def _write_loop(graph: Builder, scan: Node, parts: list[Node]) -> None:
    """A loop that can stop. ONNX cannot stack nothing, so what is stacked is a state here."""
    op, program = scan.op, body_of(scan, parts)
    stacks = [part for part in parts if isinstance(part.op, ir.Stacked)]
    states, stop = [target for target, _ in program.updates], program.inputs[0]
    body, first_constant = graph.nested(), len(op.updates) + op.sliced
    slots = itertools.count(len(program.inputs))
    turn, goes_on = [ir.Input(next(slots), (), dtype)() for dtype in (ir.INT64, ir.BOOL)]
    filled = [ir.Input(next(slots), *stack.type)() for stack in stacks]
    inputs = [(body.name("state"), node) for node in (turn, goes_on, *states, *filled)]
    body.values |= {node: name for name, node in inputs}

    (step,) = write_graph(body, [now := stop - 1 - turn if op.is_reversed else turn])
    for slot in range(len(op.updates), len(scan.inputs)):
        value = graph.values[scan.inputs[slot]]
        is_sliced = slot < first_constant
        body.values[program.inputs[slot]] = body.op("Gather", value, step) if is_sliced else value
    results = [turn + 1 < op.updates[0], *[value for _, value in program.updates]]
    for before, entry in zip(filled, program.outputs, strict=True):
        results.append(
            ir.select(ir.equal(ir.positions(before.shape, 0, ir.INT64), now), entry, before)
        )
    proto = body.finish(
        "body", inputs, [(body.name("result"), x) for x in results], write_graph(body, results)
    )

    firsts = [scan.inputs[state.op.slot] for state in states]
    zeros = [ir.full(stack.shape, 0, stack.dtype) for stack in stacks]
    # The conditions end it. A limit that depended on the data could not be imported inside a loop.
    limit = ir.size_value(op.length, ir.INT64)
    operands = write_graph(graph, [limit, firsts[0] > 0, *firsts, *zeros])
    values = graph.op_with_outputs("Loop", len(results) - 1, *operands, body=proto)
    graph.values.update(
        zip([*[ir.Final(x.op.slot)(scan) for x in states], *stacks], values, strict=True)
    )
