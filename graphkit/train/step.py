"""Internal: forward pass, backward pass and update as one compiled program."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphkit import ir
from graphkit.backends.interface import InterruptedAfterRun, Request
from graphkit.distributed.learners import DistributedLearner
from graphkit.distributed.split_models import start_split_training
from graphkit.distributed.transfers import gradients_in_turn
from graphkit.eval.evaluator import total
from graphkit.formats.describing import Listing
from graphkit.graph.data import Lock, NDArrayView, StepLock, pauses, split_starts
from graphkit.graph.function import as_function
from graphkit.graph.lower import Lowering, Tensor
from graphkit.graph.nodes import Combine, Parameter, Variable, leaves_under, needed_inputs
from graphkit.graph.run import Plan, Plans, ReadyProgram
from graphkit.graph.user_lines import warn
from graphkit.io.minibatch import MinibatchData
from graphkit.ir import Node
from graphkit.learners.custom import UserLearner
from graphkit.learners.learner import Learner
from graphkit.train.reporting import Reporter

#: The data, the program and its arrays, the samples in the minibatch, how many of them this process
#: updates with, and whether they end a sweep.
Begun: TypeAlias = tuple[Any, ReadyProgram, list[np.ndarray], int, int, bool]


class TrainingStep:
    """Lowers the first of `criteria`, which is the loss, by the learners that are `given`."""

    #: Whether the minibatch is a share of that of all ranks.
    shares_minibatches = False

    def __init__(
        self,
        outputs: Sequence[Variable],
        criteria: list[Variable],
        given: tuple[Any, ...],
        reporter: Reporter,
    ) -> None:
        self._outputs, self._criteria, self._reporter = outputs, criteria, reporter
        leaves = leaves_under([*criteria, *outputs])
        self.nameable = [leaf for leaf in leaves if leaf.is_input]
        self.learners = _checked_learners(given, leaves)
        self._compiled = tuple(x for x in self.learners if not isinstance(x, UserLearner))
        self._in_python = [x for x in self.learners if isinstance(x, UserLearner)]
        self.plans = Plans()
        # The first lasts for a whole call, and the second only while values change.
        self.lock = Lock()
        self.stepping = StepLock([x for x in leaves if x.is_parameter or x.is_constant])
        #: The last minibatch's sum of each criterion, perhaps on a GPU, and its number of samples.
        self.totals: Sequence[np.ndarray] = ()
        self.sample_count = 0
        #: Whether each rank holds a part of the model.
        self.is_split = start_split_training([*criteria, *outputs], self.learners)

    def listing(self) -> Listing:
        """The model and the criteria."""
        return Listing(as_function(Combine([*self._outputs, *self._criteria], "")))

    def take(
        self, arguments: Any, wanted: tuple[Variable, ...], ends_sweep: bool | None
    ) -> tuple[bool, list[Any]]:
        """Train on a minibatch. Returns whether anything was updated, and the wanted values."""
        plan, reporter = self.plan(wanted, self._compiled), self._reporter
        with self.lock:
            ends_sweep = _ends_sweep(arguments) if ends_sweep is None else bool(ends_sweep)
            if (begun := self._begin(plan, arguments, ends_sweep)) is None:
                self.sample_count = 0
                return False, []
            arguments, call, arrays, count, own, ends_sweep = begun
            if reporter.writers and count:
                reporter.schedules(self._compiled)
            with self.stepping:
                if pauses:
                    self.stepping.give_way()
                active = tuple([x for x in self._compiled if own and x._begin(own)])
                if active != self._compiled:
                    call, arrays = self.plan(wanted, active).prepare(arguments)
                if call.may_use_gpu and not (wanted or self._in_python):
                    arrays = Request(arrays, len(self._criteria))  # no wait until they are read
                try:
                    results = call(arrays)
                except InterruptedAfterRun:
                    for learner in active:
                        learner._finish(count, ends_sweep)
                    raise
                for learner in active:
                    learner._finish(count, ends_sweep)
                first, last = len(self._criteria), len(self._criteria) + len(wanted)
                self.totals, self.sample_count = results[:first], count
                updated = bool(active)
                if self._in_python and count:
                    updated |= self._update_in_python(results[last:], count, ends_sweep)
                updated = self._finish(plan, begun, updated)
            if reporter.writers and count:
                reporter.trained(count, self.totals)
        return updated, results[first:last]

    def _begin(self, plan: Plan, arguments: Any, ends_sweep: bool) -> Begun | None:
        """Get ready for a minibatch, unless the readers have run dry."""
        if isinstance(arguments, dict) and not arguments and plan.fed:
            return None
        call, arrays = plan.prepare(arguments)
        return arguments, call, arrays, call.sample_count, call.sample_count, ends_sweep

    def _combine(
        self, lowering: Lowering, totals: list[Node], gradients: dict[Parameter, Node]
    ) -> tuple[list[Node], dict[Parameter, Node]]:
        """The totals and the gradients of the whole minibatch."""
        return totals, gradients

    def _finish(self, plan: Plan, begun: Begun, updated: bool) -> bool:
        """End a step. Returns whether any parameters have been updated."""
        return updated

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

    def plan(self, wanted: tuple[Variable, ...], active: tuple[Learner, ...]) -> Plan:
        """It gives the totals, the wanted outputs, then the Python learners' gradients."""
        if (plan := self.plans.get((wanted, active))) is not None:
            return plan
        criteria = self._criteria
        returned = [x for learner in self._in_python for x in learner._parameters]
        trained = [x for learner in active for x in learner._parameters] + returned
        step = weakref.proxy(self)  # so that a dropped trainer is freed at once

        def build(lowering: Lowering) -> list[Node | Tensor]:
            totals = [total(lowering, x, step.shares_minibatches) for x in reversed(criteria)][::-1]
            values = [lowering.result(variable) for variable in wanted]
            wrt = [lowering.tensor(x).node for x in trained]
            gradients = dict(zip(trained, gradients_in_turn(lowering, totals[0], wrt), strict=True))
            if trained and all(g is ir.full(g.shape, 0, g.dtype) for g in gradients.values()):
                warn(
                    "the loss has no gradient for any trained parameter. Is it a metric, or does "
                    "it reach them only through argmax, a comparison or stop_gradient?"
                )
            totals, gradients = step._combine(lowering, totals, gradients)
            for learner in active:
                learner._lower(lowering, [gradients[x] for x in learner._parameters])
            return [*totals, *values, *[lowering.result(x, gradients[x]) for x in returned]]

        fed = needed_inputs([*criteria, *wanted])
        known = list(dict.fromkeys(self.nameable + fed))
        plan = self.plans[wanted, active] = Plan(fed, known, build, is_training=True)
        return plan


def _ends_sweep(arguments: Any) -> bool:
    if type(arguments) is not dict:
        data = split_starts(arguments)[0]
        arguments = data if isinstance(data, Mapping) else {None: data}
    for data in arguments.values():  # noqa: SIM110 (a generator would cost a microsecond more)
        if isinstance(data, MinibatchData) and data.end_of_sweep:
            return True
    return False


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
