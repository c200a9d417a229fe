"""RNN, GRU and LSTM: a loop for each direction, after one product that projects all the inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, Unsupported, rule
from graphkit.onnx.reading.rules.arithmetic import matrix_product
from graphkit.onnx.reading.rules.indexing import with_shape
from graphkit.ops import composites

_Activation = Callable[[Node], Node]

#: Each function, and the defaults of the alpha and beta that it takes. None has to be given.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], list[float | None]]] = {
    "relu": (composites.Relu(), []),
    "tanh": (ir.tanh, []),
    "sigmoid": (composites.Sigmoid(), []),
    "softsign": (lambda x: x / (1 + ir.absolute(x)), []),
    "softplus": (lambda x: composites.LogAddExp()(x, ir.literal(0, x.dtype)), []),
    "leakyrelu": (lambda a, x: ir.select(x < 0, a * x, x), [0.01]),
    "thresholdedrelu": (lambda a, x: ir.select(x < a, 0, x), [1.0]),
    "elu": (lambda a, x: ir.select(x < 0, a * ir.expm1(ir.minimum(x, 0)), x), [1.0]),
    "hardsigmoid": (lambda a, b, x: composites.clip(a * x + b, 0, 1), [0.2, 0.5]),
    "affine": (lambda a, b, x: a * x + b, [None, None]),
    "scaledtanh": (lambda a, b, x: a * ir.tanh(b * x), [None, None]),
}


def _activations(names: Sequence[str], *alphas_and_betas: Sequence[float]) -> list[_Activation]:
    """The functions, each of which uses up as many of the numbers as it needs."""
    supplies, found = [iter(numbers) for numbers in alphas_and_betas], []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"has the activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = list(map(next, supplies, defaults))
        if None in numbers:
            raise Unsupported(f"gives no alpha and beta for its activation {name}")
        found.append(functools.partial(function, *numbers))
    return list(found)


def _split(stacked: Node, count: int) -> list[Node]:
    axis, width = stacked.rank - 1, stacked.shape[-1] // count
    return [ir.narrow(stacked, axis, k * width, width) for k in range(count)]


class _Direction(NamedTuple):
    """What a cell needs. It maps the input's projection and the states to the next states."""

    matrix: Node
    bias: Node
    peepholes: Node | None
    activations: Sequence[_Activation]
    clip: float | None

    def activate(self, number: int, x: Node) -> Node:
        bounded = x if self.clip is None else composites.clip(x, -self.clip, self.clip)
        return self.activations[number](bounded)

    def project(self, h: Node) -> Node:
        return ir.matmul(h, self.matrix) + self.bias


def _rnn_cell(own: _Direction, from_x: Node, h: Node) -> list[Node]:
    return [own.activate(0, from_x + own.project(h))]


def _gru_cell(own: _Direction, from_x: Node, h: Node, *, resets_late: bool) -> list[Node]:
    if resets_late:
        from_h = _split(own.project(h), 3)
    else:  # the candidate's product has to wait for the reset gate
        pairs = list(zip(_split(own.matrix, 3), _split(own.bias, 3), strict=True))
        from_h = [ir.matmul(h, matrix) + bias for matrix, bias in pairs[:2]]
    *gates, candidate = _split(from_x, 3)
    update, reset = [own.activate(0, a + b) for a, b in zip(gates, from_h, strict=False)]
    recalled = reset * from_h[2] if resets_late else ir.matmul(reset * h, pairs[2][0]) + pairs[2][1]
    return [(1 - update) * own.activate(1, candidate + recalled) + update * h]


def _lstm_cell(own: _Direction, from_x: Node, h: Node, c: Node, *, is_coupled: bool) -> list[Node]:
    *gates, candidate = _split(from_x + own.project(h), 4)

    def gate(number: int, seen: Node) -> Node:
        if own.peepholes is None:
            return own.activate(0, gates[number])
        return own.activate(0, gates[number] + _split(own.peepholes, 3)[number] * seen)

    admit = gate(0, c)
    c = (1 - admit if is_coupled else gate(2, c)) * c + admit * own.activate(1, candidate)
    return [gate(1, c) * own.activations[2](c), c]


def _biased(
    cell: Callable[..., list[Node]], own: _Direction, bias: Node, from_x: Node, *states: Node
) -> list[Node]:
    """The input's bias is added in the loop, where that takes no pass over memory of its own."""
    return cell(own, from_x + bias, *states)


class _Kind(NamedTuple):
    cell: Callable[..., list[Node]]
    gates: int
    states: int
    activations: list[str]


_SHARED = (
    *("activations", "activation_alpha", "activation_beta"),
    *("clip", "direction", "hidden_size", "layout"),
)
#: For each `direction`, whether each of its loops runs backwards.
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@rule("RNN", shared=_SHARED)
def _rnn(call: Call, *inputs: Any, **attributes: Any) -> list[Node]:
    return _layer(call, _Kind(_rnn_cell, 1, 1, ["Tanh"]), *inputs, **attributes)


