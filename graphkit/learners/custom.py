"""Learners whose update the user writes: as a graph, or in Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkit.backends.buffer import Buffer
from graphkit.formats.describing import Listing
from graphkit.graph.function import Function
from graphkit.graph.lower import Lowering, OperationNode, Tensor
from graphkit.graph.nodes import Parameter, Stored, needed_inputs
from graphkit.ir import Node
from graphkit.learners.learner import Learner, gradient_inputs

__all__ = ["UserLearner", "universal"]


class _Universal(Learner):
    _kind = "universal"

    def __init__(self, update_func: Callable[..., Function], parameters: Any) -> None:
        super().__init__(parameters, 1.0)
        self._gradients = gradient_inputs(self._parameters)
        self._update = update_func(list(self._parameters), list(self._gradients))
        if not isinstance(self._update, Function):
            raise TypeError(
                "update_func must return a Function, such as C.combine of C.assign calls."
            )
        if strangers := set(needed_inputs(self._update.outputs)).difference(self._gradients):
            raise ValueError(
                f"update_func may use gradients, but not the inputs {list(strangers)}."
            )

    def reset_learning_rate(self, learning_rate: Any) -> None:
        raise ValueError(
            "a universal learner has no rate; change a Constant of its update instead."
        )

    def _state_buffers(self) -> list[Buffer]:
        trained = set(self._parameters)
        items = [item for item in Listing(self._update).items if item not in trained]
        streams = [x.random_stream for x in items if isinstance(x, OperationNode)]
        values = [x.storage() for x in items if isinstance(x, Stored)]
        return values + [stream for stream in streams if stream is not None]

    def _lower(self, lowering: Lowering, gradients: Sequence[Node]) -> None:
        lowering.tensors.update(zip(self._gradients, map(Tensor, gradients), strict=True))
        for output in self._update.outputs:
            lowering.tensor(output)


def universal(update_func: Callable[..., Function], parameters: Any) -> Learner:
    """A learner from `update_func(parameters, gradients)`, which returns a graph of `assign`s.

    The gradients are summed over the minibatch. The graph is compiled into the training step.
    """
    return _Universal(update_func, parameters)


class UserLearner(Learner):
    """The base class of a learner written in Python. A subclass defines `update`.

    One that keeps state adds it in `create_checkpoint`, and takes it in `restore_from_checkpoint`.
    """

    def __init__(self, parameters: Any, lr_schedule: Any, as_numpy: bool = True) -> None:
        super().__init__(parameters, lr_schedule)
        self.as_numpy = as_numpy

    @property
    def parameters(self) -> Any:
        """The parameters. CNTK has a method here and a property on other learners: this is both."""
        return _CallableTuple(self._parameters)

    def update(  # type: ignore[override]
        self, gradient_values: Mapping[Parameter, Any], training_sample_count: int, sweep_end: bool
    ) -> bool:
        """Set each parameter's `value` from its summed gradient. Return False to stop training."""
        raise NotImplementedError(f"{type(self).__name__} must define update.")


class _CallableTuple(tuple[Parameter, ...]):
    def __call__(self) -> tuple[Parameter, ...]:
        return tuple(self)
