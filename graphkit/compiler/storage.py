"""Which values live in memory. Every other value is computed inside the loops that use it."""

from collections import defaultdict

from graphkit import ir
from graphkit.compiler.access import (
    COLLECTING,
    OPAQUE,
    PRODUCTS,
    inlined,
    is_aligned,
    is_cheap,
    is_repacked,
    is_strided_view,
    merges_axes,
)
from graphkit.compiler.target import Target
from graphkit.ir import Node, Program

#: A route is a number that stands for the views between a loop and a value that it reads.
_DIRECT, _REPEATED = 0, 1


def choose_stored(program: Program, order: list[Node], target: Target) -> set[Node]:
    """The nodes of `order`, the program's nodes from the inputs up, that get a buffer."""
    stored = {*program.inputs, *program.outputs}
    for node in order:
        stored.update(_needed_in_memory(node))
    _store_what_is_reread(program, order, stored, target.reread_budget)
    _cut_long_expressions(order, stored, target.max_expression)
    _store_unsafe_updates(program, stored)
    return stored


def _needed_in_memory(node: Node) -> list[Node]:
    op = node.op
    if isinstance(op, PRODUCTS):
        return [node, *map(_under_views, node.inputs)]
    if isinstance(op, OPAQUE):
        return [node, *node.inputs]
    if isinstance(op, COLLECTING):
        return [node]
    if isinstance(op, ir.Gather):
        return [_under_views(node.inputs[0])]
    if isinstance(op, ir.Elementwise):
        return [x for x in node.inputs if is_repacked(x, node)]
    return list(node.inputs) if merges_axes(node) else []


def _under_views(node: Node) -> Node:
    while is_strided_view(node):
        (node,) = node.inputs
    return node


def _store_what_is_reread(
    program: Program, order: list[Node], stored: set[Node], budget: int
) -> None:
    """Store costly values that are broadcast, or read through several views as in a stencil."""
    routes: dict[Node, set[int]] = defaultdict(set)
    numbers: dict[tuple[ir.Op, int], int] = {}

    def through(view: ir.Op, route: int) -> int:
        return route if route == _REPEATED else numbers.setdefault((view, route), len(numbers) + 2)

    for root in program.roots:
        routes[root].add(_DIRECT)
    for node in reversed(order):
        arriving = routes.pop(node, set())
        is_reread = len(arriving) > 1 or _REPEATED in arriving
        if is_reread and _computes(node) and not is_cheap(node, stored, budget):
            stored.add(node)
        if node in stored or node.size == 1:
            arriving = {_DIRECT}
        for position, operand in enumerate(node.inputs):
            if is_aligned(node, position):
                routes[operand] |= arriving
            elif isinstance(node.op, ir.View) and not _repeats(node.op):
                routes[operand] |= {through(node.op, route) for route in arriving}
            else:
                routes[operand].add(_REPEATED)


def _repeats(view: ir.View) -> bool:
    overlaps = isinstance(view, ir.Windows) and view.taps > view.stride and view.count != 1
    return overlaps or isinstance(view, ir.Broadcast)


def _computes(node: Node) -> bool:
    return node.size != 1 and bool(node.inputs) and not is_strided_view(node)


def _cut_long_expressions(order: list[Node], stored: set[Node], limit: int) -> None:
    at_most: dict[Node, int] = {}
    for node in order:
        # Summing counts shared operands twice, so count exactly before acting on it.
        count = 1 + sum([1 if x in stored else at_most[x] for x in node.inputs])
        if count > limit:
            count = len(inlined(node, stored, limit))
        if count > limit:
            stored.update([x for x in node.inputs if at_most[x] > limit // 8] or [node])
            count = len(inlined(node, stored, limit))
        at_most[node] = count


def _store_unsafe_updates(program: Program, stored: set[Node]) -> None:
    """Compute ahead the new values that cannot be computed while inputs are being overwritten."""
    targets = {target for target, _ in program.updates}

    def reads_target(node: Node) -> bool:
        return not targets.isdisjoint([node] if node in stored else inlined(node, stored))

    def is_unsafe(node: Node) -> bool:
        can_fail = isinstance(node.op, ir.ToIndex)
        operands = enumerate(node.inputs)
        return can_fail or any(not is_aligned(node, k) and reads_target(x) for k, x in operands)

    for _, value in program.updates:
        if value not in stored and any(
            is_unsafe(x) for x in inlined(value, stored) if x not in stored
        ):
            stored.add(value)
