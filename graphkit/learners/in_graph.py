"""A learner's step as an operation: parameters and state in, parameters and state out."""

import functools
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.bodies import functions_like
from graphkit.graph.lower import Context, Tensor
from graphkit.graph.nodes import Constant, Takes, as_operands, working_dtype
from graphkit.graph.operation import operation
from graphkit.graph.structures import leaves, leaves_like
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import FLOAT64, INT64, Node, ShapeError
from graphkit.learners.rules import RULES, Progress
from graphkit.learners.scalars import as_node
from graphkit.learners.schedules import TrainingSchedule
from graphkit.learners.update import Options, Update

__all__ = ["LearnerState"]


class LearnerState(NamedTuple):
    """What a learner's `step` hands on to the next. The three counts are int64."""

    updates: Any
    samples: Any
    sweeps: Any
    #: Momenta and running averages, parameter after parameter.
    arrays: tuple[Any, ...]


def first_state(update: Update, parameters: Any) -> LearnerState:
    """Internal: see `Learner.initial_state`."""
    variables = as_operands(leaves(parameters))
    if unknown := [x for x in variables if min(x.shape, default=0) < 0]:
        raise ShapeError(f"the shape of {unknown[0]!r} is not known. Apply its layer to an input.")
    types = [(x.shape, working_dtype(np.dtype(x.dtype))) for x in variables]
    types = [x for x in types for _ in range(update.rule.state_count)]
    types += [((2,), dtype) for _, dtype in types[: update.rule.remembers]]
    arrays = tuple(Constant(0, shape, dtype) for shape, dtype in types)
    updates, samples, sweeps = [Constant(0, dtype=INT64) for _ in range(3)]
    return LearnerState(updates, samples, sweeps, arrays)


def stepped(
    update: Update,
    rate: TrainingSchedule,
    parameters: Any,
    gradients: Any,
    state: LearnerState,
    scalars: tuple[Any, Any, Any],
) -> tuple[Any, LearnerState]:
    """Internal: see `Learner.step`. The scalars are its last three arguments."""
    count, is_sweep_end, own_rate = scalars
    if not isinstance(state, LearnerState):
        raise TypeError(
            "a step needs the state from learner.initial_state(), or from another step."
        )
    if isinstance(count, Real) and not float(count) >= 1:
        raise ValueError(f"an update needs at least one sample, not {count}.")
    values, rule = leaves(parameters), update.rule
    if not values or len(state.arrays) != len(values) * rule.state_count + rule.remembers:
        raise ValueError(f"the state is not that of this learner, for {len(values)} parameters.")
    ends_sweep = float(is_sweep_end) if isinstance(is_sweep_end, bool) else is_sweep_end
    node = _step(
        *[count, ends_sweep, 0.0 if own_rate is None else own_rate],
        *leaves_like(parameters, gradients, "gradients"),
        *values,
        *leaves(state),
        parameters=len(values),
        rule=type(rule).__name__,
        settings={key: _described(x) for key, x in vars(rule).items()},
        options=update.options._replace(
            gaussian_noise_injection_std_dev=_described(update.noise)
        )._asdict(),
        rate=_described(rate),
        has_own_rate=own_rate is not None,
    )
    return functions_like((parameters, state), node)


def _described(setting: Any) -> Any:
    """As a saved model can hold it."""
    return setting._as_dict() if isinstance(setting, TrainingSchedule) else setting


def _restored(setting: Any) -> Any:
    return TrainingSchedule._from_dict(setting) if isinstance(setting, dict) else setting


def _output_count(parameters: int, rule: str, **_: Any) -> int:
    return parameters * (1 + RULES[rule].state_count) + 3 + RULES[rule].remembers


@operation("LearnerStep/step", output_count=_output_count, takes=Takes.A_MIX)
def _step(
    *operands: Tensor,
    parameters: int,
    rule: str,
    settings: Any,
    options: Any,
    rate: Any,
    has_own_rate: bool,
    seed: int = _AUTOMATIC,
    context: Context,
) -> list[Tensor]:
    if any(x.axes for x in operands):
        raise ShapeError("needs operands without a batch axis.\nFor several models, use C.vmap.")
    made, chosen = RULES[rule](**{k: _restored(x) for k, x in settings.items()}), Options(**options)
    update = Update(made, chosen, _restored(chosen.gaussian_noise_injection_std_dev))
    nodes, each, schedule = iter([x.node for x in operands]), made.state_count, _restored(rate)

    def taken(count: int) -> list[Node]:
        return [next(nodes) for _ in range(count)]

    count, is_sweep_end, own_rate = map(_scalar, taken(3))
    gradients, values, counts = taken(parameters), taken(parameters), taken(3)
    arrays, halves = [[value, *taken(each)] for value in values], taken(made.remembers)
    for gradient, own in zip(gradients, arrays, strict=True):
        if any(x.type != gradient.type for x in own) or not ir.is_float(gradient.dtype):
            raise ShapeError("needs floats, and a gradient and a state in each parameter's shape.")

    updates, samples, sweeps = map(_scalar, counts)
    previous = [ir.reshape(ir.reduce_sum(ir.cast(x, FLOAT64), [0]), ()) for x in halves]
    look_up = functools.partial(_looked_up, context)
    progress = Progress(count, samples, sweeps, updates + 1, previous, look_up)
    now = own_rate if has_own_rate else as_node(progress.value_of(schedule))
    own_numbers, numbers = update.numbers(progress, now, schedule._reference_size)
    draw = functools.partial(context.random_uniform, seed=seed)
    arrays_after = update.applied(
        [*map(as_node, (*own_numbers, *numbers))], arrays, gradients, draw
    )
    increments = as_node(1), count, ir.cast(ir.not_equal(is_sweep_end, 0), FLOAT64)
    counts_after = [x + ir.cast(y, x.dtype) for x, y in zip(counts, increments, strict=True)]
    halves_after = [_in_halves(numbers[-1], x.dtype) for x in halves]

    before, after = (
        _in_order(arrays, counts, halves),
        _in_order(arrays_after, counts_after, halves_after),
    )
    if has_own_rate or min(schedule._values) <= 0:  # at a rate of 0, nothing is updated or counted
        after = [ir.select(ir.equal(now, 0), x, y) for x, y in zip(before, after, strict=True)]
    return [Tensor(ir.broadcast(y, x.shape)) for x, y in zip(before, after, strict=True)]


def _in_order(arrays: list[list[Node]], counts: list[Node], halves: list[Node]) -> list[Node]:
    return [*[own[0] for own in arrays], *counts, *[x for own in arrays for x in own[1:]], *halves]


def _scalar(x: Node) -> Node:
    if x.size != 1:
        raise ShapeError("needs one number for a count or a rate.")
    return ir.cast(ir.reshape(x, ()), FLOAT64)


def _in_halves(x: Node, dtype: np.dtype) -> Node:
    """Two numbers whose sum has twice the digits of one. A loop's floats all have one dtype."""
    high = ir.cast(ir.reshape(x, (1,)), dtype)
    return ir.concatenate([high, ir.cast(x - ir.cast(high, FLOAT64), dtype)], 0)


def _looked_up(context: Context, count: Node, ends: Sequence[int], values: Sequence[float]) -> Node:
    limits, table = [context.lowering.read(Buffer(np.array(x, FLOAT64))) for x in (ends, values)]
    stage = ir.reshape(ir.reduce_sum(ir.cast(limits <= count, INT64), [0]), ())
    return ir.Gather(0, 0)(table, ir.minimum(stage, len(values) - 1))
