"""How one node reads another: the facts that storage, fusion and nest building share."""

from collections.abc import Container

from graphkit import ir
from graphkit.ir import Node, Shape
from graphkit.ir.sizes import estimate


class Native(ir.Op):
    """An op that only the compiler makes, for a target that has a kernel for it."""


PRODUCTS = (ir.MatMul, ir.TensorProduct)
#: Ops that run as a step of their own, on operands that are in memory.
OPAQUE = (
    *PRODUCTS,
    ir.TopIndices,
    ir.HostCall,
    ir.NativeCall,
    ir.Scan,
    ir.Part,
    ir.Composite,
    Native,
)
#: Ops that a loop nest can write, but whose elements are not ready until the nest has ended.
COLLECTING = (ir.Reduce, ir.ScatterAdd, ir.Concatenate)


def squeezed(shape: Shape) -> Shape:
    """`shape` without its axes of length 1, which need no loop."""
    return tuple([size for size in shape if size != 1])


def merges_axes(node: Node) -> bool:
    """Whether `node` is a reshape that can be read without divisions only from memory."""
    return isinstance(node.op, ir.Reshape) and not node.op.only_splits(node.inputs[0])


def is_strided_view(node: Node) -> bool:
    """Whether `node` is its operand's memory seen with other strides."""
    return isinstance(node.op, ir.View) and not isinstance(node.op, ir.Pad)


def is_repacked(operand: Node, user: Node) -> bool:
    """Whether a transposed input is read so often that it pays to copy it into row-major order."""
    is_transposed, node = False, operand
    while is_strided_view(node):
        is_transposed, node = is_transposed or isinstance(node.op, ir.Transpose), node.inputs[0]
    is_reread = is_transposed and estimate(user.size) >= 16 * estimate(operand.size)
    return is_reread and isinstance(node.op, ir.Input)


def is_aligned(node: Node, position: int) -> bool:
    """Whether each turn of the loop that computes `node` reads its own element of an operand."""
    op, operand = node.op, node.inputs[position]
    if isinstance(op, (ir.Reduce, ir.Concatenate)):
        return True
    if isinstance(op, ir.ScatterAdd):
        return squeezed(operand.shape) == squeezed(node.inputs[1].shape)
    if isinstance(op, ir.Gather) and position == 0:
        return False
    if isinstance(op, (ir.Elementwise, ir.Cast, ir.ToIndex, ir.Gather, ir.Broadcast, ir.Reshape)):
        return operand.shape == node.shape or squeezed(operand.shape) == squeezed(node.shape)
    return False


def inlined(node: Node, stored: Container[Node], limit: int = 2**62) -> list[Node]:
    """The nodes that a loop visits to compute `node`, down to and including those it loads.

    The search stops once it has found more than `limit`.
    """
    found, seen = [node], {node}
    for current in found:
        if len(found) > limit:
            break
        if current is node or current not in stored:
            for operand in current.inputs:
                if operand not in seen:
                    seen.add(operand)
                    found.append(operand)
    return found


#: Costs are counted in vector instructions.
LOAD_COST, CHECK_COST, GATHER_COST = 1, 6, 16
#: A gather of rows that are this long loads whole vectors.
_ROW, _ROW_COST = 16, 4


def is_cheap(node: Node, stored: Container[Node], budget: int) -> bool:
    """Whether an element of `node` can be computed from stored values within `budget`."""
    limit = 4 * budget  # views, literals and scalars are free, but not without end
    nodes = inlined(node, stored, limit)
    return len(nodes) <= limit and sum(_cost(part, part in stored) for part in nodes) <= budget


def _cost(node: Node, is_loaded: bool) -> int:
    if node.size == 1:
        return 0  # computed once, outside the loops
    if is_loaded:
        return LOAD_COST
    if isinstance(node.op, ir.Elementwise):
        return ir.FUNCTIONS[node.op.name].cost
    if isinstance(node.op, ir.Gather):
        is_by_rows = estimate(ir.product(node.inputs[0].shape[node.op.axis + 1 :])) >= _ROW
        return _ROW_COST if is_by_rows else GATHER_COST
    if isinstance(node.op, ir.ToIndex):
        return CHECK_COST
    return 0 if is_strided_view(node) else 1
