"""Operations that users write in Python, with NumPy."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from graphkit.graph.function import Function, as_function
from graphkit.graph.nodes import (
    Variable,
    as_operands,
)
from graphkit.graph.user_node import UserNode


class UserFunction(Function):
    """The base class of an operation written in Python. Pass an instance to `user_function`.

    A subclass defines `infer_outputs`, `forward` and, to be differentiable, `backward`:

    - With one output, `forward(arguments, device, outputs_to_retain)` returns `(state, result)`.
      With several, `forward(arguments, outputs, device, outputs_to_retain)` fills the dict
      `outputs` and returns the state. `arguments` is an array, or a tuple for several inputs.
    - With one input, `backward(state, root_gradients)` returns its gradient. With several,
      `backward(state, root_gradients, variables)` fills the dict `variables`. `root_gradients` is
      an array, or a dict for several outputs.

    To be saved and loaded, it defines `deserialize`, and `serialize` if it has any settings.

    Sequences come and go as lists of arrays. In a loop or a recurrence it is called for each step,
    and in a `vmap` for each entry. Elsewhere an output may have free lengths and a sequence axis of
    its own, which the result decides. No gradient passes one with `needs_gradient=False`.
    """

    def __init__(
        self, inputs: Sequence[Any], as_numpy: bool = True, attributes: Any = None, name: str = ""
    ) -> None:
        self.as_numpy = as_numpy
        self._attach(as_operands(list(inputs)), name)
        self.root_node.attributes = dict(attributes or {})

    def _attach(self, inputs: Sequence[Variable], name: str) -> None:
        self._hold(UserNode(self, inputs, name), is_composite=False)

    @property
    def op_name(self) -> str:
        """The kind of node."""
        return "UserFunction"

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """The variables that it computes."""
        assert isinstance(self.root_node, UserNode)
        self.root_node.create_outputs()
        return tuple(self.root_node.outputs)

    def infer_outputs(self) -> Sequence[Variable]:
        """An `output_variable` for each result."""
        raise NotImplementedError(f"{type(self).__name__} must define infer_outputs.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the results from NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the inputs' gradients from NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define backward to have a gradient.")

    def serialize(self) -> dict[str, Any]:
        """The settings to save: numbers, text and arrays, and lists, tuples and dicts of those."""
        return {}

    @staticmethod
    def deserialize(inputs: Sequence[Variable], name: str, state: dict[str, Any]) -> UserFunction:
        """The operation on these inputs, given what `serialize` returned."""
        raise NotImplementedError("a UserFunction must define deserialize to be loaded.")

    def clone(self, cloned_inputs: Sequence[Variable]) -> UserFunction:  # type: ignore[override]
        """The same operation on other inputs. By default, a shallow copy of this object."""
        twin = copy.copy(self)
        twin._attach(cloned_inputs, self.name)
        twin.root_node.attributes = self.attributes
        return twin


def user_function(user_func: UserFunction) -> Function:
    """The graph that ends in a `UserFunction`."""
    if not isinstance(user_func, UserFunction):
        raise TypeError(f"expected a UserFunction, not {type(user_func).__name__}.")
    if not user_func.outputs:
        raise ValueError(f"{type(user_func).__name__}.infer_outputs returned no outputs.")
    return as_function(user_func.root_node)
