"""Internal: the learners of `cntk_py`, whose shared options come last, in one object."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from graphkit import learners, ops
from graphkit.graph.function import Function
from graphkit.graph.nodes import Stored, as_variable
from graphkit.learners.schedules import TrainingSchedule

__all__ = [
    "AdditionalLearningOptions",
    "SizeTWrapper",
    "ada_delta_learner",
    "ada_grad_learner",
    "adam_learner",
    "fsada_grad_learner",
    "momentum_sgd_learner",
    "nesterov_learner",
    "rmsprop_learner",
    "sgd_learner",
    "training_double_parameter_schedule",
    "universal_learner",
]

#: The only key of `dict_options`.
MINIBATCH_SIZE = "MinibatchSize"
SizeTWrapper = int


@dataclasses.dataclass(slots=True)
class AdditionalLearningOptions:
    """The options that all learners share."""

    l1_regularization_weight: float = 0.0
    l2_regularization_weight: float = 0.0
    gaussian_noise_injection_std_dev: Any = 0.0
    gradient_clipping_threshold_per_sample: float = math.inf
    gradient_clipping_with_truncation: bool = True
    dict_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def _keywords(self) -> dict[str, Any]:
        keywords = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if unknown := keywords.pop("dict_options").keys() - {MINIBATCH_SIZE}:
            raise ValueError(f"dict_options takes only {MINIBATCH_SIZE!r}, not {sorted(unknown)}.")
        return keywords | {"minibatch_size": self.dict_options.get(MINIBATCH_SIZE)}


class _AnySchedule(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, TrainingSchedule)


class training_double_parameter_schedule(metaclass=_AnySchedule):
    """The class of all schedules. It takes `(value, minibatch_size)` or a list and both sizes."""

    def __new__(cls, values: Any, *sizes: int) -> Any:
        if len(sizes) > 1 + (is_list := isinstance(values, (list, tuple))):
            raise TypeError("a schedule takes a minibatch size, after an epoch size for a list.")
        epoch_size, minibatch_size = [*[None] * (not is_list), *sizes, None, None][:2]
        return TrainingSchedule(list(values) if is_list else values, minibatch_size, epoch_size)


def _native(make: Callable[..., learners.Learner], *own: str) -> Callable[..., learners.Learner]:
    """`make`, for parameters, a rate, the arguments called `own` and then the shared options."""

    def learner(parameters: Any, lr: Any, *others: Any) -> learners.Learner:
        shared = {}
        if others and isinstance(others[-1], AdditionalLearningOptions):
            shared, others = others[-1]._keywords(), others[:-1]
        if len(others) > len(own):
            expected = ", ".join(("parameters", "lr", *own))
            raise TypeError(f"this learner takes {expected} and an AdditionalLearningOptions.")
        return make(parameters, lr, **dict(zip(own, others, strict=False)), **shared)

    return learner


_MOMENTUM = ("momentum", "unit_gain")
sgd_learner = _native(learners.sgd)
momentum_sgd_learner = _native(learners.momentum_sgd, *_MOMENTUM)
nesterov_learner = _native(learners.nesterov, *_MOMENTUM)
fsada_grad_learner = _native(learners.fsadagrad, *_MOMENTUM, "variance_momentum")
adam_learner = _native(learners.adam, *_MOMENTUM, "variance_momentum", "epsilon", "adamax")
ada_grad_learner = _native(learners.adagrad, "need_ave_multiplier")
ada_delta_learner = _native(learners.adadelta, "rho", "epsilon")
rmsprop_learner = _native(
    learners.rmsprop, "gamma", "inc", "dec", "max", "min", "need_ave_multiplier"
)


def universal_learner(parameters: Any, gradients: Any, update: Function) -> learners.Learner:
    """A learner that puts each summed gradient in its place in `gradients`, and runs `update`."""
    parameters, places = list(parameters), [as_variable(x) for x in gradients]
    if (shapes := [x.shape for x in places]) != [x.shape for x in parameters]:
        raise ValueError(f"each parameter needs a gradient of its shape, but those are {shapes}.")

    def with_gradients(_: Any, found: list[Any]) -> Function:
        pairs = dict(zip(places, found, strict=True))
        kept = [ops.assign(place, x) for place, x in pairs.items() if isinstance(place, Stored)]
        return ops.combine(update.clone("share", pairs), *kept)

    return learners.universal(with_gradients, parameters)
