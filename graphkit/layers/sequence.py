"""Layers that work along the sequence axis."""

from numbers import Real
from typing import Any

from graphkit import ir, ops
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function, traced_function
from graphkit.graph.nodes import flatten_outputs, sources_of
from graphkit.layers.blocks import require_applicable
from graphkit.ops import BlockFunction, sequence
from graphkit.ops.sequence.steps import until

__all__ = ["Delay", "Fold", "PastValueWindow", "Recurrence", "RecurrenceFrom", "UnfoldFrom"]

_ZERO: Any = default_override_or(0)
_FORWARDS: Any = default_override_or(False)


def _as_state(initial: Any) -> Any:
    """As in CNTK, a number has shape (1,) here, so a layer's scalar steps gain that axis."""
    return [initial] if isinstance(initial, Real) else initial


def Delay(T: int = 1, initial_state: Any = _ZERO, name: str = "") -> Function:
    """At each step, the value from `T` steps earlier, or for a negative `T` later."""
    initial_state = get_default_override(Delay, initial_state=initial_state)

    @BlockFunction("Delay", name)
    def delay(x: Any) -> Any:
        return sequence.delay(x, _as_state(initial_state), T)

    return delay


def PastValueWindow(
    window_size: int, axis: int, go_backwards: bool = _FORWARDS, name: str = ""
) -> Function:
    """The last steps along a new static `axis`, newest first, and a mask of those that exist.

    With `go_backwards`, it takes the first steps, in order.
    """
    is_backwards = get_default_override(PastValueWindow, go_backwards=go_backwards)
    pick, direction = (sequence.first, -1) if is_backwards else (sequence.last, 1)

    @BlockFunction("PastValueWindow", name)
    def past_value_window(x: Any) -> Any:
        def window(steps: Any) -> Any:
            picked = [pick(sequence.delay(steps, 0, direction * k)) for k in range(window_size)]
            return ops.splice(*picked, axis=axis)

        return window(x), window(sequence.broadcast_as(1, x))

    return past_value_window


def _as_cell(step: Any, inputs: int) -> tuple[Function, int]:
    """A step function as a `Function`, and the number of its states."""
    require_applicable(step, "the step function")
    cell = step if isinstance(step, Function) else Function(step)
    states = len(cell.signature) - inputs
    if states < 1 or len(cell.outputs) < states or (inputs and len(cell.outputs) > states):
        raise TypeError(
            f"a step function takes its states{', then its input,' * inputs} and returns the new "
            f"states. This one has {len(cell.signature)} arguments and {len(cell.outputs)} results."
        )
    return cell, states


def _uses_last_argument(cell: Function) -> bool:
    reached = ir.postorder(cell.outputs, sources_of)
    return cell.signature[-1] in reached


def _closed_loop(cell: Function, initial: Any, x: Any, is_backwards: bool) -> Function:
    """The sequence of each of the cell's states."""
    gaps = [ops.placeholder() for _ in initial]
    direction = -1 if is_backwards else 1
    previous = [
        sequence.delay(gap, _as_state(state), direction)
        for gap, state in zip(gaps, initial, strict=True)
    ]
    states = cell(*previous, x)
    if not _uses_last_argument(cell):  # the loop must still know which sequence to step along
        states = ops.combine([ops.reconcile_dynamic_axes(y, x) for y in states.outputs])
    return states.replace_placeholders(dict(zip(gaps, states.outputs, strict=True)))


def _wanted(states: Function, return_full_state: bool) -> Function:
    return ops.combine(states.outputs if return_full_state else states.outputs[:1])


def _named(function: Function, op_name: str, name: str) -> Function:
    """With a name, the layer is a block, so that its result and its parameters are found by it."""
    if not name:
        return function
    arguments = [ops.placeholder(name=x.name) for x in function.signature]
    return traced_function(function(*arguments), arguments, (op_name, name))


