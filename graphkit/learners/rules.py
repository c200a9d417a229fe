"""Internal: the arithmetic of each learner.

A rule has two halves. `numbers` works out, in double precision, the scalars that change with the
schedules. `step` builds the update of one parameter from those scalars, so that new values compile
nothing. State starts at zero. Saved models know a rule and its fields by their names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from graphkit import ir
from graphkit.ir import Node
from graphkit.learners.scalars import LookUp, Scalar, bisected, power, sqrt
from graphkit.learners.schedules import TrainingSchedule


class Progress(NamedTuple):
    """Where training stands before a step."""

    sample_count: Scalar
    samples_seen: Scalar
    sweeps: Scalar
    #: The number of this update, from 1.
    update: Scalar
    #: What `numbers` gave for the last update; empty before the first.
    previous: Sequence[Scalar]
    look_up: LookUp = bisected

    def value_of(self, schedule: TrainingSchedule) -> Scalar:
        """What a schedule has come to."""
        return schedule._at(self.samples_seen, self.sweeps, self.look_up)

    def decay(self, schedule: TrainingSchedule) -> Scalar:
        """The share of the past that a momentum keeps over this minibatch."""
        value, size = self.value_of(schedule), schedule._reference_size
        return power(value, self.sample_count / size) if size else value


Nodes: TypeAlias = Sequence[Node]


class Rule:
    """How gradients become steps. The base class is plain gradient descent."""

    #: How many arrays it keeps for each parameter.
    state_count = 0
    #: The share of each parameter that a step at a rate of 1 takes away.
    weight_decay = 0.0
    #: Whether it reads the last of its previous numbers.
    remembers = False

    def require_valid_schedules(self) -> None:
        """Raise now what `numbers` would at some step, since a graph cannot."""

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        """The scalars for the next step."""
        return ()

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        """What to subtract from the parameter, then the new state."""
        return [rate * g]


def _blend(average: Node, value: Node, weight: Node) -> Node:
    # A decay very close to 1 would lose its digits in float32; its complement does not.
    return average + weight * (value - average)


def root(x: Node) -> Node:
    """The square root, with slope 0 at 0. A step can so be differentiated where a gradient is 0."""
    is_zero = ir.equal(x, 0)
    return ir.select(is_zero, 0, ir.sqrt(ir.select(is_zero, 1, x)))


def _normalised(step: Node, multipliers: Node, is_wanted: bool) -> Node:
    return step / ir.reduce_mean(multipliers, range(multipliers.rank)) if is_wanted else step


@dataclass
class Momentum(Rule):
    """A velocity that already contains the rate. Nesterov's form looks one step ahead."""

    momentum: TrainingSchedule
    unit_gain: bool
    looks_ahead: bool
    state_count = 1

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        decay = progress.decay(self.momentum)
        return decay, 1 - decay if self.unit_gain else 1

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        decay, gain = numbers
        push = gain * rate * g
        velocity = decay * state[0] + push
        return [decay * velocity + push if self.looks_ahead else velocity, velocity]


@dataclass
class AdaGrad(Rule):
    """Steps shrink with the sum of all squared gradients."""

    need_ave_multiplier: bool
    state_count = 1

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        squares = state[0] + g * g
        multiplier = 1 / ir.sqrt(squares + 1e-16)
        return [_normalised(rate, multiplier, self.need_ave_multiplier) * g * multiplier, squares]


@dataclass
class RmsProp(Rule):
    """Steps scale with a running root mean square, and grow while a gradient keeps its sign."""

    #: gamma, inc, dec, max and min.
    settings: Sequence[float]
    need_ave_multiplier: bool
    state_count = 3

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        gamma, *rest = self.settings
        return progress.update, 1 - gamma, *rest

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        update, weight, growth, shrinkage, largest, smallest = numbers
        squares, size, last_sign = state
        is_first, sign = update <= 1, ir.sign(g)
        squares = ir.select(is_first, g * g, _blend(squares, g * g, weight))
        size = ir.select(is_first, 0.02, size)
        grown, shrunk = ir.minimum(size * growth, largest), ir.maximum(size * shrinkage, smallest)
        size = ir.select(sign * last_sign > 0, grown, shrunk)
        multiplier = size / ir.sqrt(squares + 1e-6)
        step = _normalised(rate, multiplier, self.need_ave_multiplier) * g * multiplier
        return [step, squares, size, sign]


