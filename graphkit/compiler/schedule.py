"""The compiler's entry point: a program as steps over buffers, in the order they run."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.compiler.access import PRODUCTS, Native
from graphkit.compiler.fusion import fuse
from graphkit.compiler.nest import copy_nest, zeros_nest
from graphkit.compiler.nest_building import build_nest
from graphkit.compiler.ordering import in_running_order, with_loops_in_pairs
from graphkit.compiler.panels import with_panels
from graphkit.compiler.samples import sample_symbol
from graphkit.compiler.simplify import simplify, with_special_products
from graphkit.compiler.sparse_rows import with_sparse_rows
from graphkit.compiler.steps import Matrices, Product, Repeat, Schedule, Step, Whole
from graphkit.compiler.storage import choose_stored
from graphkit.compiler.strides import Strides
from graphkit.compiler.target import Target
from graphkit.compiler.tensor_cores import are_rounded, with_narrow_products
from graphkit.ir import Node, Program, Size
from graphkit.ir.program import body_of, parts_by_owner
from graphkit.ir.sizes import coefficient, evaluate


def build_schedule(program: Program, target: Target, is_body: bool = False) -> Schedule:
    """Run every pass of the compiler. If a loop's body fails, its inputs need not stay whole."""
    shapes = [output.shape for output in program.outputs]
    program = simplify(with_special_products(program, target), target)
    if ir.Put in target.whole and (sparse := with_sparse_rows(program)) != program:
        program = simplify(sparse, target)
    program = _separate_outputs(
        with_narrow_products(program) if target.multiplies_bfloat16 else program
    )
    order = ir.toposort(program.roots)
    stored = choose_stored(program, order, target)
    nests = fuse(program, order, stored, target)
    strides, parts = Strides(program, order, stored), parts_by_owner(order)
    steps = []
    for sinks in nests:
        nest, reads, writes = build_nest(sinks, strides)
        steps.append(Step(nest, tuple(reads), tuple(writes)))
    for node in order:
        if isinstance(node.op, PRODUCTS):
            steps.append(_product_step(node, strides))
        elif isinstance(node.op, ir.Scan):
            steps += _loop_steps(node, parts[node], target)
        elif isinstance(node.op, ir.Put):
            copy = Step(copy_nest(node.size, node.dtype), node.inputs[:1], (node,))
            steps += [copy, Step(Whole(node), (node, *node.inputs[1:]), (node,))]
        elif isinstance(node.op, (ir.Composite, Native)):
            results = ir.results_of(node) if node.op.has_parts else [node]
            steps.append(Step(Whole(node), node.inputs, tuple(results)))
        elif isinstance(node.op, ir.TopIndices):
            steps.append(Step(node.op, node.inputs, (node,)))
        elif isinstance(node.op, ir.NativeCall):
            results = ir.results_of(node)
            steps += [*_clearing(results), Step(node.op, (*node.inputs, *results), (*results,))]
        elif isinstance(node.op, ir.HostCall):
            steps.append(Step(node.op, node.inputs, (node, *ir.results_of(node))))
    outputs = tuple(zip(program.outputs, shapes, strict=True))
    steps = in_running_order(steps, program, is_body)
    if target.pairs_loops and not is_body:
        steps = with_loops_in_pairs(steps)
    return Schedule(program.inputs, tuple(steps), outputs)


def _separate_outputs(program: Program) -> Program:
    """Outputs are handed to the user, so none may share its buffer with another, or an input."""
    outputs: list[Node] = []
    taken = set(program.inputs)
    for node in program.outputs:
        if isinstance(node.op, ir.Reshape):
            (node,) = node.inputs
        while node in taken:
            node = ir.elementwise("copy", node)
        taken.add(node)
        outputs.append(node)
    return program._replace(outputs=tuple(outputs))


def _product_step(node: Node, strides: Strides) -> Step:
    (left, *in_left), (right, *in_right) = [_walk(x, strides) for x in node.inputs]
    stack, depth = ir.product(node.shape[:-2]), node.inputs[1].shape[-2]
    sizes = stack, node.shape[-2], depth, node.shape[-1]
    if isinstance(node.op, ir.MatMul):
        product = Product(*sizes, _matrices(*in_left), _matrices(*in_right))
    else:
        (start, steps), split = in_left, -node.op.summed
        axes = list(zip(node.inputs[0].shape, steps, strict=True))
        levels = _levels(axes[1:split]), _levels(axes[split:])
        product = Product(*sizes, Matrices(start, steps[0], 0, 0), _matrices(*in_right), *levels)
    return Step(product._replace(is_rounded=are_rounded(*node.inputs)), (left, right), (node,))


def _walk(node: Node, strides: Strides) -> tuple[Node, Any, Any]:
    """A view's buffer, the offset of its first element, and its stride along each axis."""
    axes = [f"axis{axis}" for axis in range(node.rank)]
    buffer, offset = strides.locate(node, tuple(map(ir.symbol, axes)))
    return buffer, evaluate(offset, dict.fromkeys(axes, 0)), [coefficient(offset, x) for x in axes]


def _matrices(start: Size, steps: list[Size]) -> Matrices:
    return Matrices(start, *[0, *steps][-3:])


def _levels(axes: list[tuple[Size, Size]]) -> tuple[tuple[Size, Size], ...]:
    levels: list[tuple[Size, Size]] = []
    for length, stride in reversed([axis for axis in axes if axis[0] != 1]):
        if levels and stride == levels[-1][0] * levels[-1][1]:
            levels[-1] = length * levels[-1][0], levels[-1][1]
        else:
            levels.append((length, stride))
    return tuple(levels) or ((1, 0),)


def _loop_steps(scan: Node, parts: list[Node], target: Target) -> list[Step]:
    """A copy of each state's first value, and the loop, which updates the copies in place."""
    op, program = scan.op, body_of(scan, parts)
    body = build_schedule(program, target, is_body=True)
    states = {state: ir.Final(state.op.slot)(scan) for state, _ in program.updates}
    steps = [
        Step(copy_nest(state.size, state.dtype), (scan.inputs[state.op.state],), (state,))
        for state in states.values()
        if state.size != 0
    ]
    used = {buffer for step in body.steps for buffer in step.reads}
    operands = [pair for pair in zip(body.inputs, scan.inputs, strict=True)][len(op.updates) :]
    sliced = {inner: outer for inner, outer in operands[: op.sliced] if inner in used}
    weights = {inner: outer for inner, outer in operands[op.sliced :] if inner in used}
    body, panels, filling = with_panels(body, {} if op.length == 1 else weights, target)
    fixed, steps = weights | panels | states, steps + filling
    reads = (*sliced.values(), *fixed.values())
    stacks = [part for part in parts if isinstance(part.op, ir.Stacked)]
    sliced |= {buffer: stack for (buffer, _), stack in zip(body.outputs, stacks, strict=True)}
    stop = ir.Final(0)(scan) if op.can_stop else None
    samples = sample_symbol(program)
    repeat = Repeat(op.length, op.is_reversed, body, fixed, sliced, stop, samples)
    if op.can_stop:
        steps, reads = steps + _clearing(stacks), (*reads, *stacks)
    return [*steps, Step(repeat, reads, (*states.values(), *stacks))]


def _clearing(buffers: list[Node]) -> list[Step]:
    return [Step(zeros_nest(x.size, x.dtype), (), (x,)) for x in buffers if x.size != 0]
