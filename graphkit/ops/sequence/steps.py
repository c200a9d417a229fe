"""Operations along the sequence axis, on batches of sequences of different lengths.

An operation that would leave a sequence without steps raises ValueError.
"""

import operator
from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.function import Function
from graphkit.graph.lower import (
    AsItIs,
    Context,
    Role,
    Steps,
    Tensor,
    delayed,
    settle_by_broadcasting,
    take_steps,
)
from graphkit.graph.nodes import BATCH_AXIS, DEFAULT_DTYPE, Takes, Variable
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.ops import composites
from graphkit.ops.math import reductions
from graphkit.ops.tensor.shapes import on_axes_of

__all__ = [
    "broadcast_as",
    "delay",
    "first",
    "future_value",
    "gather",
    "input",
    "input_variable",
    "is_first",
    "is_last",
    "last",
    "past_value",
    "reduce_max",
    "reduce_sum",
    "scatter",
    "slice",
    "softmax",
    "unpack",
    "where",
]

_DEFAULT_AXIS = Axis.default_dynamic_axis()
_MOST_REPEATS = 2**23


def input_variable(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    sequence_axis: Axis = _DEFAULT_AXIS,
    name: str = "",
) -> Variable:
    """An input that is fed a list of sequences. `shape` is that of one step.

    Inputs on one `sequence_axis` must have equal lengths.

    >>> x = C.sequence.input_variable(1)
    >>> C.sequence.reduce_sum(x).eval({x: [[[1], [2], [3]], [[10]]]})  # three steps, and one
    array([[ 6.],
           [10.]], dtype=float32)
    """
    return Variable(shape, dtype, needs_gradient, is_sparse, (BATCH_AXIS, sequence_axis), name)


input = input_variable


# ---- Delays


@operation(
    "PastValue/past_value",
    settle=settle_by_broadcasting,
    role=Role.LOOKS_BACK,
    takes=Takes.ANYTHING,
)
def _past_value(x: Tensor, initial_state: Tensor, offset: int, *, context: Context) -> Tensor:
    return delayed(context.lowering, context.node, x, initial_state)


@operation(
    "FutureValue/future_value",
    settle=settle_by_broadcasting,
    role=Role.LOOKS_AHEAD,
    takes=Takes.ANYTHING,
)
def _future_value(x: Tensor, initial_state: Tensor, offset: int, *, context: Context) -> Tensor:
    return delayed(context.lowering, context.node, x, initial_state)


def _positive(time_step: int) -> int:
    if operator.index(time_step) < 1:
        raise ValueError(f"time_step must be at least 1, not {time_step}.")
    return operator.index(time_step)


def past_value(x: Any, initial_state: Any = None, time_step: int = 1, name: str = "") -> Function:
    """The value `time_step` steps earlier, and before the start `initial_state`, by default 0.

    If `initial_state` is itself a sequence, its last steps are used. `x` may depend on the result.

    >>> x = C.sequence.input_variable(())
    >>> C.sequence.past_value(x, initial_state=-1).eval([[1, 2, 3]])
    [array([-1.,  1.,  2.], dtype=float32)]
    """
    return _past_value(x, 0 if initial_state is None else initial_state, _positive(time_step), name)


def future_value(x: Any, initial_state: Any = None, time_step: int = 1, name: str = "") -> Function:
    """The value `time_step` steps later, and after the end `initial_state`, by default 0."""
    return _future_value(
        x, 0 if initial_state is None else initial_state, _positive(time_step), name
    )


@operation("NoOp/undelayed", takes=Takes.ANYTHING)
def _undelayed(x: Node) -> Node:
    return x


def delay(x: Any, initial_state: Any = None, time_step: int = 1, name: str = "") -> Function:
    """`past_value` for a positive `time_step`, `future_value` for a negative one, or else `x`."""
    if time_step == 0:
        return _undelayed(x, name)
    return (past_value if time_step > 0 else future_value)(x, initial_state, abs(time_step), name)


# ---- Single steps and ranges


@operation("Sequence::IsFirst/is_first", takes=Takes.ANYTHING)
def is_first(seq: Tensor, *, context: Context) -> Tensor:
    """1 at the first step and 0 at the others. A sequence that is continued has no first step."""
    column, dtype = seq.steps.column, seq.node.dtype
    context.lowering.carried[context.node] = ir.full(column.shape, 0, dtype)
    starts = context.lowering.resume(context.node, ir.full(column.shape, 1, dtype))
    return seq.holding(ir.select(ir.equal(ir.minimum(seq.positions, column - 1), 0), starts, 0))


@operation("Sequence::IsLast/is_last", takes=Takes.ANYTHING)
def is_last(seq: Tensor) -> Tensor:
    """1 at the last step and 0 at the others."""
    return seq.holding(seq.positions >= seq.steps.column - 1)


