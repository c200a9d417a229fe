"""Products of rounded operands, which a GPU's tensor cores multiply exactly and far faster."""

from graphkit import ir
from graphkit.ir import Node, Program, TensorType

_ROUNDINGS = ir.Elementwise("round_to_bfloat16"), ir.Elementwise("round_to_tf32")


class NarrowMatMul(ir.MatMul):
    """Of bfloat16 matrices, in float32."""

    def infer(self, left: Node, right: Node) -> TensorType:
        return TensorType(super().infer(left, right).shape, ir.FLOAT32)


def are_rounded(*operands: Node) -> bool:
    """Whether TF32 holds all their elements."""
    return all(_views(x)[-1].op in _ROUNDINGS for x in operands)


def round_before_rearranging(node: Node) -> Node | None:
    """Then a matrix and its transpose are rounded once."""
    (x,) = node.inputs
    is_view = isinstance(x.op, (ir.Transpose, ir.Reshape, ir.Broadcast))
    return x.op(node.op(*x.inputs)) if is_view else None


def narrowed(node: Node) -> Node | None:
    """A value that is rounded to bfloat16, in that dtype."""
    *views, rounding = _views(node)
    if rounding.op != _ROUNDINGS[0]:
        return None
    result = ir.cast(rounding.inputs[0], ir.BFLOAT16)
    for view in reversed(views):
        result = view.op(result)
    return result


def with_narrow_products(program: Program) -> Program:
    """A simplified program in which operands that are rounded to bfloat16 are also stored so."""
    new: dict[Node, Node] = {}
    for node in ir.toposort(program.roots):
        operands = [new[x] for x in node.inputs]
        narrow = (
            [x for x in map(narrowed, operands) if x is not None] if node.op == ir.MatMul() else []
        )
        new[node] = NarrowMatMul()(*narrow) if len(narrow) == 2 else node.op(*operands)
    return program.with_roots([new[root] for root in program.roots])


def _views(node: Node) -> list[Node]:
    """The node, and each under it down to the first that is no view."""
    found = [node]
    while isinstance(found[-1].op, ir.View):
        found += found[-1].inputs
    return found
