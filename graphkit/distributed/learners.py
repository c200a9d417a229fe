"""Learners that train one model on the samples of all ranks."""

import functools
import math
from typing import Any

import numpy as np

from graphkit.distributed import job
from graphkit.distributed.communicator import Communicator
from graphkit.distributed.gpu_sums import Summed
from graphkit.distributed.quantization import quantized_sum
from graphkit.graph.nodes import Parameter, working_dtype
from graphkit.io.minibatch import whole_number
from graphkit.learners import Learner
from graphkit.learners.standard import StandardLearner


class DistributedLearner:
    """A learner for a `Trainer` whose copies on all ranks work together.

    Make one with `data_parallel_distributed_learner` or `block_momentum_distributed_learner`.
    """

    #: Whether each rank updates its parameters from its own samples.
    _steps_alone = False

    def __init__(self, learner: Learner, distributed_after: int) -> None:
        if not isinstance(learner, Learner):
            raise TypeError(f"expected a learner, such as C.sgd(...), not {learner!r}.")
        self._learner = learner
        self._distributed_after = whole_number(distributed_after, "distributed_after")
        job.size()  # a missing MPI is better reported now

    def communicator(self) -> Communicator:
        """The ranks that it works with."""
        return Communicator()

    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters. As in CNTK, this is a method, where other learners have a property."""
        return tuple(self._learner._parameters)

    @property
    def total_number_of_samples_seen(self) -> int:
        """The number of samples in all updates so far, on all ranks together."""
        return self._learner.total_number_of_samples_seen()

    def learning_rate(self) -> float:
        """The schedule's value for the next update."""
        return self._learner.learning_rate()

    def reset_learning_rate(self, learning_rate: Any) -> None:
        """Switch to another rate or schedule. All ranks must do so before their next step."""
        self._learner.reset_learning_rate(learning_rate)

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        """That of the one buffer in which the values for all its parameters travel."""
        return working_dtype(np.result_type(*[x.dtype for x in self._learner._parameters]))

    @functools.cached_property
    def _memory(self) -> np.ndarray:
        """A number for each element of the parameters, which it keeps from step to step."""
        return np.zeros(
            sum(x.storage().read().size for x in self._learner._parameters), self._dtype
        )

    def _combined(self, gradients: Any, summed: Summed) -> Any:
        """The gradients to update with, given this rank's. They may be on a GPU."""
        return summed(gradients)

    def _begin(self) -> None:
        """Called before each step."""

    def _finish(self, sample_count: int) -> int:
        """Called after each. If that ended a block, it returns the number of its samples."""
        return 0

    def _end_block(self) -> int:
        """Make the parameters the same on all ranks. Returns as `_finish` does."""
        return 0

    def _save(self) -> dict[str, np.ndarray]:
        """After `_end_block`: what any number of ranks can go on from. Rank 0's is the one."""
        return {}

    def _restore(self, saved: dict[str, np.ndarray]) -> None:
        """Go back to what `_save` gave. What another kind of learner saved is of no use."""


class _Quantized(DistributedLearner):
    def __init__(self, learner: Learner, distributed_after: int, bits: int) -> None:
        super().__init__(learner, distributed_after)
        self._bits = bits

    def _combined(self, gradients: Any, summed: Summed) -> Any:
        return quantized_sum(np.asarray(gradients), self._memory, self._bits)

    def _save(self) -> dict[str, np.ndarray]:
        self._memory[...] = job.summed_on(0, self._memory)  # only the total is owed
        return {"unsent": self._memory}

    def _restore(self, saved: dict[str, np.ndarray]) -> None:
        self._memory[...] = saved.get("unsent", 0) if job.rank() == 0 else 0


