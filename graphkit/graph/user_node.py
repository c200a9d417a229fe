"""The node of a `UserFunction`: its lowering, and its calls to the user's code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis, FreeDimension
from graphkit.device import cpu
from graphkit.graph.data import Value, as_array, native_value, padded, wrap
from graphkit.graph.function import Function
from graphkit.graph.lower import Computation, Lowering, Steps, Tensor
from graphkit.graph.nodes import (
    UNKNOWN,
    CloneMethod,
    GraphNode,
    Type,
    Variable,
    new_variable,
    working_dtype,
)
from graphkit.ir import ShapeError, TensorType


class _Use(NamedTuple):
    """A program may lower one node several times, as it does the condition of a loop."""

    node: GraphNode
    number: int


class _Call(NamedTuple):
    """What one call of `forward` gave, the shapes that it got, and the lengths on each axis."""

    state: Any
    results: list[Any]
    shapes: list[tuple[int, ...]]
    lengths: dict[Axis, Any]


def _lengths_of(x: Tensor) -> ir.Node:
    """In a recurrence, a function gets one step of every sequence, as in CNTK."""
    lengths = x.steps.lengths
    return lengths if x.steps.current is None else ir.full(lengths.shape, 1, lengths.dtype)


class UserNode(Computation):
    """The node of a `UserFunction`. It gets its outputs once the user's constructor has run."""

    op_name = "UserFunction"
    #: The positions of the outputs that are declared to need no gradient.
    _stopping: Sequence[int] = ()

    def __init__(self, user: Any, inputs: Sequence[Variable], name: str) -> None:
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
            all_declared = self._user.infer_outputs()
            self._stopping = [k for k, x in enumerate(all_declared) if not x.carries_gradient]
            for declared in all_declared:
                self.outputs.append(new_variable("Output", UNKNOWN, declared.name or self.name))
                self.outputs[-1].producer = self
            self.refresh()

    def passes_gradient(self, output: Variable) -> bool:
        return self.outputs.index(output) not in self._stopping

    def output_types(self) -> Sequence[Type]:
        if not all(variable.known_now().is_settled for variable in self.inputs):
            return [UNKNOWN] * len(self.outputs)
        return [declared.known for declared in self._user.infer_outputs()]

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        # CNTK gives `clone` throw-away wrappers, and some programs change the class of those.
        classes = [type(x) for x in inputs]
        try:
            twin = self._user.clone(inputs)
        finally:
            for variable, kind in zip(inputs, classes, strict=True):
                variable.__class__ = kind
        if not isinstance(node := getattr(twin, "root_node", None), UserNode):
            raise TypeError(f"{self.label}.clone must return a UserFunction, not {twin!r}.")
        node.create_outputs()
        return node

    def lower(self, lowering: Lowering) -> None:
        operands = [lowering.result(variable) for variable in self.inputs]
        lengths = {x.axes[1]: _lengths_of(x) for x in operands if x.is_sequence}
        step = ir.literal(0, ir.INT64) if lowering.step is None else lowering.step
        nodes = [step, *[operand.node for operand in operands], *lengths.values()]
        use = _Use(self, sum(x.node is self for x in lowering.python_calls))
        lowering.python_calls[use] = lowering.is_training or lowering.step is None

        def measured(output: int, axis: int) -> ir.Size:
            if not lowering.can_measure:
                raise ShapeError("declares an output of a new size, so it cannot be in a loop.")
            lowering.measures_python_calls = True
            measure = functools.partial(self._measure, use, list(lengths), output, axis)
            count = TensorType((), ir.INT64)
            call = ir.HostCall(lowering.add_host_functions(measure), (count,), False)
            return lowering.measured(ir.results_of(call(*nodes))[0])

        with self.explaining_errors(operands):
            types = [
                self._type_of(x, operands, functools.partial(measured, k), lowering.can_measure)
                for k, x in enumerate(self.outputs)
            ]
        # The lengths on each new sequence axis are a further result.
        pairs = zip(self.outputs, types, strict=True)
        on_axes = {x.dynamic_axes[1]: type for x, type in pairs if x.has_sequence_axis()}
        new_axes = [axis for axis in on_axes if axis not in lengths]
        types += [TensorType(on_axes[axis].shape[:1], ir.INT64) for axis in new_axes]
        signature = [x.shape for x in nodes[1:]], types, list(lengths), new_axes
        position = lowering.add_host_functions(
            functools.partial(self._forward, use, lowering.python_calls, *signature),
            functools.partial(self._backward, use),
        )
        results = ir.results_of(ir.HostCall(position, tuple(types), True)(*nodes))
        new_lengths = dict(zip(new_axes, results[len(self.outputs) :], strict=True))
        steps = {x.axes[1]: x.axes[1] for x in operands[::-1] if x.is_sequence}
        for variable, node in zip(self.outputs, results, strict=False):
            node = ir.cast(node, working_dtype(node.dtype))
            node = node if self.passes_gradient(variable) else ir.elementwise("stop_gradient", node)
            if variable.has_sequence_axis() and (axis := variable.dynamic_axes[1]) in new_lengths:
                tensor = lowering.sequence(node, Steps(axis.name, new_lengths[axis]), self.label)
            else:
                tensor = Tensor(node, tuple(steps.get(x, x) for x in variable.dynamic_axes))
            lowering.tensors[variable] = tensor

    def _type_of(
        self,
        output: Variable,
        operands: list[Tensor],
        measured: Callable[[int], ir.Size],
        can_measure: bool,
    ) -> TensorType:
        """A dynamic axis is as long as in the operands. Other unknown lengths are `measured`.

        Where they cannot be, a free shape is that of the first operand that is declared alike.
        """
        shape: list[ir.Size] = []
        for k, axis in enumerate(output.dynamic_axes):
            known = [x.node.shape[k] for x in operands if axis in x.axes]
            shape.append(known[0] if known else measured(k))
        pairs = zip(self.inputs, operands, strict=True)
        alike = [y.shape for x, y in pairs if x.shape == output.shape and not can_measure]
        for k, length in enumerate(alike[0] if alike else output.shape, len(shape)):
            shape.append(measured(k) if length == FreeDimension else length)
        return TensorType(tuple(shape), np.dtype(output.dtype))

    def _call_once(
        self, key: Any, axes: list[Axis], memory: dict[Any, Any], arrays: Sequence[np.ndarray]
    ) -> _Call:
        """A pass that is replayed, as for a gradient, does not run the user's code again."""
        if key in memory:
            return memory[key]
        lengths = dict(zip(axes, [x.copy() for x in arrays[len(self.inputs) :]], strict=True))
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
        results = [self._copied(x, filled[x], "forward") for x in self.outputs]
        for output, result in zip(self.outputs, results, strict=True):
            if output.has_sequence_axis():
                lengths.setdefault(output.dynamic_axes[1], result.lengths)
        memory[key] = _Call(state, results, [array.shape for array in arrays], lengths)
        return memory[key]

    def _measure(
        self,
        use: _Use,
        axes: list[Axis],
        output: int,
        axis: int,
        memory: dict[Any, Any],
        step: np.ndarray,
        *arrays: np.ndarray,
    ) -> list[np.ndarray]:
        shape = self._call_once((use, step.item()), axes, memory, arrays).results[output].shape
        variable = self.outputs[output]
        if len(shape) != (rank := len(variable.dynamic_axes) + len(variable.shape)):
            raise ShapeError(
                f"the result of {self.label}.forward has shape {shape}, where {rank} axes are "
                f"needed for {variable!r}."
            )
        return [np.array(shape[axis], np.int64)]

    def _forward(
        self,
        use: _Use,
        is_kept: Mapping[_Use, bool],
        shapes: list[ir.Shape],
        types: Sequence[TensorType],
        axes: list[Axis],
        new_axes: list[Axis],
        memory: dict[Any, Any],
        step: np.ndarray,
        *arrays: np.ndarray,
    ) -> Sequence[np.ndarray]:
        call = self._call_once(key := (use, step.item()), axes, memory, arrays)
        if not is_kept[use]:
            del memory[key]
        sizes = {
            symbolic: actual
            for shape, array in zip(shapes, arrays, strict=True)
            for symbolic, actual in zip(shape, array.shape, strict=True)
        }
        results = []
        for x, result, (shape, _) in zip(self.outputs, call.results, types, strict=False):
            wanted = [
                sizes.get(n, n) if n in sizes or isinstance(n, int) else result.shape[k]
                for k, n in enumerate(shape)
            ]
            results.append(self._checked(x, result, wanted, call.lengths, "forward"))
        return [*results, *[call.lengths[axis] for axis in new_axes]]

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
            else self._checked(
                variable, self._copied(variable, gradient, "backward"), shape, lengths, "backward"
            )
            for variable, shape in zip(self.inputs, shapes, strict=False)
        ]
        return [*gradients, *[np.zeros(shape, np.int64) for shape in shapes[len(self.inputs) :]]]

    def _for_user(
        self, variables: Sequence[Variable], arrays: Sequence[np.ndarray], lengths: dict[Axis, Any]
    ) -> list[Any]:
        values = [
            Value.from_padded(array, lengths[x.dynamic_axes[1]]) if x.has_sequence_axis() else array
            for x, array in zip(variables, arrays, strict=False)
        ]
        if self._user.as_numpy:
            return [wrap(value, True) for value in values]
        return [native_value(wrap(value, False)) for value in values]

    def _copied(self, variable: Variable, result: Any, method: str) -> Any:
        """An array, or a `Value` of sequences, that the user can no longer change."""
        what, dtype = f"the result of {self.label}.{method}", np.dtype(variable.dtype)
        if not variable.has_sequence_axis():
            return as_array(result, dtype, what).copy()
        value = Value.for_variable(variable, result)
        return Value.from_rows(as_array(value.contents, dtype, what).copy(), value.lengths)

    def _checked(
        self,
        variable: Variable,
        result: Any,
        shape: Sequence[Any],
        lengths: dict[Axis, Any],
        method: str,
    ) -> np.ndarray:
        what = f"the result of {self.label}.{method}"
        if not variable.has_sequence_axis():
            return _in_shape(result, shape, what)
        wanted = lengths[variable.dynamic_axes[1]]
        if not np.array_equal(result.lengths, wanted):
            raise ShapeError(f"{what} has lengths {result.lengths}, where {wanted} are needed.")
        if len(wanted) != shape[0] or not wanted.all():
            raise ShapeError(f"{what} needs {shape[0]} sequences with steps, not lengths {wanted}.")
        rows = _in_shape(result.contents, (wanted.sum(), *shape[2:]), what)
        array = padded(rows, wanted, shape[1])
        if method == "backward":
            array[np.arange(shape[1]) >= wanted[:, None]] = 0
        return array


def _in_shape(array: np.ndarray, shape: Sequence[int], what: str) -> np.ndarray:
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ShapeError(
            f"{what} has shape {array.shape}, where {tuple(map(int, shape))} is needed."
        )
    return array.reshape(shape)
