"""Internal: a training step with distributed learners, which all ranks take together."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.distributed import DistributedLearner, agreement, gpu_sums, job, shares, transfers
from graphkit.graph.lower import Lowering, OperationNode
from graphkit.graph.nodes import Constant, Parameter, Stored
from graphkit.graph.run import Plan
from graphkit.ir import Node
from graphkit.learners import Learner
from graphkit.logging.trace_level import TraceLevel, notify
from graphkit.train.reporting import Reporter
from graphkit.train.step import Begun, TrainingStep


class Team(TrainingStep):
    """The ranks exchange their gradients inside the program, or their parameters after a block."""

    def __init__(self, outputs: Any, criteria: Any, learners: Any, reporter: Reporter) -> None:
        super().__init__(outputs, criteria, learners, reporter)
        if self.is_split:
            raise ValueError(
                "a model with layouts takes the same data on all ranks, and ordinary learners."
            )
        if not all(isinstance(learner, DistributedLearner) for learner in learners):
            raise ValueError("if one of a Trainer's learners is distributed, all must be.")
        if len({(x._steps_alone, x._distributed_after) for x in learners}) > 1:
            raise ValueError(
                "a Trainer's distributed learners must all be data parallel or all use block "
                "momentum, and have the same distributed_after."
            )
        self._distributed: Sequence[DistributedLearner] = learners
        self.shares_minibatches = not learners[0]._steps_alone
        self._has_started = False
        #: Whether the current step is on the samples of all ranks, and not only on rank 0's.
        self._is_shared = False
        self._has_samples = False

    @property
    def is_warming_up(self) -> bool:
        """Whether only rank 0's samples count for the next step."""
        seen = max(x.total_number_of_samples_seen for x in self._distributed)
        return seen < self._distributed[0]._distributed_after

    def _begin(self, plan: Plan, arguments: Any, ends_sweep: bool) -> Begun | None:
        """This rank's share of the next minibatch, or None if no rank has any samples."""
        self._is_shared = not self.is_warming_up
        if not self._is_shared and job.rank():
            arguments, ends_sweep = {}, False
        rates = ", ".join([str(x.learning_rate()) for x in self._distributed])
        purpose = f"train_minibatch with the learning rate {rates}"
        share = shares.prepare(plan, arguments, purpose, ends_sweep)
        if share is None:
            self.end_blocks()
            return None
        if not self._has_started:  # the first data may have settled the parameters' shapes
            with self.stepping.step():
                self._start()
            return self._begin(plan, arguments, ends_sweep)
        self._has_samples = share.call.sample_count > 0
        for learner in self._distributed if self._is_shared else ():
            learner._begin()
        own = share.call.sample_count if self._is_alone else share.total_count
        return *share[:4], own, share.ends_sweep

    @property
    def _is_alone(self) -> bool:
        return self._is_shared and not self.shares_minibatches

    def _combine(
        self, lowering: Lowering, totals: list[Node], gradients: dict[Parameter, Node]
    ) -> tuple[list[Node], dict[Parameter, Node]]:
        """The totals and the gradients of the whole minibatch. Each learner sends one buffer."""
        senders = [x for x in self._distributed if x.parameters()[0] in gradients]
        buffers = [_packed(totals, ir.FLOAT64)]
        buffers += [_packed([gradients[x] for x in y.parameters()], y._dtype) for y in senders]
        exchange, types = functools.partial(self._exchange, senders), [x.type for x in buffers]
        sums, *received = transfers.called(
            lowering, [exchange], buffers, types, takes_device_arrays=True
        )
        combined: dict[Parameter, Node] = {}
        for learner, buffer in zip(senders, received, strict=True):
            own = [gradients[x] for x in learner.parameters()]
            combined.update(zip(learner.parameters(), _unpacked(buffer, own), strict=True))
        return _unpacked(sums, totals), combined

    def _exchange(
        self, senders: Sequence[DistributedLearner], totals: Any, *buffers: Any
    ) -> list[Any]:
        # By itself, a rank without samples has NaN for their mean.
        own = np.asarray(totals)
        own = own if self._has_samples or self.shares_minibatches else np.zeros_like(own)
        table = job.meet("the end of the backward pass", gpu_sums.place_of(totals), *own)
        summed = gpu_sums.summing(table[:, 0].tolist())
        return [
            table[:, 1:].sum(axis=0),
            *[
                learner._combined(buffer, summed) if self._is_shared else summed(buffer)
                for learner, buffer in zip(senders, buffers, strict=True)
            ],
        ]

    def _finish(self, plan: Plan, begun: Begun, updated: bool) -> bool:
        *_, count, own, ends_sweep = begun
        for learner in [x._learner for x in self._distributed if not own]:
            if learner.learning_rate():  # it had no samples, but its schedules go on
                Learner._finish(learner, count, ends_sweep)
                updated = True
        if self._is_shared and updated:
            self._reporter.synchronized(max([x._finish(count) for x in self._distributed]))
        elif not (self._is_shared or self.is_warming_up):
            # Rank 0 has had all sequences so far, and some may continue on the other ranks.
            carried = job.object_from(0, list(plan.carried.values()))
            for delay, steps in zip(list(plan.carried), carried, strict=True):
                plan.carried[delay] = steps[job.rank() :: job.size()]
        return updated

    def end_blocks(self) -> None:
        """Make the parameters the same on all ranks."""
        with self.stepping.step():
            samples = max([learner._end_block() for learner in self._distributed])
        self._reporter.synchronized(samples)

    def settle(self) -> None:
        """Give all ranks the model that a checkpoint would hold, with rank 0's statistics."""
        self.end_blocks()
        with self.stepping.step():
            agreement.follow_values([x for x in self.listing().items if isinstance(x, Stored)])

    def _start(self) -> None:
        """Start from rank 0's model and learners, but with random numbers of this rank's own."""
        items = self.listing().items
        changed = agreement.follow_values([x for x in items if isinstance(x, Stored)])
        if constants := [x for x in changed if isinstance(x, Constant)]:
            notify(
                TraceLevel.Warning,
                f"Rank {job.rank()} takes rank 0's values for {len(constants)} constants, such as "
                f"{constants[0]!r}. What is to differ between ranks must be an input.",
            )
        agreement.follow_seeds([x for x in items if isinstance(x, OperationNode)], apart=True)
        for learner in [x._learner for x in self._distributed]:
            state = job.object_from(0, None if job.rank() else learner.create_checkpoint())
            if job.rank():
                learner.restore_from_checkpoint(state)
        self._has_started = True

    def save(self) -> list[dict[str, np.ndarray]]:
        """What the distributed learners add to a checkpoint."""
        self.settle()
        return [learner._save() for learner in self._distributed]

    def restore(self, saved: Sequence[dict[str, np.ndarray]] | None) -> None:
        """Go on from a checkpoint, which a single process may have written."""
        for learner, state in zip(
            self._distributed, saved or [{}] * len(self._distributed), strict=True
        ):
            learner._restore(state)
        self._has_started = False


def _packed(nodes: Collection[Node], dtype: np.dtype) -> Node:
    return ir.concatenate([ir.reshape(ir.cast(x, dtype), (x.size,)) for x in nodes], 0)


def _unpacked(buffer: Node, like: Sequence[Node]) -> list[Node]:
    parts = []
    start: ir.Size = 0
    for x in like:
        parts.append(ir.cast(ir.reshape(ir.narrow(buffer, 0, start, x.size), x.shape), x.dtype))
        start += x.size
    return parts
