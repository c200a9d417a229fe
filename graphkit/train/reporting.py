"""Internal: what the progress writers are told during training."""

from collections.abc import Sequence

import numpy as np

from graphkit.learners.learner import Learner
from graphkit.learners.rules import Momentum
from graphkit.learners.schedules import TrainingSchedule
from graphkit.logging.writer import ProgressWriter


class Reporter:
    """Passes each step on to `writers`."""

    def __init__(self, writers: Sequence[ProgressWriter]) -> None:
        self.writers = writers
        self._reported: dict[tuple[Learner, str], object] = {}

    def trained(self, count: int, totals: Sequence[np.ndarray]) -> None:
        """After a step, with the sums of the loss and any metric. Those on a GPU are not read."""
        for writer in self.writers:
            writer._trained(count, *totals)

    def synchronized(self, block_samples: int) -> None:
        """After the ranks have ended a block, if it had any samples."""
        for writer in self.writers if block_samples else ():
            writer._synchronized(block_samples)

    def schedules(self, learners: Sequence[Learner]) -> None:
        """Before a step: the rates and momenta that have changed."""
        for learner in learners:
            self._report(learner, "Learning rate", learner._rate, learner.learning_rate())
            rule = getattr(learner, "_rule", None)
            if isinstance(rule, Momentum) and not rule.looks_ahead:  # as in CNTK, no other's
                momentum = rule.momentum._at(learner._samples, learner._sweeps)
                self._report(learner, "Momentum", rule.momentum, momentum)

    def _report(
        self, learner: Learner, title: str, schedule: TrainingSchedule, value: float
    ) -> None:
        if self._reported.get((learner, title)) != (stage := schedule._stage_of(value)):
            self._reported[learner, title] = stage
            unit = f"{schedule.minibatch_size} samples" if schedule.minibatch_size else "minibatch"
            for writer in self.writers:
                writer.write(f"{title} per {unit}", value)
