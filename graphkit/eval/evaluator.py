"""The average of a metric over a minibatch."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.device import require_device
from graphkit.graph.function import Function
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.operands import as_variable
from graphkit.graph.plan import Plan
from graphkit.graph.running import inputs_under
from graphkit.graph.variables import Variable
from graphkit.ops import combine


def criterion_function(criterion: Any) -> Function:
    """Internal: a loss or a metric, given as a function with one output or as a variable."""
    variable = as_variable(criterion)
    return criterion if isinstance(criterion, Function) else combine(variable)


def total(lowering: Lowering, criterion: Variable) -> ir.Node:
    """Internal: the sum over elements and samples. The criterion's samples are the ones counted."""
    tensor = lowering.tensor(criterion)
    if tensor.axes:
        lowering.sample_count = tensor.sample_count if tensor.is_sequence else tensor.node.shape[0]
    return ir.reshape(ir.reduce_sum(tensor.masked(0), range(tensor.node.rank)), ())


def refuse_progress_writers(progress_writers: Any) -> None:
    """Internal: graphkit has no progress writers, and does not ignore them silently."""
    if progress_writers:
        raise ValueError("progress writers are not supported; log the averages of each minibatch.")


class Evaluator:
    """Measures `eval_function` on minibatches."""

    def __init__(self, eval_function: Any, progress_writers: Any = None) -> None:
        refuse_progress_writers(progress_writers)
        self._function = criterion_function(eval_function)
        self._nameable = inputs_under(self._function.outputs)
        self._plan: Plan | None = None

    @property
    def evaluation_function(self) -> Function:
        """The metric."""
        return self._function

    def test_minibatch(
        self, arguments: Any, device: Any = None, distributed: bool = False
    ) -> float:
        """The metric's sum over the minibatch, divided by the number of samples.

        There is one process, so `distributed` makes no difference.
        """
        require_device(device)
        if self._plan is None:
            metric = self._function.output
            self._plan = Plan(needed_inputs([metric]), self._nameable, lambda x: [total(x, metric)])
        call, arrays = self._plan.prepare(arguments)
        if not call.sample_count:
            raise ValueError("the minibatch is empty, so it has no average.")
        return float(call(arrays)[0]) / call.sample_count
