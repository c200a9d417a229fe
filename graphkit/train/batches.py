"""Internal: reading a source for a model's inputs, and measuring a metric over all of it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphkit.device import cpu
from graphkit.distributed import agreement, job
from graphkit.eval import Evaluator
from graphkit.graph.function import Function
from graphkit.io import (
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    MinibatchData,
    MinibatchSource,
    MinibatchSourceFromData,
    UserMinibatchSource,
)
from graphkit.io.minibatch import whole_number
from graphkit.learners.schedules import TrainingSchedule

#: How much of their sources the ranks compare.
_COMPARED_SAMPLES = 64


class SizeSchedule(TrainingSchedule):
    """A schedule of whole numbers."""

    def __getitem__(self, count: int) -> int:
        return int(super().__getitem__(count))


def minibatch_size_schedule(schedule: Any, epoch_size: int = 1) -> SizeSchedule:
    """A size, or a list of sizes that last for `epoch_size` samples each. The last one stays."""
    if isinstance(schedule, SizeSchedule):
        return schedule
    sizes = SizeSchedule(schedule, None, whole_number(epoch_size, "epoch_size", least=1))
    for size in sizes._values:
        whole_number(size, "a minibatch size", least=1)
    return sizes


def is_source(data: Any) -> bool:
    """Whether it is a source of minibatches, as opposed to the data itself."""
    return isinstance(data, (MinibatchSource, UserMinibatchSource))


def source_of_arrays(
    data: Any, criterion: Function, repeats: bool = False
) -> tuple[MinibatchSourceFromData, dict[Any, Any]]:
    """A source of a tuple with the data for each argument, and each argument's stream."""
    if len(criterion.signature) > 1 and not isinstance(data, tuple):
        raise TypeError(
            f"the data must be a tuple with an entry for each of {list(criterion.signature)}, "
            f"or a minibatch source, not {type(data).__name__}."
        )
    arrays = criterion.argument_map(*(data if isinstance(data, tuple) else (data,)))
    names = {x: f"{x.name or 'argument'} ({number})" for number, x in enumerate(arrays, 1)}
    # An input with a length to be inferred does not describe its data.
    typed = {
        names[x]: (array, x) if x.has_sequence_axis() or min(x.shape, default=0) >= 0 else array
        for x, array in arrays.items()
    }
    source = MinibatchSourceFromData(typed, INFINITELY_REPEAT if repeats else FULL_DATA_SWEEP)
    return source, {x: source[name] for x, name in names.items()}


class Measurement(NamedTuple):
    """A metric's average over some data."""

    average: float = 0.0
    samples: int = 0
    minibatches: int = 0


class Batches:
    """Minibatches of scheduled sizes, with the inputs of `streams` as their keys."""

    def __init__(
        self, source: Any, sizes: Any, streams: Mapping[Any, Any], max_samples: int | None = None
    ) -> None:
        if not is_source(source):
            raise TypeError(f"expected a minibatch source, not {type(source).__name__}.")
        if not (isinstance(streams, Mapping) and streams):
            raise ValueError("model_inputs_to_streams must be a dict from inputs to their streams.")
        self.source, self._sizes = source, minibatch_size_schedule(sizes)
        # By name, so that the training source's streams stand for those of a test source.
        self._names = {x: source[getattr(s, "name", s)].name for x, s in streams.items()}
        is_open = max_samples in (None, INFINITELY_REPEAT)
        self._max_samples = math.inf if is_open else whole_number(max_samples, "max_samples")
        self._is_compared = False

    def read(
        self, samples_so_far: int, is_distributed: bool = False, is_whole: bool = False
    ) -> dict[Any, MinibatchData] | None:
        """The next minibatch, cut short to land on `max_samples`, or None at the end.

        If it `is_distributed`, each rank gets its share, which may be `{}`, unless it `is_whole`.
        """
        size = min(self._sizes[samples_so_far], self._max_samples - samples_so_far)
        if size <= 0:
            return None
        if not is_distributed:
            return self._share(int(size), 1, 0) or None
        if not self._is_compared:
            self._require_same_source()
        share = self._share(int(size), *((1, 0) if is_whole else (job.size(), job.rank())))
        return share if job.meet("the reading of a minibatch", bool(share)).any() else None

    def _require_same_source(self) -> None:
        """Shares of different orders would repeat some samples, and leave out others."""
        # A source of the user's own deals out its shares itself.
        if job.size() > 1 and isinstance(self.source, (MinibatchSource, MinibatchSourceFromData)):
            start = self.source.get_checkpoint_state()
            rows = [x.data.contents for x in self._share(_COMPARED_SAMPLES, 1, 0).values()]
            self.source.restore_from_checkpoint(start)
            arrays = [y for x in rows for y in ((x.indices, x.data) if hasattr(x, "nnz") else [x])]
            if not agreement.are_same(arrays, "the check of a source"):
                raise ValueError(
                    "each rank takes its share of one source, but the ranks' sources differ. Give "
                    "all ranks all the data, shuffled with the same seed."
                )
        self._is_compared = True

    def _share(self, size: int, workers: int, rank: int) -> dict[Any, MinibatchData]:
        if isinstance(self.source, MinibatchSource):
            if workers > 1:
                return self.source._next_share(size, self._names, workers, rank)
            return self.source.next_minibatch(size, self._names)
        minibatch = self.source.next_minibatch(size, workers, rank, cpu()) or {}
        by_name = {stream.name: data for stream, data in minibatch.items()}
        return {x: by_name[name] for x, name in self._names.items()} if by_name else {}

    def require_end(self, purpose: str) -> None:
        """Refuse data that `measure` would read for ever."""
        source = self.source
        is_endless = source.is_infinite() or (
            isinstance(source, MinibatchSourceFromData) and source._max_samples == INFINITELY_REPEAT
        )
        if is_endless and self._max_samples == math.inf:
            raise ValueError(f"the source for {purpose} never ends: give it max_samples.")

    def measure(self, evaluator: Evaluator, is_distributed: bool = False) -> Measurement:
        """Test on all that is left, summarize, and put the source back where it was."""
        start = self.source.get_checkpoint_state()
        total, samples, minibatches = 0.0, 0, 0
        try:
            while (minibatch := self.read(samples, is_distributed)) is not None:
                metric_sum, count = evaluator._measure(minibatch, is_distributed)
                total, samples, minibatches = total + metric_sum, samples + count, minibatches + 1
        finally:
            self.source.restore_from_checkpoint(start)
        if not samples:
            raise ValueError(
                "the source has no samples left to test on. To be read again, a "
                "UserMinibatchSource needs get_checkpoint_state and restore_from_checkpoint."
            )
        evaluator.summarize_test_progress()
        return Measurement(total / samples, samples, minibatches)
