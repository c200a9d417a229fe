"""Convolutions for a library, which takes images and filters with their channels innermost."""

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.compiler.tensor_cores import are_rounded
from graphkit.ir import Node, Shape, TensorType

CONVOLUTIONS = ir.Convolution, ir.TransposedConvolution, ir.FilterGradient


class ChannelsLast(Native):
    """One of `CONVOLUTIONS`, with the second axis of its operands and its result moved last."""

    convolution: ir.Composite
    shape: Shape
    #: Whether the operands have so few digits that tensor cores multiply them exactly.
    is_rounded: bool

    def infer(self, first: Node, second: Node) -> TensorType:
        return TensorType(self.shape, first.dtype)

    def plain(self, *operands: Node) -> list[Node]:
        """The same value without this op."""
        return [_last(self.convolution(*[ir.move_axis(x, x.rank - 1, 1) for x in operands]))]


def with_channels_last(node: Node) -> Node | None:
    """A convolution in this form. The moves cost nothing if its neighbours lie that way too."""
    if not isinstance(node.op, CONVOLUTIONS) or 0 in (x.size for x in node.inputs):
        return None
    result = ChannelsLast(node.op, _last(node).shape, are_rounded(*node.inputs))(
        *map(_last, node.inputs)
    )
    return ir.move_axis(result, node.rank - 1, 1)


def _last(x: Node) -> Node:
    return ir.move_axis(x, 1, x.rank - 1)
