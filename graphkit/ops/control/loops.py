"""Loops and branches that run in the compiled program, and are differentiable.

Each callback is called once, to build its graph, and may use any variable from outside. States and
results may be nested tuples, lists and dicts. A state keeps its shape, but gains a batch axis if
its next value has one.
"""

import functools
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.bodies import Body, argument, functions_like
from graphkit.graph.lower import (
    BodyLoop,
    Context,
    Lowering,
    Role,
    Tensor,
    common_size,
    per_step,
    repeated_along,
)
from graphkit.graph.nodes import Takes, as_operands, promoted
from graphkit.graph.operation import operation
from graphkit.graph.structures import leaves, leaves_like, rebuilt
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.ops.control.counters import keep_counters_exact
from graphkit.ops.control.gained_axes import widen_states
from graphkit.ops.control.independence import require_independence

__all__ = ["cond", "scan", "while_loop"]


def _count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} is a number of steps, as a Python integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}.")
    return int(value)


def _as_structure(value: Any) -> Any:
    """Even a list of numbers counts as a tuple here."""
    return tuple(value) if isinstance(value, list) else value


def _close_loop(body: Body, count: int, steps: int, flag: int | None = None) -> None:
    """Give each state the dtype and the dynamic axes that it needs."""
    body.close()
    keep_counters_exact(body, count, steps)
    widen_states(body, count, flag)


def _next_value(value: Tensor, state: Tensor, problem: str) -> Node:
    sizes = [common_size(pair) for pair in zip(value.shape, state.shape, strict=False)]
    if value.rank != state.rank or None in sizes or len(value.axes) > len(state.axes):
        raise ShapeError(f"{problem} from {state.shape} to {value.shape}.")
    given, kept = value.node.dtype, state.node.dtype
    if not ir.is_float(kept) and not np.can_cast(given, kept):
        raise ShapeError(
            f"has a state that changes dtype from {kept} to {given}.\nConvert one with C.cast."
        )
    return ir.cast(ir.assume_shape(repeated_along(value, state).node, state.node.shape), kept)


_CHANGES = "has a state that changes shape"


# ---- scan


@operation("Slice/first_entry", takes=Takes.ANYTHING)
def _first_entry(xs: Tensor) -> Tensor:
    if not xs.rank or xs.shape[0] == 0:
        raise ShapeError("needs a first axis, with at least one entry, for scan to step along.")
    return xs.holding(ir.narrow(xs.node, len(xs.axes), 0, 1)).reshaped(xs.shape[1:])


@operation(
    "Scan/scan", output_count=lambda results, **_: results, role=Role.ENCLOSES, takes=Takes.A_MIX
)
def _scan(
    *operands: Tensor,
    bound: int,
    results: int,
    states: int,
    length: Any,
    checkpoint: Any,
    reverse: bool = False,
    context: Context,
) -> list[Tensor]:
    xs = operands[bound:]
    lengths = [x.shape[0] for x in xs] + ([] if length is None else [length])
    if (count := common_size(lengths)) is None:
        raise ShapeError(f"needs one number of steps, but its xs and length have {lengths}.")
    if checkpoint is not None and not isinstance(count, int):
        raise ShapeError("needs a fixed number of steps for `checkpoint`.")
    returned: list[Tensor] = []

    def step(carried: list[Node], entries: list[Node]) -> tuple[list[Node], list[Node]]:
        now, *current = entries
        own = [x.holding(node) for x, node in zip(operands, (*carried, *current), strict=False)]
        returned[:] = context.enter([*own, *operands[len(own) : bound]], step=now)
        updates = [
            _next_value(value, state, _CHANGES)
            for value, state in zip(returned[:states], own, strict=False)
        ]
        return updates, [y.node for y in returned[states:]]

    steps = [ir.Iota(count, INT64)()]
    for x in xs:
        node = ir.move_axis(x.node, len(x.axes), 0)
        steps.append(ir.assume_shape(node, (count, *node.shape[1:])))
    firsts = [state.node for state in operands[:states]]
    rolled = functools.partial(_rolled, context.lowering)
    if checkpoint is None:
        finals, stacks = rolled(step, firsts, steps, reverse)
    else:
        steps = [ir.flip(x, 0) if reverse else x for x in steps]
        finals, stacks = _in_stretches(rolled, step, firsts, steps, checkpoint)
        stacks = [ir.flip(x, 0) if reverse else x for x in stacks]
    return [
        *[state.holding(node) for state, node in zip(operands, finals, strict=False)],
        *[
            y.holding(ir.move_axis(x, 0, len(y.axes)))
            for y, x in zip(returned[states:], stacks, strict=True)
        ],
    ]


_Step = Callable[[list[Node], list[Node]], tuple[list[Node], list[Node]]]


def _rolled(
    lowering: Lowering, step: _Step, firsts: list[Node], xs: list[Node], is_reversed: bool = False
) -> tuple[list[Node], list[Node]]:
    loop = BodyLoop(lowering, xs[0].shape[0], is_reversed)
    states = [loop.state(first) for first in firsts]
    updates, ys = step(states, [loop.slice(x) for x in xs])
    for state, value in zip(states, updates, strict=True):
        loop.update(state, value)
    stacks, finals = loop.finish(ys)
    return [finals[state] for state in states], stacks


