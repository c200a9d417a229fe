"""`Trainer`: forward pass, backward pass and update as one compiled step."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.device import running_on
from graphkit.distributed import DistributedLearner
from graphkit.distributed.split_models import start_split_training
from graphkit.distributed.transfers import gradients_in_turn
from graphkit.eval.evaluator import Evaluator, criterion_function, total
from graphkit.files import FileName
from graphkit.graph.apply import leaves_under
from graphkit.graph.arrays import NDArrayView
from graphkit.graph.callers import warn
from graphkit.graph.fitting import IMPLEMENTATIONS
from graphkit.graph.function import Function
from graphkit.graph.locks import Lock
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.operands import flatten_outputs
from graphkit.graph.pausing import StepLock, paused_state, pauses
from graphkit.graph.plan import Plan, Plans
from graphkit.graph.running import as_variables
from graphkit.graph.tensor import Tensor
from graphkit.graph.values import split_starts, wrap
from graphkit.graph.variables import Variable
from graphkit.io import MinibatchData
from graphkit.learners import Learner, UserLearner
from graphkit.learners.rules import Momentum
from graphkit.learners.schedules import Schedule
from graphkit.logging.writer import as_writers
from graphkit.train import checkpoint
from graphkit.train.team import Team


class Trainer:
    """Trains the parameters that its learners hold, on the loss summed over a minibatch.

    `criterion` is a loss, a `(loss, metric)` pair, or a function with those two outputs. `model`
    may be None. Parameters that have no learner stay as they are. `progress_writers` are told of
    every minibatch. With distributed learners, the minibatch is that of all ranks together.

    >>> x, y, w = C.input_variable(1), C.input_variable(1), C.parameter(1, init=0)
    >>> trainer = C.Trainer(w * x, C.squared_error(w * x, y), C.sgd([w], lr=0.1))
    >>> for _ in range(50):
    ...     _ = trainer.train_minibatch({x: [[1], [2]], y: [[3], [6]]})
    >>> w.value.round(3)
    array([3.], dtype=float32)
    """

    def __init__(
        self, model: Any, criterion: Any, parameter_learners: Any, progress_writers: Any = None
    ) -> None:
        self._writers = as_writers(progress_writers)
        self._reported: dict[tuple[Learner, str], object] = {}
        self._model = model
        self._loss, self._metric = _loss_and_metric(criterion)
        self._criteria = [x.output for x in (self._loss, self._metric) if x is not None]
        roots = [*self._criteria, *(() if model is None else as_variables(model))]
        leaves = leaves_under(roots)
        self._nameable = [leaf for leaf in leaves if leaf.is_input]
        is_list = isinstance(parameter_learners, (list, tuple))
        self._given = tuple(parameter_learners) if is_list else (parameter_learners,)
        self._learners = _checked_learners(self._given, leaves)
        self._compiled = tuple(x for x in self._learners if not isinstance(x, UserLearner))
        self._in_python = [x for x in self._learners if isinstance(x, UserLearner)]
        self._evaluator = None if self._metric is None else Evaluator(self._metric, self._writers)
        if self._evaluator is not None:
            self._evaluator._nameable = self._nameable
        self._plans = Plans()
        # The first lasts for a whole call, and the second only while values change.
        self._lock = Lock()
        self._stepping = StepLock([x for x in leaves if x.is_parameter or x.is_constant])
        self._totals: Sequence[np.ndarray] = ()
        self._sample_count = 0
        self._is_split = start_split_training(roots, self._learners)
        self._team: Team | None = None
        if self._given != self._learners:
            if self._is_split:
                raise ValueError(
                    "a model with layouts takes the same data on all ranks, and ordinary learners."
                )
            listing = functools.partial(checkpoint.listing_of, self)
            self._team = Team(self._given, listing, self._writers, self._stepping)

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state(self._stepping.covered)
        state.update(vars(self))
        return state

    @property
    def model(self) -> Any:
        """The model, as it was given."""
        return self._model

    @property
    def loss_function(self) -> Function:
        """The loss."""
        return self._loss

    @property
    def evaluation_function(self) -> Function | None:
        """The metric, if there is one."""
        return self._metric

    @property
    def parameter_learners(self) -> tuple[Learner | DistributedLearner, ...]:
        """The learners."""
        return self._given

    @property
    def previous_minibatch_loss_average(self) -> float:
        """The last minibatch's loss per sample, from before the update."""
        return self._average(0)

    @property
    def previous_minibatch_evaluation_average(self) -> float:
        """The last training minibatch's metric per sample, from before the update."""
        self._require_metric()
        return self._average(1)

    @property
    def previous_minibatch_sample_count(self) -> int:
        """The number of samples in the last training minibatch."""
        return self._sample_count

    @property
    def total_number_of_samples_seen(self) -> int:
        """The number of samples in all updates so far."""
        return self._learners[0].total_number_of_samples_seen()

    def _average(self, position: int) -> float:
        if not self._sample_count:
            raise RuntimeError("there is no average yet: call train_minibatch with some samples.")
        return float(self._totals[position]) / self._sample_count

    def _require_metric(self) -> Evaluator:
        if self._evaluator is None:
            raise ValueError("this Trainer has no metric; pass criterion=(loss, metric).")
        return self._evaluator

    def test_minibatch(self, arguments: Any, device: Any = None) -> float:
        """The metric per sample on a minibatch. Nothing is trained."""
        return self._require_metric().test_minibatch(arguments, device)

    def summarize_training_progress(self) -> None:
        """Have the progress writers sum up the training since the last such call."""
        for writer in self._writers:
            writer._summarize_training()

    def summarize_test_progress(self) -> None:
        """Have the progress writers sum up the tests since the last such call."""
        for writer in self._writers:
            writer._summarize_test()

    def print_node_timing(self) -> None:
        """Print the times of the kernels that it has run under `debugging.set_node_timing`."""
        IMPLEMENTATIONS["print_node_timing"](self._plans.values())
        if self._evaluator is not None:
            self._evaluator.print_node_timing()

    def save_checkpoint(self, filename: FileName, external_state: Any = None) -> None:
        """Write the model to `filename`, and all that training goes on from to `filename`.ckp.

        `external_state` is kept with it: dicts, lists, numbers, strings and arrays. With
        distributed learners all ranks call this, and rank 0 writes.

        >>> w = C.parameter(init=[1])
        >>> trainer = C.Trainer(None, C.square(w), C.sgd([w], lr=0.1))
        >>> trainer.save_checkpoint("run", {"epoch": 3})
        >>> trainer.restore_from_checkpoint("run")
        {'epoch': 3}
        """
        checkpoint.save(self, filename, external_state)

    def restore_from_checkpoint(self, filename: FileName) -> Any:
        """Go back to a `save_checkpoint`, and return its `external_state`."""
        return checkpoint.restore(self, filename)

    def train_minibatch(
        self,
        arguments: Any,
        outputs: Any = None,
        device: Any = None,
        is_sweep_end: bool | None = None,
    ) -> Any:
        """Take one step. Returns whether it did: not at a rate of 0, nor for an empty minibatch.

        With `outputs`, the result is a pair of that and a dict of their values before the update.
        Unless `is_sweep_end` is given, a reader's minibatch says whether it ends a sweep.
        If the data is wrong or an index is out of range, parameters and learners stay as they were.
        """
        if device is not None:
            with running_on(device):
                return Trainer.train_minibatch(self, arguments, outputs, None, is_sweep_end)
        wanted = () if outputs is None else as_variables(outputs)
        plan = self._plan(wanted, self._compiled)
        team = self._team
        with self._lock:
            is_sweep_end = _ends_sweep(arguments) if is_sweep_end is None else bool(is_sweep_end)
            if team is None and (not isinstance(arguments, dict) or arguments or not plan.fed):
                call, arrays = plan.prepare(arguments)
                count = own = call.sample_count
            elif team is not None and (share := team.begin(plan, arguments, is_sweep_end)):
                arguments, call, arrays, count, is_sweep_end = share
                own = team.update_count(share)
            else:  # the readers have run dry
                self._sample_count = 0
                return (False, {}) if wanted else False
            if self._writers and count:
                self._report_schedules()
            with self._stepping:
                if pauses:
                    self._stepping.give_way()
                active = tuple([x for x in self._compiled if own and x._begin(own)])
                if active != self._compiled:
                    call, arrays = self._plan(wanted, active).prepare(arguments)
                results = call(arrays)
                for learner in active:
                    learner._finish(count, is_sweep_end)
                first, last = len(self._criteria), len(self._criteria) + len(wanted)
                self._totals, self._sample_count = results[:first], count
                updated = bool(active)
                if self._in_python and count:
                    updated |= self._update_in_python(results[last:], count, is_sweep_end)
                if team is not None:
                    updated = team.finish(plan, share, updated)  # type: ignore[arg-type]
            if self._writers and count:
                for writer in self._writers:
                    writer._trained(count, *map(float, self._totals))
        if not wanted:
            return updated
        return updated, {x: wrap(y, True) for x, y in zip(wanted, results[first:last], strict=True)}

    def _report_schedules(self) -> None:
        for learner in self._compiled:
            self._report(learner, "Learning rate", learner._rate, learner.learning_rate())
            rule = getattr(learner, "_rule", None)
            if isinstance(rule, Momentum) and not rule.looks_ahead:  # as in CNTK, no other's
                momentum = rule.momentum._at(learner._samples, learner._sweeps)
                self._report(learner, "Momentum", rule.momentum, momentum)

    def _report(self, learner: Learner, title: str, schedule: Schedule, value: float) -> None:
        if self._reported.get((learner, title)) != (stage := schedule._stage_of(value)):
            self._reported[learner, title] = stage
            unit = f"{schedule.minibatch_size} samples" if schedule.minibatch_size else "minibatch"
            for writer in self._writers:
                writer.write(f"{title} per {unit}", value)

    def _update_in_python(
        self, gradients: list[np.ndarray], count: int, is_sweep_end: bool
    ) -> bool:
        remaining, updated = iter(gradients), False
        for learner in self._in_python:
            values = {
                parameter: array if learner.as_numpy else NDArrayView.from_dense(array, borrow=True)
                for parameter, array in zip(learner._parameters, remaining, strict=False)
            }
            updated |= bool(learner.update(values, count, is_sweep_end))
            learner._finish(count, is_sweep_end)
        return updated

    def _plan(self, wanted: tuple[Variable, ...], active: tuple[Learner, ...]) -> Plan:
        """The step gives the totals, the wanted outputs, then the Python learners' gradients."""
        if (plan := self._plans.get((wanted, active))) is not None:
            return plan
        criteria, team = self._criteria, self._team
        returned = [x for learner in self._in_python for x in learner._parameters]
        trained = [x for learner in active for x in learner._parameters] + returned

        def build(lowering: Lowering) -> list[ir.Node | Tensor]:
            is_share = team is not None and team.shares_minibatches
            totals = [total(lowering, x, is_share) for x in reversed(criteria)][::-1]
            values = [lowering.result(variable) for variable in wanted]
            wrt = [lowering.tensor(x).node for x in trained]
            gradients = dict(zip(trained, gradients_in_turn(lowering, totals[0], wrt), strict=True))
            if trained and all(g is ir.full(g.shape, 0, g.dtype) for g in gradients.values()):
                warn(
                    "the loss has no gradient for any trained parameter. Is it a metric, or does "
                    "it reach them only through argmax, a comparison or stop_gradient?"
                )
            if team is not None:
                totals, gradients = team.combine(lowering, totals, gradients)
            for learner in active:
                learner._lower(lowering, [gradients[x] for x in learner._parameters])
            return [*totals, *values, *[lowering.result(x, gradients[x]) for x in returned]]

        fed = needed_inputs([*criteria, *wanted])
        plan = self._plans[wanted, active] = Plan(
            fed, list(dict.fromkeys(self._nameable + fed)), build, is_training=True
        )
        return plan


