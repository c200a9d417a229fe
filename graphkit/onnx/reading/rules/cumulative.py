"""Running sums and products."""

from graphkit import ir
from graphkit.ir import FLOAT64, Node
from graphkit.onnx.reading.call import Call, axis_of, rule


@rule("CumSum", "CumProd")
def _cumulative(call: Call, x: Node, along: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (axis,) = [axis_of(axis, x.rank) for axis in call.numbers(along)]
    if x.size == 0:
        return x
    combine = "add" if call.operator == "CumSum" else "multiply"
    wide = FLOAT64 if x.dtype.kind == "f" else x.dtype  # or a long sum loses its small terms
    steps = ir.move_axis(x, axis, 0)
    loop = ir.Loop(steps.shape[0], bool(reverse))
    before = loop.state(ir.full(steps.shape[1:], ir.identity_of(combine, wide), wide))
    after = ir.elementwise(combine, before, ir.cast(loop.slice(steps), wide))
    loop.update(before, after)
    (totals,), _ = loop.finish([ir.cast(before if exclusive else after, x.dtype)])
    return ir.move_axis(totals, 0, axis)
