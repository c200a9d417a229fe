"""Delays, and the lowering of a cycle of them to one loop.

Only what is on the cycle goes into the loop. Whatever feeds it, such as the projection of a
cell's input, has been computed for all steps at once.
"""

from collections.abc import Sequence

from graphkit import ir
from graphkit.graph.lower.lowering import Lowering
from graphkit.graph.lower.sparse_rows import with_rows_moved
from graphkit.graph.lower.statistics import BodyLoop
from graphkit.graph.lower.tensor import Steps, Tensor, per_step, take_steps
from graphkit.graph.nodes import (
    GraphNode,
    Variable,
    outer_sources,
    undelayed_sources,
    working_dtype,
)
from graphkit.ir import Node, Shape, ShapeError, Size


def delayed(lowering: Lowering, delay: GraphNode, x: Tensor, initial: Tensor) -> Tensor:
    """`x` shifted by the delay's steps, with the initial state where there is no such step."""
    (batch, padded), offset, lengths = x.dynamic_shape, delay.delay, x.whole_steps.column
    if delay.attributes["offset"] < 1:
        raise ShapeError("needs a time_step of at least 1.")
    try:
        shape = ir.broadcast_shapes(x.shape, initial.shape)
    except ShapeError:
        raise ShapeError("needs an initial state that broadcasts against a step.") from None
    steps = ir.broadcast(x.with_rank(len(shape)).node, (batch, padded, *shape))
    beyond = _beyond(lowering, delay, initial, (batch, abs(offset), *shape))
    is_plain = initial.node.size == 1 and delay not in lowering.resumed
    fill = ir.reshape(initial.node, ()) if is_plain else None

    def at(position: Node) -> Node:
        """Positions count through the steps beyond and the sequence's own, in their order."""
        if not (isinstance(steps.op, ir.Sparse) and fill is not None):
            # Joining the two would copy every step, even to read only the last.
            first, second = (beyond, steps) if offset > 0 else (steps, beyond)
            later = position - ir.size_value(first.shape[1], ir.INT64)
            early = take_steps(first, ir.select(later < 0, position, 0))
            late = take_steps(second, ir.maximum(later, 0))
            return ir.select(per_step(later < 0, early), early, late)
        # Sparse rows stay so: the initial state is a number that is added to a row of zeros.
        position = position - max(offset, 0)
        is_own = (position >= 0) & (position < lengths)
        rows = take_steps(steps, ir.select(is_own, position, 0))
        is_own = per_step(is_own, rows)
        return rows.op.kept_if(rows, is_own) + ir.select(is_own, 0, fill)

    position = ir.minimum(x.positions, lengths - 1)
    if offset > 0:
        lowering.carried[delay] = at(lengths + ir.Iota(offset, ir.INT64)())
        return x.holding(at(position))
    position = position - offset
    past_the_end = position - lengths + ir.size_value(padded, ir.INT64)
    return x.holding(at(ir.select(position < lengths, position, past_the_end)))


def _beyond(lowering: Lowering, delay: GraphNode, initial: Tensor, shape: Shape) -> Node:
    """The steps before each sequence's start, or after its end, as (batch, steps, ...)."""
    node = initial.with_rank(len(shape) - 2).node
    if initial.is_sequence:  # its last steps lead up to the start, or its first follow the end
        lengths, wanted = initial.whole_steps.column, ir.Iota(shape[1], ir.INT64)()
        wanted = wanted + lengths - delay.delay if delay.delay > 0 else wanted
        node = take_steps(node, ir.minimum(ir.maximum(wanted, 0), lengths - 1))
    elif initial.axes:
        node = ir.expand_dims(ir.assume_shape(node, (shape[0], *node.shape[1:])), 1)
    return lowering.resume(delay, ir.broadcast(node, shape))


