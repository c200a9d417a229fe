"""`optimized_rnnstack`: layers of cuDNN's cells, with all their weights in one parameter."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.axis import InferredDimension
from graphkit.graph.lower import Context, Tensor, advance, take_steps
from graphkit.graph.operation import operation
from graphkit.ir import Node, Shape, ShapeError
from graphkit.ops.composites import Relu, Sigmoid
from graphkit.ops.math.products import contract

__all__ = ["optimized_rnnstack"]

#: Each layer is built, so a mere number could otherwise take any time.
_MAX_LAYERS = 1000

# ---- Cells: from the projections of the input and of h, and the states, to the new states


def _gates(stacked: Node, count: int) -> list[Node]:
    width = stacked.shape[1] // count
    return [ir.narrow(stacked, 1, k * width, width) for k in range(count)]


def _lstm(from_x: Node, from_h: Node, h: Node, c: Node) -> list[Node]:
    admit, forget, candidate, emit = _gates(from_x + from_h, 4)
    c = Sigmoid()(forget) * c + Sigmoid()(admit) * ir.tanh(candidate)
    return [Sigmoid()(emit) * ir.tanh(c), c]


def _gru(from_x: Node, from_h: Node, h: Node) -> list[Node]:
    reset, update, _ = map(Sigmoid(), _gates(from_x + from_h, 3))
    candidate = ir.tanh(_gates(from_x, 3)[2] + reset * _gates(from_h, 3)[2])
    return [(1 - update) * candidate + update * h]


class _Cell(NamedTuple):
    gates: int
    states: int
    step: Callable[..., list[Node]]


_CELLS = {
    "lstm": _Cell(4, 2, _lstm),
    "gru": _Cell(3, 1, _gru),
    "rnnTanh": _Cell(1, 1, lambda from_x, from_h, h: [ir.tanh(from_x + from_h)]),
    "rnnReLU": _Cell(1, 1, lambda from_x, from_h, h: [Relu()(from_x + from_h)]),
}

# ---- The packed weights


class Packed(NamedTuple):
    """Internal: where a matrix or a bias lies among the flattened weights."""

    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)


def weight_layout(
    input_size: int, hidden_size: int, num_layers: int, bidirectional: bool, recurrent_op: str
) -> list[list[list[Packed]]]:
    """Internal: for each layer and direction, the matrices for x and for h, then their biases."""
    if recurrent_op not in _CELLS:
        raise ShapeError(f"has no recurrent_op {recurrent_op!r}.\nGive one of {list(_CELLS)}.")
    if min(hidden_size, num_layers) < 1:
        raise ShapeError("needs a hidden_size and a num_layers of at least 1.")
    if num_layers > _MAX_LAYERS:
        raise ShapeError(f"takes at most {_MAX_LAYERS} layers, not {num_layers}.")
    rows, directions = _CELLS[recurrent_op].gates * hidden_size, 1 + bool(bidirectional)
    end = 0

    def place(*shape: int) -> Packed:
        nonlocal end
        start, end = end, end + math.prod(shape)
        return Packed(start, shape)

    matrices = [
        [[place(rows, width), place(rows, hidden_size)] for _ in range(directions)]
        for width in [input_size] + [directions * hidden_size] * (num_layers - 1)
    ]
    return [[[*pair, place(rows), place(rows)] for pair in layer] for layer in matrices]


def _weight_count(layout: list[list[list[Packed]]]) -> int:
    return sum(part.size for layer in layout for parts in layer for part in parts)


def _settle_weights(operand: Shape, weights: Shape, **options: Any) -> tuple[Shape, Shape]:
    width = operand[0] if len(operand) == 1 else None
    if not isinstance(width, int) or width == InferredDimension or InferredDimension not in weights:
        return operand, weights
    count, hidden = _weight_count(weight_layout(width, **options)), options["hidden_size"]
    return operand, (count,) if len(weights) == 1 else (count // hidden, hidden)


# ---- The stack


@operation("OptimizedRNNStack/optimized_rnnstack", settle=_settle_weights)
def optimized_rnnstack(
    operand: Tensor,
    weights: Tensor,
    hidden_size: int,
    num_layers: int,
    bidirectional: bool = False,
    recurrent_op: str = "lstm",
    *,
    context: Context,
) -> Tensor:
    """The last layer's h, of a stack of "lstm", "gru", "rnnTanh" or "rnnReLU" cells.

    Give `weights` the shape `(C.InferredDimension, 1)`. Flattened, they hold a matrix for x and one
    for h, each (gates * hidden_size, inputs), for each layer and direction; then two biases for
    each. The equations and the order of the gates are those of cuDNN and PyTorch.
    """
    if operand.rank != 1 or not isinstance(operand.shape[0], int):
        raise ShapeError("needs a sequence of vectors of a fixed length.\nReshape the operand.")
    layout = weight_layout(operand.shape[0], hidden_size, num_layers, bidirectional, recurrent_op)
    count = _weight_count(layout)
    if weights.axes or ir.product(weights.shape) != count:
        raise ShapeError(
            f"needs {count} weights, without a batch axis.\n"
            "Give the parameter the shape (C.InferredDimension, 1)."
        )
    flat, cell = ir.reshape(weights.node, (count,)), _CELLS[recurrent_op]
    batch, last_step = operand.node.shape[0], operand.whole_steps.column - 1
    zeros = ir.full((batch, num_layers * cell.states, hidden_size), 0, flat.dtype)
    resumed, carried = context.lowering.resume(context.node, zeros), []
    x = operand
    for number, layer in enumerate(layout):
        outputs = []
        for is_reversed, places in zip((False, True), layer, strict=False):
            own = [ir.reshape(ir.narrow(flat, 0, at.start, at.size), at.shape) for at in places]
            first = [
                ir.narrow(zeros if is_reversed else resumed, 1, number * cell.states + k, 1)
                for k in range(cell.states)
            ]
            states = _run_layer(cell, x, own, first, is_reversed)
            outputs.append(states[0])
            carried += [] if is_reversed else [take_steps(state, last_step) for state in states]
        x = x.holding(ir.concatenate(outputs, 2))
    context.lowering.carried[context.node] = ir.concatenate(carried, 1)
    return x


def _run_layer(
    cell: _Cell, x: Tensor, weights: list[Node], first: list[Node], is_reversed: bool
) -> list[Node]:
    """Each state at all steps. The input is projected once, before the loop."""
    for_x, for_h, bias_x, bias_h = weights
    from_x = contract(x, Tensor(ir.transpose_matrix(for_x)), 1).node + bias_x
    loop = ir.Loop(x.node.shape[1], is_reversed)
    states = [loop.state(ir.reshape(state, state.shape[::2])) for state in first]
    from_h = ir.matmul(states[0], ir.transpose_matrix(for_h)) + bias_h
    following = cell.step(loop.slice(ir.move_axis(from_x, 1, 0)), from_h, *states)
    for state, value in zip(states, following, strict=True):
        advance(loop, x.steps, state, value)
    return [ir.move_axis(stack, 0, 1) for stack in loop.finish(following)[0]]