@rule("GRU", shared=_SHARED)
def _gru(call: Call, *inputs: Any, linear_before_reset: int = 0, **attributes: Any) -> list[Node]:
    cell = functools.partial(_gru_cell, resets_late=bool(linear_before_reset))
    return _layer(call, _Kind(cell, 3, 1, ["Sigmoid", "Tanh"]), *inputs, **attributes)


@rule("LSTM", shared=_SHARED)
def _lstm(call: Call, *inputs: Any, input_forget: int = 0, **attributes: Any) -> list[Node]:
    cell = functools.partial(_lstm_cell, is_coupled=bool(input_forget))
    return _layer(call, _Kind(cell, 4, 2, ["Sigmoid", "Tanh", "Tanh"]), *inputs, **attributes)


def _layer(
    call: Call,
    kind: _Kind,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    first_h: Node | None = None,
    first_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Node]:
    """h at all steps, then each state after the last."""
    if any(given.rank != 3 for given in (x, w, r, first_h, first_c) if given is not None):
        raise ShapeError("needs three axes in its data, its weights and its first states.")
    reversals, swap = _REVERSALS[direction], [1, 0, 2] if layout else [0, 1, 2]
    count, each = len(reversals), len(kind.activations)
    names = activations or kind.activations * count
    if len(names) < each * count:
        raise ShapeError(f"needs {each} activations for each direction.")
    functions = _activations(names, activation_alpha, activation_beta)
    x, hidden = ir.transpose(x, swap), r.shape[2] if hidden_size is None else hidden_size
    (steps, batch, width), rows = x.shape, kind.gates * hidden
    firsts = [None if first is None else ir.transpose(first, swap) for first in (first_h, first_c)]
    is_present = None if lengths is None else _is_present(call, lengths, steps, batch)

    def part(stack: Node | None, k: int, *shape: Size) -> Node:
        """An operand's part for direction k. An absent one is zeros."""
        if stack is None:
            return ir.full(shape, 0, x.dtype)
        stack = with_shape(ir.cast(stack, x.dtype), (count, *shape))
        return ir.reshape(ir.narrow(stack, 0, k, 1), shape)

    results = []
    for k, is_reversed in enumerate(reversals):
        bias_x, bias_h = _split(part(bias, k, 2 * rows), 2)
        from_x = matrix_product(x, ir.transpose_matrix(part(w, k, rows, width)))
        own = _Direction(
            ir.transpose_matrix(part(r, k, rows, hidden)),
            bias_h,
            None if peepholes is None else part(peepholes, k, 3 * hidden),
            functions[k * each :],
            clip,
        )
        states = [part(first, k, batch, hidden) for first in firsts[: kind.states]]
        cell = functools.partial(_biased, kind.cell, own, bias_x)
        results.append(_run(cell, from_x, states, is_present, is_reversed))
    stacks, *finals = zip(*results, strict=True)
    y = ir.concatenate([ir.expand_dims(stack, 1) for stack in stacks], 1)
    lasts = [ir.concatenate([ir.expand_dims(h, layout) for h in both], layout) for both in finals]
    return [ir.move_axis(y, 2, 0) if layout else y, *lasts]


def _is_present(call: Call, lengths: Node, steps: Size, batch: Size) -> Node:
    """Which of (step, sequence, 1) are not padding. A length must be from 0 to `steps`."""
    lengths, too_long = (
        ir.cast(with_shape(lengths, (batch,)), INT64),
        ir.size_value(steps + 1, INT64),
    )
    checked = call.positions(ir.select(lengths < 0, too_long, lengths), steps + 1)
    return ir.positions((steps, 1, 1), 0, checked.dtype) < ir.expand_dims(checked, 1)


def _run(
    cell: Callable[..., list[Node]],
    from_x: Node,
    firsts: list[Node],
    is_present: Node | None,
    is_reversed: bool,
) -> list[Node]:
    """On padding the states stand still, and the output is 0, as all are for an empty sequence."""
    loop = ir.Loop(from_x.shape[0], is_reversed)
    states = [loop.state(first) for first in firsts]
    following = cell(loop.slice(from_x), *states)
    for state, value in zip(states, following, strict=True):
        moved = value if is_present is None else ir.select(loop.slice(is_present), value, state)
        loop.update(state, moved)
    (stack,), finals = loop.finish(following[:1])
    if is_present is None:
        return [stack, *finals.values()]
    has_steps = ir.reshape(ir.narrow(is_present, 0, 0, 1), is_present.shape[1:])
    return [ir.select(is_present, stack, 0), *[ir.select(has_steps, h, 0) for h in finals.values()]]
