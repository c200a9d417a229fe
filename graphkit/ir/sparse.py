"""Arrays that are mostly zeros."""

from collections.abc import Sequence

from graphkit.ir.node import Composite, Node
from graphkit.ir.primitives.elementwise import equal, is_nan, select
from graphkit.ir.primitives.indexing import Gather, ScatterAdd
from graphkit.ir.primitives.sources import Iota


class Sparse(Composite):
    """Rows of `width` zeros, plus values at their indices: two operands with a row for each row.

    Ops that can work on the two operands do, and then the full rows are never built.
    """

    width: int

    def expand(self, indices: Node, values: Node) -> Node:
        if indices.shape[-1] == 1:
            is_set = equal(Iota(self.width, indices.dtype)(), indices)
            return select(is_set | is_nan(values), values, 0)
        last = indices.rank - 1
        return ScatterAdd(Gather(last, last), (*indices.shape[:-1], self.width))(indices, values)

    def vjp(self, grad: Node, out: Node, indices: Node, values: Node) -> Sequence[Node | None]:
        return [None, Gather(indices.rank - 1, indices.rank - 1)(grad, indices)]
