"""`Trainer`: the user's handle on a training step."""

from typing import Any

import numpy as np

from graphkit.device import running_on
from graphkit.distributed import DistributedLearner
from graphkit.eval.evaluator import Evaluator, criterion_function
from graphkit.files import FileName
from graphkit.graph.data import paused_state, wrap
from graphkit.graph.function import Function
from graphkit.graph.nodes import as_variables, flatten_outputs
from graphkit.learners import Learner
from graphkit.logging.writer import as_writers
from graphkit.train import checkpoint
from graphkit.train.reporting import Reporter
from graphkit.train.step import TrainingStep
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
        self._model, self._writers = model, as_writers(progress_writers)
        self._loss, self._metric = loss_and_metric(criterion)
        criteria = [x.output for x in (self._loss, self._metric) if x is not None]
        is_list = isinstance(parameter_learners, (list, tuple))
        self._given = tuple(parameter_learners) if is_list else (parameter_learners,)
        kind = Team if any(isinstance(x, DistributedLearner) for x in self._given) else TrainingStep
        outputs = () if model is None else as_variables(model)
        self._step = kind(outputs, criteria, self._given, Reporter(self._writers))
        self._evaluator = None if self._metric is None else Evaluator(self._metric, self._writers)
        if self._evaluator is not None:
            self._evaluator._nameable = self._step.nameable

    def __getstate__(self) -> dict[str, Any]:
        state = paused_state(self._step.stepping.covered)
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
        return self._step.sample_count

    @property
    def total_number_of_samples_seen(self) -> int:
        """The number of samples in all updates so far."""
        return self._step.learners[0].total_number_of_samples_seen()

    def _average(self, position: int) -> float:
        if not self._step.sample_count:
            raise RuntimeError("there is no average yet: call train_minibatch with some samples.")
        return float(self._step.totals[position]) / self._step.sample_count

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
        self._step.plans.print_times()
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
        checkpoint.save(self._step, filename, external_state)

    def restore_from_checkpoint(self, filename: FileName) -> Any:
        """Go back to a `save_checkpoint`, and return its `external_state`."""
        return checkpoint.restore(self._step, filename)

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
        if isinstance(outputs, np.ndarray):
            raise TypeError("train_minibatch takes all its data in one dict: {x: data, y: labels}.")
        wanted = () if outputs is None else as_variables(outputs)
        updated, values = self._step.take(arguments, wanted, is_sweep_end)
        if not wanted:
            return updated
        return updated, {x: wrap(y, True) for x, y in zip(wanted, values, strict=False)}


def loss_and_metric(criterion: Any) -> tuple[Function, Function | None]:
    """Internal: the two parts of a criterion."""
    parts = list(criterion) if isinstance(criterion, (list, tuple)) else [criterion]
    if len(parts) == 1 and len(flatten_outputs(parts)) > 1:
        parts = flatten_outputs(parts)
    if not 1 <= len(parts) <= 2 or parts[0] is None:
        raise ValueError("criterion must be a loss, or a pair of a loss and a metric.")
    loss, metric = (*parts, None)[:2]
    return criterion_function(loss), None if metric is None else criterion_function(metric)