def data_parallel_distributed_learner(
    learner: Learner,
    distributed_after: int = 0,
    num_quantization_bits: int = 32,
    use_async_buffered_parameter_update: bool = False,
) -> DistributedLearner:
    """`learner`, updating with the sum of all ranks' gradients and the count of all their samples.

    Until `distributed_after` samples have been seen, only rank 0's minibatches are trained on.
    With fewer than 32 `num_quantization_bits`, gradients are rounded for sending, and the rounding
    error is added to the next ones. As in CNTK, asynchronous updates are refused.
    """
    if use_async_buffered_parameter_update:
        raise ValueError("use_async_buffered_parameter_update is not supported.")
    if num_quantization_bits not in (1, 2, 4, 8, 16, 32):
        raise ValueError(
            f"num_quantization_bits is 1, 2, 4, 8, 16 or 32, not {num_quantization_bits!r}."
        )
    if num_quantization_bits == 32 or job.size() == 1:
        return DistributedLearner(learner, distributed_after)
    return _Quantized(learner, distributed_after, int(num_quantization_bits))


class _BlockMomentum(DistributedLearner):
    _steps_alone = True

    def __init__(
        self,
        learner: Learner,
        distributed_after: int,
        block_size: int,
        time_constant: float,
        looks_ahead: bool,
        resets: bool,
        rate: float,
    ) -> None:
        super().__init__(learner, distributed_after)
        self._block_size, self._time_constant = block_size, time_constant
        self._looks_ahead, self._resets, self._rate = looks_ahead, resets, rate
        #: The parameters as they were when the block began, and its samples so far.
        self._start: np.ndarray | None = None
        self._samples = 0

    def _values(self) -> np.ndarray:
        arrays = [x.storage().read().reshape(-1) for x in self._learner._parameters]
        return np.concatenate(arrays, dtype=self._dtype)

    def _combined(self, gradients: Any, summed: Summed) -> Any:
        return gradients

    def _begin(self) -> None:
        if not self._samples:
            self._start = self._values()

    def _finish(self, sample_count: int) -> int:
        self._samples += sample_count
        return self._end_block() if self._samples >= self._block_size else 0

    def _end_block(self) -> int:
        samples, self._samples = self._samples, 0
        if not samples or self._start is None:
            return 0
        job.meet(f"the end of a block of {samples} samples")
        momentum = math.exp(-samples / self._time_constant) if self._time_constant else 0.0
        change = job.summed(self._values() - self._start)
        self._memory[...] = momentum * self._memory + (1 - momentum) * self._rate * change
        values = self._start + (1 + momentum * self._looks_ahead) * self._memory
        for array in [x.storage().edit() for x in self._learner._parameters]:
            array[...], values = values[: array.size].reshape(array.shape), values[array.size :]
        if self._resets and isinstance(self._learner, StandardLearner):
            self._learner.reset_smoothed_gradients()
        return samples

    def _save(self) -> dict[str, np.ndarray]:
        return {"block_velocity": self._memory}

    def _restore(self, saved: dict[str, np.ndarray]) -> None:
        self._memory[...], self._samples = saved.get("block_velocity", 0), 0


def block_momentum_distributed_learner(
    learner: Learner,
    block_size: int,
    block_momentum_as_time_constant: float | None = None,
    use_nestrov_momentum: bool = True,
    reset_sgd_momentum_after_aggregation: bool = True,
    block_learning_rate: float = 1.0,
    distributed_after: int = 0,
) -> DistributedLearner:
    """`learner` on each rank by itself, until the ranks together have seen `block_size` samples.

    Then the sum of their changes enters `v = m * v + (1 - m) * block_learning_rate * change`, and
    all go on from the block's first parameters plus `v`, or with Nesterov's form `(1 + m) * v`.
    For a block of n samples, `m = exp(-n / block_momentum_as_time_constant)`. By default, a block
    of `block_size` has `m = 1 - 1 / ranks`.
    """
    if not isinstance(learner, StandardLearner):
        raise TypeError(f"block momentum needs a standard learner, such as C.sgd, not {learner!r}.")
    size, constant = whole_number(block_size, "block_size", 1), block_momentum_as_time_constant
    if constant is None:
        constant = -size / math.log(1 - 1 / job.size()) if job.size() > 1 else 0
    if not (0 <= constant < math.inf and block_learning_rate > 0):
        raise ValueError(
            "block momentum needs a finite time constant that is not negative and a positive "
            f"block_learning_rate, not {constant} and {block_learning_rate}."
        )
    options = bool(use_nestrov_momentum), reset_sgd_momentum_after_aggregation, block_learning_rate
    return _BlockMomentum(learner, distributed_after, size, constant, *options)
