"""Internal: finding the states of a loop that must be integers to stay exact.

A number in a formula is a float, and so is a state that starts as `0`. float32 stops counting at
2**24. So a state that starts as an integer, and meets only integers, becomes int64 if it could
get that far.
"""

import numpy as np

from graphkit import ir
from graphkit.graph.bodies import Body, argument
from graphkit.graph.data import exact_up_to
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import Constant, Variable, sources_of


def keep_counters_exact(body: Body, count: int, steps: int) -> None:
    """Make such states int64, among the first `count` arguments. `steps` is negative if free.

    The body must be closed.
    """
    updates = dict(zip(body.arguments[:count], body.results, strict=False))
    starts = {x: start for x in updates if (start := sources_of(x)[0].integers) is not None}
    starts = {x: start for x, start in starts.items() if start.dtype != ir.BOOL}
    parts = {x: ir.postorder([updates[x]], lambda y: _operands(y, body)) for x in starts}
    leaves = {x: [y for y in parts[x] if not _operands(y, body)] for x in starts}
    while floats := [x for x in starts if not all(_is_whole(y) or y in starts for y in leaves[x])]:
        for state in floats:
            del starts[state]

    def could_round(state: Variable) -> bool:
        made_by = {
            x.producer.op_name for x in parts[state] if x.producer and x not in leaves[state]
        }
        numbers = [x.integers for x in leaves[state] if x.integers is not None]
        others = [x for x in leaves[state] if x.integers is None and x not in starts]
        if others or (made_by >= {"ElementTimes", "Remainder"}):  # ids, or a random generator
            return True
        each_step = sum(float(np.abs(x).max(initial=0)) for x in numbers)
        each_step *= max(steps, 1) if set(leaves[state]) & starts.keys() - {state} else 1
        reach = float(np.abs(starts[state]).max(initial=0)) + each_step * max(steps, 0)
        return state.dtype is not None and reach > exact_up_to(np.dtype(state.dtype))

    def feeding(state: Variable) -> list[Variable]:
        return [x for x in leaves[state] if x in starts]

    if counters := ir.postorder(filter(could_round, starts), feeding):
        body.substitute({x: argument(Constant(starts[x], dtype=ir.INT64)) for x in counters})


def _operands(variable: Variable, body: Body) -> list[Variable]:
    """What a float of the body is computed from, if that is by arithmetic that integers have."""
    node = variable.producer
    if variable in body.bound or not body.has_made(variable) or _is_whole(variable):
        return []
    return list(node.carries(variable) if isinstance(node, OperationNode) else sources_of(variable))


def _is_whole(variable: Variable) -> bool:
    return variable.integers is not None or not ir.is_float(np.dtype(variable.dtype))