def RecurrenceFrom(
    step_function: Any,
    go_backwards: bool = _FORWARDS,
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """Like `Recurrence`, but the layer takes the initial states first, and then the sequence."""
    is_backwards = get_default_override(RecurrenceFrom, go_backwards=go_backwards)
    cell, _ = _as_cell(step_function, inputs=1)
    *initial, x = arguments = [ops.placeholder(name=argument.name) for argument in cell.signature]
    states = _wanted(_closed_loop(cell, initial, x, is_backwards), return_full_state)
    return _named(traced_function(states, arguments), "RecurrenceFrom", name)


def Recurrence(
    step_function: Any,
    go_backwards: bool = _FORWARDS,
    initial_state: Any = _ZERO,
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """The sequence of states that `step_function(*states, x)` goes through.

    Of several states only the first is returned, unless `return_full_state`. `initial_state` is a
    value for all of them, or a tuple. With `go_backwards`, the result keeps the input's order.

    >>> totals = C.layers.Recurrence(C.plus)(C.sequence.input_variable(1))
    >>> [x.tolist() for x in totals.eval([[[1], [2], [3]], [[10], [20]]])]
    [[[1.0], [3.0], [6.0]], [[10.0], [30.0]]]
    """
    is_backwards = get_default_override(Recurrence, go_backwards=go_backwards)
    initial = get_default_override(Recurrence, initial_state=initial_state)
    cell, count = _as_cell(step_function, inputs=1)
    initial = flatten_outputs(initial if isinstance(initial, tuple) else [initial])
    if len(initial) not in (1, count):
        raise ValueError(
            f"the step function has {count} states, but initial_state has {len(initial)}."
        )

    @Function
    def recurrence(x: Any) -> Any:
        states = _closed_loop(cell, initial * (count // len(initial)), x, is_backwards)
        return _wanted(states, return_full_state)

    return _named(recurrence, "Recurrence", name)


def Fold(
    folder_function: Any,
    go_backwards: bool = _FORWARDS,
    initial_state: Any = _ZERO,
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """Like `Recurrence`, but only the state after the whole sequence.

    >>> summary = C.layers.Fold(C.layers.GRU(16))(C.sequence.input_variable(4))
    >>> summary.shape, len(summary.dynamic_axes)  # only the batch axis is left
    ((16,), 1)
    """
    is_backwards = get_default_override(Fold, go_backwards=go_backwards)
    initial = get_default_override(Fold, initial_state=initial_state)
    recurrence = Recurrence(folder_function, is_backwards, initial, return_full_state)
    pick = sequence.first if is_backwards else sequence.last

    @Function
    def fold(x: Any) -> Any:
        finals = tuple(map(pick, recurrence(x).outputs))
        return finals if len(finals) > 1 else finals[0]

    return _named(fold, "Fold", name)


def UnfoldFrom(
    generator_function: Any, until_predicate: Any = None, length_increase: float = 1, name: str = ""
) -> Any:
    """A layer `(initial_state, dynamic_axes_like)` that feeds a function its own results.

    It makes `length_increase` times as many steps as the second argument has, rounded up, and keeps
    them up to the first for which `until_predicate` holds. The function returns the new state, or
    a pair of an output and the new state.
    """
    generator, count = _as_cell(generator_function, inputs=0)
    if count > 1 or len(generator.outputs) > 2:
        raise TypeError("UnfoldFrom takes a function of one state.")
    if not length_increase > 0:
        raise ValueError(f"length_increase must be positive, not {length_increase}.")

    def unfold_from(initial_state: Any, dynamic_axes_like: Any) -> Function:
        steps, gap = dynamic_axes_like, ops.placeholder()
        if length_increase != 1:
            steps = sequence.where(sequence.broadcast_as(length_increase, steps))
        previous = ops.reconcile_dynamic_axes(sequence.past_value(gap, initial_state), steps)
        results = generator(previous)
        output = results.replace_placeholders({gap: results.outputs[-1]}).outputs[0]
        if until_predicate is None:
            return ops.alias(output, name)
        return until(output, until_predicate(output), name)

    return unfold_from
