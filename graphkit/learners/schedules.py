"""Values that change as training goes on: learning rates, momenta and noise levels."""

from __future__ import annotations

import copy
import enum
import itertools
import math
import numbers
from typing import Any

import numpy as np

from graphkit.learners.scalars import LookUp, Scalar, bisected, cos, where

__all__ = [
    "IGNORE",
    "UnitType",
    "cosine_schedule",
    "learning_parameter_schedule",
    "learning_parameter_schedule_per_sample",
    "learning_rate_schedule",
    "momentum_as_time_constant_schedule",
    "momentum_schedule",
    "momentum_schedule_per_sample",
    "training_parameter_schedule",
    "warmup_schedule",
]

#: As a `minibatch_size`: the value applies to a minibatch as a whole, whatever its size.
IGNORE = 0
#: As an `epoch_size`, CNTK's `FULL_DATA_SWEEP` is the same as none.
_FULL_DATA_SWEEP = (2**64 - 2, 2**64 - 1)


class UnitType(enum.Enum):
    """What a rate refers to, in the older way of writing schedules."""

    sample = "sample"
    minibatch = "minibatch"


class TrainingSchedule:
    """What the functions of this module return. `schedule[n]` is its value after n samples.

    Each value lasts for `epoch_size` samples or, without one, for a sweep of the data, and the last
    lasts for ever. A `(count, value)` pair lasts `count` times as long.
    """

    def __init__(self, values: Any, minibatch_size: int | None, epoch_size: int | None) -> None:
        values = values.tolist() if isinstance(values, np.ndarray) else values
        items = values if isinstance(values, list) else [values]
        pairs = [item if isinstance(item, tuple) else (1, item) for item in items]
        if not pairs or not all(map(_is_count_and_value, pairs)):
            raise ValueError(
                "a schedule is a number, or a list of numbers or of (count, number) pairs, "
                f"not {values!r}."
            )
        epoch_size = None if epoch_size in _FULL_DATA_SWEEP else epoch_size
        self.epoch_size = _optional_count(epoch_size, "epoch_size")
        self._reference_size = _optional_count(minibatch_size, "minibatch_size")
        self._values = [float(value) for _, value in pairs]
        lengths = [count * (self.epoch_size or 1) for count, _ in pairs[:-1]]
        self._ends = list(itertools.accumulate(lengths))
        #: Whether the first of two values glides to the second, rather than jumping.
        self._is_cosine = False
        self._warmup_samples, self._start_factor = 0, 1.0

    @property
    def minibatch_size(self) -> int:
        """The number of samples that a value refers to, or `IGNORE`."""
        return self._reference_size or IGNORE

    @minibatch_size.setter
    def minibatch_size(self, count: int) -> None:
        self._reference_size = _optional_count(count, "minibatch_size")

    def __getitem__(self, count: int) -> float:
        return self._at(count, count)

    def _at(self, samples: Scalar, sweeps: Scalar, look_up: LookUp = bisected) -> Scalar:
        value, rise = self._values[0], self._warmup_samples
        if self._ends:
            value = self._after_warmup(samples - rise if self.epoch_size else sweeps, look_up)
        if not rise:
            return value
        factor = self._start_factor + (1 - self._start_factor) * samples / rise
        return where(samples < rise, factor * self._after_warmup(0, bisected), value)

    def _after_warmup(self, count: Scalar, look_up: LookUp) -> Scalar:
        if not self._is_cosine:
            return look_up(count, self._ends, self._values)
        (first, last), (length,) = self._values, self._ends
        glide = cos(math.pi / 2 * count / length)
        return where(count < length, last + (first - last) * (glide * glide), last)

    def _stage_of(self, value: float) -> object:
        """One of its values as it is; one on the way between them, only to a tenth of the peak."""
        peak = max(map(abs, self._values))
        return value if value in self._values else (peak, round(value / peak, 1))

    def _as_dict(self) -> dict[str, Any]:
        return {key: copy.copy(getattr(self, field)) for key, field in _SAVED_FIELDS.items()}

    @staticmethod
    def _from_dict(saved: dict[str, Any]) -> TrainingSchedule:
        schedule = TrainingSchedule(0, None, None)
        for key, field in _SAVED_FIELDS.items():
            setattr(schedule, field, copy.copy(saved[key]))
        return schedule


#: The keys are part of the format of checkpoints.
_SAVED_FIELDS = {
    "values": "_values",
    "ends": "_ends",
    "epoch_size": "epoch_size",
    "minibatch_size": "_reference_size",
    "is_cosine": "_is_cosine",
    "warmup_samples": "_warmup_samples",
    "start_factor": "_start_factor",
}


