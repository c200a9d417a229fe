"""If, Loop and Scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphkit import ir
from graphkit.ir import BOOL, INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, NotKnown, Unsupported, axis_of, rule, same_size
from graphkit.onnx.reading.rules.sequences import joined, stacks_of
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.values import Growing, Items, Stack, Value

#: A loop whose shapes change from turn to turn is unrolled, up to this many turns.
_MAX_UNROLLED = 256
#: A loop with a larger limit than this, or with none, is a `while` loop.
_MAX_TURNS = 2**24


def _like(x: Value, model: Value) -> Node:
    """`x` with the shape of `model`, which only symbols may keep it from having."""
    if not (isinstance(x, Node) and isinstance(model, Node)):
        raise NotKnown("has a sequence or an optional whose form depends on the data")
    pairs = list(zip(x.shape, model.shape, strict=False))
    differs = any(isinstance(a - b, int) and a != b for a, b in pairs)
    if differs or (x.rank, x.dtype) != (model.rank, model.dtype):
        raise NotKnown("has a shape that depends on the values of its data")
    return ir.assume_shape(x, model.shape)


def _flag(x: Node) -> Node:
    if x.dtype != BOOL:
        raise ShapeError(f"has a condition of type {x.dtype}, not bool.")
    return ir.reshape(x, ())


@rule("If", sees_halves=True, sees_all=True)
def _if(
    call: Call, condition: Node, *, then_branch: protos.GraphProto, else_branch: protos.GraphProto
) -> list[Value]:
    if (known := call.scope.known.value(condition)) is not None:
        return call.scope.run(then_branch if known.item() else else_branch, [])
    flag = _flag(condition)
    if_true, if_false = call.scope.run_if(flag, then_branch), call.scope.run_if(~flag, else_branch)
    return [_either(flag, a, b) for a, b in zip(if_true, if_false, strict=True)]


def _either(flag: Node, a: Any, b: Value) -> Value:
    if isinstance(a, Items) and isinstance(b, Items) and a.length == b.length:
        pairs = zip(a.items, b.items, strict=True)
        return Items(tuple(ir.select(flag, x, _like(y, x)) for x, y in pairs))
    if isinstance(a, Stack) and isinstance(b, Stack):
        return Stack(ir.select(flag, a.array, _like(b.array, a.array)))
    return ir.select(flag, a, _like(b, a))


@contextmanager
def _stepping(call: Call, loop: ir.Loop, varying: Sequence[Node]) -> Iterator[Node]:
    """Gives the number of the turn, which also makes each turn's random numbers its own."""
    lowering, now = call.scope.lowering, loop.state(ir.literal(0, INT64))
    loop.update(now, now + 1)
    outer, asked = lowering.step, len(lowering.questions)
    lowering.step = now if outer is None else outer * ir.size_value(loop.length, INT64) + now
    try:
        yield now
    finally:
        lowering.step = outer
    measured = ir.toposort(question.value for question in lowering.questions[asked:])
    if not {now, *varying}.isdisjoint(measured):  # sizes are measured before any loop runs
        raise NotKnown("has a length inside that may change from turn to turn")


