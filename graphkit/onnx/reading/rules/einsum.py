"""Einsum."""

from graphkit.graph.lower import Tensor
from graphkit.ir import Node, ShapeError
from graphkit.onnx.reading.call import Call, rule
from graphkit.ops.math.contraction import contracted


@rule("Einsum")
def _einsum(call: Call, *operands: Node, equation: str) -> Node:
    if len({x.dtype for x in operands}) != 1:
        raise ShapeError("needs operands of one dtype.")
    return contracted(equation, [Tensor(x) for x in operands]).node
