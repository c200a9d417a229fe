"""`vmap`: a function of one entry, applied to all entries of an axis at once."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

from graphkit import ir
from graphkit.graph.bodies import Body, functions_like
from graphkit.graph.lower import Context, Role, Statistics, Tensor, common_size
from graphkit.graph.nodes import Takes, as_operands
from graphkit.graph.operation import operation
from graphkit.graph.structures import for_each_leaf, leaves, rebuilt
from graphkit.ir import INT64, Node, ShapeError
from graphkit.ir.bodies import downstream

__all__ = ["vmap"]


class _NoValue(ir.Composite):
    """An entry as seen from outside its `vmap`. Only a program that uses it expands it."""

    def infer(self, *inputs: Node) -> ir.TensorType:
        return ir.TensorType((), inputs[0].dtype)

    def vjp(self, *nodes: Node) -> list[Node]:
        return [self.expand()]

    def expand(self, *operands: Node) -> Node:
        raise ValueError(
            "a value from inside the function of a vmap is used outside it, where it has no entry. "
            "Return it from that function, and use the result of the vmap."
        )


@operation("Slice/entry", takes=Takes.ANYTHING)
def _entry(x: Tensor, axis: int) -> Tensor:
    """It gives the body's argument its type, and is never computed."""
    if not -x.rank <= axis < x.rank:
        raise ShapeError(
            f"has no axis {axis} for vmap to map over.\n"
            "The batch axis is not counted. For an operand that is shared, put None in in_axes."
        )
    along = x.node_axis(axis)
    shape = (*x.node.shape[:along], *x.node.shape[along + 1 :])
    return x.holding(ir.broadcast(_NoValue()(x.node), shape))


@operation(
    "Vmap/vmap", output_count=lambda results, **_: results, role=Role.ENCLOSES, takes=Takes.A_MIX
)
def _vmap(
    *operands: Tensor, bound: int, results: int, in_axes: Any, out_axes: Any, context: Context
) -> list[Tensor]:
    # The operands: an entry of each that is mapped, the values from outside, and the mapped ones.
    wholes = operands[bound:]
    nodes = [ir.move_axis(x.node, x.node_axis(k), 0) for x, k in zip(wholes, in_axes, strict=True)]
    lengths = [node.shape[0] for node in nodes]
    if (length := common_size(lengths)) is None:
        raise ShapeError(f"needs one length for the axes that it maps over, not {lengths}.")
    number = ir.hole((), INT64)  # it makes each entry's random draws its own
    entries = [x.holding(ir.hole(y.shape[1:], y.dtype)) for x, y in zip(wholes, nodes, strict=True)]
    lowering = context.lowering
    statistics, earlier = Statistics(lowering), dict(lowering.carried)
    lowering.entries.append(number)
    found = context.enter([*entries, *operands[len(entries) : bound]], step=number, runs_once=True)
    lowering.entries.pop()
    carried = {delay: x for delay, x in lowering.carried.items() if earlier.get(delay) is not x}

    holes = [number, *[x.node for x in entries]]
    roots = [*[y.node for y in found], *carried.values(), *statistics.values.values()]
    has_loop = any(isinstance(x.op, ir.Scan) for x in downstream(holes, roots))
    count = lowering.divisible(length) if has_loop else length
    stacks = [ir.assume_shape(x, (count, *x.shape[1:])) for x in (ir.Iota(length, INT64)(), *nodes)]
    stacks = ir.batched(roots, dict(zip(holes, stacks, strict=True)), count)
    updated = stacks[results + len(carried) :]
    statistics.close([ir.reshape(ir.reduce_mean(x, [0]), x.shape[1:]) for x in updated])
    stacks = [ir.assume_shape(x, (length, *x.shape[1:])) for x in stacks]
    lowering.carried.update(
        zip(carried, [ir.move_axis(x, 0, 1) for x in stacks[results:][: len(carried)]], strict=True)
    )
    return list(map(_placed, found, stacks, out_axes))


def _placed(entry: Tensor, stack: Node, axis: int) -> Tensor:
    if not -entry.rank - 1 <= axis <= entry.rank:
        raise ShapeError(f"has {axis} in out_axes, for a result of {entry.rank + 1} axes.")
    return entry.holding(ir.move_axis(stack, 0, len(entry.axes) + axis % (entry.rank + 1)))


def _whole_numbers(axes: list[Any], what: str) -> list[int]:
    if wrong := [x for x in axes if isinstance(x, bool) or not isinstance(x, Integral)]:
        raise TypeError(f"{what} holds the numbers of static axes, not {wrong[0]!r}.")
    return list(map(int, axes))


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` for each entry along a static axis of its operands, with the results stacked.

    `in_axes` is that axis, or a tuple with one for each operand. There, None marks an operand that
    all entries share. `out_axes` is where the results get the axis. Operands and results may be
    nested tuples, lists and dicts, and the two options may follow them down.

    `f` is called once, to build its graph. Each entry draws its own random numbers.

    >>> w = C.parameter(init=[1, 2])
    >>> slope = lambda x: C.gradients(C.square(C.reduce_sum(w * x)), w)
    >>> C.vmap(slope)([[1, 0], [0, 1], [1, 1]]).eval()  # a gradient for each row
    array([[2., 0.],
           [0., 4.],
           [6., 6.]], dtype=float32)
    """
    if not callable(f):
        raise TypeError(f"vmap takes a function, not {type(f).__name__}.")

    @functools.wraps(f, assigned=("__doc__",), updated=())
    def mapped(*operands: Any) -> Any:
        items, axes = leaves(operands), for_each_leaf(in_axes, operands, "in_axes")
        places = [k for k, axis in enumerate(axes) if axis is not None]
        if not places:
            raise ValueError("vmap needs an operand with an axis to map over.")
        along = _whole_numbers([axes[k] for k in places], "in_axes")
        wholes = as_operands([items[k] for k in places])
        body = Body([_entry(x, axis).output for x, axis in zip(wholes, along, strict=True)])
        entries = dict(zip(places, body.arguments, strict=True))
        returned = f(*rebuilt(operands, [entries.get(k, x) for k, x in enumerate(items)]))
        if not body.add(leaves(returned)):
            raise TypeError("vmap's function must return what it builds.")
        body.close()
        placed = _whole_numbers(for_each_leaf(out_axes, returned, "out_axes"), "out_axes")
        node = body.enclosed_by(_vmap, *wholes, in_axes=along, out_axes=placed)
        return functions_like(returned, node)

    return mapped
