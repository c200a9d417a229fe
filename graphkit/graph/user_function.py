"""Operations that users write in Python, with NumPy."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, FreeDimension
from graphkit.device import cpu
from graphkit.graph.data import Value, as_array, padded, wrap
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import Computation, Lowering, Tensor
from graphkit.graph.nodes import (
    UNKNOWN,
    CloneMethod,
    GraphNode,
    Type,
    Variable,
    as_operands,
    new_variable,
    working_dtype,
)
from graphkit.ir import ShapeError, TensorType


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
    and in a `vmap` for each entry.
    """

    def __init__(
        self, inputs: Sequence[Any], as_numpy: bool = True, attributes: Any = None, name: str = ""
    ) -> None:
        self.as_numpy = as_numpy
        self._attach(as_operands(list(inputs)), name)
        self.root_node.attributes = dict(attributes or {})

    def _attach(self, inputs: Sequence[Variable], name: str) -> None:
        self._hold(_UserNode(self, inputs, name), is_composite=False)

    @property
    def op_name(self) -> str:
        """The kind of node."""
        return "UserFunction"

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """The variables that it computes."""
        assert isinstance(self.root_node, _UserNode)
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


class _Use(NamedTuple):
    """A program may lower one node several times, as it does the condition of a loop."""

    node: GraphNode
    number: int


def _lengths_of(x: Tensor) -> ir.Node:
    """In a recurrence, a function gets one step of every sequence, as in CNTK."""
    lengths = x.steps.lengths
    return lengths if x.steps.current is None else ir.full(lengths.shape, 1, lengths.dtype)


