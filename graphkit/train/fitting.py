"""Internal: `Function.train` and `Function.test`, which set up a session in one call."""

from typing import Any

from graphkit.eval import Evaluator
from graphkit.graph import upward
from graphkit.graph.function import Function
from graphkit.io.minibatch import whole_number
from graphkit.logging.writer import NEVER, ProgressWriter, Span, as_writers, average, recent_average
from graphkit.train.batches import Batches, is_source, minibatch_size_schedule, source_of_arrays
from graphkit.train.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    DataUnit,
    Frequency,
    TestConfig,
)
from graphkit.train.trainer import Trainer
from graphkit.train.training_session import training_session
from graphkit.variables import Record

_CONFIGS = (CheckpointConfig, CrossValidationConfig, TestConfig)


class _History(ProgressWriter):
    """Keeps what a printer would print."""

    def __init__(self, frequency: int) -> None:
        super().__init__(frequency)
        self.updates: list[Record] = []
        self.epochs: list[Record] = []
        self.last_test: Record | None = None

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Span
    ) -> None:
        loss, metric = (recent_average(x, samples) for x in (aggregate_loss, aggregate_metric))
        self.updates.append(Record(loss=loss, metric=metric, samples=samples[1] - samples[0]))

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        loss, metric = average(aggregate_loss, samples), average(aggregate_metric, samples)
        self.epochs.append(Record(loss=loss, metric=metric, samples=samples))

    def on_write_test_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        self.last_test = Record(metric=average(aggregate_metric, samples), samples=samples)


def train(
    criterion: Function,
    data: Any,
    minibatch_size: Any,
    streams: Any,
    input_map: Any,
    learners: Any,
    callbacks: Any,
    progress_frequency: Any,
    max_epochs: int | None,
    epoch_size: int | None,
    max_samples: int | None,
) -> Record:
    """`Function.train`."""
    source, input_map = _source(criterion, data, streams, input_map, repeats=True)
    if max_epochs is not None and max_samples is not None:
        raise ValueError("give max_epochs or max_samples, not both.")
    epochs = 1 if max_epochs is None else whole_number(max_epochs, "max_epochs")
    # Passes over arrays are counted as such: the loss may count either sequences or their steps.
    counts_sweeps = epoch_size is None and max_samples is None
    if counts_sweeps and is_source(data):
        raise ValueError("to train on a minibatch source, give epoch_size or max_samples.")
    if epoch_size is not None and max_samples is None:
        max_samples = epochs * whole_number(epoch_size, "epoch_size")

    if progress_frequency is None and counts_sweeps:
        frequency, samples = Frequency(1, DataUnit.sweep), int(source._data.longest().sum())
    else:
        frequency = Frequency.of(epoch_size if progress_frequency is None else progress_frequency)
        samples = frequency.period if frequency.unit is DataUnit.sample else NEVER
    writers, configs = _sorted_callbacks(callbacks)
    per_summary = samples // minibatch_size_schedule(minibatch_size)[0]
    history = _History(writers[0]._training.frequency if writers else per_summary)

    trainer = Trainer(None, criterion, learners, [*writers, history])
    session = training_session(
        trainer, source, minibatch_size, input_map, frequency, max_samples, *configs
    )
    if counts_sweeps:
        session._max_sweeps = epochs
    session._count_from_now()
    session.train()
    if frequency.period and history._training.totals.samples:  # it was stopped within a sweep
        trainer.summarize_training_progress()
    result = Record(updates=history.updates, epoch_summaries=history.epochs)
    return result.updated_with(test_summary=history.last_test) if session._test else result


def test(
    criterion: Function, data: Any, minibatch_size: Any, streams: Any, input_map: Any, writers: Any
) -> Record:
    """`Function.test`."""
    if len(criterion.outputs) > 2:
        raise ValueError("test needs a function that gives a metric, or a loss and a metric.")
    source, input_map = _source(criterion, data, streams, input_map, repeats=False)
    batches = Batches(source, minibatch_size, input_map)
    batches.require_end("the test")
    evaluator = Evaluator(criterion.outputs[-1], writers)
    evaluator._nameable = list(criterion.arguments)
    result = batches.measure(evaluator)
    return Record(metric=result.average, samples=result.samples)


def _source(
    criterion: Function, data: Any, streams: Any, input_map: Any, repeats: bool
) -> tuple[Any, Any]:
    """The source, and the stream for each input."""
    if not is_source(data):
        if streams is not None or input_map is not None:
            raise ValueError("arrays have no streams: give them in the order of the arguments.")
        return source_of_arrays(data, criterion, repeats)
    if (streams is None) == (input_map is None):
        raise ValueError("a minibatch source needs either streams or model_inputs_to_streams.")
    return data, input_map if streams is None else criterion.argument_map(*streams)


def _sorted_callbacks(callbacks: Any) -> tuple[tuple[ProgressWriter, ...], list[Any]]:
    """The writers, and a config or None for each of `_CONFIGS`."""
    given = callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]
    configs = []
    for kind in _CONFIGS:
        found = [item for item in given if isinstance(item, kind)]
        if len(found) > 1:
            raise ValueError(f"callbacks may have one {kind.__name__}, not {len(found)}.")
        configs.append(found[0] if found else None)
    return as_writers([x for x in given if not (x is None or isinstance(x, _CONFIGS))]), configs


upward.train, upward.test = train, test
