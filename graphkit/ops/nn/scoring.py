"""Internal: how losses and metrics line up scores with what they should have been."""

from typing import Any, NamedTuple

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.lower import Tensor, broadcast_together, common_size
from graphkit.ir import INT64, Node, ShapeError

#: The default class axis. CNTK's shapes and checks are different for every other.
LAST_AXIS = (-1, Axis(-1))


def scores_and_targets(scores: Tensor, target: Tensor, axis: Any) -> list[Tensor]:
    """Both in one shape. Class numbers, which would broadcast into nonsense, are refused."""
    while target.rank > scores.rank and target.shape[0] == 1:
        target = target.reshaped(target.shape[1:])
    classes = [x.shape[-1] if x.rank else 1 for x in (scores, target)]
    if axis in LAST_AXIS and common_size(classes) is None:
        raise ShapeError(
            f"needs a target for each of the {classes[0]} scores, but got {classes[1]}.\n"
            "Turn class numbers into vectors with C.one_hot."
        )
    return broadcast_together(scores, target)


def without_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` less the given axes of its node, static or dynamic, which have length 1."""
    shape = tuple(length for k, length in enumerate(x.node.shape) if k not in axes)
    dynamic = tuple(axis for k, axis in enumerate(x.axes) if k not in axes)
    return Tensor(ir.reshape(x.node, shape), dynamic)


def count(is_true: Node, axis: int, like: Node) -> Node:
    """How many are true along `axis`, which keeps length 1, in the dtype of `like`."""
    return ir.reduce_sum(ir.cast(is_true, like.dtype), [axis])


def ranking_columns(*operands: Tensor) -> list[Node]:
    """Operands with one number for each sample, as columns with a row for each sample."""
    if any(len(x.axes) != 1 or ir.product(x.shape) != 1 for x in operands):
        raise ShapeError(
            "needs operands with a batch axis, no sequence axis, and one number in each sample."
        )
    return [ir.reshape(x.node, (x.node.size, 1)) for x in broadcast_together(*operands)]


class Queries(NamedTuple):
    """Samples that are ranked in groups. The fields are columns, with a row for each sample.

    A column against a transposed one is a square, in which row i compares sample i with all others.
    """

    score: Node
    gain: Node
    #: Neighbours with the same whole number here are the results of one query.
    group: Node

    @property
    def is_first(self) -> Node:
        """Whether each sample is the first of its query."""
        return ir.equal(self._start, self._position)

    @property
    def same_query(self) -> Node:
        """The square that tells which pairs of samples compete."""
        return ir.equal(self._start, ir.transpose_matrix(self._start))

    def rank_by(self, key: Node) -> Node:
        """Each sample's place in its query, from 0 for the largest key.

        A tie earns nothing: the smaller gain goes first, and after that the earlier sample.
        """
        is_ahead = ir.transpose_matrix(self._position) < self._position
        for column in (-self.gain, key):
            other = ir.transpose_matrix(column)
            is_ahead = (other > column) | (ir.equal(other, column) & is_ahead)
        return count(is_ahead & self.same_query, 1, like=self.score)

    def total(self, column: Node) -> Node:
        """For each sample, the sum of `column` over its query."""
        return ir.reduce_sum(ir.select(self.same_query, ir.transpose_matrix(column), 0), [1])

    def percentage(self, shares: Node) -> Node:
        """The mean over the queries of their samples' summed `shares`, as CNTK reports it.

        That is in percent, and times the number of samples, by which a Trainer divides.
        """
        shares = ir.select(ir.is_nan(self.score), float("nan"), shares)
        queries = ir.maximum(count(self.is_first, 0, like=shares), 1)
        mean = ir.reshape(ir.reduce_sum(shares, [0]) / queries, ())
        return mean * 100 * ir.size_value(shares.size, shares.dtype)

    @property
    def _position(self) -> Node:
        return ir.positions(self.group.shape, 0, INT64)

    @property
    def _start(self) -> Node:
        """Where each sample's query begins: after the last earlier sample of another group."""
        group, other = ir.floor(self.group), ir.transpose_matrix(self._position)
        is_before = ir.not_equal(group, ir.transpose_matrix(group)) & (other < self._position)
        return ir.reduce("maximum", ir.select(is_before, other + 1, 0), [1])