def _one_step(seq: Tensor, position: Node) -> Tensor:
    column = ir.broadcast(position, seq.whole_steps.column.shape)
    return Tensor(take_steps(seq.node, ir.reshape(column, column.shape[:1])), seq.axes[:1])


@operation("Sequence::Slice/first", takes=Takes.ANYTHING)
def first(seq: Tensor) -> Tensor:
    """The first step of each sequence."""
    return _one_step(seq, ir.literal(0, INT64))


@operation("Sequence::Slice/last", takes=Takes.ANYTHING)
def last(seq: Tensor) -> Tensor:
    """The last step of each sequence."""
    return _one_step(seq, seq.whole_steps.column - 1)


@operation("Sequence::Slice/slice", takes=Takes.ANYTHING)
def slice(seq: Tensor, begin_index: int, end_index: int, *, context: Context) -> Tensor:
    """The steps from `begin_index` up to `end_index`. Negative ones count from the end, as does 0.

    A range of one step has no sequence axis. Ranges that drop as many steps share an axis.
    """
    steps, begin, end = seq.whole_steps, operator.index(begin_index), operator.index(end_index)
    is_fixed = (begin < 0) == (end <= 0)
    if is_fixed and end <= begin:
        raise ShapeError(f"would take no steps from {begin} to {end}.")
    start = (
        ir.maximum(steps.column + begin, 0)
        if begin < 0
        else ir.full(steps.column.shape, begin, INT64)
    )
    lengths = (steps.column + end if end <= 0 else ir.minimum(steps.column, end)) - start
    if (begin, end) == (0, 0):
        return seq
    context.require(lengths > 0, f"leaves a sequence without steps from {begin} to {end}.")
    if is_fixed and end - begin == 1:
        return _one_step(seq, start)
    if is_fixed or begin < 0:
        padded: Size = end - begin if is_fixed else min(-begin, end)
        name, is_tight = f"{steps.name}_fixedSliceOf_{padded}", False
    else:
        padded = seq.node.shape[1] - (begin - end)
        padded = max(padded, 1) if isinstance(padded, int) else padded
        name, is_tight = scaled_name(steps, 1, end - begin), steps.is_tight
    taken = take_steps(seq.node, start + ir.minimum(ir.Iota(padded, INT64)(), lengths - 1))
    return context.sequence(taken, Steps(name, ir.reshape(lengths, lengths.shape[:1]), is_tight))


def scaled_name(axis: Axis, factor: int, offset: int) -> str:
    """Internal: CNTK's name for an axis that is `factor * length + offset` long."""
    base, found, dropped = axis.name.rpartition("_times_1_minus_")
    if found and factor == 1 and dropped.isdecimal():
        return scaled_name(Axis(base), 1, offset - int(dropped))
    if (factor, offset) == (1, 0):
        return axis.name
    return f"{axis.name}_times_{factor}_{'minus' if offset < 0 else 'plus'}_{abs(offset)}"


# ---- Whole sequences


@operation("Sequence::ReduceElements/reduce_sum", takes=Takes.WIDE_NUMBERS)
def reduce_sum(seq: Tensor) -> Tensor:
    """The sum of the steps."""
    return reductions.reduced(ir.reduce_sum, 0, seq, seq.whole_steps)


@operation("Sequence::ReduceElements/reduce_max", takes=Takes.NUMBERS)
def reduce_max(seq: Tensor) -> Tensor:
    """The largest of the steps, element by element."""
    return reductions.reduced(reductions.largest, float("-inf"), seq, seq.whole_steps)


@operation("Sequence::Softmax/softmax")
def softmax(seq: Tensor) -> Tensor:
    """Exponentials that sum to 1 over the steps."""
    return seq.holding(ir.Softmax((1,))(seq.masked(float("-inf")))).repadded()


@operation("Sequence::BroadcastAs/broadcast_as", takes=Takes.ANYTHING)
def broadcast_as(operand: Tensor, broadcast_as_operand: AsItIs, *, context: Context) -> Tensor:
    """`operand` at every step of `broadcast_as_operand`. Of a sequence, its last step is taken."""
    if operand.is_sequence:
        operand = _one_step(operand, operand.whole_steps.column - 1)
    return on_axes_of(operand, broadcast_as_operand, context)


@operation("UnpackSequenceOp/unpack", output_count=2, takes=Takes.ANYTHING)
def _unpack(x: Tensor, padding_value: float, *, context: Context) -> tuple[Tensor, Tensor]:
    return _unpacked(x, padding_value, context)


