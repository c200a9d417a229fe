"""The standard learners, under CNTK's names and with its arithmetic.

A plain rate applies to the mean gradient and a per-sample rate to the summed one. Learners that
normalise the gradient still step by `lr / n` for n samples; `minibatch_size=IGNORE` gives the
textbook algorithms. docs/training.md has the formulas and the options that all of them share.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from graphkit.learners import rules
from graphkit.learners.learner import Learner
from graphkit.learners.schedules import (
    IGNORE,
    learning_parameter_schedule_per_sample,
    momentum_as_time_constant_schedule,
)
from graphkit.learners.standard import StandardLearner
from graphkit.learners.update import Options

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "default_unit_gain_value",
    "fsadagrad",
    "momentum_sgd",
    "nesterov",
    "rmsprop",
    "set_default_unit_gain_value",
    "sgd",
]

_DEFAULT_OPTIONS = Options(0.0, 0.0, 0.0, math.inf, True, None, None, None, math.inf, False)
_DEFAULT_VARIANCE_MOMENTUM = momentum_as_time_constant_schedule(720000)
_ONE_PER_SAMPLE = learning_parameter_schedule_per_sample(1)
_unit_gain = True


def default_unit_gain_value() -> bool:
    """Whether momentum scales the gradient by 1 - momentum where `unit_gain` is not given."""
    return _unit_gain


def set_default_unit_gain_value(value: bool) -> None:
    """Change the default of `unit_gain` for the learners made from now on."""
    global _unit_gain
    _unit_gain = bool(value)


def _gain(unit_gain: bool | None) -> bool:
    if unit_gain not in (None, True, False):
        raise TypeError(
            f"unit_gain is True or False, not {unit_gain!r}. Pass what follows momentum by name."
        )
    return _unit_gain if unit_gain is None else unit_gain


def _learner(
    make_rule: Callable[..., rules.Rule], defaults: Options = _DEFAULT_OPTIONS
) -> Callable[..., Learner]:
    """Add the shared options to a function from `(options, parameters, lr, ...)` to a rule.

    As in CNTK, keyword-only parameters go just before `minibatch_size`.
    """
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    _, *own = inspect.signature(make_rule).parameters.values()
    *shared, size, epoch, norm, lazy = [
        inspect.Parameter(k, positional, default=v) for k, v in defaults._asdict().items()
    ]
    last = [size, epoch, *[x.replace(kind=x.KEYWORD_ONLY) for x in (norm, lazy)]]
    late = [x.replace(kind=positional) for x in own if x.kind != positional]
    signature = inspect.Signature([*own[: len(own) - len(late)], *shared, *late, *last])

    @functools.wraps(make_rule, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def factory(*args: Any, **kwargs: Any) -> Learner:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            needed = ", ".join(x.name for x in own if x.default is x.empty)
            raise TypeError(f"{make_rule.__name__}({needed}, ...): {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        options = Options(*[given.pop(key) for key in Options._fields])
        kind = "adamax" if given.get("adamax") else make_rule.__name__
        rule = make_rule(options, **given)
        return StandardLearner(kind, given["parameters"], given["lr"], rule, options)

    factory.__signature__ = signature  # type: ignore[attr-defined]
    return factory


@_learner
def sgd(options: Options, parameters: Any, lr: Any) -> rules.Rule:
    """Plain gradient descent.

    >>> w = C.parameter(init=[1])
    >>> _ = C.sgd([w], lr=0.25).update({w: np.float32([4])}, 2)  # the sum over two samples
    >>> w.value
    array([0.5], dtype=float32)
    """
    return rules.Rule()


@_learner
def momentum_sgd(
    options: Options, parameters: Any, lr: Any, momentum: Any, unit_gain: bool | None = None
) -> rules.Rule:
    """Gradient descent with momentum."""
    return rules.Momentum(options.schedule(momentum), _gain(unit_gain), looks_ahead=False)


@_learner
def nesterov(
    options: Options, parameters: Any, lr: Any, momentum: Any, unit_gain: bool | None = None
) -> rules.Rule:
    """Gradient descent with Nesterov's momentum."""
    return rules.Momentum(options.schedule(momentum), _gain(unit_gain), looks_ahead=True)


@_learner
def adagrad(
    options: Options, parameters: Any, lr: Any, need_ave_multiplier: bool = True
) -> rules.Rule:
    """AdaGrad. With `need_ave_multiplier`, a parameter's multipliers are scaled to average 1."""
    return rules.AdaGrad(need_ave_multiplier)


@_learner
def fsadagrad(
    options: Options,
    parameters: Any,
    lr: Any,
    momentum: Any,
    unit_gain: bool | None = None,
    variance_momentum: Any = _DEFAULT_VARIANCE_MOMENTUM,
) -> rules.Rule:
    """CNTK's own relative of Adam, which normalises the gradient before the momentum."""
    momenta = options.schedule(momentum), options.schedule(variance_momentum)
    return rules.FsAdaGrad(*momenta, _gain(unit_gain))


@_learner
def adam(
    options: Options,
    parameters: Any,
    lr: Any,
    momentum: Any,
    unit_gain: bool | None = None,
    variance_momentum: Any = _DEFAULT_VARIANCE_MOMENTUM,
    *,
    epsilon: float = 1e-8,
    adamax: bool = False,
) -> rules.Rule:
    """Adam, or Adamax. A plain rate is divided by the minibatch size, unless that is IGNORE.

    >>> w = C.parameter(init=[1])
    >>> learner = C.adam([w], 0.1, momentum=0.9, variance_momentum=0.999, minibatch_size=C.IGNORE)
    >>> _ = learner.update({w: np.float32([50])}, 32)
    >>> w.value.round(3)  # the first step is as long as the rate
    array([0.9], dtype=float32)
    """
    if not epsilon >= 0:
        raise ValueError(f"epsilon cannot be {epsilon!r}.")
    momenta = options.schedule(momentum), options.schedule(variance_momentum)
    return rules.Adam(*momenta, _gain(unit_gain), epsilon, adamax)


@functools.partial(_learner, defaults=_DEFAULT_OPTIONS._replace(minibatch_size=IGNORE))
def adamw(
    options: Options,
    parameters: Any,
    lr: Any,
    momentum: Any = 0.9,
    unit_gain: bool = True,
    variance_momentum: Any = 0.999,
    *,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
) -> rules.Rule:
    """Adam with decoupled weight decay. It works on the mean gradient, with PyTorch's defaults."""
    if not (epsilon >= 0 and weight_decay >= 0):
        raise ValueError(f"epsilon and weight_decay cannot be {epsilon!r} and {weight_decay!r}.")
    momenta = options.schedule(momentum), options.schedule(variance_momentum)
    return rules.AdamW(*momenta, unit_gain, epsilon, False, weight_decay)


@_learner
def rmsprop(
    options: Options,
    parameters: Any,
    lr: Any,
    gamma: float,
    inc: float,
    dec: float,
    max: float,
    min: float,
    need_ave_multiplier: bool = True,
) -> rules.Rule:
    """RMSProp with step sizes that grow by `inc` or shrink by `dec`, between `min` and `max`."""
    return rules.RmsProp((gamma, inc, dec, max, min), need_ave_multiplier)


@_learner
def adadelta(
    options: Options,
    parameters: Any,
    lr: Any = _ONE_PER_SAMPLE,
    rho: float = 0.95,
    epsilon: float = 1e-8,
) -> rules.Rule:
    """AdaDelta."""
    return rules.AdaDelta(rho, epsilon)
