"""Operations that users write in Python, with NumPy."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import FreeDimension
from graphkit.device import cpu
from graphkit.graph.apply import Apply
from graphkit.graph.arrays import as_array, wrap
from graphkit.graph.cloning import Cloner
from graphkit.graph.function import Function
from graphkit.graph.lowering import Lowering
from graphkit.graph.operands import as_operands, working_dtype
from graphkit.graph.tensor import Tensor
from graphkit.graph.variables import UNKNOWN, Type, Variable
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
    """

    def __init__(
        self, inputs: Sequence[Any], as_numpy: bool = True, attributes: Any = None, name: str = ""
    ) -> None:
        self.as_numpy = as_numpy
        self._attach(as_operands(list(inputs)), name)
        self._root.attributes = dict(attributes or {})

    def _attach(self, inputs: Sequence[Variable], name: str) -> None:
        self._hold(_UserCall(self, inputs, name), is_composite=False)

    @property
    def op_name(self) -> str:
        """The kind of node."""
        return "UserFunction"

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """The variables that it computes."""
        assert isinstance(self._root, _UserCall)
        self._root.create_outputs()
        return tuple(self._root.outputs)

    def infer_outputs(self) -> Sequence[Variable]:
        """An `output_variable` for each result."""
        raise NotImplementedError(f"{type(self).__name__} must define infer_outputs.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the results from NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the inputs' gradients from NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define backward to have a gradient.")

    def clone(self, cloned_inputs: Sequence[Variable]) -> UserFunction:  # type: ignore[override]
        """The same operation on other inputs. By default, a shallow copy of this object."""
        twin = copy.copy(self)
        twin._attach(cloned_inputs, self.name)
        twin._root.attributes = self.attributes
        return twin


def user_function(user_func: UserFunction) -> Function:
    """The graph that ends in a `UserFunction`."""
    if not isinstance(user_func, UserFunction):
        raise TypeError(f"expected a UserFunction, not {type(user_func).__name__}.")
    if not user_func.outputs:
        raise ValueError(f"{type(user_func).__name__}.infer_outputs returned no outputs.")
    return Function._around(user_func._root)


class _UserCall(Apply):
    """The node of a `UserFunction`. It gets its outputs once the user's constructor has run."""

    op_name = "UserFunction"

    def __init__(self, user: UserFunction, inputs: Sequence[Variable], name: str) -> None:
        super().__init__(inputs, name, 0)
        self.handle = self._user = user

    @property
    def label(self) -> str:
        return type(self._user).__name__

    def create_outputs(self) -> None:
        if not self.outputs:
            for declared in self._user.infer_outputs():
                self.outputs.append(
                    Variable._of_kind("Output", UNKNOWN, declared.name or self.name)
                )
                self.outputs[-1]._owner = self
            self.refresh()

    def output_types(self) -> Sequence[Type]:
        if not all(variable._known().is_settled for variable in self.inputs):
            return [UNKNOWN] * len(self.outputs)
        return [declared._type for declared in self._user.infer_outputs()]

    def copy(self, cloner: Cloner) -> Apply:
        return user_function(self._user.clone(cloner.all(self.inputs)))._root

    def lower(self, lowering: Lowering, output: Variable) -> None:
        operands = [lowering.tensors[variable] for variable in self.inputs]
        nodes = [lowering.result(variable) for variable in self.inputs]
        with self.explaining_errors(operands):
            types = tuple(self._result_type(variable, operands) for variable in self.outputs)
        forward = functools.partial(self._forward, [node.shape for node in nodes], types)
        position = lowering.add_host_functions(forward, self._backward)
        results = ir.results_of(ir.HostCall(position, types, True)(*nodes))
        for variable, node in zip(self.outputs, results, strict=True):
            node = ir.cast(node, working_dtype(node.dtype))
            lowering.tensors[variable] = Tensor(node, variable.dynamic_axes)

    def _result_type(self, output: Variable, operands: list[Tensor]) -> TensorType:
        """The batch, and any free length, are those of the first operand that has them too."""
        pairs = list(zip(self.inputs, operands, strict=True))
        batches = [tensor.dynamic_shape for _, tensor in pairs if tensor.axes]
        alike = [tensor.shape for variable, tensor in pairs if variable.shape == output.shape]
        if (output.dynamic_axes and not batches) or (FreeDimension in output.shape and not alike):
            raise ShapeError(
                "declares an output with a batch axis or free shape that no input has."
            )
        batch = batches[0] if output.dynamic_axes else ()
        return TensorType((*batch, *(alike[0] if alike else output.shape)), np.dtype(output.dtype))

    def _forward(
        self,
        shapes: list[ir.Shape],
        types: Sequence[TensorType],
        memory: dict[Any, Any],
        *arrays: np.ndarray,
    ) -> Sequence[np.ndarray]:
        if self not in memory:  # `backward` replays a pass without running the user's code again
            given = tuple(wrap(array, self._user.as_numpy) for array in arrays)
            arguments, retained = given[0] if len(given) == 1 else given, set(self.outputs)
            if len(self.outputs) == 1:
                state, result = self._user.forward(arguments, cpu(), retained)
                filled = {self.outputs[0]: result}
            else:
                filled = dict.fromkeys(self.outputs)
                state = self._user.forward(arguments, filled, cpu(), retained)
            lengths = {
                symbolic: actual
                for shape, array in zip(shapes, arrays, strict=True)
                for symbolic, actual in zip(shape, array.shape, strict=True)
            }
            results = [
                self._checked(filled[output], [lengths.get(n, n) for n in shape], dtype, "forward")
                for output, (shape, dtype) in zip(self.outputs, types, strict=True)
            ]
            memory[self] = state, results, [(array.shape, array.dtype) for array in arrays]
        return memory[self][1]

    def _backward(self, memory: dict[Any, Any], token: Any, *seeds: np.ndarray) -> list[np.ndarray]:
        state, _, input_types = memory[self]
        given = [wrap(seed, self._user.as_numpy) for seed in seeds]
        roots = given[0] if len(given) == 1 else dict(zip(self.outputs, given, strict=True))
        if len(self.inputs) == 1:
            filled = {self.inputs[0]: self._user.backward(state, roots)}
        else:
            filled = {variable: None for variable in self.inputs if variable.needs_gradient}
            self._user.backward(state, roots, filled)
        # A variable that is passed twice has one entry, which counts once.
        return [
            np.zeros(shape, dtype)
            if (gradient := filled.pop(variable, None)) is None
            else self._checked(gradient, shape, dtype, "backward")
            for variable, (shape, dtype) in zip(self.inputs, input_types, strict=True)
        ]

    def _checked(
        self, result: Any, shape: Sequence[Any], dtype: np.dtype, method: str
    ) -> np.ndarray:
        what = f"the result of {self.label}.{method}"
        array = as_array(result, dtype, what)
        if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise ShapeError(f"{what} has shape {array.shape}, where {tuple(shape)} is needed.")
        return array.reshape(shape).copy()
