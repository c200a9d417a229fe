"""Internal: a function as an ONNX model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import onnx
from onnx import helper

from graphkit import ir
from graphkit.files import FileName, replacing
from graphkit.graph.apply import sources_of
from graphkit.graph.feeding import Feed
from graphkit.graph.function import Function
from graphkit.graph.lowering import Lowering, needed_inputs
from graphkit.graph.variables import Stored, Variable
from graphkit.onnx.builder import Builder, element_type
from graphkit.onnx.operators import TO_ONNX_OPS, write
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
    """The model that computes the function's outputs, for any batch size."""
    outputs = function.outputs
    variables = ir.postorder(outputs, sources_of)
    _refuse_side_effects(variables)
    needed = needed_inputs(outputs)
    fed = list(dict.fromkeys([*[x for x in function.signature if x in needed], *needed]))
    if sequences := [x for x in variables if x.has_sequence_axis()]:
        raise ValueError(f"{sequences[0]!r} cannot be exported: it has a sequence axis.")
    lowering = Lowering(Feed(fed, keeps_sparse=False))
    program = lowering.program(TO_ONNX_OPS.apply([lowering.result(x).node for x in outputs]))

    graph = Builder()
    names = _interface_names(graph, [*fed, *outputs], len(fed))
    for node, name in zip(program.inputs, names[: len(fed)], strict=False):
        graph.values[node] = name
        for axis, size in enumerate(node.shape):
            if not isinstance(size, int):
                graph.define_symbol(str(size), name, axis)
    wishes = {id(x._array): x.name or x._kind.lower() for x in variables if isinstance(x, Stored)}
    for node, array in zip(program.inputs[len(fed) :], lowering.residents, strict=True):
        graph.values[node] = graph.tensor(array, wishes.get(id(array), "state"))
    order = ir.toposort(program.outputs)
    _warn_of_missing_kernels(order)
    for node in order:
        if node not in graph.values:
            graph.values[node] = write(node.op, graph, node)

    interface = zip(names, (*program.inputs[: len(fed)], *program.outputs), strict=True)
    declared = [_declaration(name, node) for name, node in interface]
    model = helper.make_model(
        helper.make_graph([], function.name or "model", declared[: len(fed)], declared[len(fed) :]),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="graphkit",
        producer_version=__version__,
    )
    results = [graph.values[node] for node in program.outputs]
    graph.finish(model.graph, dict(zip(names[len(fed) :], results, strict=True)))
    return model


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


def _declaration(name: str, node: ir.Node) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in node.shape]
    return helper.make_tensor_value_info(name, element_type(node.dtype), shape)