def _unpacked(x: Tensor, padding_value: float, context: Context) -> tuple[Tensor, Tensor]:
    steps = x.whole_steps
    x = x if steps.is_tight else x.padded_to(context.lowering.longest(steps.lengths))
    is_real = x.positions < steps.column
    return Tensor(x.masked(padding_value), x.axes[:1]), Tensor(is_real, x.axes[:1])


@operation("UnpackSequenceOp/unpack_values", takes=Takes.ANYTHING)
def _unpack_values(x: Tensor, padding_value: float, *, context: Context) -> Tensor:
    return _unpacked(x, padding_value, context)[0]


def unpack(x: Any, padding_value: float, no_mask_output: bool = False, name: str = "") -> Function:
    """The sequences, padded, with the steps as a free first axis; and a mask that is 1 on them."""
    unpacked = (_unpack_values if no_mask_output else _unpack)(x, padding_value, name)
    if name and not no_mask_output:
        unpacked.outputs[1].given_name = f"{name}_UnpackSequenceMask"
    return unpacked


@operation("ToSequenceOp/to_sequence", takes=Takes.ANYTHING)
def _to_sequence(x: Tensor, *given: AsItIs, axis_name: str, context: Context) -> Tensor:
    _require_unpacked(x)
    (batch, padded), name = x.node.shape[:2], f"{axis_name}{context.node.inputs[0].resolved().uid}"
    if padded == 0 and batch != 0:
        raise ShapeError("needs at least one step, but its operand's first axis is empty.")
    most = ir.broadcast(ir.size_value(padded, INT64), (batch,))
    if not given:
        return context.sequence(x.node, Steps(name, most))
    if given[0].axes != x.axes or ir.product(given[0].shape) != 1:
        raise ShapeError("needs one length for each sample.")
    wanted = ir.assume_shape(given[0].reshaped(()).node, (batch,))
    wanted = wanted if ir.is_float(wanted.dtype) else ir.cast(wanted, INT64)
    is_valid = (wanted >= 1) & (wanted <= ir.cast(most, wanted.dtype))
    context.require(is_valid, "needs lengths from 1 to that of its operand's first axis.")
    steps = Steps(
        f"{name}_{context.node.inputs[1].resolved().uid}",
        ir.cast(ir.select(is_valid, wanted, 1), INT64),
        False,
    )
    return context.sequence(Tensor(x.node, (BATCH_AXIS, steps)).repadded().node, steps)


def to_sequence(
    x: Any,
    sequence_lengths: Any = None,
    sequence_axis_name_prefix: str = "toSequence_",
    name: str = "",
) -> Function:
    """`x` with its first static axis as a new sequence axis, cut to `sequence_lengths`."""
    operands = [x] if sequence_lengths is None else [x, sequence_lengths]
    return _to_sequence(*operands, axis_name=sequence_axis_name_prefix, name=name)


@operation("ToSequenceLikeOp/to_sequence_like", takes=Takes.ANYTHING)
def to_sequence_like(x: Tensor, dynamic_axes_like: AsItIs, *, context: Context) -> Tensor:
    """`x` with its first static axis as the sequence axis of `dynamic_axes_like`."""
    _require_unpacked(x)
    like, available = dynamic_axes_like, ir.size_value(x.node.shape[1], INT64)
    lengths = like.whole_steps.column
    context.require(lengths <= available, "needs a first axis as long as the longest sequence.")
    node = ir.assume_shape(x.node, (like.node.shape[0], *x.shape))
    return like.holding(take_steps(node, ir.minimum(like.positions, lengths - 1)))


def _require_unpacked(x: Tensor) -> None:
    if x.axes != (BATCH_AXIS,) or not x.rank:
        raise ShapeError("needs an operand with a batch axis, a static axis and no sequence axis.")


# ---- Choosing steps


def running(combine: str, values: Node) -> Node:
    """Internal: the running "add" or "maximum" along each row of a matrix, starting from 0."""
    loop = ir.Loop(values.shape[1])
    so_far = loop.state(ir.full(values.shape[:1], 0, values.dtype))
    following = ir.elementwise(combine, so_far, loop.slice(ir.transpose_matrix(values)))
    loop.update(so_far, following)
    return ir.transpose_matrix(loop.finish([following])[0][0])


def repeated_positions(ends: Node, count: Size) -> Node:
    """Internal: `count` positions for each row, where `ends` counts the repeats up to each one.

    After the last repeat comes the length of the row.
    """
    # A result comes from the first position whose repeats have not ended before it.
    scatter = ir.ScatterAdd(ir.Gather(1, 1), (ends.shape[0], count + 1))
    return running("add", ir.narrow(scatter(ends, ir.full(ends.shape, 1, INT64)), 1, 0, count))


