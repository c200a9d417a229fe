"""Internal: a function as an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkit import ir
from graphkit.axis import Axis
from graphkit.files import FileName, drafting, user_path
from graphkit.graph.apply import leaves_under, sources_of
from graphkit.graph.callers import warn
from graphkit.graph.feeding import Feed
from graphkit.graph.function import Function
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.pausing import Pause
from graphkit.graph.variables import Stored, Variable
from graphkit.onnx import verification
from graphkit.onnx.metadata import Metadata
from graphkit.onnx.writing import windows  # noqa: F401 (it adds its operators)
from graphkit.onnx.writing.builder import Builder, Interface, element_type
from graphkit.onnx.writing.loops import in_onnx_ops, write_graph
from graphkit.onnx.writing.storing import move_in, weights_of
from graphkit.version import __version__

#: The default of onnx itself is newer than onnxruntime accepts.
_DEFAULT_OPSET, _OLDEST_OPSET = 21, 17
#: Protobuf cannot write a message of 2 GB.
_MAX_INLINE_BYTES = 2**31 - 2**24
#: Smaller tensors stay in the model in any case: shape inference cannot read the second file.
_MIN_EXTERNAL_BYTES = 1024
_REFUSED = {
    "UserFunction": "it runs Python code. Write it with graphkit's ops",
    "NumbaOp": "it runs a numba function. Write it with graphkit's ops",
    "Assign": "ONNX models cannot change their weights. Export the value that is assigned",
    **dict.fromkeys(
        ["AllReduce", "AllGather", "ReduceScatter", "Broadcast"], "it needs other ranks"
    ),
    **dict.fromkeys(
        ["FromLocal", "ToLayout", "ToLocal"],
        "it needs other ranks. Copy the whole values into an ordinary model, and export that",
    ),
}
#: The functions that onnxruntime computes only in float32.
_NOT_IN_FLOAT64 = {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh"}


def save(
    function: Function,
    filename: FileName,
    external_data: bool,
    opset: int | None = None,
    verify: Any = False,
) -> None:
    """Write the file. Large weights go to a second one, named like it with `.data` added."""
    with drafting(filename) as path:
        with Pause(leaves_under(function.outputs)):
            _write(function, path, external_data, opset, verify)
        move_in(path, user_path(filename))


def _write(
    function: Function, path: Path, external_data: bool, opset: int | None, verify: Any
) -> None:
    export = Export(function, opset)
    if external_data or sum(x.nbytes for x in export.tensors.values()) > _MAX_INLINE_BYTES:
        with weights_of(path).open("wb") as weights:
            model = export.model(weights)
    else:
        model = export.model()
    path.write_bytes(model.SerializeToString())
    if verify is not False:
        verification.verify(function, export.fed, path, verify, export.is_random)


class Export:
    """The graph that computes a function's outputs, for any batch size and lengths."""

    def __init__(self, function: Function, opset: int | None = None) -> None:
        opset, newest = _DEFAULT_OPSET if opset is None else opset, onnx.defs.onnx_opset_version()
        if opset not in range(_OLDEST_OPSET, newest + 1):
            raise ValueError(f"the opset must be from {_OLDEST_OPSET} to {newest}, not {opset!r}.")
        self._outputs, needed = function.outputs, needed_inputs(function.outputs)
        self._variables = ir.postorder(self._outputs, sources_of)
        _refuse_side_effects(self._variables)
        #: The variables for the model's first inputs. The lengths of sequences follow them.
        self.fed = list(dict.fromkeys([*[x for x in function.signature if x in needed], *needed]))
        self._lowering = lowering = Lowering(Feed(self.fed, keeps_sparse=False))
        for variable in self.fed:
            if variable.has_sequence_axis():  # the caller may pad with anything
                lowering.tensors[variable] = lowering.tensors[variable].repadded()
        self._program = lowering.program([lowering.result(x).masked(0) for x in self._outputs])
        nodes = self._program.nodes()
        self.is_random = any(isinstance(node.op, ir.RandomUniform) for node in nodes)
        _warn_of_missing_kernels(nodes)

        self._builder = graph = Builder(opset)
        self._metadata = Metadata({}, [], [], [], {})
        inputs, outputs = self._interface()
        self._write_sources(inputs)
        values = write_graph(graph, [node for _, node in outputs])
        self._graph = graph.finish(
            function.name or "model", inputs, outputs, values, self._inner_names()
        )
        self.tensors = graph.tensors_used_by(self._graph)

    def _interface(self) -> tuple[Interface, Interface]:
        graph, metadata, count = self._builder, self._metadata, len(self.fed)
        variables = [*self.fed, *self._outputs]
        names = _interface_names(graph, variables, count)
        # Each sequence axis has its lengths once, named after the first input or output on it.
        lengths: dict[Axis, tuple[str, ir.Node]] = {}
        for name, tensor in zip(names, map(self._lowering.tensor, variables), strict=True):
            if tensor.is_sequence:
                if tensor.steps not in lengths:
                    lengths[tensor.steps] = graph.name(f"{name}_lengths"), tensor.steps.lengths
                metadata.sequences[name] = [tensor.steps.name, lengths[tensor.steps][0]]
        for name, variable in zip(names, self.fed, strict=False):
            metadata.unbatched.extend([] if variable.dynamic_axes else [name])
            metadata.sparse.extend([name] if variable.is_sparse else [])
            metadata.differentiable.extend([name] if variable.needs_gradient else [])
        fed_axes = dict.fromkeys(x.dynamic_axes[1] for x in self.fed if x.has_sequence_axis())
        inputs = [
            *zip(names[:count], self._program.inputs, strict=False),
            *map(lengths.pop, fed_axes),
        ]
        return inputs, [*zip(names[count:], self._program.outputs, strict=True), *lengths.values()]

    def _write_sources(self, inputs: Interface) -> None:
        graph, lowering = self._builder, self._lowering
        for name, node in inputs:
            graph.values[node] = name
            for axis, size in enumerate(node.shape):
                if not isinstance(size, int):
                    graph.define_symbol(
                        str(size), graph.op("Shape", name, start=axis, end=axis + 1)
                    )
        owners = {id(x._array): x for x in self._variables if isinstance(x, Stored)}
        for node, array in zip(
            self._program.inputs[len(inputs) :], lowering.residents, strict=True
        ):
            owner = owners.get(id(array))
            is_trained = owner is not None and owner.is_parameter
            wish = (owner and owner.name) or ("parameter" if is_trained else "constant")
            graph.values[node] = name = graph.tensor(array, wish, is_trained)
            if owner is not None and is_trained and self._metadata.parameters is not None:
                self._metadata.parameters[name] = owner.name
        for value, symbol, _ in lowering.questions:
            if symbol is not None:
                graph.define_symbol(symbol, *write_graph(graph, [ir.reshape(value, (1,))]))

    def _inner_names(self) -> dict[str, str]:
        """The user's names for values inside the graph."""
        named = [x for x in self._variables if x.name and x._owner and x in self._lowering.tensors]
        nodes = in_onnx_ops([self._lowering.tensors[x].node for x in named])
        values = self._builder.values
        return {
            values[node]: x.name for x, node in zip(named, nodes, strict=True) if node in values
        }

    def model(self, weights: BinaryIO | None = None) -> onnx.ModelProto:
        """The model, with its larger tensors in the file `weights` if there is one."""
        opsets = [helper.make_opsetid("", self._builder.opset)]
        model = helper.make_model(
            self._graph,
            ir_version=helper.find_min_ir_version_for(opsets),
            opset_imports=opsets,
            producer_name="graphkit",
            producer_version=__version__,
        )
        self._metadata.write(model)
        for name, array in self.tensors.items():
            if weights is None or array.nbytes < _MIN_EXTERNAL_BYTES:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                model.graph.initializer.append(_external(name, array, weights))
        return model