@rule("Scan", sees_halves=True)
def _scan(
    call: Call,
    *inputs: Node,
    body: protos.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Node]:
    if call.opset < 9:
        return _scan_of_each_sample(call, inputs, body, num_scan_inputs, directions)
    if directions:
        raise Unsupported("has the attribute 'directions', which only opset 8 has")
    if not 0 < num_scan_inputs <= len(inputs):
        raise ShapeError(f"cannot scan {num_scan_inputs} of {len(inputs)} inputs.")
    count, sliced = len(inputs) - num_scan_inputs, []
    for k, x in enumerate(inputs[count:]):
        x = ir.move_axis(x, axis_of(scan_input_axes[k] if scan_input_axes else 0, x.rank), 0)
        sliced.append(ir.flip(x, 0) if scan_input_directions and scan_input_directions[k] else x)
    length = same_size(*[x.shape[0] for x in sliced])
    if length == 0:  # a turn on zeros, whose results are dropped, gives their shapes
        sliced = [ir.full((1, *x.shape[1:]), 0, x.dtype) for x in sliced]
    loop = ir.Loop(1 if length == 0 else length)
    states = [loop.state(first) for first in inputs[:count]]
    slices = [loop.slice(ir.assume_shape(x, (loop.length, *x.shape[1:]))) for x in sliced]
    with _stepping(call, loop, [*states, *slices]):
        results = call.scope.run(body, [*states, *slices])
    for state, value in zip(states, results, strict=False):
        loop.update(state, _like(value, state))
    stacks, finals = loop.finish(results[count:])
    if length == 0:
        stacks = [ir.full((0, *x.shape[1:]), 0, x.dtype) for x in stacks]
        finals = dict(zip(states, inputs, strict=False))
    for k, x in enumerate(stacks):
        x = ir.flip(x, 0) if scan_output_directions and scan_output_directions[k] else x
        stacks[k] = ir.move_axis(
            x, 0, axis_of(scan_output_axes[k] if scan_output_axes else 0, x.rank)
        )
    return [*map(finals.__getitem__, states), *stacks]


def _scan_of_each_sample(
    call: Call,
    inputs: Sequence[Node],
    body: protos.GraphProto,
    count: int,
    directions: Sequence[int],
) -> list[Node]:
    """In opset 8, the first input is the sequences' lengths, and all others have a batch axis."""
    lengths, *operands = inputs
    if lengths is not None:
        raise Unsupported("has sequence_lens")
    loop = ir.Loop(same_size(*[x.shape[0] for x in operands]))
    sample = [loop.slice(ir.assume_shape(x, (loop.length, *x.shape[1:]))) for x in operands]
    with _stepping(call, loop, sample):
        results = _scan(
            call._replace(opset=9),
            *sample,
            body=body,
            num_scan_inputs=count,
            scan_input_directions=directions,
        )
    return loop.finish(results)[0]


@rule("Loop", sees_halves=True, sees_all=True)
def _loop(
    call: Call, limit: Node | None, condition: Node | None, *firsts: Value, body: protos.GraphProto
) -> list[Value]:
    goes_on = ir.literal(True, BOOL) if condition is None else _flag(condition)
    questions = call.scope.lowering.questions
    asked = len(questions)
    try:
        return _rolled(call, limit, goes_on, condition is not None, firsts, body)
    except NotKnown as reason:
        del questions[asked:]
        try:
            return _unrolled(call, limit, goes_on, condition is not None, firsts, body)
        except NotKnown:
            raise reason from None


def _rolled(
    call: Call,
    limit: Node | None,
    goes_on: Node,
    can_stop: bool,
    firsts: Sequence[Value],
    body: protos.GraphProto,
) -> list[Value]:
    """One compiled loop. What its body appends to a sequence is stacked, as its results are."""
    if not all(isinstance(x, (Node, Items, Stack)) for x in firsts):
        raise NotKnown("has a state that is an optional, or that an outer loop is growing")
    growing = {k: Growing(object()) for k, x in enumerate(firsts) if not isinstance(x, Node)}
    grows: set[int] = set()

    def turn(now: Node, states: Sequence[Node]) -> list[Node]:
        given = iter(states)
        arguments = [growing.get(k) or next(given) for k in range(len(firsts))]
        again, *results = call.scope.run(body, [now, ir.literal(True, BOOL), *arguments])
        added = []
        for k, before in growing.items():
            if not isinstance(after := results[k], Growing) or after.origin is not before.origin:
                raise NotKnown("does more to a sequence than add to its end")
            if after.added:
                grows.add(k)
                added.append(joined(stacks_of(Items(after.added))))
        return [again, *[x for k, x in enumerate(results) if k not in growing], *added]

    tensors = [x for x in firsts if isinstance(x, Node)]
    found: list[Any] = _repeated(call, limit, goes_on, can_stop, tensors, turn)
    added = {k: found.pop() for k in sorted(grows, reverse=True)}
    for k in growing:
        found.insert(k, firsts[k])
        if (x := added.get(k)) is not None:
            flat = ir.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
            found[k] = Stack(joined([*stacks_of(firsts[k]), flat]))
    return found