class _UserNode(Computation):
    """The node of a `UserFunction`. It gets its outputs once the user's constructor has run."""

    op_name = "UserFunction"

    def __init__(self, user: UserFunction, inputs: Sequence[Variable], name: str) -> None:
        super().__init__(inputs, name, 0)
        self._user = user

    @functools.cached_property
    def handle(self) -> Function:
        return self._user

    @property
    def label(self) -> str:
        return type(self._user).__name__

    def create_outputs(self) -> None:
        if not self.outputs:
            for declared in self._user.infer_outputs():
                self.outputs.append(new_variable("Output", UNKNOWN, declared.name or self.name))
                self.outputs[-1].producer = self
            self.refresh()

    def output_types(self) -> Sequence[Type]:
        if not all(variable.known_now().is_settled for variable in self.inputs):
            return [UNKNOWN] * len(self.outputs)
        return [declared.known for declared in self._user.infer_outputs()]

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        return user_function(self._user.clone(inputs)).root_node

    def lower(self, lowering: Lowering) -> None:
        operands = [lowering.result(variable) for variable in self.inputs]
        with self.explaining_errors(operands):
            models = [self._model_for(variable, operands) for variable in self.outputs]
        lengths = {x.axes[1]: _lengths_of(x) for x in operands if x.is_sequence}
        nodes = [*[operand.node for operand in operands], *lengths.values()]
        types = tuple(model.node.type for model in models)
        use = _Use(self, sum(x.node is self for x in lowering.python_calls))
        lowering.python_calls[use] = lowering.is_training or lowering.step is None
        signature = [x.shape for x in nodes], types, list(lengths)
        position = lowering.add_host_functions(
            functools.partial(self._forward, use, lowering.python_calls, *signature),
            functools.partial(self._backward, use),
        )
        step = ir.literal(0, ir.INT64) if lowering.step is None else lowering.step
        results = ir.results_of(ir.HostCall(position, types, True)(step, *nodes))
        for variable, model, node in zip(self.outputs, models, results, strict=True):
            lowering.tensors[variable] = model.holding(ir.cast(node, working_dtype(node.dtype)))

    def _model_for(self, output: Variable, operands: list[Tensor]) -> Tensor:
        """The dynamic axes, and any free length, are those of the first operand that has them."""
        count = len(output.dynamic_axes)
        dynamic = [tensor for tensor in operands if tensor.axes[:count] == output.dynamic_axes]
        alike = [
            y.shape for x, y in zip(self.inputs, operands, strict=True) if x.shape == output.shape
        ]
        if (count and not dynamic) or (FreeDimension in output.shape and not alike):
            raise ShapeError(
                "declares an output with a dynamic axis or free shape that no input has."
            )
        axes, lengths = (
            (dynamic[0].axes[:count], dynamic[0].node.shape[:count]) if count else ((), ())
        )
        shape = (*lengths, *(alike[0] if alike else output.shape))
        return Tensor(ir.full(shape, 0, np.dtype(output.dtype)), axes)

    def _forward(
        self,
        use: _Use,
        is_kept: Mapping[_Use, bool],
        shapes: list[ir.Shape],
        types: Sequence[TensorType],
        axes: list[Axis],
        memory: dict[Any, Any],
        step: np.ndarray,
        *arrays: np.ndarray,
    ) -> Sequence[np.ndarray]:
        # A gradient replays a pass without running the user's code again.
        if (key := (use, step.item())) not in memory:
            lengths = dict(zip(axes, arrays[len(self.inputs) :], strict=True))
            given = tuple(self._for_user(self.inputs, arrays, lengths))
            arguments, retained = given[0] if len(given) == 1 else given, set(self.outputs)
            if len(self.outputs) == 1:
                returned = self._user.forward(arguments, cpu(), retained)
                if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
                    raise TypeError(
                        f"{type(self._user).__name__}.forward must return a pair: a state for "
                        "backward, which may be None, and the result."
                    )
                state, filled = returned[0], {self.outputs[0]: returned[1]}
            else:
                filled = dict.fromkeys(self.outputs)
                state = self._user.forward(arguments, filled, cpu(), retained)
            sizes = {
                symbolic: actual
                for shape, array in zip(shapes, arrays, strict=True)
                for symbolic, actual in zip(shape, array.shape, strict=True)
            }
            results = [
                self._checked(x, filled[x], [sizes.get(n, n) for n in shape], lengths, "forward")
                for x, (shape, _) in zip(self.outputs, types, strict=True)
            ]
            memory[key] = state, results, [array.shape for array in arrays], lengths
        return (memory[key] if is_kept[use] else memory.pop(key))[1]

    def _backward(
        self, use: _Use, memory: dict[Any, Any], token: Any, step: np.ndarray, *seeds: np.ndarray
    ) -> list[np.ndarray]:
        state, _, shapes, lengths = memory[use, step.item()]
        given = self._for_user(self.outputs, seeds, lengths)
        roots = given[0] if len(given) == 1 else dict(zip(self.outputs, given, strict=True))
        if len(self.inputs) == 1:
            filled = {self.inputs[0]: self._user.backward(state, roots)}
        else:
            filled = {variable: None for variable in self.inputs if variable.needs_gradient}
            self._user.backward(state, roots, filled)
        # A variable that is passed twice has one entry, which counts once.
        gradients = [
            np.zeros(shape, variable.dtype)
            if (gradient := filled.pop(variable, None)) is None
            else self._checked(variable, gradient, shape, lengths, "backward")
            for variable, shape in zip(self.inputs, shapes, strict=False)
        ]
        return [*gradients, *map(np.zeros_like, lengths.values())]

    def _for_user(
        self, variables: Sequence[Variable], arrays: Sequence[np.ndarray], lengths: dict[Axis, Any]
    ) -> list[Any]:
        values = [
            Value.from_padded(array, lengths[x.dynamic_axes[1]]) if x.has_sequence_axis() else array
            for x, array in zip(variables, arrays, strict=False)
        ]
        return [wrap(value, self._user.as_numpy) for value in values]

    def _checked(
        self,
        variable: Variable,
        result: Any,
        shape: Sequence[Any],
        lengths: dict[Axis, Any],
        method: str,
    ) -> np.ndarray:
        what, dtype = f"the result of {self.label}.{method}", np.dtype(variable.dtype)
        if not variable.has_sequence_axis():
            return _in_shape(as_array(result, dtype, what), shape, what).copy()
        value, wanted = Value.for_variable(variable, result), lengths[variable.dynamic_axes[1]]
        if not np.array_equal(value.lengths, wanted):  # type: ignore[arg-type]
            raise ShapeError(f"{what} has lengths {value.lengths}, where {wanted} are needed.")
        rows = _in_shape(as_array(value.contents, dtype, what), (wanted.sum(), *shape[2:]), what)
        array = padded(rows, wanted, shape[1]).copy()
        if method == "backward":
            array[np.arange(shape[1]) >= wanted[:, None]] = 0
        return array


def _in_shape(array: np.ndarray, shape: Sequence[int], what: str) -> np.ndarray:
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ShapeError(
            f"{what} has shape {array.shape}, where {tuple(map(int, shape))} is needed."
        )
    return array.reshape(shape)
