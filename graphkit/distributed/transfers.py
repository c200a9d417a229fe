"""Internal: communication as nodes of a program.

A transfer is linear, so its gradient is the transposed transfer, to any order.

Ranks must communicate in one order, yet their programs differ when one has no samples: the compiler
would drop what only an empty array needs. So each call hands a number, the turn, to the next, and
the program ends by storing the last. The gradient of the turn orders the backward pass likewise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.distributed import job
from graphkit.graph.lower import Lowering
from graphkit.ir import Node, Shape, ShapeError, TensorType
from graphkit.ir.bodies import Hole
from graphkit.ir.primitives.external import Collective

_TURN = Buffer(np.zeros((), np.float32))

Move = Callable[[np.ndarray], np.ndarray]


class Transfer(NamedTuple):
    """What happens to an array and to its gradient, and the shape that results."""

    name: str
    forward: Move
    transpose: Move
    shape: Callable[[Shape], Shape] = tuple


def all_reducing() -> Transfer:
    """Every rank gets the sum."""
    return Transfer("all_reduce", job.summed, job.summed)


def broadcasting(root: int) -> Transfer:
    """Every rank gets the value of `root`."""
    return Transfer(
        f"broadcast from {root}", partial(job.sent_from, root), partial(job.summed_on, root)
    )


def gathering(axis: int) -> Transfer:
    """Every rank gets all values, joined along an axis."""
    moves = partial(_joined, axis), partial(_scattered, axis)
    return Transfer(f"all_gather on axis {axis}", *moves, partial(longer, axis))


def scattering(axis: int) -> Transfer:
    """Each rank gets its part of the sum."""
    moves = partial(_scattered, axis), partial(_joined, axis)
    return Transfer(f"reduce_scatter on axis {axis}", *moves, partial(_shorter, axis))


# In those four, each rank's result counts for itself, so gradients add up over the ranks. In the
# next four, a replicated value counts once, and each rank has the whole gradient for it.


def completing() -> Transfer:
    """From a partial sum to a replicated value."""
    return Transfer("the sum of partial values", job.summed, _unchanged)


def lending() -> Transfer:
    """From a replicated value to one that each rank uses for its own part of a result."""
    return Transfer("the use of a replicated value", _unchanged, job.summed)


def joining(axis: int) -> Transfer:
    """From a split value to a replicated one."""
    moves = partial(_joined, axis), partial(own_part, axis)
    return Transfer(f"the joining of axis {axis}", *moves, partial(longer, axis))


def splitting(axis: int) -> Transfer:
    """From a replicated value to a split one."""
    moves = partial(own_part, axis), partial(_joined, axis)
    return Transfer(f"the splitting of axis {axis}", *moves, partial(_shorter, axis))


def _unchanged(array: np.ndarray) -> np.ndarray:
    return array


def own_part(axis: int, array: np.ndarray) -> np.ndarray:
    """This rank's equal part of an array."""
    return np.split(array, job.size(), axis)[job.rank()]


def _joined(axis: int, array: np.ndarray) -> np.ndarray:
    return np.concatenate(job.stacked(array), axis)


def _scattered(axis: int, array: np.ndarray) -> np.ndarray:
    return job.own_row_summed(np.stack(np.split(array, job.size(), axis)))


def longer(axis: int, shape: Shape) -> Shape:
    """The shape of all ranks' parts together."""
    return ir.with_axis(shape, axis % len(shape), shape[axis] * job.size())


def _shorter(axis: int, shape: Shape) -> Shape:
    length = shape[axis]
    if not isinstance(length, int) or length % job.size():
        what = f"a length of {length}" if isinstance(length, int) else "a free length"
        raise ShapeError(f"cannot split {what} into equal parts for {job.size()} ranks.")
    return ir.with_axis(shape, axis % len(shape), length // job.size())


def transferred(
    lowering: Lowering, transfer: Transfer, nodes: Sequence[Node], in_turn: bool = True
) -> list[Node]:
    """The results of a transfer of each node. Unless `in_turn`, it runs only if it is used."""
    label = f"{transfer.name} (call {len(lowering.host_functions) // 2 + 1} in the graph)"
    functions = (
        partial(_moved, label, transfer.forward),
        partial(_moved, f"the gradient of {label}", transfer.transpose),
    )
    types = [TensorType(transfer.shape(node.shape), node.dtype) for node in nodes]
    return called(lowering, functions, nodes, types, in_turn)


def _moved(purpose: str, move: Move, *arrays: np.ndarray) -> list[np.ndarray]:
    job.meet(f"{purpose} with {job.described(arrays)}")
    return [move(np.asarray(array, order="C")) for array in arrays]


def called(
    lowering: Lowering,
    functions: Sequence[Callable[..., Sequence[np.ndarray]]],
    nodes: Sequence[Node],
    types: Sequence[TensorType],
    in_turn: bool = True,
    takes_device_arrays: bool = False,
) -> list[Node]:
    """The results of a function of arrays that communicates. A second one is its transpose."""
    if not takes_device_arrays:
        functions = [partial(_on_host, function) for function in functions]
    if lowering.step is not None:
        raise ShapeError("cannot communicate with other ranks from inside a loop or a branch.")
    # What is built for the rule of a custom gradient is no part of the program yet.
    in_turn = in_turn and not any(isinstance(x.op, Hole) for x in ir.toposort(nodes))
    turn = lowering.latest(_TURN) if in_turn else ir.literal(0, ir.FLOAT32)
    position = lowering.add_host_functions(*[partial(_passing_turn, f) for f in functions])
    call = Collective(position, (turn.type, *types), len(functions) > 1, position + 1)
    turn, *results = ir.results_of(call(turn, *nodes))
    if in_turn:
        lowering.write(_TURN, turn)
    return results


def _on_host(function: Any, *arrays: Any) -> Sequence[np.ndarray]:
    return function(*map(np.asarray, arrays))


def _passing_turn(function: Any, memory: Any, turn: np.ndarray, *arrays: np.ndarray) -> list[Any]:
    return [turn, *function(*arrays)]


def gradients_in_turn(lowering: Lowering, loss: Node, wrt: Sequence[Node]) -> list[Node]:
    """`ir.gradients` of a scalar, whose communication follows that of the forward pass."""
    if _TURN not in lowering.residents:
        return ir.gradients([loss], wrt)
    first, last = lowering.read(_TURN), lowering.latest(_TURN)
    *found, turn = ir.gradients([loss, last], [*wrt, first], [ir.literal(1, loss.dtype), last])
    lowering.write(_TURN, turn)
    return found