def _repeated(
    call: Call,
    limit: Node | None,
    goes_on: Node,
    can_stop: bool,
    firsts: Sequence[Node],
    turn: Callable[[Node, Sequence[Node]], list[Node]],
) -> list[Node]:
    """The last states and the stacked results of a loop that ends with its limit or condition."""
    known, lowering = call.scope.known, call.scope.lowering
    limit = ir.literal(_MAX_TURNS, INT64) if limit is None else ir.reshape(limit, ())
    stop = ir.select(goes_on, ir.maximum(limit, 0), 0)

    def turning(length: Size) -> tuple[Node, list[Node], list[Node], bool]:
        loop = ir.Loop(length, stop=stop)
        states = [loop.state(first) for first in firsts]
        with _stepping(call, loop, states) as now, call.scope.only_if(stop > 0):
            again, *results = turn(now, states)
        if can_stop:
            loop.update(loop.stop, ir.select(_flag(again), loop.stop, now + 1))
        for state, value in zip(states, results, strict=False):
            loop.update(state, _like(value, state))
        stacks, finals = loop.finish(results[len(states) :])
        flags = [known.value(flag) for flag in ([goes_on, again] if can_stop else [goes_on])]
        runs_through = all(flag is not None and flag.all() for flag in flags)
        return finals[loop.stop], [*map(finals.__getitem__, states)], stacks, runs_through

    most = known.value(limit)
    length: Size = _MAX_TURNS if most is None else most.item()
    if most is None and lowering.step is not None:  # inside a loop, turns cannot be counted ahead
        complaint = f"the limit of an ONNX Loop inside another must be below {_MAX_TURNS}."
        lowering.require(limit < _MAX_TURNS, complaint)
        length = lowering.longest(ir.maximum(ir.minimum(limit, _MAX_TURNS), 0) + 1) - 1
    if is_bounded := not isinstance(length, int) or length < _MAX_TURNS:
        length = call.compare.maximum(length, 0)
        turns, finals, stacks, runs_through = turning(1 if length == 0 else length)
        if runs_through or not stacks:
            return [*finals, *[ir.narrow(stack, 0, 0, length) for stack in stacks]]
    else:
        turns = turning(_MAX_TURNS)[0]
    # What is stacked, for the result or for a gradient, needs the number of turns: run it to count.
    if not is_bounded:
        lowering.require(turns < _MAX_TURNS, f"an ONNX Loop must end within {_MAX_TURNS} turns.")
    length = lowering.longest(ir.minimum(turns, _MAX_TURNS) + 1) - 1
    _, finals, stacks, _ = turning(length + 1)
    return [*finals, *[ir.narrow(stack, 0, 0, length) for stack in stacks]]


def _unrolled(
    call: Call,
    limit: Node | None,
    goes_on: Node,
    can_stop: bool,
    states: Sequence[Value],
    body: protos.GraphProto,
) -> list[Value]:
    most = _MAX_TURNS if limit is None else call.numbers(limit)[0]
    turns: list[list[Node]] = []
    while len(turns) < most and call.numbers(goes_on)[0]:
        if len(turns) == _MAX_UNROLLED:
            raise Unsupported(f"changes shape from turn to turn, for over {_MAX_UNROLLED} turns")
        again, *results = call.scope.run(body, [ir.literal(len(turns), INT64), goes_on, *states])
        goes_on, states = again if can_stop else goes_on, results[: len(states)]
        turns.append([ir.expand_dims(x, 0) for x in results[len(states) :]])
    return [*states, *[ir.concatenate(column, 0) for column in zip(*turns, strict=True)]]
