"""Rearranging a weight once before a loop, for the products that read it in every turn.

A tile of a product walks down a few columns of its right operand. In a wide matrix those are far
apart in memory. In a copy that is cut into panels of so many columns, they are one run.
"""

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.compiler.memory import byte_count
from graphkit.compiler.nest import Address, Load, Nest, Write, loop_name
from graphkit.compiler.steps import Product, Schedule, Step
from graphkit.compiler.target import Target
from graphkit.ir import FLOAT32, Node, TensorType
from graphkit.ir.sizes import divides, estimate, symbols_of

#: A matrix of fewer bytes stays in the nearest cache however it lies.
_MIN_BYTES = 2**15
#: The most for one loop. Panels are a second copy, and a large model has no memory for that.
_MAX_BYTES = 2**24
#: A product of fewer rows has no tiles, and reads its weight as it lies.
_MIN_ROWS = 4


class Panels(Native):
    """The right operand of `product`, which lies in the given buffer, as (panels, depth, width)."""

    product: Product
    width: int

    def infer(self, buffer: Node) -> TensorType:
        shape = self.product.columns // self.width, self.product.depth, self.width
        return TensorType(shape, buffer.dtype)


def with_panels(
    body: Schedule, weights: dict[Node, Node], target: Target
) -> tuple[Schedule, dict[Node, Node], list[Step]]:
    """The body, whose products read panels as a third operand where that pays.

    `weights` gives the outer buffer for each of its own that no turn changes. The other results are
    the same for the panels, and the steps that fill those.
    """
    steps, panels, filling = list[Step](), dict[Node, Node](), list[Step]()
    room = _MAX_BYTES
    for step in body.steps:
        if isinstance(step.work, Product) and (weight := step.reads[1]) in weights:
            width = target.panel_width * FLOAT32.itemsize // weight.dtype.itemsize
            if width and _is_worthwhile(step.work, width, weight):
                # Only the right operand counts, so that products of one weight share its panels.
                right = step.work._replace(rows=0, left=step.work.right)
                op, outer = Panels(right, width), weights[weight]
                if op(weight) not in panels and (size := byte_count(op(weight), {})) <= room:
                    room -= size
                    panels[op(weight)] = op(outer)
                    filling.append(Step(_filling(op, op(outer)), (outer,), (op(outer),)))
                if op(weight) in panels:
                    step = step._replace(reads=(*step.reads, op(weight)))
        steps.append(step)
    return Schedule((*body.inputs, *panels), tuple(steps), body.outputs), panels, filling


def _is_worthwhile(product: Product, width: int, weight: Node) -> bool:
    if product.stack != 1 or symbols_of(product.depth, product.columns, *product.right):
        return False
    if isinstance(product.rows, int) and product.rows < _MIN_ROWS:
        return False
    size = estimate(product.depth * product.columns) * weight.dtype.itemsize
    return size > _MIN_BYTES and divides(width, product.columns) and not product.left_rows


def _filling(op: Panels, panels: Node) -> Nest:
    (panel, row, place), right = [ir.symbol(loop_name(k)) for k in range(3)], op.product.right
    column = panel * op.width + place
    source = Address(0, right.offset + row * right.row_stride + column * right.column_stride)
    target = Address(1, (panel * op.product.depth + row) * op.width + place)
    return Nest(
        panels.shape, (Load(source, None, panels.dtype),), (Write(target, 0, None, panels.size),)
    )
