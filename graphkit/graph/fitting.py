"""The methods of `Function` that train, test and time it."""

from collections.abc import Sequence
from typing import Any

from graphkit.graph import upward
from graphkit.graph.run import Plans


class Fitting:
    """A base of `Function`. To be trained, one gives a loss, or a loss and a metric."""

    _plans: Plans

    def train(
        self,
        minibatch_source: Any,
        minibatch_size: Any = 32,
        streams: Any = None,
        model_inputs_to_streams: Any = None,
        parameter_learners: Any = (),
        callbacks: Sequence[Any] = (),
        progress_frequency: Any = None,
        max_epochs: int | None = None,
        epoch_size: int | None = None,
        max_samples: int | None = None,
    ) -> Any:
        """Run a training session on a source, or on a tuple with the data for each argument.

        It lasts for `max_samples`, or else for `max_epochs` (by default 1) of `epoch_size` samples
        (by default, all of the tuple), however long the learners have trained before.

        `streams` are in the order of the arguments. `callbacks` are progress writers, and a
        `CheckpointConfig`, `CrossValidationConfig` or `TestConfig`.

        The result has lists of `updates` and `epoch_summaries`, each with a `loss`, a `metric` and
        `samples`. With a `TestConfig`, it also has a `test_summary`.
        """
        return upward.train(
            self,
            minibatch_source,
            minibatch_size,
            streams,
            model_inputs_to_streams,
            parameter_learners,
            callbacks,
            progress_frequency,
            max_epochs,
            epoch_size,
            max_samples,
        )

    def test(
        self,
        minibatch_source: Any,
        minibatch_size: Any = 32,
        streams: Any = None,
        model_inputs_to_streams: Any = None,
        callbacks: Any = None,
    ) -> Any:
        """The last output's average over all of the data, as a record of `metric` and `samples`.

        The data is given as for `train`. `callbacks` are progress writers.
        """
        return upward.test(
            self, minibatch_source, minibatch_size, streams, model_inputs_to_streams, callbacks
        )

    def print_node_timing(self) -> None:
        """Print the times of the kernels that it has run under `debugging.set_node_timing`."""
        self._plans.print_times()