def _ends_sweep(arguments: Any) -> bool:
    if type(arguments) is not dict:
        data = split_starts(arguments)[0]
        arguments = data if isinstance(data, Mapping) else {None: data}
    for data in arguments.values():  # noqa: SIM110 (a generator would cost a microsecond more)
        if isinstance(data, MinibatchData) and data.end_of_sweep:
            return True
    return False


def _loss_and_metric(criterion: Any) -> tuple[Function, Function | None]:
    parts = list(criterion) if isinstance(criterion, (list, tuple)) else [criterion]
    if len(parts) == 1 and len(flatten_outputs(parts)) > 1:
        parts = flatten_outputs(parts)
    if not 1 <= len(parts) <= 2 or parts[0] is None:
        raise ValueError("criterion must be a loss, or a pair of a loss and a metric.")
    loss, metric = (*parts, None)[:2]
    return criterion_function(loss), None if metric is None else criterion_function(metric)


def _checked_learners(given: tuple[Any, ...], leaves: list[Variable]) -> tuple[Learner, ...]:
    learners = tuple(x._learner if isinstance(x, DistributedLearner) else x for x in given)
    if not learners or not all(isinstance(learner, Learner) for learner in learners):
        raise ValueError(f"parameter_learners must be a learner or a list of them, not {given!r}.")
    unclaimed, known = set(leaves), set(leaves)
    for parameter in [x for learner in learners for x in learner._parameters]:
        if parameter not in unclaimed:
            problem = (
                "has two learners" if parameter in known else "is not in the model or the criterion"
            )
            raise ValueError(f"{parameter!r} {problem}.")
        unclaimed.remove(parameter)
    return learners