def at_most_measured(counts: Node, longest: Size) -> Node:
    """Internal: counts are computed again after their size is fixed, and may round another way."""
    return ir.minimum(counts, ir.size_value(longest, INT64))


def last_column(matrix: Node) -> Node:
    """Internal: the last entry of each row."""
    return ir.reshape(ir.narrow(matrix, 1, matrix.shape[1] - 1, 1), matrix.shape[:1])


def _repeats(condition: Tensor, name: str, context: Context) -> Tensor:
    """The int64 positions that `where` gives."""
    if ir.product(condition.shape) != 1:
        raise ShapeError("needs a condition with one number for each step.")
    counts = composites.stop_gradient(ir.cast(condition.reshaped(()).masked(0), ir.FLOAT64))
    totals = running("maximum", running("add", counts))
    is_valid = totals < _MOST_REPEATS
    context.require(is_valid, f"needs a condition without NaN whose sum is below {_MOST_REPEATS}.")
    # Ten times float32's 1.1 is a little over 11, and must not be rounded up to 12.
    ends = -ir.floor(-totals * (1 - 1 / _MOST_REPEATS))
    ends = ir.cast(ir.select(is_valid, ends, 0), INT64)
    lengths = last_column(ends)
    context.require(lengths > 0, "leaves a sequence without steps: its condition is never true.")
    count = context.lowering.longest(lengths)
    ends = at_most_measured(ends, count)
    steps = Steps(name, ir.maximum(last_column(ends), 1))
    found = ir.minimum(repeated_positions(ends, count), condition.whole_steps.column - 1)
    return context.sequence(Tensor(found, (BATCH_AXIS, steps)).repadded().node, steps)


def _where_axis(context: Context, position: int, source: Tensor, typeinfo: Any = None) -> str:
    if typeinfo is not None:
        return scaled_name(source.whole_steps, *typeinfo)
    return f"whereNodeDynamicAxis_conditionVar_{context.node.inputs[position].resolved().uid}"


@operation("Where/where", takes=Takes.WIDE_NUMBERS)
def where(condition: Tensor, *, context: Context) -> Tensor:
    """Each step's position, as often as `condition` says there. Fractions add up."""
    return _repeats(condition, _where_axis(context, 0, condition), context)


@operation("Sequence::Gather/gather", takes=Takes.ANYTHING)
def gather(
    seq: Tensor, condition: AsItIs, new_sequence_axis_typeinfo: Any = None, *, context: Context
) -> Tensor:
    """The steps at `where(condition)`.

    `new_sequence_axis_typeinfo=(a, b)` says that `a * length + b` remain, so that the result shares
    its axis with others of that length.
    """
    name = _where_axis(context, 1, condition, new_sequence_axis_typeinfo)
    positions = _repeats(condition, name, context)
    seq = context.lowering.matching(seq, condition, context.origin)
    return positions.holding(take_steps(seq.node, positions.node))


@operation("Sequence::Scatter/scatter", takes=Takes.NUMBERS)
def scatter(
    seq: Tensor, condition: AsItIs, new_sequence_axis_typeinfo: Any = None, *, context: Context
) -> Tensor:
    """The reverse of `gather`: zeros on the axis of `condition`, plus `seq` where it is true."""
    positions = _repeats(condition, _where_axis(context, 1, condition), context)
    if not seq.is_sequence:
        seq = on_axes_of(seq, positions, context)
    seq = context.lowering.matching(seq, positions, context.origin)
    shape = (*condition.dynamic_shape, *seq.shape)
    placed = condition.holding(ir.ScatterAdd(ir.Gather(1, 1), shape)(positions.node, seq.masked(0)))
    if new_sequence_axis_typeinfo is None:
        return placed.repadded()
    name, steps = scaled_name(seq.steps, *new_sequence_axis_typeinfo), condition.whole_steps
    return context.sequence(placed.repadded().node, Steps(name, steps.lengths, steps.is_tight))


@operation("Sequence::Until/until", takes=Takes.ANYTHING)
def until(seq: Tensor, is_done: AsItIs, *, context: Context) -> Tensor:
    """Internal: the steps up to and including the first at which `is_done` is not 0."""
    if seq.axes != is_done.axes or ir.product(is_done.shape) != 1:
        raise ShapeError("needs a condition with one number for each step.")
    last, done = seq.whole_steps.column - 1, ir.not_equal(is_done.reshaped(()).node, 0)
    end = ir.minimum(ir.reduce("minimum", ir.select(done, seq.positions, last), [1]), last)
    name = f"until_{context.node.inputs[1].resolved().uid}"
    steps = Steps(name, ir.reshape(end + 1, end.shape[:1]), is_tight=False)
    return context.sequence(Tensor(seq.node, (BATCH_AXIS, steps)).repadded().node, steps)
