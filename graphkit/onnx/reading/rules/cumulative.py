"""Running sums and products."""

from graphkit import ir
from graphkit.ir import Node
from graphkit.onnx.reading.call import Call, axis_of, rule


@rule("CumSum", "CumProd")
def _cumulative(call: Call, x: Node, along: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (axis,) = [axis_of(axis, x.rank) for axis in call.numbers(along)]
    if call.operator == "CumSum":
        return ir.RunningSum(axis, bool(exclusive), bool(reverse))(x)
    return ir.running_total("multiply", x, axis, bool(exclusive), bool(reverse))
