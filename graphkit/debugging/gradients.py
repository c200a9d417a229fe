"""Checking a function's gradients against finite differences."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphkit.graph.function import Function
from graphkit.graph.nodes import Stored, Variable, as_variables
from graphkit.graph.run import precision

__all__ = ["check_gradients"]

_DEFAULT_RTOL = {np.float32: 1e-3, np.float64: 1e-6}
_STEP_RATIO = 4.0
#: Multiples of the usual step: longer ones for a noisy function, shorter ones near a kink or pole.
_OTHER_STEPS = _STEP_RATIO ** np.arange(2, -7, -1)
#: Noise above this share of the largest slope could hide a real fault.
_TOO_NOISY = 0.05


class _Slope(NamedTuple):
    """The slope along one direction, found both ways, and how far the second may be off."""

    derived: float
    measured: float
    noise: float
    #: Half of how much the slopes on the two sides of the point differ.
    bend: float

    @property
    def gap(self) -> float:
        return self.measured - self.derived

    def agrees(self, rtol: float) -> bool:
        allowed = rtol * abs(self.measured) + self.noise
        return bool(np.isfinite(allowed) and abs(self.gap) <= allowed)

    def judged_by(self, shorter: "_Slope") -> "_Slope":
        """With the further errors that a shorter step shows."""
        # How much a slope changes with the step shows both curvature and hidden rounding.
        change = abs(self.gap - shorter.gap)
        # A curve's bend is in proportion to the step. The rest is from kinks that a step crosses.
        kink = abs(_STEP_RATIO * shorter.bend - self.bend) / (_STEP_RATIO - 1)
        return self._replace(noise=self.noise + shorter.noise + 2 * (change + kink))


@precision.suspended()
def check_gradients(
    function: Function,
    feed: Any,
    wrt: Any = None,
    rtol: float | None = None,
    max_elements: int = 32,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the gradients at `feed` agree with central differences.

    It differentiates a randomly weighted sum of the outputs, by default for every parameter and
    every input with `needs_gradient`. Of a variable with more than `max_elements`, it checks that
    many, and one random direction through all. Parameters and constants are left as they were.

    The two may differ by `rtol`, by default 1e-3 in float32 and 1e-6 in float64, plus the estimated
    error of the differences. Where that error is large enough to hide a fault, there is a warning.
    At a kink, as of `relu` at 0, that error includes the difference between the two slopes.
    Products are not rounded, whatever `set_precision` says.
    """
    if wrt is None:
        wrt = [x for x in function.inputs if x.needs_gradient]
    variables = as_variables(wrt)
    if max_elements < 1:
        raise ValueError(f"max_elements must be at least 1, not {max_elements}.")
    rng, problem = np.random.default_rng(seed), _Problem(function, feed)
    try:
        weights, gradients = problem.weighted_gradients(variables, rng)
        for variable in variables:
            dtypes = {x.dtype for x in (variable, *function.outputs)}
            if not dtypes <= _DEFAULT_RTOL.keys():
                raise ValueError("finite differences need float32 or, better, float64.")
            dtype = np.float32 if np.float32 in dtypes else np.float64
            differences = _Differences(problem, variable, weights, gradients[variable], dtype)
            differences.check(_DEFAULT_RTOL[dtype] if rtol is None else rtol, max_elements, rng)
    finally:
        problem.restore()


def _flat(value: Any) -> np.ndarray:
    """An array, or lists of them, as one float64 vector."""
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *map(_flat, value)])
    return np.array(value, np.float64).ravel()


def _shaped_like(value: Any, flat: np.ndarray) -> Any:
    """The inverse of `_flat`."""
    if isinstance(value, list):
        ends = np.cumsum([_flat(item).size for item in value])
        return list(map(_shaped_like, value, np.split(flat, ends[:-1])))
    return flat.reshape(value.shape).astype(value.dtype)


class _Problem:
    """A function and the point at which it is checked."""

    def __init__(self, function: Function, feed: Any) -> None:
        self.function = function = function._with_dense_results()
        arguments = function.arguments
        self.data = function.forward(feed, arguments)[1] if arguments else {}
        self.stored = {x: x.value for x in function.inputs if isinstance(x, Stored)}

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        """Those at the point itself, as one vector."""
        return _flat(self.run({})[1])

    def value_of(self, variable: Variable) -> Any:
        return self.stored[variable] if isinstance(variable, Stored) else self.data[variable]

    def restore(self) -> None:
        """Undo what `assign`, batch statistics or a nudge have changed."""
        for variable, value in self.stored.items():
            variable.value = value

    def run(self, changes: dict[Variable, Any]) -> tuple[Any, list[Any]]:
        """The state for `backward` and the outputs, as in training, with some values changed."""
        self.restore()
        data = {x: changes.get(x, value) for x, value in self.data.items()}
        for variable, value in changes.items():
            if isinstance(variable, Stored):
                variable.value = value
        outputs = self.function.outputs
        state, values = self.function.forward(data, outputs, keep_for_backward=outputs)
        return state, [values[x] for x in outputs]

    def weighted_gradients(
        self, variables: tuple[Variable, ...], rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[Variable, Any]]:
        """Random weights for the outputs, whose plain sum may be constant, and the gradients."""
        again, (state, values) = self.outputs, self.run({})
        if not np.isfinite(again).all():
            raise ValueError("the function is NaN or infinite at this point, so it has no slope.")
        if not np.array_equal(again, _flat(values)):
            raise ValueError(
                "the function gives another result on each run, so differences say nothing. "
                "Take dropout and other random operations out of it."
            )
        drawn = rng.uniform(0.5, 1.5, again.size) * rng.choice([-1, 1], again.size)
        weights = _shaped_like(values, np.ones(1) if again.size == 1 else drawn)
        seeds = dict(zip(self.function.outputs, weights, strict=True))
        return _flat(weights), self.function.backward(state, seeds, variables)