def _is_count_and_value(pair: tuple[Any, ...]) -> bool:
    return (
        len(pair) == 2
        and isinstance(pair[0], numbers.Integral)
        and int(pair[0]) >= 0
        and isinstance(pair[1], numbers.Real)
        and not math.isnan(pair[1])
    )


def _optional_count(count: Any, what: str) -> int | None:
    if count is None:
        return None
    if not (isinstance(count, numbers.Real) and float(count) >= 0 and float(count).is_integer()):
        raise ValueError(f"{what} must be a number of samples, not {count!r}.")
    return int(float(count))


def as_schedule(
    values: Any, minibatch_size: int | None, epoch_size: int | None
) -> TrainingSchedule:
    """Internal: a learner's argument as a schedule. One's own sizes beat the learner's."""
    if not isinstance(values, TrainingSchedule):
        return TrainingSchedule(values, minibatch_size, epoch_size)
    schedule = copy.copy(values)
    if schedule._reference_size is None:
        schedule._reference_size = _optional_count(minibatch_size, "minibatch_size")
    return schedule


def learning_parameter_schedule(
    schedule: Any, minibatch_size: int | None = None, epoch_size: int | None = None
) -> TrainingSchedule:
    """A rate for every `minibatch_size` samples, or without one, for each minibatch.

    >>> rate = C.learning_parameter_schedule([0.1, 0.01], epoch_size=1000)
    >>> rate[999], rate[1000]
    (0.1, 0.01)
    """
    return as_schedule(schedule, minibatch_size, epoch_size)


def learning_parameter_schedule_per_sample(
    schedule: Any, epoch_size: int | None = None
) -> TrainingSchedule:
    """A rate for each sample: it multiplies the summed gradient."""
    return as_schedule(schedule, 1, epoch_size)


def training_parameter_schedule(
    schedule: Any, unit: UnitType = UnitType.minibatch, epoch_size: int | None = None
) -> TrainingSchedule:
    """A value for each sample or for each minibatch."""
    return as_schedule(schedule, 1 if UnitType(unit) is UnitType.sample else IGNORE, epoch_size)


def learning_rate_schedule(
    lr: Any, unit: UnitType, epoch_size: int | None = None
) -> TrainingSchedule:
    """A rate for each sample or for each minibatch."""
    return training_parameter_schedule(lr, unit, epoch_size)


def momentum_schedule(
    momentum: Any, epoch_size: int | None = None, minibatch_size: int | None = None
) -> TrainingSchedule:
    """The share of the past that is kept over `minibatch_size` samples, or over each minibatch."""
    return as_schedule(momentum, minibatch_size, epoch_size)


def momentum_schedule_per_sample(momentum: Any, epoch_size: int | None = None) -> TrainingSchedule:
    """The share of the past that is kept with each sample."""
    return as_schedule(momentum, 1, epoch_size)


def momentum_as_time_constant_schedule(
    momentum: Any, epoch_size: int | None = None
) -> TrainingSchedule:
    """A momentum under which the past fades by a factor of e in the given number of samples."""
    if isinstance(momentum, TrainingSchedule):
        return momentum
    schedule = TrainingSchedule(momentum, 1, epoch_size)
    if min(schedule._values) < 0:
        raise ValueError(f"a time constant cannot be negative: {momentum!r}.")
    schedule._values = [math.exp(-1 / samples) if samples else 0.0 for samples in schedule._values]
    return schedule


def cosine_schedule(
    initial: float, samples: int, final: float = 0.0, minibatch_size: int | None = None
) -> TrainingSchedule:
    """Half a cosine from `initial` to `final` over that many samples, and then `final` for ever."""
    if not _optional_count(samples, "samples"):
        raise ValueError(f"a cosine needs at least one sample, not {samples!r}.")
    schedule = TrainingSchedule([initial, final], minibatch_size, samples)
    schedule._is_cosine = True
    return schedule


def warmup_schedule(schedule: Any, samples: int, start_factor: float = 0.01) -> TrainingSchedule:
    """A straight rise to the first value of `schedule`, which then starts. It may be a number.

    The rise takes that many samples, and starts at `start_factor` times that value.
    """
    if not 0 < start_factor <= 1:
        raise ValueError(
            f"start_factor must be above 0 and at most 1, not {start_factor!r}. At a rate of 0 a "
            "learner counts no samples, so it would never warm up."
        )
    warmed = as_schedule(schedule, None, None)
    if warmed._warmup_samples:
        raise ValueError("the schedule already has a warm-up.")
    warmed._warmup_samples = _optional_count(samples, "samples") or 0
    warmed._start_factor = float(start_factor)
    return warmed
