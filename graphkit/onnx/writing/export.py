"""Internal: a function as an ONNX model."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkit import ir
from graphkit.axis import Axis
from graphkit.files import FileName, drafting, user_path
from graphkit.graph.data import Pause
from graphkit.graph.function import Function
from graphkit.graph.nodes import Stored, Variable, leaves_under, needed_inputs, sources_of
from graphkit.graph.user_lines import warn
from graphkit.ir import Size
from graphkit.onnx import thresholds, verification
from graphkit.onnx.metadata import Metadata
from graphkit.onnx.writing import arrays, checks, windows  # noqa: F401 (two add their operators)
from graphkit.onnx.writing.builder import Builder, Interface, element_type
from graphkit.onnx.writing.cases import Case, cases_of
from graphkit.onnx.writing.loops import in_onnx_ops, write_graph
from graphkit.onnx.writing.storing import move_in, weights_of
from graphkit.ops.math.angles import Atan2
from graphkit.version import __version__

#: The default of onnx itself is newer than onnxruntime accepts.
_DEFAULT_OPSET, _OLDEST_OPSET = 21, 17
#: Protobuf cannot write a message of 2 GB.
_MAX_INLINE_BYTES = 2**31 - 2**24
#: Smaller tensors stay in the model in any case: shape inference cannot read the second file.
_MIN_EXTERNAL_BYTES = 1024
#: Verifying tries no lengths that give a value more elements than this.
_MAX_TRIED = 2**28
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
        verification.verify(
            function, export.fed, path, verify, export.is_random, export.sizes_to_try
        )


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
        self._cases = cases_of(self._outputs, self.fed)
        nodes = [node for case in self._cases for node in case.program.nodes()]
        self.is_random = any(isinstance(node.op, ir.RandomUniform) for node in nodes)
        _warn_of_missing_kernels(nodes)

        self._builder = graph = Builder(opset)
        self._metadata = Metadata({}, [], [], [], {})
        self._owners = {x.buffer: x for x in self._variables if isinstance(x, Stored)}
        self._inputs, self._names = self._interface()
        self._graph = self._write(graph, function.name or "model", self._names, self._cases, set())
        self.tensors = graph.tensors_used_by(self._graph)

    def _interface(self) -> tuple[Interface, list[str]]:
        """The inputs, and the names of the outputs."""
        graph, metadata, count = self._builder, self._metadata, len(self.fed)
        variables, (_, lowering, program) = [*self.fed, *self._outputs], self._cases[0]
        names = _interface_names(graph, variables, count)
        # Each sequence axis has its lengths once, named after the first input or output on it.
        lengths: dict[Axis, tuple[str, ir.Node]] = {}
        for name, tensor in zip(names, map(lowering.tensor, variables), strict=True):
            if tensor.is_sequence:
                if tensor.steps not in lengths:
                    lengths[tensor.steps] = graph.name(f"{name}_lengths"), tensor.steps.lengths
                metadata.sequences[name] = [tensor.steps.name, lengths[tensor.steps][0]]
        for name, variable in zip(names, self.fed, strict=False):
            metadata.unbatched.extend([] if variable.dynamic_axes else [name])
            metadata.sparse.extend([name] if variable.is_sparse else [])
            metadata.differentiable.extend([name] if variable.needs_gradient else [])
        fed_axes = dict.fromkeys(x.dynamic_axes[1] for x in self.fed if x.has_sequence_axis())
        inputs = [*zip(names[:count], program.inputs, strict=False), *map(lengths.pop, fed_axes)]
        self._new_axes = list(lengths)
        return inputs, [*names[count:], *[name for name, _ in lengths.values()]]

    def _write(
        self, graph: Builder, title: str, names: list[str], cases: list[Case], settled: set[Size]
    ) -> onnx.GraphProto:
        """One case, or an `If` on the first comparison that the cases answer differently."""
        first, inputs = cases[0], self._inputs if graph is self._builder else []
        self._write_sources(graph, first)
        outputs = list(zip(names, self._results(first), strict=True))
        if len(cases) == 1:
            results = checks.checked([node for _, node in outputs], self._problems(first, settled))
            values = write_graph(graph, results)
            return graph.finish(title, inputs, outputs, values, self._inner_names(graph, first))
        answers = zip(*[case.comparisons.decisions for case in cases], strict=False)
        size = next(given[0][0] for given in answers if len(set(given)) > 1)
        branches = {}
        for side, answer, bound in (("then", True, size), ("else", False, -size - 1)):
            own = [case for case in cases if (size, answer) in case.comparisons.decisions]
            inner = [graph.name("result") for _ in names]
            branches[side] = self._write(graph.branch(), side, inner, own, settled | {bound})
        (flag,) = write_graph(graph, [ir.size_value(size, ir.INT64) >= 0])
        values = graph.op_with_outputs(
            "If", len(names), flag, then_branch=branches["then"], else_branch=branches["else"]
        )
        proto = graph.finish(title, inputs, outputs, values)
        for declared, *nodes in zip(proto.output, *map(self._results, cases), strict=True):
            for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
                if len({(x.rank, x.shape[axis : axis + 1]) for x in nodes}) > 1:
                    dim.Clear()
        return proto

    def _results(self, case: Case) -> list[ir.Node]:
        tensors = [case.lowering.tensors[x] for x in self._outputs]
        lengths = {x.axes[1]: x.steps.lengths for x in reversed(tensors) if x.is_sequence}
        return [*case.program.outputs, *map(lengths.__getitem__, self._new_axes)]

    def _problems(self, case: Case, settled: set[Size]) -> dict[str, ir.Node]:
        """For each check that graphkit makes of the data, whether it fails."""
        problems: dict[str, ir.Node] = {}

        def add(problem: str, is_wrong: ir.Node) -> None:
            count = ir.reduce_sum(ir.cast(is_wrong, ir.INT64), range(is_wrong.rank))
            found = ir.reshape(count, ()) > 0 if is_wrong.rank else is_wrong
            problems[problem] = problems[problem] | found if problem in problems else found

        for x in [case.lowering.tensors[x] for x in self.fed if x.has_sequence_axis()]:
            lengths, room = x.steps.lengths, ir.size_value(x.node.shape[1], ir.INT64)
            add("a sequence is empty or longer than its array", (lengths < 1) | (lengths > room))
        for value, _, complaint in case.lowering.questions:
            if complaint is not None:
                add(complaint, value > 0)
        if bounds := [bound for bound in case.bounds() if bound not in settled]:
            add("the inputs have lengths that do not fit the model", checks.is_negative(bounds))
        return problems

    def _write_sources(self, graph: Builder, case: Case) -> None:
        lowering = case.lowering
        for name, node in self._inputs:
            graph.values[node] = name
            for axis, size in enumerate(node.shape):
                if not isinstance(size, int):
                    length = functools.partial(graph.op, "Shape", name, start=axis, end=axis + 1)
                    graph.define_symbol(str(size), length)
        for buffer, node in lowering.residents.items():
            owner, array = self._owners.get(buffer), buffer.read()
            is_trained = owner is not None and owner.is_parameter
            wish = (owner and owner.name) or ("parameter" if is_trained else "constant")
            graph.values[node] = name = graph.tensor(array, wish, is_trained)
            if owner is not None and is_trained and self._metadata.parameters is not None:
                self._metadata.parameters[name] = owner.name
        for value, symbol, _ in lowering.questions:
            if symbol is not None:
                graph.define_symbol(symbol, functools.partial(_write_length, graph, value))

    def _inner_names(self, graph: Builder, case: Case) -> dict[str, str]:
        """The user's names for values inside the graph."""
        tensors, values = case.lowering.tensors, graph.values
        named = [x for x in self._variables if x.name and x.producer and x in tensors]
        nodes = in_onnx_ops([tensors[x].node for x in named])
        return {
            values[node]: x.name for x, node in zip(named, nodes, strict=True) if node in values
        }

    def sizes_to_try(self, base: Mapping[str, int]) -> list[dict[str, int]]:
        """Lengths on both sides of each threshold, as far as the model's values stay small."""
        sizes = {x.size for case in self._cases for x in case.program.nodes()}
        limits = {x for case in self._cases for x in case.comparisons.thresholds}

        def is_small(lengths: dict[str, int]) -> bool:
            return all(thresholds.sign_of(_MAX_TRIED - x, lengths) is not False for x in sizes)

        return [x for x in thresholds.around(limits, base) if is_small(dict(x))]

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


def _write_length(graph: Builder, value: ir.Node) -> str:
    return write_graph(graph, [ir.reshape(value, (1,))])[0]


def _external(name: str, array: np.ndarray, file: BinaryIO) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = tensor.EXTERNAL
    place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).view(np.uint8).data)
    return tensor


def _refuse_side_effects(variables: Sequence[Variable]) -> None:
    for node in [variable.producer for variable in variables if variable.producer is not None]:
        if node.op_name in _REFUSED:
            raise ValueError(
                f"{node.label} ({node.origin}) cannot be exported: {_REFUSED[node.op_name]}."
            )


def _warn_of_missing_kernels(nodes: Sequence[ir.Node]) -> None:
    wide = {x.op.name for x in nodes if isinstance(x.op, ir.Elementwise) and x.dtype == ir.FLOAT64}
    wide |= {"atan" for x in nodes if isinstance(x.op, Atan2) and x.dtype == ir.FLOAT64}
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
