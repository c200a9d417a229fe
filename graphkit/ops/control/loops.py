"""Loops and branches that run in the compiled program, and are differentiable.

Each callback is called once, to build its graph, and may use any variable from outside. A state is
a value or a tuple of them, which may be a named one. It keeps its shape, but gains a batch axis if
its next value has one.
"""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.bodies import Body, argument, as_tuple, like_given
from graphkit.graph.lower import Context, Role, Tensor, common_size, per_step, repeated_along
from graphkit.graph.nodes import Takes, Variable, as_operands, is_symbolic, promoted
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.ops.control.counters import keep_counters_exact
from graphkit.ops.control.derivatives import as_functions
from graphkit.ops.control.independence import require_independence

__all__ = ["cond", "scan", "while_loop"]


def _count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} is a number of steps, as a Python integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}.")
    return int(value)


def _is_data(value: Any) -> bool:
    """Whether it is a number, or an array written as lists."""
    return all(map(_is_data, value)) if isinstance(value, list) else isinstance(value, Real)


def _flat(values: Any, what: str) -> tuple[list[Any], bool]:
    """`as_tuple` of what a user gave, which holds no further structure."""
    items, is_tuple = as_tuple(values)
    for item in items:
        is_nested = isinstance(item, (tuple, list)) and any(map(is_symbolic, item))
        if item is None or is_nested or isinstance(item, dict):
            found = "None" if item is None else f"a {'nested ' * is_nested}{type(item).__name__}"
            raise TypeError(f"{what} must be a value or a flat tuple of values, but has {found}.")
    return items, is_tuple


def _add_states(body: Body, returned: Any, count: int, hint: str = "") -> None:
    states = _flat(returned, "the next state")[0]
    if len(states) != count:
        raise ValueError(f"the loop has {count} states, but its body returned {len(states)}.{hint}")
    body.add(states)


def _close_loop(body: Body, count: int, steps: int, flag: int | None = None) -> None:
    """Give each state the dynamic axes of its next value, and of the result `flag`."""
    body.close()
    keep_counters_exact(body, count, steps)
    outside = list(body.bound)
    if not all(variable.known_now().is_settled for variable in (*outside, *body.results)):
        # Until its placeholders are filled, a state may turn out to need the axes of any of them.
        return body.substitute({x: argument(x, *outside) for x in body.arguments[:count]})
    while True:
        widened = {}
        for state, value in zip(body.arguments[:count], body.results, strict=False):
            axes = max(
                [x.dynamic_axes for x in (value, value if flag is None else body.results[flag])],
                key=len,
            )
            if len(axes) > len(state.dynamic_axes):
                widened[state] = argument(
                    state, *[x for x in outside if x.dynamic_axes == axes][:1]
                )
        if all(x.dynamic_axes == y.dynamic_axes for x, y in widened.items()):
            return None
        body.substitute(widened)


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
    finals, stacks = (
        _rolled(step, firsts, steps)
        if checkpoint is None
        else _in_stretches(step, firsts, steps, checkpoint)
    )
    return [
        *[state.holding(node) for state, node in zip(operands, finals, strict=False)],
        *[
            y.holding(ir.move_axis(x, 0, len(y.axes)))
            for y, x in zip(returned[states:], stacks, strict=True)
        ],
    ]


_Step = Callable[[list[Node], list[Node]], tuple[list[Node], list[Node]]]


