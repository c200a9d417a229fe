"""Arrays that are mostly zeros."""

from collections.abc import Callable, Sequence

from graphkit.ir.node import INT64, Composite, Node
from graphkit.ir.primitives.elementwise import cast, equal, is_nan, select, size_value
from graphkit.ir.primitives.indexing import Gather, ScatterAdd
from graphkit.ir.primitives.reductions import reduce_sum
from graphkit.ir.primitives.sources import Iota
from graphkit.ir.primitives.views import expand_dims, reshape
from graphkit.ir.sizes import Size

_ROWS = Gather(0, 0)


class Sparse(Composite):
    """Rows of `width` zeros, plus values at their indices: two operands with a row for each row.

    Ops that can work on the operands do, and then the full rows are never built.
    """

    width: int

    def expand(self, indices: Node, values: Node) -> Node:
        if indices.shape[-1] == 1:
            is_set = equal(Iota(self.width, indices.dtype)(), indices)
            return select(is_set | is_nan(values), values, 0)
        last = indices.rank - 1
        return ScatterAdd(Gather(last, last), (*indices.shape[:-1], self.width))(indices, values)

    def vjp(self, grad: Node, out: Node, *operands: Node) -> Sequence[Node | None]:
        indices, _ = operands
        return [None, Gather(indices.rank - 1, indices.rank - 1)(grad, indices)]

    def moved(self, rows: Node, move: Callable[[Node], Node]) -> Node:
        """`move(rows)`, where that picks or repeats whole rows and leaves the last axis alone."""
        return self(*map(move, rows.inputs))

    def kept_if(self, rows: Node, flags: Node) -> Node:
        """`rows`, with zeros in those whose flag is false. The flags' last axis has length 1."""
        indices, values = rows.inputs
        return self(indices, select(flags, values, 0))

    def times(self, rows: Node, table: Node, start: Size) -> Node:
        """The product of `rows` and as many of the table's rows, from `start` on."""
        indices, values = rows.inputs
        if start != 0:
            indices = cast(indices, INT64) + size_value(start, INT64)
        found = _ROWS(table, indices)
        weights, last = reshape(values, values.shape + (1,) * (table.rank - 1)), indices.rank - 1
        total = reduce_sum(select(equal(weights, 0), 0, found * weights), [last])
        return reshape(total, (*indices.shape[:last], *table.shape[1:]))


class SparseInPieces(Sparse):
    """Sparse rows with very different numbers of nonzeros, each cut into pieces of one size.

    The operands are `firsts`, which has each row's first piece on a last axis of length 1; the
    `indices` and `values` of all pieces; and `owners`, the first piece of each piece's row. Piece 0
    is a row of zeros. Only `firsts` follows the rows' axes, so no nonzero is ever repeated.
    """

    width: int

    def expand(self, firsts: Node, indices: Node, values: Node, owners: Node) -> Node:  # type: ignore[override]
        count = owners.shape[0]
        places = expand_dims(owners, 1) * self.width + indices
        rows = reshape(
            ScatterAdd(_ROWS, (count * self.width,))(places, values), (count, self.width)
        )
        return _ROWS(rows, reshape(firsts, firsts.shape[:-1]))

    def vjp(self, grad: Node, out: Node, *operands: Node) -> Sequence[Node | None]:
        return [None] * len(operands)  # they are data, for which no gradient can be asked

    def moved(self, rows: Node, move: Callable[[Node], Node]) -> Node:
        return self(move(rows.inputs[0]), *rows.inputs[1:])

    def kept_if(self, rows: Node, flags: Node) -> Node:
        return self.moved(rows, lambda firsts: select(flags, firsts, 0))

    def times(self, rows: Node, table: Node, start: Size) -> Node:
        firsts, indices, values, owners = rows.inputs
        pieces = Sparse(self.width)(indices, values)
        products = pieces.op.times(pieces, table, start)
        totals = ScatterAdd(_ROWS, products.shape)(owners, products)
        return _ROWS(totals, reshape(firsts, firsts.shape[:-1]))
