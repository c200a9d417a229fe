"""Internal: the underscored helpers of `cntk.learners`, with which libraries write learners."""

from typing import Any

from graphkit.learners.schedules import IGNORE, TrainingSchedule, as_schedule

__all__ = [
    "_infer_learning_parameter_schedule",
    "_infer_learning_rate_schedule_and_ref_minibatch_size",
    "_infer_ref_minibatch_size_from_legacy_use_mean_gradient",
    "_verify_learning_rate_type",
    "_verify_momentum_type",
]


def _infer_ref_minibatch_size_from_legacy_use_mean_gradient(
    ref_minibatch_size: int | None, use_mean_gradient: bool | None
) -> int | None:
    return IGNORE if use_mean_gradient and ref_minibatch_size is None else ref_minibatch_size


def _infer_learning_parameter_schedule(
    number_or_schedule: Any,
    ref_minibatch_size: int | None,
    epoch_size: int | None,
    use_mean_gradient: bool | None = None,
) -> TrainingSchedule:
    schedule = as_schedule(number_or_schedule, ref_minibatch_size, epoch_size)
    if use_mean_gradient and schedule.minibatch_size == 1:
        schedule.minibatch_size = IGNORE
    return schedule


def _infer_learning_rate_schedule_and_ref_minibatch_size(
    use_mean_gradient: bool | None,
    ref_minibatch_size: int | None,
    schedule: Any,
    epoch_size: int | None,
) -> tuple[TrainingSchedule, int | None]:
    size = _infer_ref_minibatch_size_from_legacy_use_mean_gradient(
        ref_minibatch_size, use_mean_gradient
    )
    return _infer_learning_parameter_schedule(schedule, size, epoch_size, use_mean_gradient), size


def _verify_learning_rate_type(learning_rate: Any) -> None:
    _require_schedule(learning_rate, "learning_parameter_schedule")


def _verify_momentum_type(momentum: Any) -> None:
    _require_schedule(momentum, "momentum_schedule")


def _require_schedule(value: Any, maker: str) -> None:
    if not isinstance(value, TrainingSchedule):
        raise ValueError(f"expected a schedule, such as C.{maker} gives, not {value!r}.")
