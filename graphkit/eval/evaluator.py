"""The average of a metric over a minibatch."""

from typing import Any

from graphkit import ir
from graphkit.device import running_on
from graphkit.distributed import job, shares
from graphkit.distributed.pooling import complete_reductions
from graphkit.graph.function import Function
from graphkit.graph.lower import Lowering, Tensor
from graphkit.graph.nodes import Variable, as_variable, inputs_under, needed_inputs, sources_of
from graphkit.graph.run import Plan, Plans
from graphkit.logging.writer import as_writers
from graphkit.ops import combine


def criterion_function(criterion: Any) -> Function:
    """Internal: a loss or a metric, given as a function with one output or as a variable."""
    variable = as_variable(criterion)
    return criterion if isinstance(criterion, Function) else combine(variable)


def _first_with_samples(lowering: Lowering, criterion: Variable) -> Tensor | None:
    """The criterion or, if it has been summed over the minibatch, the first such thing under it."""
    reached = ir.postorder([criterion], lambda x: () if x.dynamic_axes else sources_of(x))
    return next((lowering.tensor(variable) for variable in reached if variable.dynamic_axes), None)


def total(lowering: Lowering, criterion: Variable, is_share: bool = False) -> ir.Node:
    """Internal: the sum over elements and samples. The criterion's samples are the ones counted.

    If the minibatch `is_share` of that of all ranks, their totals add up to the total of the whole.
    """
    copies = complete_reductions(lowering, criterion) if is_share else 1
    tensor = lowering.tensor(criterion)
    if (counted := _first_with_samples(lowering, criterion)) is not None:
        lowering.sample_count = (
            counted.sample_count if counted.is_sequence else counted.node.shape[0]
        )
    terms = tensor.masked(0)
    terms = terms if ir.is_float(terms.dtype) else ir.cast(terms, ir.FLOAT64)
    whole = ir.reshape(ir.reduce_sum(terms, range(terms.rank)), ())
    return whole if copies == 1 else whole / copies


class Evaluator:
    """Measures `eval_function` on minibatches, and tells its progress writers of each."""

    def __init__(self, eval_function: Any, progress_writers: Any = None) -> None:
        self._writers = as_writers(progress_writers)
        self._function = criterion_function(eval_function)
        self._nameable = inputs_under(self._function.outputs)
        #: By whether the minibatch is distributed.
        self._plans = Plans()

    @property
    def evaluation_function(self) -> Function:
        """The metric."""
        return self._function

    def test_minibatch(
        self, arguments: Any, device: Any = None, distributed: bool = False
    ) -> float:
        """The metric's sum over the minibatch, divided by the number of samples.

        With `distributed`, all ranks call it, and the minibatch is all of theirs together.
        """
        with running_on(device):
            metric_sum, count = self._measure(arguments, distributed)
        return metric_sum / count

    def summarize_test_progress(self) -> None:
        """Have the progress writers sum up the minibatches since the last such call."""
        for writer in self._writers:
            writer._summarize_test()

    def print_node_timing(self) -> None:
        """Print the times of the kernels that it has run under `debugging.set_node_timing`."""
        self._plans.print_times()

    def _measure(self, arguments: Any, distributed: bool = False) -> tuple[float, int]:
        if (plan := self._plans.get(distributed)) is None:
            metric = self._function.output
            plan = self._plans[distributed] = Plan(
                needed_inputs([metric]), self._nameable, lambda x: [total(x, metric, distributed)]
            )
        if distributed:
            metric_sum, count = _measure_together(plan, arguments)
        else:
            call, arrays = plan.prepare(arguments)
            count = call.sample_count
            metric_sum = float(call(arrays)[0]) if count else 0.0
        if not count:
            raise ValueError("the minibatch is empty, so it has no average.")
        for writer in self._writers:
            writer._tested(count, metric_sum)
        return metric_sum, count


def _measure_together(plan: Plan, arguments: Any) -> tuple[float, int]:
    if (share := shares.prepare(plan, arguments, "test_minibatch")) is None:
        return 0.0, 0
    (own,) = share.call(share.arrays)
    sums = job.meet("the end of test_minibatch", float(own))
    return float(sums.sum()), share.total_count
