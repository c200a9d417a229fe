"""Progress as lines of text, in CNTK's formats."""

import math
import os
import time
import weakref
from pathlib import Path
from typing import Any

from graphkit.files import FileName, is_stream, user_path
from graphkit.logging.tensorboard import TensorBoardProgressWriter
from graphkit.logging.writer import (
    ProgressWriter,
    Span,
    Totals,
    TrainingSummaryProgressCallback,
    average,
    recent_average,
)

__all__ = [
    "ProgressPrinter",
    "ProgressWriter",
    "TensorBoardProgressWriter",
    "TrainingSummaryProgressCallback",
    "log_number_of_parameters",
]

_HEARTBEAT_SECONDS = 10
#: What the head of a log file announces when `num_epochs` is not given.
_DEFAULT_EPOCHS = 300


class ProgressPrinter(ProgressWriter):
    """Prints every summary, and an update after every `freq` and each of the `first` minibatches.

    `freq=0` prints a table instead, with a row after 1, 3, 7, ... minibatches. `test_freq` and
    `test_first` do the same for tests. `log_to_file` names a file for the lines, to which any
    `rank` is appended. `gen_heartbeat` prints a sign of life every ten seconds.

    Give it to a `Trainer`, or else call `update` and `epoch_summary` yourself.
    """

    def __init__(
        self,
        freq: int | None = None,
        first: int = 0,
        tag: str = "",
        log_to_file: FileName | None = None,
        rank: int | None = None,
        gen_heartbeat: bool = False,
        num_epochs: int | None = None,
        test_freq: int | None = None,
        test_first: int = 0,
        metric_is_pct: bool = True,
        distributed_freq: int | None = None,
        distributed_first: int = 0,
    ) -> None:
        super().__init__(freq, first, test_freq, test_first, distributed_freq, distributed_first)
        self.tag, self.num_epochs, self.metric_is_pct = tag, num_epochs, metric_is_pct
        self._next_heartbeat = -math.inf if gen_heartbeat else math.inf
        # What `update` and `epoch_summary` keep.
        self._since_start = self._since_last = Totals()
        self._epochs, self._epoch_began = 0, time.perf_counter()
        self._file: Path | None = None
        if log_to_file is not None:
            self._start_file(f"{log_to_file}" + ("" if rank is None else f"rank{rank}"))
        if freq == 0:
            self.log(" average      since    average      since      examples")
            self.log("    loss       last     metric       last              ")
            self.log(" ------------------------------------------------------")

    def _start_file(self, name: str) -> None:
        print(f"Redirecting log to file {name}")
        self._file = user_path(name).absolute()
        if is_stream(self._file):  # a pipe's reader leaves as soon as nobody has it open
            weakref.finalize(self, os.close, os.open(self._file, os.O_WRONLY))
        else:
            self._file.resolve().parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(b"")
        self.log(name)
        epochs = _DEFAULT_EPOCHS if self.num_epochs is None else self.num_epochs
        self.log(f"CNTKCommandTrainInfo: train : {epochs}")
        self.log(f"CNTKCommandTrainInfo: CNTKNoMoreCommands_Total : {epochs}")
        self.log("CNTKCommandTrainBegin: train")

    def log(self, message: Any) -> None:
        """Add a line to the output."""
        if self._file is None:
            print(message)
        else:
            with self._file.open("a", encoding="utf-8") as file:
                print(message, file=file)

    def end_progress_print(self, msg: str = "") -> None:
        """Mark the end of training. In a log file, `msg` follows."""
        self.log("CNTKCommandTrainEnd: train")
        if msg and self._file is not None:
            self.log(msg)

    # ---- As a trainer's writer

    def write(self, key: str, value: float) -> None:
        """Print a named value."""
        self.log(f"{key}: {value}")

    def on_training_update_end(self) -> None:
        """Print a heartbeat, if one is due."""
        if time.monotonic() > self._next_heartbeat:
            print("PROGRESS: 0.00%")
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Span | None
    ) -> None:
        """Print the averages since the last report."""
        if self._training.frequency == 0:
            self._print_row(samples, aggregate_loss, aggregate_metric)
        else:
            self._print_update(" Minibatch", samples, updates, aggregate_loss, aggregate_metric)

    def on_write_test_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        """Print the metric since the last report."""
        if self._testing.frequency == 0:
            self._print_row(samples, None, aggregate_metric)
        else:
            self._print_update(" Evaluation Minibatch", samples, updates, None, aggregate_metric)

    def on_write_distributed_sync_update(
        self, samples: Span, updates: Span, aggregate_metric: Span | None
    ) -> None:
        """Print how often workers have met since the last report."""
        self.log(
            f"Distributed training: #Syncs elapsed = {updates[1] - updates[0]}, "
            f"#Samples elapsed = {samples[1] - samples[0]}"
        )

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float | None,
        elapsed_milliseconds: float,
    ) -> None:
        """Print an epoch's averages and its speed. The table of `freq=0` has no such line."""
        if self._training.frequency == 0:
            return
        epoch = f"{summaries} of {self.num_epochs}" if self.num_epochs else summaries
        tag = f"[{self.tag}] " if self.tag else ""
        seconds = elapsed_milliseconds / 1000
        self.log(
            f"Finished Epoch[{epoch}]: {tag}"
            f"{self._averages(samples, aggregate_loss, aggregate_metric)} "
            f"{seconds:.3f}s ({average(samples, seconds):5.1f} samples/s);"
        )

    def on_write_test_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Print a test's metric."""
        averages = self._averages(samples, None, aggregate_metric)
        self.log(f"Finished Evaluation [{summaries}]: Minibatch[1-{updates}]: {averages};")

    def _print_update(
        self, title: str, samples: Span, updates: Span, loss: Span | None, metric: Span | None
    ) -> None:
        sums = [None if span is None else span[1] - span[0] for span in (loss, metric)]
        averages = self._averages(samples[1] - samples[0], *sums)
        self.log(f"{title}[{updates[0] + 1:4}-{updates[1]:4}]: {averages};")

    def _print_row(self, samples: Span, loss: Span | None, metric: Span | None) -> None:
        cells = [
            " " * 19
            if span is None
            else f"{average(span[1], samples[1]):8.3g}   {recent_average(span, samples):8.3g}"
            for span in (loss, metric)
        ]
        self.log(f" {cells[0]}   {cells[1]}    {samples[1]:10}")

    def _averages(self, samples: float, loss: float | None, metric: float | None) -> str:
        parts = [] if loss is None else [f"loss = {average(loss, samples):.6f}"]
        if metric is not None:
            parts += [f"metric = {average(metric, samples):{'.2%' if self.metric_is_pct else 'f'}}"]
        return ", ".join(f"{part} * {samples}" for part in parts)

    # ---- Driven by the user's own loop

    def update(self, loss: float, minibatch_size: int, metric: float | None = None) -> None:
        """Count a minibatch with these averages, and print an update if one is due."""
        sums = minibatch_size, loss * minibatch_size, (metric or 0.0) * minibatch_size
        self._since_start = now = self._since_start.plus(*sums)
        self._since_last = recent = self._since_last.plus(*sums)
        if self._training.is_due(now.updates):
            samples, updates, losses, metrics = [
                (total - part, total) for total, part in zip(now, recent, strict=True)
            ]
            updates = max(updates[0], 0), updates[1]  # `recent` may reach into the last epoch
            self.reset_last()
            self.on_write_training_update(
                samples, updates, losses, None if metric is None else metrics
            )
        self.on_training_update_end()

    def update_with_trainer(self, trainer: Any, with_metric: bool = False) -> None:
        """`update` with a trainer's last minibatch."""
        if count := trainer.previous_minibatch_sample_count:
            metric = trainer.previous_minibatch_evaluation_average if with_metric else None
            self.update(trainer.previous_minibatch_loss_average, count, metric)

    def epoch_summary(self, with_metric: bool = False) -> tuple[float, float, int] | None:
        """Print the epoch and `reset_start`. With `freq=0`, the table just goes on."""
        if self._training.frequency == 0:
            return None
        samples, updates, loss, metric = self._since_start
        began, self._epoch_began = self._epoch_began, time.perf_counter()
        self._epochs += 1
        elapsed = 1000 * (self._epoch_began - began)
        self.on_write_training_summary(
            samples, updates, self._epochs, loss, metric if with_metric else None, elapsed
        )
        return self.reset_start()

    def avg_loss_since_start(self) -> float:
        """The loss per sample in the epoch's calls of `update`."""
        return average(self._since_start.loss, self._since_start.samples)

    def avg_metric_since_start(self) -> float:
        """The metric per sample in the epoch's calls of `update`."""
        return average(self._since_start.metric, self._since_start.samples)

    def avg_loss_since_last(self) -> float:
        """The loss per sample since `update` last printed."""
        return average(self._since_last.loss, self._since_last.samples)

    def avg_metric_since_last(self) -> float:
        """The metric per sample since `update` last printed."""
        return average(self._since_last.metric, self._since_last.samples)

    def reset_start(self) -> tuple[float, float, int]:
        """Start an epoch. Returns the last one's average loss, average metric and samples."""
        totals, self._since_start = self._since_start, Totals()
        return _outcome(totals)

    def reset_last(self) -> tuple[float, float, int]:
        """Like `reset_start`, for the time since `update` last printed."""
        totals, self._since_last = self._since_last, Totals()
        return _outcome(totals)


def _outcome(totals: Totals) -> tuple[float, float, int]:
    samples, _, loss, metric = totals
    return average(loss, samples), average(metric, samples), samples


def log_number_of_parameters(model: Any, trace_level: int = 0) -> None:
    """Print how many numbers a model trains. With a `trace_level`, each parameter's shape too."""
    shapes = [parameter.shape for parameter in model.parameters]
    is_known = all(length >= 0 for shape in shapes for length in shape)
    count = sum(map(math.prod, shapes)) if is_known else "so far unspecified number of"
    print(f"Training {count} parameters in {len(shapes)} parameter tensors.")
    if trace_level > 0:
        print("", *[f"\t{shape}" for shape in shapes], sep="\n")
