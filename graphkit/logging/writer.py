"""The base of progress writers: it adds up minibatches, and decides when to report them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from graphkit.io.minibatch import whole_number

#: As a frequency: too seldom ever to come round.
NEVER = sys.maxsize

#: Losses are added up when needed, or so many at a time, as reading one may wait for a GPU.
_MAX_UNREAD = 64

#: A total since the last summary, as it was at the last report and as it is now.
Span: TypeAlias = tuple[float, float]


class Totals(NamedTuple):
    """Internal: sums over some minibatches."""

    samples: int = 0
    updates: int = 0
    loss: float = 0.0
    metric: float = 0.0

    def plus(self, samples: int, loss: float, metric: float) -> Totals:
        """The sums with one more minibatch."""
        return Totals(
            self.samples + samples, self.updates + 1, self.loss + loss, self.metric + metric
        )


class Tally:
    """Internal: the progress of either training or testing."""

    def __init__(self, frequency: int | None, first: int) -> None:
        self.frequency = NEVER if frequency is None else whole_number(frequency, "a frequency")
        self._first = whole_number(first, "the number of first updates")
        self.all_updates = self.summaries = 0
        self._restart()

    def _restart(self) -> None:
        self._totals = self._reported = Totals()
        self._unread: list[tuple[int, Any, Any]] = []
        self._began = time.perf_counter()

    @property
    def totals(self) -> Totals:
        """The sums since the last summary. For numbers that are on a GPU, this waits."""
        if self._unread:
            samples, updates, loss, metric = self._totals
            for count, own_loss, own_metric in self._unread:
                samples += count
                loss += float(own_loss)
                metric += float(own_metric)
            self._totals = Totals(samples, updates + len(self._unread), loss, metric)
            self._unread = []
        return self._totals

    def is_due(self, updates: int) -> bool:
        """Whether to report after that many updates. A frequency of 0 means after 1, 3, 7, ..."""
        if self.frequency == 0:
            return (updates + 1).bit_count() == 1
        return updates % self.frequency == 0 or updates <= self._first

    def add(self, samples: int, loss: Any, metric: Any) -> list[Span] | None:
        """Count a minibatch. If a report is due, give a span for each field of `Totals`."""
        if len(self._unread) == _MAX_UNREAD:
            self._totals = self.totals
        self._unread.append((samples, loss, metric))
        self.all_updates += 1
        if not self.is_due(self._totals.updates + len(self._unread)):
            return None
        before, self._reported = self._reported, self.totals
        return list(zip(before, self.totals, strict=True))

    def summarize(self) -> tuple[Totals, int]:
        """The totals and the milliseconds since the last summary. Both start again."""
        totals, seconds = self.totals, time.perf_counter() - self._began
        self.summaries += 1
        self._restart()
        return totals, round(1000 * seconds)


class ProgressWriter:
    """Is told of every minibatch. A subclass overrides the `on_` methods it needs, and `write`.

    Updates are reported at a frequency in minibatches, and after each of the first few. Losses and
    metrics are sums since the last summary. In an update, every argument is a pair: the total at
    the last report, and now.
    """

    def __init__(
        self,
        training_update_write_frequency: int | None = None,
        training_first_updates_to_write: int = 0,
        test_update_write_frequency: int | None = None,
        test_first_updates_to_write: int = 0,
        distributed_sync_update_write_frequency: int | None = None,
        distributed_sync_first_updates_to_write: int = 0,
    ) -> None:
        self._training = Tally(training_update_write_frequency, training_first_updates_to_write)
        self._testing = Tally(test_update_write_frequency, test_first_updates_to_write)
        self._syncing = Tally(
            distributed_sync_update_write_frequency, distributed_sync_first_updates_to_write
        )

    def __disown__(self) -> None:
        """Subclasses written for CNTK call this to stay alive. A trainer keeps its writers."""

    def total_training_updates(self) -> int:
        """The number of training minibatches so far."""
        return self._training.all_updates

    def total_test_updates(self) -> int:
        """The number of test minibatches so far."""
        return self._testing.all_updates

    def write(self, key: str, value: float) -> None:
        """Called with a learning rate or a momentum, when it takes a new value."""

    def on_training_update_end(self) -> None:
        """Called after every training minibatch."""

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Span
    ) -> None:
        """Called when a report on training is due."""

    def on_write_test_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        """Called when a report on testing is due."""

    def on_write_distributed_sync_update(
        self, samples: Span, updates: Span, aggregate_metric: Span | None
    ) -> None:
        """Called when a report is due on the blocks of a block momentum learner."""

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Called by `summarize_training_progress`. `summaries` counts from 1."""

    def on_write_test_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Called by `summarize_test_progress`. `summaries` counts from 1."""

    def _trained(self, samples: int, loss: Any, metric: Any = 0.0) -> None:
        if spans := self._training.add(samples, loss, metric):
            self.on_write_training_update(*spans)
        self.on_training_update_end()

    def _tested(self, samples: int, metric: float) -> None:
        if spans := self._testing.add(samples, 0.0, metric):
            self.on_write_test_update(spans[0], spans[1], spans[3])

    def _synchronized(self, samples: int) -> None:
        if spans := self._syncing.add(samples, 0.0, 0.0):
            self.on_write_distributed_sync_update(spans[0], spans[1], None)

    def _summarize_training(self) -> None:
        (samples, updates, loss, metric), elapsed = self._training.summarize()
        number = self._training.summaries
        self.on_write_training_summary(samples, updates, number, loss, metric, elapsed)

    def _summarize_test(self) -> None:
        (samples, updates, _, metric), elapsed = self._testing.summarize()
        self.on_write_test_summary(samples, updates, self._testing.summaries, metric, elapsed)


class TrainingSummaryProgressCallback(ProgressWriter):
    """Calls `callback(index, summed_loss, summed_metric, samples)` with each training summary.

    As in CNTK, `epoch_size` is only a label: whoever drives the trainer decides when to summarize.
    """

    def __init__(self, epoch_size: int, callback: Callable[[int, float, float, int], Any]) -> None:
        super().__init__()
        self.epoch_size, self._callback = epoch_size, callback

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Call the callback."""
        self._callback(summaries - 1, aggregate_loss, aggregate_metric, samples)

    def on_write_test_update(self, *args: Any, **kwargs: Any) -> None:
        """Tests are not passed on."""

    def write(self, *args: Any, **kwargs: Any) -> None:
        """Rates are not passed on."""


def as_writers(given: Any) -> tuple[ProgressWriter, ...]:
    """Internal: none, one or a list of writers."""
    items = given if isinstance(given, (list, tuple)) else () if given is None else [given]
    if wrong := [item for item in items if not isinstance(item, ProgressWriter)]:
        raise TypeError(f"expected a progress writer, such as ProgressPrinter(), not {wrong[0]!r}.")
    return tuple(items)


def average(total: float, samples: float) -> float:
    """Internal: a sum per sample. Reports show 0 for no samples."""
    return total / samples if samples else 0.0


def recent_average(total: Span, samples: Span) -> float:
    """Internal: the average since the last report."""
    return average(total[1] - total[0], samples[1] - samples[0])