def _external(name: str, array: np.ndarray, file: BinaryIO) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = tensor.EXTERNAL
    place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(array.data)
    return tensor


def _refuse_side_effects(variables: Sequence[Variable]) -> None:
    for node in [variable._owner for variable in variables if variable._owner is not None]:
        if node.op_name in _REFUSED:
            raise ValueError(
                f"{node.label} ({node.origin}) cannot be exported: {_REFUSED[node.op_name]}."
            )


def _warn_of_missing_kernels(nodes: Sequence[ir.Node]) -> None:
    wide = {x.op.name for x in nodes if isinstance(x.op, ir.Elementwise) and x.dtype == ir.FLOAT64}
    if missing := sorted(wide & _NOT_IN_FLOAT64):
        message = f"onnxruntime cannot run {', '.join(missing)} in float64; cast to float32 first."
        warn(message)


def _interface_names(graph: Builder, variables: Sequence[Variable], input_count: int) -> list[str]:
    """The user's names. Only a repeat, or a variable without one, gets a name made up."""
    names: dict[int, str] = {}
    first_with = {x.name: place for place, x in reversed(list(enumerate(variables))) if x.name}
    for place in [*first_with.values(), *range(len(variables))]:
        if place not in names:
            default = "input" if place < input_count else "output"
            names[place] = graph.name(variables[place].name or default)
    return [names[place] for place in range(len(variables))]
