"""Internal: a learner made of a rule, with clipping and regularisation around it."""

import functools
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.data import Pause
from graphkit.graph.lower import Lowering, new_random_stream
from graphkit.graph.nodes import Stored, working_dtype
from graphkit.initializer import resolve_seed
from graphkit.ir import Node
from graphkit.learners.learner import Learner
from graphkit.learners.rules import Progress, Rule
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


class StandardLearner(Learner):
    """Clips the gradient, adds the L2 term, takes the rule's step, adds noise, applies L1."""

    def __init__(self, kind: str, parameters: Any, lr: Any, rule: Rule, options: Options) -> None:
        super().__init__(parameters, lr, options.reference_size, options.epoch_size)
        for name in (
            "l1_regularization_weight",
            "l2_regularization_weight",
            "gradient_clipping_threshold_per_sample",
            "gradient_clipping_global_norm",
        ):
            if (value := getattr(options, name)) is None or not value >= 0:
                raise ValueError(f"{name} cannot be {value!r}.")
        if options.gradient_clipping_global_norm == 0:
            raise ValueError(
                "gradient_clipping_global_norm=0 leaves no gradient. For none, use inf."
            )
        if options.use_mean_gradient and self._rate.minibatch_size == 1:
            self._rate.minibatch_size = IGNORE  # the per-sample rate multiplies the mean gradient
        if options.use_mean_gradient not in (None, self.is_compatible_mode()):
            warnings.warn("minibatch_size overrules use_mean_gradient.", stacklevel=3)
        self._kind, self._rule, self._options = kind, rule, options
        self._noise = options.schedule(options.gaussian_noise_injection_std_dev)
        self._noise_stream = (
            new_random_stream(resolve_seed(None)) if any(self._noise._values) else None
        )
        self._updates = 0
        self._rule_numbers: Sequence[float] = ()
        self._pending: Sequence[float] = ()
        self._numbers = Buffer(np.array(self._next_numbers(1, 0), np.float64))

    def reset_smoothed_gradients(self) -> None:
        """Forget the momenta and running averages. The schedules go on where they are."""
        for buffer in self._state_buffers():
            buffer.edit()[...] = 0
        self._updates, self._rule_numbers = 0, ()

    def create_checkpoint(self) -> dict[str, Any]:
        with Pause(self._parameters):
            return super().create_checkpoint() | {
                "updates": self._updates,
                "rule_numbers": tuple(self._rule_numbers),
                "noise": None if self._noise_stream is None else self._noise_stream.read().tolist(),
            }

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        with Pause(self._parameters), self._lock:
            super().restore_from_checkpoint(checkpoint)
            self._updates, self._rule_numbers = checkpoint["updates"], checkpoint["rule_numbers"]
            if checkpoint["noise"] is not None and self._noise_stream is not None:
                self._noise_stream.edit()[:] = checkpoint["noise"]

    def _state_buffers(self) -> list[Buffer]:
        return [buffer for buffers in self._state for buffer in buffers]

    def _spanning_option(self) -> str | None:
        options = self._options
        if options.gradient_clipping_global_norm != math.inf:
            return "gradient_clipping_global_norm"
        clips = options.gradient_clipping_threshold_per_sample != math.inf
        if clips and not options.gradient_clipping_with_truncation:
            return "gradient clipping without truncation"
        return "need_ave_multiplier" if getattr(self._rule, "need_ave_multiplier", False) else None

    @functools.cached_property
    def _state(self) -> list[list[Buffer]]:
        """Made on first use, when the parameters' shapes are known."""
        types = [(x.shape, working_dtype(x.dtype)) for x in map(Stored.storage, self._parameters)]
        return [[Buffer(np.zeros(*x)) for _ in range(self._rule.state_count)] for x in types]

    def _next_numbers(self, count: int, rate: float) -> tuple[float, ...]:
        options = self._options
        # `weight` is the number of samples that the gradient is a sum of, once it is scaled.
        weight = 1 if self._reference_size == IGNORE else count
        rate = rate * count / (self._rate._reference_size or count) / weight
        progress = Progress(
            count, self._samples, self._sweeps, self._updates + 1, self._rule_numbers
        )
        self._pending = self._rule.numbers(progress)
        return (
            options.gradient_clipping_global_norm * count,
            rate,
            weight / count,
            options.gradient_clipping_threshold_per_sample * weight,
            options.l2_regularization_weight * weight,
            options.l1_regularization_weight * weight * rate,
            self._rule.weight_decay * weight * rate,
            self._noise._at(self._samples, self._sweeps),
            *self._pending,
        )

    def _begin(self, sample_count: int) -> bool:
        rate = self.learning_rate()
        self._numbers.edit()[:] = self._next_numbers(sample_count, rate)
        return rate != 0

    def _finish(self, sample_count: int, is_sweep_end: bool) -> None:
        super()._finish(sample_count, is_sweep_end)
        self._updates += 1
        self._rule_numbers = self._pending

    def _lower(self, lowering: Lowering, gradients: Sequence[Node]) -> None:
        vector = lowering.read(self._numbers)
        limit, *scalars = [
            ir.reshape(ir.narrow(vector, 0, k, 1), ()) for k in range(self._numbers.shape[0])
        ]
        if self._options.gradient_clipping_global_norm != math.inf:
            gradients = _clipped_together(gradients, limit)
        for parameter, gradient, buffers in zip(
            self._parameters, gradients, self._state, strict=True
        ):
            rate, scale, threshold, l2, l1, decay, noise, *numbers = [
                ir.cast(x, gradient.dtype) for x in scalars
            ]
            value = lowering.latest(parameter.storage())
            before, is_touched = [value, *map(lowering.read, buffers)], ir.not_equal(gradient, 0)
            if self.is_compatible_mode():
                gradient = gradient * scale
            gradient = self._clipped(gradient, threshold)
            if self._options.l2_regularization_weight:
                gradient = gradient + l2 * value
            step, *state = self._rule.step(gradient, rate, numbers, before[1:])
            if self._rule.weight_decay:
                step = step + decay * value
            value = value - step
            if self._noise_stream is not None:
                draw = functools.partial(lowering.random_uniform, self._noise_stream, *value.type)
                value = value + noise * standard_normal(draw)
            if self._options.l1_regularization_weight:
                value = value - composites.clip(value, -l1, l1)
            targets = parameter.storage(), *buffers
            for buffer, old, new in zip(targets, before, [value, *state], strict=True):
                is_lazy = self._options.lazy
                lowering.write(buffer, ir.select(is_touched, new, old) if is_lazy else new)

    def _clipped(self, gradient: Node, threshold: Node) -> Node:
        if self._options.gradient_clipping_threshold_per_sample == math.inf:
            return gradient
        if self._options.gradient_clipping_with_truncation:
            return composites.clip(gradient, -threshold, threshold)
        length = composites.Norm(tuple(range(gradient.rank)))(gradient)
        return gradient * ir.select(length <= threshold, 1, threshold / length)


def _clipped_together(gradients: Sequence[Node], limit: Node) -> list[Node]:
    # In float64, since the gradients that need clipping may overflow float32 when squared.
    precise = [ir.cast(gradient, ir.FLOAT64) for gradient in gradients]
    squares = [ir.reshape(ir.reduce_sum(x * x, range(x.rank)), ()) for x in precise]
    length = ir.sqrt(functools.reduce(operator.add, squares))
    factor = ir.select(length <= limit, 1, limit / length)
    return [gradient * ir.cast(factor, gradient.dtype) for gradient in gradients]
