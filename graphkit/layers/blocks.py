"""Recurrent cells and other small parts of models. A cell takes its states, then its input."""

import inspect
import math
from typing import Any

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.graph.nodes import Parameter, Variable, as_shape, as_variable
from graphkit.initializer import glorot_uniform
from graphkit.ops import BlockFunction

__all__ = [
    "GRU",
    "LSTM",
    "BlockFunction",
    "ForwardDeclaration",
    "RNNStep",
    "RNNUnit",
    "Stabilizer",
    "identity",
]

_TANH: Any = default_override_or(ops.tanh)
_SIGMOID: Any = default_override_or(ops.sigmoid)
_INIT: Any = default_override_or(glorot_uniform())
_ZERO: Any = default_override_or(0)
_ON: Any = default_override_or(True)
_OFF: Any = default_override_or(False)


@Function
def identity(keep: Any) -> Any:
    """The function that returns its argument."""
    return keep


def require_applicable(function: Any, what: str) -> None:
    """Internal: refuse what cannot be applied to a variable, such as `Dense` for `Dense(8)`."""
    if not callable(function):
        raise TypeError(f"{what} must be a layer or a function such as C.relu, not {function!r}.")
    is_ours = inspect.isfunction(function) and function.__module__.startswith(__package__)
    if is_ours and (name := function.__name__)[0].isupper():
        raise TypeError(f"{what} is {name} itself, which makes layers. Call it: {name}(...).")


def as_activation(activation: Any) -> Any:
    """Internal: a layer's `activation`, where None stands for `identity`."""
    if activation is None:
        return identity
    require_applicable(activation, "the activation")
    return activation


def ForwardDeclaration(name: str = "forward_declaration") -> Variable:
    """A placeholder for a value that is defined later, by calling its `resolve_to(value)`.

    The value may depend on it through `past_value` or `future_value`, which closes a loop.
    """
    gap = ops.placeholder(name=name)

    def resolve_to(value: Any) -> None:
        ops.combine(value).replace_placeholders({gap: as_variable(value)})

    gap.resolve_to = resolve_to  # type: ignore[attr-defined]
    return gap


def Stabilizer(
    steepness: float = 4, enable_self_stabilization: bool = _ON, name: str = ""
) -> Function:
    """A learned positive factor, `softplus(alpha, steepness)`, which starts at 1."""
    if not get_default_override(Stabilizer, enable_self_stabilization=enable_self_stabilization):
        return identity
    alpha = Parameter((), math.log(math.expm1(steepness)) / steepness, name="alpha")

    @BlockFunction("Stabilizer", name)
    def stabilize(x: Any) -> Any:
        return ops.softplus(alpha, steepness) * x

    return stabilize


class _Cell:
    """What all cells have: weights for `gates` stacked gates, and perhaps a projection."""

    def __init__(
        self, kind: Any, shape: Any, cell_shape: Any, gates: tuple[int, int], **options: Any
    ) -> None:
        activation, self.init, init_bias, self._is_stabilized = [
            get_default_override(kind, **{key: value}) for key, value in options.items()
        ]
        self.activation = as_activation(activation)
        self.shape = as_shape(shape)
        self.cell_shape = self.shape if cell_shape is None else as_shape(cell_shape)
        if len(self.shape) != 1 or len(self.cell_shape) != 1:
            raise ValueError(f"{kind.__name__} needs a shape and a cell_shape with one axis.")
        (self.width,) = self.cell_shape
        self.b = Parameter(gates[0] * self.width, init_bias, name="b")
        self.W = self.weights((InferredDimension, gates[0] * self.width), "W")
        self.H = self.weights((*self.shape, gates[1] * self.width), "H")
        self._has_projection = cell_shape is not None

    def weights(self, shape: tuple[int, ...], name: str) -> Parameter:
        return Parameter(shape, self.init, name=name)

    def stabilized(self, x: Any, name: str) -> Any:
        return (
            Stabilizer(enable_self_stabilization=True, name=name)(x) if self._is_stabilized else x
        )

    def gates(self, stacked: Any, count: int) -> list[Function]:
        return [ops.slice(stacked, -1, k * self.width, (k + 1) * self.width) for k in range(count)]

    def projected(self, h: Any) -> Any:
        if not self._has_projection:
            return h
        return ops.times(
            self.stabilized(h, "P_stabilizer"), self.weights(self.cell_shape + self.shape, "P")
        )


