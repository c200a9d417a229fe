"""Mixed precision: products whose operands are rounded, while sums and results stay float32."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from graphkit.ir.attention import Attention, AttentionGradient
from graphkit.ir.convolution import Convolution, FilterGradient, TransposedConvolution
from graphkit.ir.floats import DROPPED_BITS, is_float
from graphkit.ir.loops import Final, Scan, Stacked
from graphkit.ir.node import FLOAT32, Composite, Node, Op, ShapeError, TensorType, postorder
from graphkit.ir.primitives.elementwise import Cast, Elementwise, elementwise
from graphkit.ir.primitives.indexing import Fail, ToIndex
from graphkit.ir.primitives.reductions import MatMul, TensorProduct
from graphkit.ir.primitives.sources import Input
from graphkit.ir.primitives.views import View
from graphkit.ir.program import Program
from graphkit.ir.sparse import Sparse

PRECISIONS = ("float32", *DROPPED_BITS)

#: For each kind of product, how many of its first operands are multiplied. The rest are masks.
_FACTORS: dict[type[Op], int] = {
    **dict.fromkeys([MatMul, TensorProduct, Convolution, TransposedConvolution, FilterGradient], 2),
    Attention: 3,
    AttentionGradient: 4,
}

#: For each input of a loop's body, the nodes whose values it takes.
_Sources = Mapping[Node, Sequence[Node]]


class Rounded(Composite):
    """The nearest number that `format`, "tf32" or "bfloat16", holds. It is still a float32."""

    format: str

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        if x.dtype != FLOAT32 or self.format not in DROPPED_BITS:
            raise ShapeError(f"cannot round {x.dtype} to {self.format}.")
        return x.type

    def expand(self, x: Node) -> Node:
        return elementwise(f"round_to_{self.format}", x)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad]


def with_precision(program: Program, precision: str, exact: Sequence[Node] = ()) -> Program:
    """A differentiated program, with the factors of its float32 products `Rounded`.

    Left alone are products that `exact` depend on in any way, those that an index is computed from
    by arithmetic, and those that only select rows.
    """
    if precision == "float32":
        return program
    order = postorder(program.roots, _parts)
    sources = _sources_in_loops(order)
    kept = {*postorder(exact, _parts), *_index_arithmetic(order, sources)}
    rounded = Rounded(precision)
    new: dict[Node, Node] = {}

    def rebuilt(node: Node) -> Node:
        op, operands = node.op, [new[x] for x in node.inputs]
        if isinstance(op, Scan):
            updates = tuple(new[x] for x in op.updates)
            return op.replacing(updates=updates)(*operands)
        if isinstance(op, Stacked):
            return Stacked(new[op.value])(*operands)
        if node in kept:
            return op(*operands)
        if count := _FACTORS.get(type(op), 0):
            if node.dtype == FLOAT32 and not _selects_rows(node, sources):
                operands[:count] = [x if x.op == rounded else rounded(x) for x in operands[:count]]
        elif _multiplies(node):
            definition = op.expand(*node.inputs)
            for inner in postorder([definition], lambda x: () if x in new else _parts(x)):
                if inner not in new:
                    new[inner] = rebuilt(inner)
            return new[definition]
        return op(*operands)

    for node in order:
        new[node] = rebuilt(node)
    return program.with_roots([new[root] for root in program.roots])


def _parts(node: Node) -> Sequence[Node]:
    """The operands, and the roots of a loop's body."""
    if isinstance(node.op, Scan):
        return (*node.inputs, *node.op.updates)
    return (*node.inputs, node.op.value) if isinstance(node.op, Stacked) else node.inputs


def _multiplies(node: Node) -> bool:
    """Whether it is a product, or a composite with one somewhere in its definition."""
    if type(node.op) in _FACTORS:
        return True
    if not isinstance(node.op, Composite):
        return False
    definition = node.op.expand(*node.inputs)
    inside = postorder([definition], lambda x: () if x in node.inputs else _parts(x))
    return any(_multiplies(x) for x in inside if x not in node.inputs)


def _sources_in_loops(order: Sequence[Node]) -> _Sources:
    """Bodies share their `Input` nodes, so one may have sources in several loops."""
    sources: dict[Node, list[Node]] = defaultdict(list)
    for scan in [x for x in order if isinstance(x.op, Scan)]:
        for slot, inner in enumerate(scan.op.body_inputs(scan.inputs)):
            sources[inner] += [scan.inputs[slot], *scan.op.updates[slot : slot + 1]]
    return sources


def _index_arithmetic(order: Sequence[Node], sources: _Sources) -> list[Node]:
    """The floats that integers are computed from. A comparison, as in `argmax`, ends the trail."""

    def floats_before(node: Node) -> list[Node]:
        before: Sequence[Node] = sources.get(node, node.inputs)
        if isinstance(node.op, Stacked):
            before = [node.op.value]
        elif isinstance(node.op, Final):
            (scan,) = node.inputs
            before = [scan.inputs[node.op.state], scan.op.updates[node.op.state]]
        return [x for x in before if is_float(x.dtype)]

    conversions = [x for x in order if isinstance(x.op, (Cast, ToIndex)) and x.dtype.kind in "iu"]
    return postorder([x for x in conversions if not isinstance(x.op, Fail)], floats_before)


def _selects_rows(product: Node, sources: _Sources) -> bool:
    """Whether a factor of a matrix product is sparse or one-hot, so that it is a lookup."""

    def restated(node: Node) -> Sequence[Node]:
        if isinstance(node.op, Input):
            return sources.get(node, ())[:1]
        if node.op == Elementwise("select") and all(x.size == 1 for x in node.inputs[1:]):
            return node.inputs[:1]
        return node.inputs if isinstance(node.op, (View, Cast)) else ()

    return isinstance(product.op, MatMul) and any(
        isinstance(x.op, Sparse) or x.op == Elementwise("equal")
        for x in postorder(product.inputs, restated)
    )