def _rolled(step: _Step, firsts: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
    loop = ir.Loop(xs[0].shape[0])
    states = [loop.state(first) for first in firsts]
    updates, ys = step(states, [loop.slice(x) for x in xs])
    for state, value in zip(states, updates, strict=True):
        loop.update(state, value)
    stacks, finals = loop.finish(ys)
    return [finals[state] for state in states], stacks


def _in_stretches(
    step: _Step, firsts: list[Node], xs: list[Node], stretch: int
) -> tuple[list[Node], list[Node]]:
    """A loop of loops. Its gradient keeps the outer one's states, and runs the inner one again."""
    length: Any = xs[0].shape[0]
    count, rest = divmod(length, stretch)
    if length <= stretch:
        return _rolled(step, firsts, xs)
    whole = [
        ir.reshape(ir.narrow(x, 0, 0, length - rest), (count, stretch, *x.shape[1:])) for x in xs
    ]
    finals, stacks = _rolled(lambda states, part: _rolled(step, states, part), firsts, whole)
    stacks = [ir.reshape(stack, (length - rest, *stack.shape[2:])) for stack in stacks]
    if not rest:
        return finals, stacks
    finals, last = _rolled(step, finals, [ir.narrow(x, 0, length - rest, rest) for x in xs])
    return finals, [ir.concatenate(pair, 0) for pair in zip(stacks, last, strict=True)]


def scan(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """Repeat `state, y = step(state, x)` from `init`, and return `(final_state, stacked_ys)`.

    x runs along the first static axis of `xs`, which may be a tuple; without `xs` it is None, for
    `length` steps. y is a value, a tuple or None, and is stacked along a new first static axis.

    A gradient keeps every step's state. With `checkpoint=k` it keeps every k-th, and k more.

    >>> total, totals = C.scan(lambda total, x: (total + x, total + x), 0, C.constant([1, 2, 3]))
    >>> total.eval().item(), totals.eval()
    (6.0, array([1., 3., 6.], dtype=float32))
    """
    if xs is None and length is None:
        raise ValueError("scan needs xs or a length.")
    (inits, is_tuple), (arrays, are_many) = (
        _flat(init, "init"),
        ([], False) if xs is None else ([xs], False) if _is_data(xs) else _flat(xs, "xs"),
    )
    operands = as_operands([*inits, *arrays])
    count, arrays = len(inits), operands[len(inits) :]
    states, entries = [*map(argument, operands[:count])], [_first_entry(x).output for x in arrays]
    body = Body([*states, *entries])
    returned = step(
        like_given(states, is_tuple, init),
        None if xs is None else like_given(entries, are_many, xs),
    )
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
        raise TypeError("scan's step must return a pair (state, y), in which y may be None.")
    _add_states(body, returned[0], count, " A step returns (state, y), and y may be None.")
    ys, has_many = ([], False) if returned[1] is None else _flat(returned[1], "y")
    body.add(ys)
    given = {"length": length, "checkpoint": checkpoint}
    counts = {what: None if value is None else _count(value, what) for what, value in given.items()}
    _close_loop(body, count, counts["length"] or arrays[0].shape[0])
    outputs = as_functions(body.enclosed_by(_scan, *arrays, states=count, **counts), True)
    stacks = like_given(outputs[count:], has_many, returned[1]) if ys else None
    return like_given(outputs[:count], is_tuple, init), stacks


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
    require_independence(context.node, starts.axes)
    room = context.lowering.room_for_turns(operator.index(max_steps))
    loop = ir.Loop(room, stop=_turns(_any(starts.node), room))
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
        loop.update(state.node, _chosen(active.node, value.node, state.node))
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
    inits, is_tuple = _flat(init, "init")
    states = [*map(argument, as_operands(inits))]
    traced = Body(states)
    _add_states(traced, body(like_given(states, is_tuple, init)), len(states))
    traced.add([condition(like_given(states, is_tuple, init))])
    _close_loop(traced, len(states), _count(max_steps, "max_steps"), flag=-1)
    node = traced.enclosed_by(_while_loop, max_steps=_count(max_steps, "max_steps"))
    return like_given(as_functions(node, True), True, init) if is_tuple else node


# ---- cond


@operation(
    "Cond/cond",
    output_count=lambda results, **_: results // 2,
    role=Role.ENCLOSES,
    takes=Takes.A_MIX,
)
def _cond(*operands: Tensor, bound: int, results: int, context: Context) -> list[Tensor]:
    flag, count = _is_true(operands[bound]), results // 2
    require_independence(context.node, flag.axes)

    def branch(active: Tensor, wanted: slice) -> list[Tensor]:
        """A loop of one turn, or of none if no sample takes it."""
        loop = ir.Loop(1, stop=_turns(_any(active.node), 1))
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

    Both return a value, or tuples, of one shape. With a batch axis, each sample takes its own.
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
    flag, *given = as_operands([flag, *operands])
    arguments: Sequence[Variable] = [*map(argument, given)]
    body = Body(arguments)
    returned = [branch(*arguments) for branch in (if_true, if_false)]
    (first, is_tuple), (second, _) = [_flat(x, "a branch's result") for x in returned]
    if len(first) != len(second):
        raise ValueError(f"cond's branches return {len(first)} and {len(second)} values.")
    body.add([*first, *second])
    body.close()
    node = body.enclosed_by(_cond, flag)
    return like_given(as_functions(node, True), True, returned[0]) if is_tuple else node
