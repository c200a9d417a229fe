"""Keeping filters in memory in the order that their products read them.

Users see filters as (outputs, channels, *taps). A product wants the outputs innermost, and copying
a large network's filters both ways would take a third of each training step.
"""

from collections.abc import Mapping
from typing import TypeAlias

from graphkit import ir
from graphkit.compiler.channels_last import ChannelsLast
from graphkit.compiler.target import Target
from graphkit.ir import Node, Program

Order: TypeAlias = tuple[int, ...]


def preferred_orders(program: Program, target: Target) -> dict[Node, Order]:
    """For some inputs, their axes from the outermost in memory to the innermost."""
    found = {}
    for node in ir.toposort(program.roots):
        if isinstance(node.op, (ir.Convolution, ir.TransposedConvolution)):
            filters = node.inputs[1]
            while isinstance(filters.op, (ir.Cast, ir.Distinct, ir.Rounded)):
                (filters,) = filters.inputs
            if isinstance(filters.op, ir.Input):
                inner = (*range(2, filters.rank), 1)
                found[filters] = (0, *inner) if ChannelsLast in target.whole else (*inner, 0)
    for old, value in program.updates:
        if old in found:  # the state of its learner lies likewise
            inputs = [x for x in _formula(value) if isinstance(x.op, ir.Input)]
            found |= {x: found[old] for x in inputs if x.shape == old.shape}
    return found


def with_orders(program: Program, orders: Mapping[Node, Order]) -> Program:
    """The program for inputs that lie in these orders."""
    stored = {
        x: ir.Input(x.op.slot, tuple(x.shape[axis] for axis in order), x.dtype)()
        for x, order in orders.items()
    }
    new = {x: ir.transpose(stored[x], map(orders[x].index, range(x.rank))) for x in stored}
    for node in ir.toposort(program.roots):
        if node not in new:
            new[node] = node.op(*[new[operand] for operand in node.inputs])
    updates = [
        (stored[x], _transposed(new[value], orders[x])) if x in stored else (x, new[value])
        for x, value in program.updates
    ]
    inputs = [stored.get(x, x) for x in program.inputs]
    return Program(tuple(inputs), tuple(new[x] for x in program.outputs), tuple(updates))


def _formula(value: Node) -> list[Node]:
    """The elementwise nodes that `value` is made of, and their operands."""
    return ir.postorder([value], lambda x: x.inputs if _is_elementwise(x, value) else ())


def _is_elementwise(node: Node, value: Node) -> bool:
    return isinstance(node.op, (ir.Elementwise, ir.Cast)) and node.shape == value.shape


def _transposed(value: Node, order: Order) -> Node:
    """The operands are transposed, and not the result, so that an update stays in place."""
    new: dict[Node, Node] = {}
    for node in _formula(value):
        if _is_elementwise(node, value):
            new[node] = node.op(*[new[operand] for operand in node.inputs])
        elif node.rank:
            whole = ir.reshape(node, (1,) * (value.rank - node.rank) + node.shape)
            new[node] = ir.transpose(whole, order)
        else:
            new[node] = node
    return new[value]
