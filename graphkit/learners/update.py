"""Internal: a rule with clipping and regularisation around it, as a pure function."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.ir import Node
from graphkit.learners.rules import Nodes, Progress, Rule, root
from graphkit.learners.scalars import Scalar
from graphkit.learners.schedules import IGNORE, TrainingSchedule, as_schedule
from graphkit.ops import composites
from graphkit.random import standard_normal


class Options(NamedTuple):
    """The arguments that all standard learners take."""

    l1_regularization_weight: float
    l2_regularization_weight: float
    gaussian_noise_injection_std_dev: Any
    gradient_clipping_threshold_per_sample: float
    gradient_clipping_with_truncation: bool
    use_mean_gradient: bool | None
    minibatch_size: int | None
    epoch_size: int | None
    gradient_clipping_global_norm: float
    lazy: bool

    @property
    def reference_size(self) -> int | None:
        """The learner's `minibatch_size`, or else what the older `use_mean_gradient` implies."""
        is_implied = self.use_mean_gradient and self.minibatch_size is None
        return IGNORE if is_implied else self.minibatch_size

    def schedule(self, values: Any) -> TrainingSchedule:
        """One of the learner's arguments as a schedule."""
        return as_schedule(values, self.reference_size, self.epoch_size)


class Update(NamedTuple):
    """Clips the gradient, adds the L2 term, takes the rule's step, adds noise, applies L1."""

    rule: Rule
    options: Options
    noise: TrainingSchedule

    def numbers(
        self, progress: Progress, rate: Scalar, rate_size: int | None
    ) -> tuple[tuple[Scalar, ...], Sequence[Scalar]]:
        """Its own scalars for a step, and the rule's. The rate is for `rate_size` samples."""
        options, count = self.options, progress.sample_count
        # `weight` is the number of samples that the gradient is a sum of, once it is scaled.
        weight = 1 if options.reference_size == IGNORE else count
        rate = rate * count / (rate_size or count) / weight
        own = (
            options.gradient_clipping_global_norm * count,
            rate,
            weight / count,
            options.gradient_clipping_threshold_per_sample * weight,
            options.l2_regularization_weight * weight,
            options.l1_regularization_weight * weight * rate,
            self.rule.weight_decay * weight * rate,
            progress.value_of(self.noise),
        )
        return own, self.rule.numbers(progress)

    def applied(
        self,
        numbers: Nodes,
        arrays: Sequence[Nodes],
        gradients: Nodes,
        draw: Callable[[ir.Shape, np.dtype], Node],
    ) -> list[list[Node]]:
        """The next `arrays`: for each parameter, its value and then its state."""
        options, (limit, *scalars), results = self.options, numbers, []
        if options.gradient_clipping_global_norm != math.inf:
            gradients = _clipped_together(gradients, limit)
        for before, gradient in zip(arrays, gradients, strict=True):
            rate, scale, threshold, l2, l1, decay, noise, *own = [
                ir.cast(x, gradient.dtype) for x in scalars
            ]
            value, is_touched = before[0], ir.not_equal(gradient, 0)
            if options.reference_size == IGNORE:
                gradient = gradient * scale
            gradient = self._clipped(gradient, threshold)
            if options.l2_regularization_weight:
                gradient = gradient + l2 * value
            step, *state = self.rule.step(gradient, rate, own, before[1:])
            if self.rule.weight_decay:
                step = step + decay * value
            value = value - step
            if self.is_noisy:
                value = value + noise * standard_normal(functools.partial(draw, *value.type))
            if options.l1_regularization_weight:
                value = value - composites.clip(value, -l1, l1)
            pairs = zip(before, [value, *state], strict=True)
            results.append([ir.select(is_touched, y, x) if options.lazy else y for x, y in pairs])
        return results

    @property
    def is_noisy(self) -> bool:
        """Whether it draws random numbers."""
        return any(self.noise._values)

    def _clipped(self, gradient: Node, threshold: Node) -> Node:
        if self.options.gradient_clipping_threshold_per_sample == math.inf:
            return gradient
        if self.options.gradient_clipping_with_truncation:
            return composites.clip(gradient, -threshold, threshold)
        length = composites.Norm(tuple(range(gradient.rank)))(gradient)
        return gradient * _shrinkage(length, threshold)


def _shrinkage(length: Node, limit: Node) -> Node:
    """The factor that brings a length within a limit. Its slope is 0 there, even at length 0."""
    is_within = length <= limit
    return ir.select(is_within, 1, limit / ir.select(is_within, 1, length))


def _clipped_together(gradients: Sequence[Node], limit: Node) -> list[Node]:
    # In float64, since the gradients that need clipping may overflow float32 when squared.
    precise = [ir.cast(gradient, ir.FLOAT64) for gradient in gradients]
    squares = [ir.reshape(ir.reduce_sum(x * x, range(x.rank)), ()) for x in precise]
    factor = _shrinkage(root(functools.reduce(operator.add, squares)), limit)
    return [gradient * ir.cast(factor, gradient.dtype) for gradient in gradients]