@dataclass
class FsAdaGrad(Rule):
    """Momentum on gradients that are scaled by their running root mean square."""

    momentum: TrainingSchedule
    variance_momentum: TrainingSchedule
    unit_gain: bool
    state_count = 2
    remembers = True

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        decay, kept = progress.decay(self.momentum), progress.decay(self.variance_momentum)
        smoothed_count = progress.previous[-1] if progress.previous else 0
        smoothed_count = kept * smoothed_count + (1 - kept) * progress.sample_count
        return decay, 1 - decay if self.unit_gain else 1, 1 - kept, smoothed_count

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        decay, gain, weight, smoothed_count = numbers
        squares = _blend(state[1], g * g, weight)
        # The floor is beyond the cap of 10, so it only keeps the step's own derivative finite.
        ratio = smoothed_count / ir.maximum(squares, smoothed_count / 200)
        scale = ir.select(ir.equal(squares, 0), 1, ir.minimum(ir.sqrt(ratio), 10))
        mean = decay * state[0] + gain * g * scale
        # As in CNTK, steps without momentum leave nothing behind for later ones that have it.
        return [rate * mean, ir.select(decay > 0, mean, state[0]), squares]


def _require_momenta(decay: float, kept: float) -> None:
    if not (0 <= decay < 1 and 0 <= kept <= 1):
        raise ValueError(f"adam needs momenta from 0 to below 1, not {decay} and {kept}.")


@dataclass
class Adam(Rule):
    """A running mean of the gradient over its running root mean square, or for Adamax its peak."""

    momentum: TrainingSchedule
    variance_momentum: TrainingSchedule
    unit_gain: bool
    epsilon: float
    is_adamax: bool
    state_count = 2

    def require_valid_schedules(self) -> None:
        for extreme in (min, max):
            _require_momenta(
                extreme(self.momentum._values), extreme(self.variance_momentum._values)
            )

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        decay, kept = progress.decay(self.momentum), progress.decay(self.variance_momentum)
        if not isinstance(progress.update, Node):
            _require_momenta(decay, kept)
        correction = 1 if self.is_adamax else sqrt(1 - power(kept, progress.update))
        correction /= 1 - power(decay, progress.update)
        return decay, 1 - decay if self.unit_gain else 1, 1 - kept, correction, self.epsilon

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        decay, gain, weight, correction, epsilon = numbers
        mean = decay * state[0] + gain * g
        if self.is_adamax:
            spread = size = ir.maximum(state[1] - weight * state[1], ir.absolute(g))
        else:
            spread = _blend(state[1], g * g, weight)
            size = root(spread)
        return [rate * correction * mean / (size + epsilon), mean, spread]


@dataclass
class AdamW(Adam):
    """Adam with a decay of the weights that bypasses the running means."""

    weight_decay: float = 0.0

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        *others, epsilon = super().numbers(progress)
        # This epsilon is added after the correction of the bias, and that of CNTK's Adam before.
        kept = progress.decay(self.variance_momentum)
        return *others, epsilon * sqrt(1 - power(kept, progress.update))


@dataclass
class AdaDelta(Rule):
    """Steps scale with the ratio of the recent steps to the recent gradients."""

    rho: float
    epsilon: float
    state_count = 2

    def numbers(self, progress: Progress) -> Sequence[Scalar]:
        return 1 - self.rho, self.epsilon

    def step(self, g: Node, rate: Node, numbers: Nodes, state: Nodes) -> Nodes:
        weight, epsilon = numbers
        squares = _blend(state[0], g * g, weight)
        step = g * ir.sqrt((state[1] + epsilon) / (squares + epsilon))
        return [rate * step, squares, _blend(state[1], step * step, weight)]


RULES = {
    x.__name__: x for x in (Rule, Momentum, AdaGrad, RmsProp, FsAdaGrad, Adam, AdamW, AdaDelta)
}
