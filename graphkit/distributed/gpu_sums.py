"""Internal: summing the ranks' gradients on their GPUs, where NCCL can, and else on the host.

Every choice here is made by all ranks together, for ranks that chose differently would hang.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphkit.distributed import job
from graphkit.graph.user_lines import warn

#: From this rank's array, on the host or on a GPU, to the sum of all ranks'.
Summed: TypeAlias = Callable[[Any], Any]

_ON_HOST = -1
_CHECKED_NUMBERS = 1000


def place_of(array: Any) -> int:
    """The number of the GPU that it is on, or a negative one."""
    return _ON_HOST if isinstance(array, np.ndarray) else array.gpu.number


def summing(places: Sequence[float]) -> Summed:
    """How to sum, given each rank's `place_of` its gradients."""
    if _ON_HOST in places:
        return _on_host
    if len(places) == 1:
        return _unchanged
    return lambda array: _on_gpus(tuple(map(int, places)))(array)  # NCCL starts only if it is used


def _unchanged(array: Any) -> Any:
    return array


def _on_host(array: Any) -> np.ndarray:
    return job.summed(np.asarray(array))


@functools.cache
def _on_gpus(numbers: tuple[int, ...]) -> Summed:
    from graphkit.backends.cuda.runtime.groups import Member

    member = Member(numbers[job.rank()])
    gpus, have_nccl = zip(*job.all_objects((member.uuid, member.has_nccl)), strict=True)
    if len(set(gpus)) < len(gpus) or not all(have_nccl):
        return _on_host
    try:
        name = _together(lambda: None if job.rank() else member.new_name())[0]
        _together(lambda: member.join(name, job.size(), job.rank()))
        for dtype in member.dtypes:
            own = np.arange(_CHECKED_NUMBERS, dtype=dtype) % (job.rank() + 7) + job.rank()
            _together(functools.partial(_check, member, own, job.summed(own.copy())))
    except RuntimeError as error:
        warn(f"graphkit will not use NCCL, so gradients are summed on the host: {error}")
        return _on_host
    return member.summed


def _check(member: Any, own: np.ndarray, total: np.ndarray) -> None:
    """The numbers are small and whole, so the order of adding them makes no difference."""
    if not np.array_equal(member.summed(member.uploaded(own)), total):
        raise RuntimeError("its sums differ from those of MPI.")


def _together(work: Callable[[], Any]) -> list[Any]:
    """Each rank's result. If it fails on one rank, it fails on all."""
    try:
        outcome = work()
    except RuntimeError as error:
        outcome = RuntimeError(f"on rank {job.rank()}, {error}")
    outcomes = job.all_objects(outcome)
    if errors := [x for x in outcomes if isinstance(x, RuntimeError)]:
        raise errors[0]
    return outcomes
