"""The training loop, with summaries, cross-validation and checkpoints along the way."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from graphkit.device import running_on
from graphkit.distributed import job
from graphkit.logging.trace_level import TraceLevel, notify
from graphkit.train import checkpoint, divergence
from graphkit.train.batches import Batches, Measurement, minibatch_size_schedule
from graphkit.train.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    DataUnit,
    Frequency,
    TestConfig,
)
from graphkit.train.team import Team
from graphkit.train.trainer import Trainer

__all__ = [
    "CheckpointConfig",
    "CrossValidationConfig",
    "DataUnit",
    "TestConfig",
    "TrainingSession",
    "minibatch_size_schedule",
    "training_session",
]

_Counts = Mapping[DataUnit, int]


class _Chore:
    """An action that is due when a count reaches each multiple of a period, and at the end."""

    def __init__(self, frequency: Frequency, action: Callable[[int], None]) -> None:
        self._period, self._unit = frequency
        self._action, self._done_at = action, 0

    def resume(self, counts: _Counts) -> None:
        self._done_at = counts[self._unit]

    def run_if_due(self, counts: _Counts, is_end: bool = False) -> None:
        count, index = counts[self._unit], self._done_at // self._period
        if count // self._period != index or (is_end and count != self._done_at):
            self._done_at = count
            self._action(index)


class TrainingSession:
    """Made by `training_session`. A subclass may override `on_cross_validation_end`."""

    def __init__(
        self,
        trainer: Trainer,
        mb_source: Any,
        mb_size: Any,
        model_inputs_to_streams: Mapping[Any, Any],
        max_samples: int | None,
        progress_frequency: Any,
        checkpoint_config: CheckpointConfig | None,
        cv_config: CrossValidationConfig | None,
        test_config: TestConfig | None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(f"a training session needs a Trainer, not {type(trainer).__name__}.")
        self._trainer, self._step, streams = trainer, trainer._step, model_inputs_to_streams
        self._team = self._step if isinstance(self._step, Team) else None
        self._training = Batches(mb_source, mb_size, streams, max_samples)
        self._max_sweeps = math.inf
        #: What the learners had done before, if that does not count towards the limits.
        self._start = dict.fromkeys(DataUnit, 0)
        self._saving = checkpoint_config or CheckpointConfig(None)
        self._cv = cv_config or CrossValidationConfig(frequency=0)
        self._validation = self._cv._batches(streams, "cross-validation")
        self._test = (test_config or TestConfig())._batches(streams, "the test")
        if self._validation or self._test:
            trainer._require_metric()
        # The checkpoint comes last, so that it has whatever a callback changed.
        chores = [
            (Frequency.of(progress_frequency), lambda _: trainer.summarize_training_progress()),
            (self._cv.frequency, self._cross_validate),
            (self._saving.frequency, self._save),
        ]
        self._chores = [_Chore(*chore) for chore in chores if chore[0].period]
        self._goes_on, self._is_saved = True, True
        #: What the first checkpoint is compared with, until it has been written.
        self._flaws_at_start: dict[str, int] | None = None

    def train(self, device: Any = None) -> None:
        """Train until the data or `max_samples` ends, or a learner or the callback says so."""
        with running_on(device):
            self._train()

    def _train(self) -> None:
        self._resume()
        if self._saving.frequency.period:
            self._flaws_at_start = divergence.flaws(self._step.listing())
        self._goes_on = True
        while self._goes_on and (minibatch := self._next_minibatch()) is not None:
            self._goes_on, self._is_saved = self._trainer.train_minibatch(minibatch), False
            for chore in self._chores:
                chore.run_if_due(self._counts())
        if self._team:
            self._team.settle()
        for chore in self._chores:
            chore.run_if_due(self._counts(), is_end=True)
        if self._saving.frequency.period and not self._is_saved:  # it ended within a sweep
            self._save(None)
        if self._test:
            self._measure(self._test)

    def on_cross_validation_end(
        self, index: int, average_error: float, num_samples: int, num_minibatches: int
    ) -> Any:
        """Return False to end training. By default, the config's callback decides."""
        callback = self._cv.callback
        return callback is None or callback(index, average_error, num_samples, num_minibatches)

    def _counts(self) -> _Counts:
        # A learner does not count while its rate is 0, so the busiest one is asked.
        learner = max(self._step.learners, key=lambda x: x._samples)
        return {
            DataUnit.sample: learner._samples - self._start[DataUnit.sample],
            DataUnit.minibatch: learner._minibatches - self._start[DataUnit.minibatch],
            DataUnit.sweep: learner._sweeps - self._start[DataUnit.sweep],
        }

    def _count_from_now(self) -> None:
        """Have the limits and periods leave out what the learners have done so far."""
        self._start = dict(self._counts())

    def _is_at_limit(self) -> bool:
        counts = self._counts()
        is_spent = counts[DataUnit.sample] >= self._training._max_samples
        return is_spent or counts[DataUnit.sweep] >= self._max_sweeps

    def _next_minibatch(self) -> dict[Any, Any] | None:
        counts = self._counts()
        if self._is_at_limit():
            return None
        is_whole = self._team is not None and self._team.is_warming_up
        return self._training.read(counts[DataUnit.sample], self._team is not None, is_whole)

    def _measure(self, batches: Batches) -> Measurement:
        if self._team:
            self._team.settle()
        return batches.measure(self._trainer._require_metric(), self._team is not None)

    def _cross_validate(self, index: int) -> None:
        result = self._measure(self._validation) if self._validation else Measurement()
        answer = self.on_cross_validation_end(index, *result)
        stops = answer is not None and not answer
        if self._team:
            stops = bool(job.meet("the end of cross-validation", stops).any())
        if stops:
            self._goes_on = False

    def _save(self, index: int | None) -> None:
        name, state = self._saving.filename, self._training.source.get_checkpoint_state()
        if self._flaws_at_start is not None:
            listing = self._step.listing()
            spoiled = divergence.spoiled_since(listing, self._flaws_at_start)
            checkpoint.refuse_together(self._step, checkpoint.own_name(self._step, name), spoiled)
            self._flaws_at_start = None
        own = {"source": state, "start": [self._start[unit] for unit in DataUnit]}
        self._trainer.save_checkpoint(name, own | {"is_latest": True})
        if self._saving.preserve_all and index is not None:
            period, unit = self._saving.frequency
            earlier = math.ceil(self._start[unit] / period)
            self._trainer.save_checkpoint(f"{name}{earlier + index}", own)
        self._is_saved = True
        notify(TraceLevel.Info, f"Saved the checkpoint '{name}'")

    def _resume(self) -> None:
        name = self._saving._to_restore(self._step)
        if self._team or self._step.is_split:
            job.meet(f"the start of a session from {repr(name) if name else 'no checkpoint'}")
        if name is None:
            return
        notify(TraceLevel.Warning, f"Restoring training session from the checkpoint '{name}'")
        state = self._trainer.restore_from_checkpoint(name)
        if "source" in state:  # a Trainer's own checkpoint knows of none
            self._training.source.restore_from_checkpoint(state["source"])
        # An earlier call that did not finish goes on. After one that did, this starts anew.
        own, saved = self._start, state.get("start", [0] * len(DataUnit))
        self._start = {unit: min(own[unit], n) for unit, n in zip(DataUnit, saved, strict=True)}
        if self._is_at_limit():
            self._start = own
        for chore in self._chores:
            chore.resume(self._counts())


def training_session(
    trainer: Trainer,
    mb_source: Any,
    mb_size: Any,
    model_inputs_to_streams: Mapping[Any, Any],
    progress_frequency: Any = None,
    max_samples: int | None = None,
    checkpoint_config: CheckpointConfig | None = None,
    cv_config: CrossValidationConfig | None = None,
    test_config: TestConfig | None = None,
) -> TrainingSession:
    """A session, whose `train` feeds `trainer` until it has seen `max_samples` in all.

    `mb_size` is a number or a `minibatch_size_schedule`. The trainer's progress writers summarize
    at `progress_frequency`, which is a number of samples or a `(count, DataUnit)` pair.
    """
    return TrainingSession(
        trainer,
        mb_source,
        mb_size,
        model_inputs_to_streams,
        max_samples,
        progress_frequency,
        checkpoint_config,
        cv_config,
        test_config,
    )
