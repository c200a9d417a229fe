"""How each buffer's elements are arranged.

A buffer is row-major, except that one axis may be moved to the end. A value takes that axis from
what it is computed from. So the channels of a convolution's result stay neighbours through
everything that follows, and no loop has to transpose them.
"""

from graphkit import ir
from graphkit.compiler.access import OPAQUE, PRODUCTS, is_repacked, merges_axes
from graphkit.ir import Node, Program, Shape, Size
from graphkit.ir.sizes import contiguous_strides, dot, estimate


class Strides:
    """Where the elements of the stored nodes are."""

    def __init__(self, program: Program, order: list[Node], stored: set[Node]) -> None:
        self.stored = stored
        self._innermost: dict[Node, int] = {}
        for node in order:
            axis = self._inherited(node)
            if axis is not None and node.shape[axis] != 1 and axis != _last_axis(node):
                self._innermost[node] = axis
        row_major = list(program.outputs)
        for node in order:
            if (isinstance(node.op, OPAQUE) and not isinstance(node.op, PRODUCTS)) or (
                merges_axes(node) and self._through_reshape(node) is None
            ):
                row_major += node.inputs
            elif isinstance(node.op, ir.Elementwise):
                row_major += [x for x in node.inputs if is_repacked(x, node)]
        for node in row_major:
            self._innermost.pop(node, None)

    def of(self, buffer: Node) -> Shape:
        """The strides of a stored node."""
        return _strides(buffer.shape, self._innermost.get(buffer))

    def of_reshaped(self, reshape: Node) -> Shape:
        """The strides with which a reshape that merges axes reads its operand's buffer."""
        return _strides(reshape.shape, self._through_reshape(reshape))

    def locate(self, node: Node, index: Shape) -> tuple[Node, Size]:
        """For a strided view of a stored node: that node, and the offset of an element."""
        while node not in self.stored and not merges_axes(node):
            index, node = node.op.source_index(index, node.inputs[0]), node.inputs[0]
        if node in self.stored:
            return node, dot(index, self.of(node))
        return node.inputs[0], dot(index, self.of_reshaped(node))

    def _inherited(self, node: Node) -> int | None:
        op, known = node.op, self._innermost
        if isinstance(op, ir.Transpose):
            return op.order.index(known.get(node.inputs[0], _last_axis(node.inputs[0])))
        if not any(operand in known for operand in node.inputs):
            return None
        if isinstance(op, ir.Reshape):
            return self._through_reshape(node)
        if isinstance(op, (*OPAQUE, ir.Gather, ir.ScatterAdd)):
            return None
        largest = max(node.inputs, key=lambda x: (estimate(x.size), x in known))
        if largest not in known:
            return None
        if isinstance(op, ir.Windows):
            return known[largest] + (known[largest] > op.axis)
        return known[largest] + node.rank - largest.rank

    def _through_reshape(self, node: Node) -> int | None:
        """The operand's innermost axis among the result's, if the reshape leaves it whole."""
        (x,) = node.inputs
        if x not in self._innermost:
            return None
        axis = self._innermost[x]
        place = ir.product(x.shape[:axis]), x.shape[axis]
        return next(
            (k for k, n in enumerate(node.shape) if (ir.product(node.shape[:k]), n) == place), None
        )


def _last_axis(node: Node) -> int:
    return max([axis for axis, size in enumerate(node.shape) if size != 1], default=0)


def _strides(shape: Shape, innermost: int | None) -> Shape:
    if innermost is None:
        return contiguous_strides(shape)
    moved = contiguous_strides((*shape[:innermost], *shape[innermost + 1 :], shape[innermost]))
    return (*moved[:innermost], 1, *moved[innermost:-1])
