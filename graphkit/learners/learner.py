"""What all learners share: their parameters, their rate, and their count of progress."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from graphkit.backends.buffer import Buffer
from graphkit.graph.data import Pause, StepLock, paused_state, pauses
from graphkit.graph.lower import Lowering
from graphkit.graph.nodes import Parameter, Variable, is_symbolic
from graphkit.graph.run import Plan
from graphkit.ir import Node
from graphkit.learners.in_graph import LearnerState, first_state, stepped
from graphkit.learners.schedules import IGNORE, TrainingSchedule, as_schedule
from graphkit.learners.update import Update

__all__ = ["Learner"]


class Learner:
    """Updates parameters from their gradients. Make one with `sgd`, `adam` and the like.

    A step has three parts, so that a `Trainer` can compile the middle one into its own program:
    `_begin`, the update that `_lower` describes, and `_finish`. Only the last two change anything.
    """

    #: A checkpoint fits only a learner of its own kind.
    _kind = "UserLearner"

    def __init__(
        self,
        parameters: Any,
        lr: Any,
        minibatch_size: int | None = None,
        epoch_size: int | None = None,
    ) -> None:
        self._parameters = tuple([parameters] if is_symbolic(parameters) else parameters)
        if not self._parameters:
            raise ValueError("a learner needs at least one parameter.")
        if wrong := [x for x in self._parameters if not isinstance(x, Parameter)]:
            raise ValueError(
                f"a learner takes parameters, such as model.parameters, not {wrong[0]!r}."
            )
        if len(set(self._parameters)) < len(self._parameters):
            raise ValueError("a learner's parameters must not repeat.")
        self._reference_size, self._epoch_size = minibatch_size, epoch_size
        self._samples = self._minibatches = self._sweeps = 0
        self._rate = as_schedule(lr, minibatch_size, epoch_size)
        self._rate_origin = (0, 0)
        self._lock = StepLock(self._parameters)

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state(self._parameters)
        state.update({key: x for key, x in vars(self).items() if key != "_update_plan"})
        return state

    @property
    def parameters(self) -> Any:
        """The parameters that it updates."""
        return self._parameters

    @property
    def minibatch_size(self) -> int:
        """The number of samples that its schedules refer to by default, or `IGNORE`."""
        return self._reference_size or IGNORE

    def is_compatible_mode(self) -> bool:
        """Whether it works on the mean gradient, as it does with `minibatch_size=IGNORE`."""
        return self._reference_size == IGNORE

    def total_number_of_samples_seen(self) -> int:
        """The number of samples in all updates so far."""
        return self._samples

    def total_number_of_minibatches_seen(self) -> int:
        """The number of updates so far."""
        return self._minibatches

    def total_number_of_sweeps_seen(self) -> int:
        """The number of updates so far that ended a sweep of the data."""
        return self._sweeps

    def learning_rate(self) -> float:
        """The schedule's value for the next update."""
        samples, sweeps = self._rate_origin
        return self._rate._at(self._samples - samples, self._sweeps - sweeps)

    def reset_learning_rate(self, learning_rate: Any) -> None:
        """Switch to another rate or schedule, which starts counting now. It compiles nothing.

        Without a `minibatch_size` of its own, it keeps that of the rate that it replaces.
        """
        self._rate = as_schedule(learning_rate, self._rate._reference_size, self._epoch_size)
        self._rate_origin = (self._samples, self._sweeps)

    def update(
        self,
        gradient_values: Mapping[Parameter, Any],
        training_sample_count: int,
        is_sweep_end: bool = False,
    ) -> bool:
        """Apply gradients that are summed over that many samples. False if the rate is 0."""
        if training_sample_count < 1:
            raise ValueError(f"an update needs at least one sample, not {training_sample_count}.")
        if missing := [x for x in self._parameters if x not in gradient_values]:
            raise ValueError(f"there is no gradient for {missing}.")
        plan = self._update_plan
        gradients = dict(
            zip(plan.fed, map(gradient_values.__getitem__, self._parameters), strict=True)
        )
        with self._lock:
            if pauses:
                self._lock.give_way()
            if not self._begin(training_sample_count):
                return False
            plan.run(gradients)
            self._finish(training_sample_count, is_sweep_end)
        return True

    def initial_state(self, parameters: Any = None) -> LearnerState:
        """The state before a first `step`, for its own parameters or for a structure of others."""
        given = self._parameters if parameters is None else parameters
        return first_state(self._as_function(), given)

    def step(
        self,
        parameters: Any,
        gradients: Any,
        state: LearnerState,
        sample_count: Any = 1,
        is_sweep_end: Any = False,
        learning_rate: Any = None,
    ) -> tuple[Any, LearnerState]:
        """`update` as a graph, for a loop or a `vmap`: it gives the next parameters and state.

        The learner and its own parameters do not change. The gradients are summed over
        `sample_count` samples, which the schedules count. A `learning_rate`, which may be a
        variable, takes the place of the schedule's value.

        >>> w = C.parameter(init=[8])
        >>> learner = C.sgd([w], lr=0.25)
        >>> def descend(now, _):
        ...     w, state = now
        ...     return learner.step(w, C.gradients(w * w, w), state), None
        >>> (trained, _), _ = C.scan(descend, (w, learner.initial_state()), length=3)
        >>> trained.eval()
        array([1.], dtype=float32)
        """
        scalars = sample_count, is_sweep_end, learning_rate
        return stepped(self._as_function(), self._rate, parameters, gradients, state, scalars)

    def _as_function(self) -> Update:
        raise TypeError(
            f"a {self._kind} learner changes values in place, so it has no step for a graph. "
            "Use one of the standard learners, or write the update with ordinary operations."
        )

    def create_checkpoint(self) -> dict[str, Any]:
        """A copy of its state: progress, the rate's schedule, momenta and running averages."""
        with Pause(self._parameters):
            return {
                "kind": self._kind,
                "progress": (self._samples, self._minibatches, self._sweeps),
                "rate": self._rate._as_dict(),
                "rate_origin": self._rate_origin,
                "arrays": [buffer.read().copy() for buffer in self._state_buffers()],
            }

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Go back to what `create_checkpoint` gave, here or in a learner that is made alike."""
        if checkpoint["kind"] != self._kind:
            raise ValueError(f"the checkpoint is of {checkpoint['kind']}, not of {self._kind}.")
        buffers, saved = self._state_buffers(), checkpoint["arrays"]
        if [(x.shape, x.dtype) for x in buffers] != [(x.shape, x.dtype) for x in saved]:
            raise ValueError(f"the checkpoint of {self._kind} is for other parameters.")
        samples, minibatches, sweeps = checkpoint["progress"]
        rate, origin = (
            TrainingSchedule._from_dict(checkpoint["rate"]),
            tuple(checkpoint["rate_origin"]),
        )
        with Pause(self._parameters), self._lock:
            self._samples, self._minibatches, self._sweeps = samples, minibatches, sweeps
            self._rate, self._rate_origin = rate, origin
            for buffer, values in zip(buffers, saved, strict=True):
                buffer.edit()[...] = values

    def _state_buffers(self) -> list[Buffer]:
        """What its compiled update changes in place, besides the parameters."""
        return []

    def _spanning_option(self) -> str | None:
        """An option by which the update of one element depends on the gradients of others."""
        return None

    @functools.cached_property
    def _update_plan(self) -> Plan:
        fed = gradient_inputs(self._parameters)

        def build(lowering: Lowering) -> list[Node]:
            self._lower(lowering, [lowering.tensor(gradient).node for gradient in fed])
            return []

        return Plan(fed, fed, build)

    def _begin(self, sample_count: int) -> bool:
        """Get ready for an update, and say whether there is to be one."""
        return self.learning_rate() != 0

    def _lower(self, lowering: Lowering, gradients: Sequence[Node]) -> None:
        """Record the update, given each parameter's summed gradient."""
        raise NotImplementedError

    def _finish(self, sample_count: int, is_sweep_end: bool) -> None:
        self._samples += sample_count
        self._minibatches += 1
        self._sweeps += bool(is_sweep_end)


def gradient_inputs(parameters: Sequence[Parameter]) -> list[Variable]:
    """Internal: a variable to stand for each parameter's gradient."""
    return [
        Variable(x.storage().shape, x.dtype, dynamic_axes=[], name=f"gradient of {x.name or x.uid}")
        for x in parameters
    ]
