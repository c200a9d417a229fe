"""Drawing classes at random, in proportion to their weights.

Weights must not be negative, and enough of them must be positive. Constant weights that break this
rule are refused, and computed ones give NaN. Weights get no gradient.
"""

import math
import operator
from typing import NamedTuple

from graphkit import ir
from graphkit.graph.lower import Context, Tensor
from graphkit.graph.nodes import Constant, Variable
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import INT64, Node, ShapeError
from graphkit.ops import composites

__all__ = ["random_sample", "random_sample_inclusion_frequency"]

#: The number of tries is sought over a factor of e**64, down to float32's precision.
_LOG_RANGE, _BISECTIONS = 64.0, 28


class Sampler(NamedTuple):
    """Internal: a way to draw `samples` out of `classes` classes."""

    #: A vector that sums to 1, or is all NaN if the weights are invalid.
    probabilities: Node
    classes: int
    samples: int
    allow_duplicates: bool

    def draw(self, context: Context, seed: int) -> Node:
        """A vector of int64 class numbers, new on every run."""

        def winners(weights: Node, places: int) -> Node:
            # In a race with exponential times, each wins with a chance in proportion to its speed.
            times = -ir.log1p(-context.random_uniform(weights.shape, weights.dtype, seed))
            return ir.TopIndices(places)(weights / times)

        if not self.allow_duplicates:
            return winners(self.probabilities, self.samples)
        # Choosing a row and then a column takes 2 * sqrt(classes) random numbers for each draw.
        side = math.isqrt(self.classes - 1) + 1
        square = ir.reshape(ir.pad(self.probabilities, 0, 0, side**2 - self.classes), (side, side))
        row_sums = ir.transpose_matrix(ir.reduce_sum(square, [1]))
        row = ir.reshape(winners(ir.broadcast(row_sums, (self.samples, side)), 1), (self.samples,))
        return row * side + ir.reshape(winners(ir.Gather(0, 0)(square, row), 1), (self.samples,))

    def expected_counts(self) -> Node:
        """How often each class is in a draw, on average."""
        if self.allow_duplicates or self.samples == 1:
            return self.probabilities * self.samples
        # Repeats are drawn again, so find the number of tries that yields enough distinct classes.
        log_of_miss = ir.log1p(-self.probabilities)
        tries = ir.full((1,), self.samples, log_of_miss.dtype)
        for halvings in range(1, _BISECTIONS + 1):
            more = tries * math.exp(_LOG_RANGE / 2**halvings)
            distinct = ir.reduce_sum(-ir.expm1(more * log_of_miss), [0])
            tries = ir.select(distinct <= self.samples, more, tries)
        return -ir.expm1(tries * log_of_miss)


def sampler(weights: Tensor, source: Variable, count: int, allow_duplicates: bool) -> Sampler:
    """Internal: the sampler for `weights`, which are the value of `source`."""
    classes = ir.product(weights.shape)
    if weights.axes or not isinstance(classes, int) or weights.shape[-1:] != (classes,):
        raise ShapeError("needs one vector of sampling weights, of fixed length, for the batch.")
    if operator.index(count) < 1:
        raise ShapeError(f"needs to draw at least one sample, not {count}.")
    needed = 1 if allow_duplicates else count
    if needed > classes:
        raise ShapeError(f"cannot draw {needed} different classes out of {classes}.")
    if isinstance(source, Constant) and (
        (source.value < 0).any() or (source.value > 0).sum() < needed
    ):
        raise ShapeError(f"needs no negative sampling weight, and at least {needed} positive.")
    vector = composites.stop_gradient(ir.reshape(weights.node, (classes,)))
    positive = ir.reduce_sum(ir.cast(vector > 0, INT64), [0])
    is_valid = (positive >= needed) & (ir.reduce("minimum", vector, [0]) >= 0)
    total = ir.select(is_valid, ir.reduce_sum(vector, [0]), math.nan)
    return Sampler(vector / total, classes, count, allow_duplicates)


@operation("RandomSample/random_sample")
def random_sample(
    weights: Tensor,
    num_samples: int,
    allow_duplicates: bool,
    seed: int = _AUTOMATIC,
    *,
    context: Context,
) -> Tensor:
    """A (num_samples, classes) matrix of one-hot rows, new on every run. `eval` gives it as CSR."""
    source = sampler(weights, context.node.inputs[0], num_samples, allow_duplicates)
    drawn = ir.expand_dims(source.draw(context, seed), 1)
    is_drawn = ir.equal(drawn, ir.Iota(source.classes, INT64)())
    return Tensor(composites.keeping_nan(is_drawn, source.probabilities))


@operation("RandomSampleInclusionFrequency/random_sample_inclusion_frequency")
def random_sample_inclusion_frequency(
    weights: Tensor,
    num_samples: int,
    allow_duplicates: bool,
    seed: int = _AUTOMATIC,
    *,
    context: Context,
) -> Tensor:
    """How often `random_sample` draws each class, on average. The sum is `num_samples`.

    Without duplicates this is the estimate `1 - (1 - p) ** tries`. CNTK finds `tries` by random
    trials. Here it is solved for, so the result is the same for every `seed`.
    """
    source = sampler(weights, context.node.inputs[0], num_samples, allow_duplicates)
    return Tensor(ir.reshape(source.expected_counts(), weights.shape))
