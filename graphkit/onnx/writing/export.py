"""Internal: a function as an ONNX model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import onnx
from onnx import helper

from graphkit import ir
from graphkit.axis import Axis
from graphkit.files import FileName, replacing
from graphkit.graph.apply import sources_of
from graphkit.graph.feeding import Feed
from graphkit.graph.function import Function
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.variables import Stored, Variable
from graphkit.onnx.writing import windows  # noqa: F401 (it adds its operators)
from graphkit.onnx.writing.builder import Builder, Interface
from graphkit.onnx.writing.loops import write_graph
from graphkit.version import __version__

#: The defaults of onnx itself are newer than onnxruntime accepts.
_OPSET, _IR_VERSION = 21, 10
#: Protobuf cannot write a message of 2 GB.
_MAX_INLINE_BYTES = 2**31 - 2**24
_REFUSED = {
    "UserFunction": "it runs Python code. Write it with graphkit's ops",
    "Assign": "ONNX models cannot change their weights. Export the value that is assigned",
}
#: The functions that onnxruntime computes only in float32.
_NOT_IN_FLOAT64 = {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh"}


def save(function: Function, filename: FileName, external_data: bool) -> None:
    """Write the file. Large weights go to a second one, named like it with `.data` added."""
    model = to_model(function)
    weight_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    with replacing(filename) as path:
        onnx.save_model(
            model,
            path,
            format="protobuf",
            save_as_external_data=external_data or weight_bytes > _MAX_INLINE_BYTES,
            location=f"{path.name}.data",
        )


def to_model(function: Function) -> onnx.ModelProto:
    """The model that computes the function's outputs, for any batch size and lengths."""
    outputs = function.outputs
    variables = ir.postorder(outputs, sources_of)
    _refuse_side_effects(variables)
    needed = needed_inputs(outputs)
    fed = list(dict.fromkeys([*[x for x in function.signature if x in needed], *needed]))
    lowering = Lowering(feed := Feed(fed, keeps_sparse=False))
    for variable in [x for x in fed if x.has_sequence_axis()]:  # the caller may pad with anything
        lowering.tensors[variable] = lowering.tensors[variable].repadded()
    results = [lowering.result(output) for output in outputs]
    program = lowering.program([result.masked(0) for result in results])
    _warn_of_missing_kernels(program)

    graph = Builder()
    names = _interface_names(graph, [*fed, *outputs], len(fed))
    # Each sequence axis has its lengths once, named after the first input or output on it.
    lengths: dict[Axis, tuple[str, ir.Node]] = {}
    for name, tensor in zip(names, [*map(lowering.tensor, fed), *results], strict=True):
        if tensor.is_sequence and tensor.steps not in lengths:
            lengths[tensor.steps] = graph.name(f"{name}_lengths"), tensor.steps.lengths
    inputs = [*zip(names, program.inputs[: len(fed)], strict=False), *map(lengths.pop, feed.axes)]
    results_named = [*zip(names[len(fed) :], program.outputs, strict=True), *lengths.values()]

    _write_inputs(graph, inputs)
    wishes = {id(x._array): x.name or x._kind.lower() for x in variables if isinstance(x, Stored)}
    for node, array in zip(program.inputs[len(inputs) :], lowering.residents, strict=True):
        graph.values[node] = graph.tensor(array, wishes.get(id(array), "state"))
    for value, symbol, _ in lowering.questions:
        if symbol is not None:
            graph.define_symbol(symbol, *write_graph(graph, [ir.reshape(value, (1,))]))
    values = write_graph(graph, [node for _, node in results_named])
    return helper.make_model(
        graph.finish(function.name or "model", inputs, results_named, values),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="graphkit",
        producer_version=__version__,
    )


def _write_inputs(graph: Builder, inputs: Interface) -> None:
    for name, node in inputs:
        graph.values[node] = name
        for axis, size in enumerate(node.shape):
            if not isinstance(size, int):
                graph.define_symbol(str(size), graph.op("Shape", name, start=axis, end=axis + 1))


def _refuse_side_effects(variables: Sequence[Variable]) -> None:
    for node in [variable._owner for variable in variables if variable._owner is not None]:
        if node.op_name in _REFUSED:
            raise ValueError(
                f"{node.label} ({node.origin}) cannot be exported: {_REFUSED[node.op_name]}."
            )


def _warn_of_missing_kernels(program: ir.Program) -> None:
    nodes = program.nodes()
    wide = {x.op.name for x in nodes if isinstance(x.op, ir.Elementwise) and x.dtype == ir.FLOAT64}
    if missing := sorted(wide & _NOT_IN_FLOAT64):
        message = f"onnxruntime cannot run {', '.join(missing)} in float64; cast to float32 first."
        warnings.warn(message, stacklevel=6)


def _interface_names(graph: Builder, variables: Sequence[Variable], input_count: int) -> list[str]:
    """The user's names. Only a repeat, or a variable without one, gets a name made up."""
    names: dict[int, str] = {}
    first_with = {x.name: place for place, x in reversed(list(enumerate(variables))) if x.name}
    for place in [*first_with.values(), *range(len(variables))]:
        if place not in names:
            default = "input" if place < input_count else "output"
            names[place] = graph.name(variables[place].name or default)
    return [names[place] for place in range(len(variables))]