def LSTM(
    shape: Any,
    cell_shape: Any = None,
    activation: Any = _TANH,
    use_peepholes: bool = _OFF,
    init: Any = _INIT,
    init_bias: Any = _ZERO,
    enable_self_stabilization: bool = _OFF,
    name: str = "",
) -> Function:
    """A long short-term memory cell, `(dh, dc, x) -> (h, c)`.

    `x @ W + dh @ H + b` holds the input gate, the candidate, the forget gate and the output gate.
    With `cell_shape`, that is the size of `c`, and `h` is projected to `shape` by P.
    """
    cell = _Cell(
        LSTM,
        shape,
        cell_shape,
        (4, 4),
        activation=activation,
        init=init,
        init_bias=init_bias,
        enable_self_stabilization=enable_self_stabilization,
    )
    has_peepholes = get_default_override(LSTM, use_peepholes=use_peepholes)

    def gate(z: Any, c: Any, peephole: str) -> Any:
        return ops.sigmoid(z + cell.weights(cell.cell_shape, peephole) * c if has_peepholes else z)

    @BlockFunction("LSTM", name)
    def lstm(dh: Any, dc: Any, x: Any) -> Any:
        z = cell.b + ops.times(x, cell.W) + ops.times(cell.stabilized(dh, "dh_stabilizer"), cell.H)
        admit, candidate, forget, emit = cell.gates(z, 4)
        seen = cell.stabilized(dc, "dc_stabilizer")
        c = gate(forget, seen, "Cf") * dc + gate(admit, seen, "Ci") * cell.activation(candidate)
        h = gate(emit, cell.stabilized(c, "c_stabilizer"), "Co") * cell.activation(c)
        return cell.projected(h), c

    return lstm


def GRU(
    shape: Any,
    cell_shape: Any = None,
    activation: Any = _TANH,
    init: Any = _INIT,
    init_bias: Any = _ZERO,
    enable_self_stabilization: bool = _OFF,
    name: str = "",
) -> Function:
    """A gated recurrent unit, `(dh, x) -> h`. The reset gate acts before the product with H1.

    `x @ W + b` holds the update gate, the reset gate and the candidate, and `dh @ H` the first two.
    With a `cell_shape` other than `shape`, the gates act on `dh @ Q`, and P projects back.
    """
    cell = _Cell(
        GRU,
        shape,
        cell_shape,
        (3, 2),
        activation=activation,
        init=init,
        init_bias=init_bias,
        enable_self_stabilization=enable_self_stabilization,
    )
    for_candidate = cell.weights(cell.cell_shape * 2, "H1")

    @BlockFunction("GRU", name)
    def gru(dh: Any, x: Any) -> Any:
        state = cell.stabilized(dh, "dh_stabilizer")
        update, reset, candidate = cell.gates(cell.b + ops.times(x, cell.W), 3)
        from_state = cell.gates(ops.times(state, cell.H), 2)
        if cell.cell_shape != cell.shape:
            state = ops.times(state, cell.weights(cell.shape + cell.cell_shape, "Q"))
        update, reset = ops.sigmoid(update + from_state[0]), ops.sigmoid(reset + from_state[1])
        candidate = cell.activation(candidate + ops.times(state * reset, for_candidate))
        return cell.projected((1 - update) * candidate + update * state)

    return gru


def RNNStep(
    shape: Any,
    cell_shape: Any = None,
    activation: Any = _SIGMOID,
    init: Any = _INIT,
    init_bias: Any = _ZERO,
    enable_self_stabilization: bool = _OFF,
    name: str = "",
) -> Function:
    """The plain recurrent cell, `(dh, x) -> activation(x @ W + dh @ H + b)`."""
    cell = _Cell(
        RNNStep,
        shape,
        cell_shape,
        (1, 1),
        activation=activation,
        init=init,
        init_bias=init_bias,
        enable_self_stabilization=enable_self_stabilization,
    )

    @BlockFunction("RNNStep", name)
    def rnn(dh: Any, x: Any) -> Any:
        z = ops.times(x, cell.W) + ops.times(cell.stabilized(dh, "dh_stabilizer"), cell.H) + cell.b
        return cell.projected(cell.activation(z))

    return rnn


def RNNUnit(
    shape: Any,
    cell_shape: Any = None,
    activation: Any = _SIGMOID,
    init: Any = _INIT,
    init_bias: Any = _ZERO,
    enable_self_stabilization: bool = _OFF,
    name: str = "",
) -> Function:
    """The older name of `RNNStep`."""
    return RNNStep(shape, cell_shape, activation, init, init_bias, enable_self_stabilization, name)
