"""Learning to rank."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.graph.lower import Tensor
from graphkit.graph.operation import operation
from graphkit.ir import Composite, Node
from graphkit.ops import composites
from graphkit.ops.nn.scoring import Queries, ranking_columns

__all__ = ["lambda_rank"]


def _discount(rank: Node) -> Node:
    return 1 / ir.log(rank + 2)


def _worth(queries: Queries) -> Node:
    """Each gain as a share of the discounted gain that the best order of its query would earn."""
    best = queries.total(queries.gain * _discount(queries.rank_by(queries.gain)))
    return composites.GuardedDivide()(queries.gain, best)


class _LambdaRank(Composite):
    """A step function of the scores, with the slope of a logistic loss on each pair."""

    def expand(self, score: Node, gain: Node, group: Node) -> Node:
        queries = Queries(score, gain, group)
        earned = _worth(queries) * _discount(queries.rank_by(score))
        return queries.percentage(ir.cast(queries.is_first, score.dtype) - earned)

    def vjp(
        self, grad: Node, out: Node, score: Node, gain: Node, group: Node
    ) -> Sequence[Node | None]:
        def lead(column: Node) -> Node:
            return column - ir.transpose_matrix(column)

        queries = Queries(score, gain, group)
        change_on_swap = lead(_worth(queries)) * lead(_discount(queries.rank_by(score)))
        deserved = ir.sign(lead(gain))
        pull = (
            deserved * ir.absolute(change_on_swap) * composites.Sigmoid()(-deserved * lead(score))
        )
        return [-grad * ir.reduce_sum(ir.select(queries.same_query, pull, 0), [1]), None, None]


@operation("LambdaRank/lambda_rank")
def lambda_rank(output: Tensor, gain: Tensor, group: Tensor) -> Tensor:
    """`100 * (1 - mean NDCG)` times the number of samples: one number for the batch.

    Neighbouring samples with the same whole number in `group` are one query, ranked by `output`.
    Its gains may come in any order; if all are 0, so is its NDCG. The gradient is LambdaRank's:
    each pair is pushed towards its right order, by as much as swapping it would change the NDCG.

    Time is quadratic in the size of the batch, and memory can be.
    """
    return Tensor(_LambdaRank()(*ranking_columns(output, gain, group)))