class _Differences:
    """Central differences of the weighted outputs, as one variable moves."""

    def __init__(
        self, problem: _Problem, variable: Variable, weights: np.ndarray, gradient: Any, dtype: type
    ) -> None:
        self._problem, self._variable, self._weights = problem, variable, weights
        self._value = problem.value_of(variable)
        self._point, self._gradient = _flat(self._value), _flat(gradient)
        self._epsilon = float(np.finfo(dtype).eps)

    def check(self, rtol: float, max_elements: int, rng: np.random.Generator) -> None:
        slopes = []
        for place, direction in self._directions(max_elements, rng):
            slopes.append(slope := self._best_slope(direction, rtol))
            if not slope.agrees(rtol):
                raise AssertionError(
                    f"the gradient for {self._variable!r} is wrong {place}: backward gives "
                    f"{slope.derived:.8g}, but finite differences give {slope.measured:.8g}, "
                    f"give or take {slope.noise:.1g}."
                )
        largest = max([abs(x.derived) for x in slopes], default=0)
        acceptable = _TOO_NOISY * largest or rtol  # a gradient of 0 has no scale of its own
        if min([x.noise for x in slopes], default=0) > acceptable:
            warnings.warn(
                f"the gradient for {self._variable!r} cannot be confirmed: it is too small beside "
                "the outputs' rounding, or on a kink. Check in float64, or at another point.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _directions(self, limit: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
        size = self._point.size
        # Most of an embedding's gradient is 0, so half of the sample is from where it is not.
        nonzero = rng.permutation(np.flatnonzero(self._gradient))[: limit // 2]
        chosen = dict.fromkeys([*nonzero, *rng.permutation(size)[:limit]])
        for position in sorted(itertools.islice(chosen, limit)):
            yield f"at element {_element(self._value, position)}", np.eye(1, size, position)[0]
        if size > limit:
            yield "along a random direction through all elements", rng.choice([-1.0, 1.0], size)

    def _best_slope(self, direction: np.ndarray, rtol: float) -> _Slope:
        """The slope at the usual step if that agrees, or else at the one that can be trusted."""
        usual = self._epsilon ** (1 / 3) * direction * np.maximum(abs(self._point), 1)
        if (slope := self._slope(usual)).agrees(rtol):
            return slope
        slopes = [self._slope(usual * factor) for factor in _OTHER_STEPS]
        if exact := [x for x in slopes if x._replace(noise=0).agrees(rtol)]:
            return exact[0]
        judged = [long.judged_by(short) for long, short in itertools.pairwise(slopes)]
        return min([x for x in judged if np.isfinite(x.noise)] or [slope], key=lambda x: x.noise)

    def _slope(self, step: np.ndarray) -> _Slope:
        ends = [_shaped_like(self._value, self._point + x) for x in (step, -step)]
        moved = _flat(ends[0]) - _flat(ends[1])  # what is left of the step after rounding
        with np.errstate(all="ignore"):
            above, below = [_flat(self._problem.run({self._variable: x})[1]) for x in ends]
            terms, length = abs(self._weights * above), abs(moved).max()
            rounding = self._epsilon * (
                np.linalg.norm(terms[above != below]) + terms.max(initial=0)
            )
            derived = self._gradient[moved != 0] @ moved[moved != 0]
            bend = abs(self._weights) @ abs(above - 2 * self._problem.outputs + below)
            changes = np.array([derived, self._weights @ (above - below), rounding, bend])
            return _Slope(*(changes / length).tolist())


def _element(value: Any, position: int) -> list[int]:
    """The index of an element of `_flat(value)`. For sequences, it begins with which one."""
    if not isinstance(value, list):
        return [int(k) for k in np.unravel_index(position, value.shape)]
    starts = np.cumsum([0, *[item.size for item in value]])
    which = int(np.searchsorted(starts, position, "right")) - 1
    return [which, *_element(value[which], position - starts[which])]