def lower_cycle(lowering: Lowering, cycle: Sequence[Variable]) -> None:
    """Record the tensors of variables that depend on each other."""
    delays = [x.producer for x in cycle if x.producer is not None and x.producer.delay]
    outer, members = lowering.tensors, set(cycle)
    outside = {x: outer[x] for item in cycle for x in outer_sources(item) if x not in members}
    with delays[0].explaining_errors():
        whole = _sequence_to_follow(delays, outside)
    (batch, padded), axis = whole.dynamic_shape, whole.whole_steps
    loop = BodyLoop(lowering, padded, is_reversed=delays[0].delay < 0)
    now = turn_of(loop)
    in_loop = (whole.axes[0], Steps(axis.name, axis.lengths, current=now))

    inner = dict(outside)
    for variable, tensor in outside.items():
        if tensor.axes == whole.axes:
            inner[variable] = Tensor(_current_step(loop, tensor.node), in_loop)
    states = {}
    for delay in delays:
        (output,), count = delay.outputs, abs(delay.delay)
        shape = (batch, count, *_static_shape(lowering, output))
        initial = _in_dtype_of(outer[delay.inputs[1]], output)
        with delay.explaining_errors():
            states[delay] = state = loop.state(_beyond(lowering, delay, initial, shape))
        inner[output] = Tensor(ir.narrow(state, 1, 0 if delay.delay > 0 else count - 1, 1), in_loop)

    with lowering.scope(inner, now):
        for variable in ir.postorder(cycle, lambda x: () if x in inner else undelayed_sources(x)):
            lowering.lower_one(variable)

    for delay, state in states.items():
        newest = (
            _in_dtype_of(inner[delay.inputs[0]], delay.outputs[0]).with_rank(state.rank - 2).node
        )
        parts = [ir.narrow(state, 1, int(delay.delay > 0), abs(delay.delay) - 1)]
        parts.insert(delay.delay > 0, _fitted(newest, ir.with_axis(state.shape, 1, 1)))
        advance(loop, axis, state, ir.concatenate(parts, 1))

    computed = {x: tensor for x, tensor in inner.items() if x not in outside}
    stepping = [x for x, tensor in computed.items() if tensor.axes == whole.axes]
    stacks, _ = loop.finish([ir.reshape(inner[x].node, (batch, *inner[x].shape)) for x in stepping])
    for variable, stack in zip(stepping, stacks, strict=True):
        computed[variable] = whole.holding(ir.move_axis(stack, 0, 1))
    outer.update(computed)
    for delay in delays:  # for what the next minibatch may continue from
        initial = _in_dtype_of(outer[delay.inputs[1]], delay.outputs[0])
        delayed(lowering, delay, _in_dtype_of(outer[delay.inputs[0]], delay.outputs[0]), initial)


def turn_of(loop: ir.Loop) -> Node:
    """The int64 number of the step that a loop is at."""
    return loop.slice(ir.Iota(loop.length, ir.INT64)())


def advance(loop: ir.Loop, steps: Steps, state: Node, value: Node) -> None:
    """Update a state. On padding it stands still, so that the turn repeats the sequence's last."""
    is_moving = turn_of(loop) < (steps.lengths if loop.is_reversed else steps.lengths - 1)
    loop.update(state, ir.select(per_step(is_moving, state), value, state))


def _sequence_to_follow(delays: list[GraphNode], outside: dict[Variable, Tensor]) -> Tensor:
    if len({delay.delay > 0 for delay in delays}) > 1:
        raise ShapeError("is in a loop that looks both back and ahead.\nA loop steps one way only.")
    axes = {delay.outputs[0].dynamic_axes for delay in delays}
    found = [x for x in outside.values() if x.is_sequence and {x.axes} == axes]
    if not found or any(delay.inputs[1] not in outside for delay in delays):
        raise ShapeError(
            "is in a loop that does not follow one sequence.\nFeed the loop with a sequence, and "
            "compute its initial states outside it."
        )
    return found[0]


def _current_step(loop: ir.Loop, node: Node) -> Node:
    if isinstance(node.op, ir.Broadcast):  # what `broadcast_as` made need not be built
        (x,) = node.inputs
        if x.rank < node.rank - 1 or x.shape[1 - node.rank] == 1:
            return ir.broadcast(x, ir.with_axis(node.shape, 1, 1))

    def sliced(steps: Node) -> Node:
        return ir.expand_dims(loop.slice(ir.move_axis(steps, 1, 0)), 1)

    return with_rows_moved(node, sliced) if node.rank > 2 else sliced(node)


def _static_shape(lowering: Lowering, state: Variable) -> Shape:
    """A free length of a state is that of the operand from outside which it was inferred from."""
    known: dict[Size, Size] = {
        declared: actual
        for variable, tensor in lowering.tensors.items()
        for declared, actual in zip(
            variable.resolved().known.shape or (), tensor.shape, strict=False
        )
        if not isinstance(declared, int)
    }
    return tuple(known.get(length, length) for length in state.known_now().shape or ())


def _in_dtype_of(x: Tensor, variable: Variable) -> Tensor:
    return x.holding(ir.cast(x.node, working_dtype(variable.known.dtype or ir.FLOAT32)))


def _fitted(x: Node, shape: Shape) -> Node:
    restated = tuple(1 if old == 1 else new for old, new in zip(x.shape, shape, strict=True))
    return ir.broadcast(ir.assume_shape(x, restated), shape)
