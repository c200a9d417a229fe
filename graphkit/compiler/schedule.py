"""The compiler's entry point: a program as steps over buffers, in the order they run."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphkit import ir
from graphkit.compiler.access import locate
from graphkit.compiler.fusion import fuse
from graphkit.compiler.lowering import lower
from graphkit.compiler.nest import Nest
from graphkit.compiler.simplify import simplify
from graphkit.compiler.storage import choose_stored
from graphkit.ir import Node, Program, Shape, Size
from graphkit.ir.sizes import coefficient, evaluate


class Matrices(NamedTuple):
    """Where the elements of a stack of matrices are in a buffer."""

    offset: Size
    stack_stride: Size
    row_stride: Size
    column_stride: Size


class Product(NamedTuple):
    """`stack` products of (rows, depth) and (depth, columns) matrices, stored contiguously."""

    stack: Size
    rows: Size
    depth: Size
    columns: Size
    left: Matrices
    right: Matrices


class Step(NamedTuple):
    """One piece of work. A buffer is named by the node whose value it holds."""

    work: Nest | Product | ir.TopIndices | ir.HostCall
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]


class Schedule(NamedTuple):
    """Steps that leave each output in a buffer of its own. Those that overwrite inputs are last."""

    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    #: Each output's buffer and shape.
    outputs: tuple[tuple[Node, Shape], ...]


def build_schedule(program: Program) -> Schedule:
    """Run every pass of the compiler."""
    shapes = [output.shape for output in program.outputs]
    program = _separate_outputs(simplify(program))
    order = ir.toposort(program.roots)
    stored = choose_stored(program, order)
    steps = []
    for sinks in fuse(program, order, stored):
        nest, reads, writes = lower(sinks, stored)
        steps.append(Step(nest, tuple(reads), tuple(writes)))
    steps += [step for node in order if (step := _opaque_step(node, stored))]
    outputs = tuple(zip(program.outputs, shapes, strict=True))
    return Schedule(program.inputs, _in_running_order(steps, program), outputs)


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


def _opaque_step(node: Node, stored: set[Node]) -> Step | None:
    if isinstance(node.op, ir.MatMul):
        (left, in_left), (right, in_right) = [_matrices(x, stored) for x in node.inputs]
        stack, (rows, depth) = ir.product(node.shape[:-2]), node.inputs[0].shape[-2:]
        product = Product(stack, rows, depth, node.shape[-1], in_left, in_right)
        return Step(product, (left, right), (node,))
    if isinstance(node.op, ir.TopIndices):
        return Step(node.op, node.inputs, (node,))
    if isinstance(node.op, ir.HostCall):
        return Step(node.op, node.inputs, (node, *ir.results_of(node)))
    return None


def _matrices(node: Node, stored: set[Node]) -> tuple[Node, Matrices]:
    axes = ("stack", "row", "column")
    buffer, offset = locate(node, tuple(map(ir.symbol, axes[-node.rank :])), stored)
    start = evaluate(offset, dict.fromkeys(axes, 0))
    return buffer, Matrices(start, *[coefficient(offset, axis) for axis in axes])


def _in_running_order(steps: list[Step], program: Program) -> tuple[Step, ...]:
    """Run each step as late as it can, which keeps buffers short-lived and in the cache."""
    inputs = set(program.inputs)
    writers: dict[Node, list[int]] = defaultdict(list)
    updating = []
    for number, step in enumerate(steps):
        if not inputs.isdisjoint(step.writes):
            updating.append(number)
        for buffer in set(step.writes) - inputs:
            writers[buffer].append(number)

    def needs(number: int) -> list[int]:
        return [writer for buffer in steps[number].reads for writer in writers[buffer]]

    roots = [writer for output in program.outputs for writer in writers[output]]
    order = ir.postorder([*roots, *updating], needs)
    last = set(updating)
    return tuple(steps[number] for number in sorted(order, key=lambda number: number in last))
