"""Internal: a learner that keeps the state of an `Update`."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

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
from graphkit.learners.schedules import IGNORE
from graphkit.learners.update import Options, Update


class StandardLearner(Learner):
    """What `sgd`, `adam` and the like return."""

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
        noise = options.schedule(options.gaussian_noise_injection_std_dev)
        self._update = Update(rule, options, noise)
        self._noise_stream = (
            new_random_stream(resolve_seed(None)) if self._update.is_noisy else None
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
        progress = Progress(
            count, self._samples, self._sweeps, self._updates + 1, self._rule_numbers
        )
        own, self._pending = self._update.numbers(progress, rate, self._rate._reference_size)
        return *own, *self._pending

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
        numbers = [
            ir.reshape(ir.narrow(vector, 0, k, 1), ()) for k in range(self._numbers.shape[0])
        ]
        buffers = [
            [x.storage(), *own] for x, own in zip(self._parameters, self._state, strict=True)
        ]
        arrays = [[*map(lowering.latest, own)] for own in buffers]
        draw = functools.partial(lowering.random_uniform, self._noise_stream)  # type: ignore[arg-type]
        results = self._update.applied(numbers, arrays, gradients, draw)
        for buffer, value in zip(chain(*buffers), chain(*results), strict=True):
            lowering.write(buffer, value)

    def _as_function(self) -> Update:
        self._rule.require_valid_schedules()
        return self._update