def _in_stretches(
    rolled: Callable[..., Any], step: _Step, firsts: list[Node], xs: list[Node], stretch: int
) -> tuple[list[Node], list[Node]]:
    """A loop of loops. Its gradient keeps the outer one's states, and runs the inner one again."""
    length: Any = xs[0].shape[0]
    count, rest = divmod(length, stretch)
    if length <= stretch:
        return rolled(step, firsts, xs)
    whole = [
        ir.reshape(ir.narrow(x, 0, 0, length - rest), (count, stretch, *x.shape[1:])) for x in xs
    ]
    finals, stacks = rolled(lambda states, part: rolled(step, states, part), firsts, whole)
    stacks = [ir.reshape(stack, (length - rest, *stack.shape[2:])) for stack in stacks]
    if not rest:
        return finals, stacks
    finals, last = rolled(step, finals, [ir.narrow(x, 0, length - rest, rest) for x in xs])
    return finals, [ir.concatenate(pair, 0) for pair in zip(stacks, last, strict=True)]


def scan(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    checkpoint: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Repeat `state, y = step(state, x)` from `init`, and return `(final_state, stacked_ys)`.

    x runs along the first static axis of `xs`; without `xs` it is None, for `length` steps. y may
    be None, and is stacked along a new first static axis. With `reverse`, the last x comes first,
    and each y still has the place of its x.

    A gradient keeps every step's state. With `checkpoint=k` it keeps every k-th, and k more.

    >>> total, totals = C.scan(lambda total, x: (total + x, total + x), 0, C.constant([1, 2, 3]))
    >>> total.eval().item(), totals.eval()
    (6.0, array([1., 3., 6.], dtype=float32))
    """
    init = _as_structure(init)
    count = len(leaves(init))
    operands = as_operands(leaves((init, xs)))
    if not (arrays := operands[count:]) and length is None:
        raise ValueError("scan needs xs or a length.")
    states, entries = [*map(argument, operands[:count])], [_first_entry(x).output for x in arrays]
    body = Body([*states, *entries])
    returned = step(rebuilt(init, states), rebuilt(xs, entries))
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
        raise TypeError("scan's step must return a pair (state, y), in which y may be None.")
    ys = _as_structure(returned[1])
    body.add(leaves_like(init, returned[0], "the state in a step's pair (state, y)"))
    body.add(leaves(ys))
    if not body.results:
        raise ValueError("scan's step returns neither a state nor a y.")
    given = {"length": length, "checkpoint": checkpoint}
    counts = {what: None if value is None else _count(value, what) for what, value in given.items()}
    _close_loop(body, count, counts["length"] or arrays[0].shape[0])
    node = body.enclosed_by(_scan, *arrays, states=count, reverse=bool(reverse), **counts)
    return functions_like((init, ys), node)


# ---- Samples that take part, and samples that do not


def _is_true(flag: Tensor) -> Tensor:
    if ir.product(flag.shape) != 1:
        raise ShapeError(f"needs a condition with one number for each sample, not {flag.shape}.")
    return flag.holding(ir.not_equal(flag.reshaped(()).node, 0))


def _any(flags: Node) -> Node:
    return ir.reshape(ir.reduce_sum(ir.cast(flags, INT64), range(flags.rank)), ()) > 0


def _of_active(x: Tensor, active: Tensor) -> Tensor:
    """`x`, with a copy of an active sample in place of each other.

    So those meet no NaN and no bad index that a real sample does not, as on a sequence's padding.
    """
    if not (x.axes and active.axes):
        return x
    x, count = repeated_along(x, active), active.node.size
    flags, own = ir.reshape(active.node, (count,)), ir.Iota(count, INT64)()
    some = ir.reduce("maximum", ir.select(flags, own, 0), [0])
    rows = ir.reshape(x.node, (count, *x.node.shape[len(active.axes) :]))
    return x.holding(ir.reshape(ir.Gather(0, 0)(rows, ir.select(flags, own, some)), x.node.shape))


def _chosen(flags: Node, if_true: Node, if_false: Node) -> Node:
    return ir.select(per_step(flags, if_true), if_true, if_false)


def _turns(is_any_active: Node, most: Size) -> Node:
    return ir.select(is_any_active, ir.size_value(most, INT64), 0)


# ---- while_loop


@operation(
    "WhileLoop/while_loop",
    output_count=lambda results, **_: results - 1,
    role=Role.ENCLOSES,
    takes=Takes.A_MIX,
)
def _while_loop(
    *operands: Tensor, bound: int, results: int, max_steps: int, context: Context
) -> list[Tensor]:
    # The results are the next states, then the condition.
    firsts, count = operands[: results - 1], results - 1
    starts = _is_true(*context.enter(operands, slice(count, None)))
    if any(len(first.axes) < len(starts.axes) for first in firsts):
        raise ShapeError("needs states with the dynamic axes of its condition.")
    require_independence(context, starts.axes)
    room = context.lowering.room_for_turns(operator.index(max_steps))
    loop = BodyLoop(context.lowering, room, stop=_turns(_any(starts.node), room))
    turn, active = loop.state(ir.literal(0, INT64)), starts.holding(loop.state(starts.node))
    states = [first.holding(loop.state(first.node)) for first in firsts]
    arguments = [_of_active(x, active) for x in (*states, *operands[count:])]
    values = context.enter(arguments, slice(count), step=turn)
    nexts = [
        state.holding(_next_value(x, state, _CHANGES))
        for x, state in zip(values, states, strict=True)
    ]
    again = _is_true(*context.enter([*nexts, *arguments[count:]], slice(count, None), step=turn))
    goes_on = active.node & ir.assume_shape(repeated_along(again, active).node, active.node.shape)
    for state, value in zip(states, nexts, strict=True):
        # With one condition for all, every turn counts, and a scatter can work in place.
        kept = _chosen(active.node, value.node, state.node) if active.axes else value.node
        loop.update(state.node, kept)
    loop.update(active.node, goes_on)
    loop.update(turn, turn + 1)
    loop.update(loop.stop, ir.select(_any(goes_on), loop.stop, turn + 1))
    finals = loop.finish([])[1]
    is_unfinished = _any(finals[active.node])
    return [
        x.holding(ir.failing_if(is_unfinished, ir.UNFINISHED, max_steps, finals[x.node]))
        for x in states
    ]


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int
) -> Any:
    """The state after `while condition(state): state = body(state)`, from `init`.

    With a batch axis, each sample stops on its own. If one has not after `max_steps`, the call
    raises ValueError. A gradient keeps the states of the steps that run.

    >>> start = C.input_variable(())
    >>> C.while_loop(lambda x: x < 100, lambda x: 2 * x, start, max_steps=20).eval([1, 60])
    array([128., 120.], dtype=float32)
    """
    init = _as_structure(init)
    if not (states := [*map(argument, as_operands(leaves(init)))]):
        raise ValueError("while_loop needs a state.")
    traced = Body(states)
    traced.add(leaves_like(init, body(rebuilt(init, states)), "the next state"))
    traced.add([condition(rebuilt(init, states))])
    _close_loop(traced, len(states), _count(max_steps, "max_steps"), flag=-1)
    node = traced.enclosed_by(_while_loop, max_steps=_count(max_steps, "max_steps"))
    return functions_like(init, node)


# ---- cond


@operation(
    "Cond/cond",
    output_count=lambda results, **_: results // 2,
    role=Role.ENCLOSES,
    takes=Takes.A_MIX,
)
def _cond(*operands: Tensor, bound: int, results: int, context: Context) -> list[Tensor]:
    flag, count = _is_true(operands[bound]), results // 2
    require_independence(context, flag.axes)

    def branch(active: Tensor, wanted: slice) -> list[Tensor]:
        """A loop of one turn, or of none if no sample takes it."""
        loop = BodyLoop(context.lowering, 1, stop=_turns(_any(active.node), 1))
        arguments = [
            _of_active(x.holding(loop.kept_inside(x.node)), active) for x in operands[:bound]
        ]
        found = context.enter(arguments, wanted, step=ir.literal(0, INT64), wrap=loop.kept_inside)
        states = [loop.state(ir.full(x.node.shape, 0, x.node.dtype)) for x in found]
        for state, value in zip(states, found, strict=True):
            loop.update(state, value.node)
        finals = loop.finish([])[1]
        return [x.holding(finals[state]) for x, state in zip(found, states, strict=True)]

    chosen = []
    sides = branch(flag, slice(count)), branch(flag.holding(~flag.node), slice(count, None))
    for if_true, if_false in zip(*sides, strict=True):
        dtype = promoted(if_true.node.dtype, if_false.node.dtype)
        model = repeated_along(if_true.holding(ir.cast(if_true.node, dtype)), if_false, flag)
        other = _next_value(if_false, model, "has branches whose results differ in shape,")
        flags = ir.assume_shape(flag.node, model.node.shape[: flag.node.rank])
        chosen.append(model.holding(_chosen(flags, model.node, other)))
    return chosen


def cond(
    flag: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` where `flag` is not 0, and otherwise `if_false(*operands)`.

    Both return values of one structure and shape. With a batch axis, each sample takes its own.
    A branch that a sample does not take gives it no error and no gradient, not even NaN.

    >>> x = C.input_variable(())
    >>> C.cond(x > 0, C.sqrt, C.negate, x).eval([9, -4])
    array([3., 4.], dtype=float32)
    """
    if not (callable(if_true) and callable(if_false)):
        raise TypeError(
            "cond's branches are functions, such as lambda: x. To choose between two values, use "
            "C.element_select."
        )
    flag, *given = as_operands([flag, *leaves(operands)])
    body = Body([*map(argument, given)])
    first, second = [branch(*rebuilt(operands, body.arguments)) for branch in (if_true, if_false)]
    first = _as_structure(first)
    if not body.add([*leaves(first), *leaves_like(first, second, "the result of if_false")]):
        raise TypeError("cond's branches must return what they build.")
    body.close()
    return functions_like(first, body.enclosed_by(_cond, flag))
