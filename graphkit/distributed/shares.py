"""Internal: a minibatch of which each rank has a share, perhaps an empty one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit.distributed import job
from graphkit.graph.nodes import Variable
from graphkit.graph.run import Plan, ReadyProgram

_NO_DATA = -1


class Share(NamedTuple):
    """This rank's data, ready to run, and what holds for the whole minibatch."""

    arguments: Any
    call: ReadyProgram
    arrays: list[np.ndarray]
    total_count: int
    ends_sweep: bool


def prepare(plan: Plan, arguments: Any, purpose: str, ends_sweep: bool = False) -> Share | None:
    """`plan.prepare` on all ranks together, or None if none of them has a sample.

    A rank whose reader gave `{}` still runs the plan, on no samples, for others may wait within it.
    """
    is_dry = isinstance(arguments, dict) and not arguments and plan.fed
    if not is_dry:
        call, arrays = plan.prepare(arguments)
    counts, ends = job.meet(
        purpose, _NO_DATA if is_dry else call.sample_count, ends_sweep
    ).T.tolist()
    if max(counts) <= 0:
        return None
    if _NO_DATA in counts:
        blanks = None if is_dry else list(map(_without_samples, plan.fed, arrays))
        blanks = job.object_from(counts.index(max(counts)), blanks)
        if is_dry:
            arguments = dict(zip(plan.fed, blanks, strict=True))
            call, arrays = plan.prepare(arguments)
    return Share(arguments, call, arrays, int(sum(counts)) + counts.count(_NO_DATA), any(ends))


def _without_samples(variable: Variable, array: np.ndarray) -> Any:
    if variable.has_sequence_axis():
        return []
    if not variable.has_batch_axis():
        return array
    return np.zeros((0, *(variable.shape if variable.is_sparse else array.shape[1:])), array.dtype)


def dealt_again(shares: Sequence[np.ndarray], rank: int, ranks: int) -> np.ndarray:
    """Of rows that were dealt out in turn, those that go to one of another number of ranks."""
    turns = np.concatenate([np.arange(len(share)) for share in shares])
    return np.concatenate(shares)[np.argsort(turns, kind="stable")][rank::ranks]
