"""What a training session does besides training, and how often."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphkit.files import FileName, user_path
from graphkit.graph.function import Function
from graphkit.io.minibatch import whole_number
from graphkit.logging.writer import NEVER
from graphkit.train import checkpoint
from graphkit.train.batches import Batches, is_source, minibatch_size_schedule, source_of_arrays
from graphkit.train.step import TrainingStep


class DataUnit(enum.IntEnum):
    """What a frequency counts. `(2, DataUnit.sweep)` is one, and a bare number counts samples."""

    sweep = 0
    sample = 1
    minibatch = 2


class Frequency(NamedTuple):
    """Internal: how often something happens. With a period of 0 it does not, even at the end."""

    period: int
    unit: DataUnit

    @staticmethod
    def of(given: Any) -> Frequency:
        """A user's frequency. None means at the end only."""
        period, unit = given if isinstance(given, tuple) else (given, DataUnit.sample)
        return Frequency(
            NEVER if period is None else whole_number(period, "a frequency"), DataUnit(unit)
        )


class CheckpointConfig:
    """Save to `filename` at this frequency and at the end. With `restore`, resume from there.

    `preserve_all` also keeps each checkpoint, with 0, 1, 2, ... after its name.
    """

    def __init__(
        self,
        filename: FileName | None,
        frequency: Any = None,
        restore: bool = True,
        preserve_all: bool = False,
    ) -> None:
        self.filename = os.fspath(filename or "")
        self.frequency = Frequency.of(frequency if self.filename else frequency or 0)
        if self.frequency.period and not self.filename:
            raise ValueError("checkpoints have a frequency, but no filename.")
        self.restore, self.preserve_all = restore, preserve_all

    def _to_restore(self, step: TrainingStep) -> str | None:
        """The checkpoint of this name, or else the preserved one with the highest number."""
        if not (self.filename and self.restore):
            return None
        path = user_path(checkpoint.own_name(step, self.filename))
        if checkpoint.exists(path):
            return self.filename
        names = [file.stem for file in path.parent.glob("*.ckp")]
        endings = [name.removeprefix(path.name) for name in names if name.startswith(path.name)]
        numbers = [ending for ending in endings if ending.isdecimal()]
        for number in sorted(numbers, key=int, reverse=True):
            state = checkpoint.external_state(f"{path}{number}")
            # The session "model2" is not the third checkpoint of the session "model".
            if isinstance(state, dict) and "source" in state and not state.get("is_latest"):
                return self.filename + number
        return None


class _HeldOutData:
    """A source, or a tuple with the data for each argument of `criterion`."""

    def __init__(self, data: Any, sizes: Any, streams: Any, criterion: Function | None) -> None:
        if data is not None and not is_source(data):
            if criterion is None or streams is not None:
                raise ValueError(
                    "data that is not a minibatch source needs a criterion, whose arguments it is "
                    "for, and no model_inputs_to_streams."
                )
            data, streams = source_of_arrays(data, criterion)
        self.minibatch_source, self.model_inputs_to_streams = data, streams
        self.minibatch_size = minibatch_size_schedule(sizes)
        self.max_samples: int | None = None

    def _batches(self, default_streams: Mapping[Any, Any], purpose: str) -> Batches | None:
        if self.minibatch_source is None:
            return None
        streams = self.model_inputs_to_streams or default_streams
        batches = Batches(self.minibatch_source, self.minibatch_size, streams, self.max_samples)
        batches.require_end(purpose)
        return batches


class CrossValidationConfig(_HeldOutData):
    """Measure the metric on up to `max_samples` of a source, at this frequency and at the end.

    `callback(index, average_error, num_samples, num_minibatches)` returns False to end training.
    Without a source it is called with zeros. In place of a source, a tuple may give the data for
    each argument of `criterion`. `source` and `mb_size` are older names.
    """

    def __init__(
        self,
        minibatch_source: Any = None,
        frequency: Any = None,
        minibatch_size: Any = 32,
        callback: Callable[[int, float, int, int], Any] | None = None,
        max_samples: int | None = None,
        model_inputs_to_streams: Any = None,
        criterion: Function | None = None,
        source: Any = None,
        mb_size: Any = None,
    ) -> None:
        data = minibatch_source if source is None else source
        sizes = minibatch_size if mb_size is None else mb_size
        super().__init__(data, sizes, model_inputs_to_streams, criterion)
        self.frequency = Frequency.of(frequency)
        self.callback, self.max_samples = callback, max_samples


class TestConfig(_HeldOutData):
    """Measure the metric once, after training. The data is as for `CrossValidationConfig`."""

    __test__ = False  # pytest would collect it from any test file that imports it

    def __init__(
        self,
        minibatch_source: Any = None,
        minibatch_size: Any = 32,
        model_inputs_to_streams: Any = None,
        criterion: Function | None = None,
        source: Any = None,
        mb_size: Any = None,
    ) -> None:
        data = minibatch_source if source is None else source
        sizes = minibatch_size if mb_size is None else mb_size
        super().__init__(data, sizes, model_inputs_to_streams, criterion)
