"""An ONNX model as a function."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from graphkit import ops
from graphkit.axis import Axis, FreeDimension
from graphkit.graph.function import Function, traced_function
from graphkit.graph.nodes import BATCH_AXIS, Type, Variable, new_variable
from graphkit.ir import INT64, Node, postorder
from graphkit.onnx.metadata import Metadata
from graphkit.onnx.reading.call import NotKnown, Unsupported
from graphkit.onnx.reading.constants import Constants
from graphkit.onnx.reading.graphs import (
    names_used,
    needed_nodes,
    node_of,
    nodes_in,
    tensor_constant,
)
from graphkit.onnx.reading.narrow_types import NARROW_TYPES
from graphkit.onnx.reading.node import NotTensors, OnnxNode
from graphkit.onnx.reading.operators import obstacle
from graphkit.onnx.reading.standard import NEWEST_OPSET, protos
from graphkit.onnx.reading.tensors import (
    dtype_of,
    element_type_of,
    tensor_of,
)
from graphkit.onnx.reading.values import Items, Narrow, Stack, Value
from graphkit.onnx.reading.weights import Weights
from graphkit.ops import sequence

#: What the names of the operators that may draw random numbers start with.
DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")
#: These need no trial to tell, which would take ever longer along a chain of them.
_GIVE_SEQUENCES = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert")


def to_function(
    model: protos.ModelProto,
    mode: str,
    fixed: Mapping[str, np.ndarray] | None = None,
    weights: Weights | None = None,
) -> Function:
    """The model's graph, in one of the `MODES`. The inputs in `fixed` become constants."""
    builder = _Builder(model, mode, fixed or {}, weights)
    for node in needed_nodes(model.graph):
        builder.add(node)
    builder.raise_problems()
    outputs = [x for declared in builder.declared_outputs for x in builder.outputs(declared.name)]
    builder.raise_problems()
    if not outputs:
        raise Unsupported("the model gives only empty sequences and optionals.")
    owner = outputs[0].producer
    is_whole = len(outputs) == 1 and owner is not None and len(owner.outputs) == 1
    return traced_function(owner.handle if owner and is_whole else tuple(outputs), builder.inputs)


class _Builder:
    def __init__(
        self,
        model: protos.ModelProto,
        mode: str,
        fixed: Mapping[str, np.ndarray],
        weights: Weights | None,
    ) -> None:
        self._mode = mode
        graph, self._metadata = model.graph, Metadata.read(model)
        versions = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
        self._opset = max(versions, default=NEWEST_OPSET)
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._has_unknown_shape = False
        self._variables: dict[str, Variable] = {}
        self._embedded = {name: tensor_of(x, name) for name, x in fixed.items()}
        #: For each value that is no plain tensor, the node that gives it.
        self._deferred: dict[str, protos.NodeProto] = {}
        #: The values that are missing because of a problem that has been noted.
        self._lost: set[str] = set()
        self._sequences: dict[str, Variable] = {}
        self.inputs: list[Variable] = []
        lengths = {name for _, name in self._metadata.sequences.values()}
        self.declared_outputs = [x for x in graph.output if x.name not in lengths]
        if not self.declared_outputs:
            raise ValueError("the model has no outputs")
        if self._opset > NEWEST_OPSET:
            self._problems["is newer than the installed onnx package"].append(
                f"opset {self._opset}"
            )
        for tensor in graph.sparse_initializer:
            self._note("is a sparse initializer", "the tensor", tensor.values.name)
        self._constants = Constants(graph, self._metadata, weights)
        for tensor in graph.initializer:
            self._add_tensor(tensor.name, tensor, self._constants.is_trained(tensor))
        given = {*self._variables, *self._embedded, *self._deferred, *self._lost, *lengths}
        self._add_inputs([x for x in graph.input if x.name not in given])

    def _note(self, problem: str, subject: str, *names: str) -> None:
        self._problems[problem].append(f"{subject} {names[0]!r}" if names else subject)
        self._lost.update(names)

    def raise_problems(self) -> None:
        lines = [
            f"{subjects[0]}{f' (and {len(subjects) - 1} more)' * (len(subjects) > 1)} {problem}"
            for problem, subjects in self._problems.items()
        ]
        if lines:
            kind = NotKnown if self._has_unknown_shape else Unsupported
            raise kind("\n  ".join(["graphkit cannot run all of this ONNX model:", *lines]))

    def _add_tensor(self, name: str, tensor: protos.TensorProto, is_trained: bool) -> None:
        try:
            held = self._constants.held(name, tensor, is_trained)
        except Unsupported as error:
            return self._note(str(error), "the tensor", name)
        if tensor.data_type in NARROW_TYPES:
            name = self._narrowed(name, "graphkit.Widened", to=tensor.data_type)
        if isinstance(held, Variable):
            self._variables[name] = held
        else:
            self._embedded[name] = held

    def _narrowed(self, name: str, operator: str, **attributes: int) -> str:
        """The name of the plain tensor that a value of a narrow type is made from."""
        wide = f"graphkit: wide {name}"
        self._deferred[name] = node_of(operator, [wide], [name], **attributes)
        return wide

    def _add_inputs(self, inputs: Sequence[protos.ValueInfoProto]) -> None:
        batch_name = None
        for declared in inputs:
            kind = declared.type
            kind = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
            name, tensor = declared.name, kind.tensor_type
            form = NARROW_TYPES.get(tensor.elem_type)
            try:
                if kind.HasField("sequence_type"):
                    raise Unsupported("is a sequence of tensors")
                if not tensor.HasField("shape"):
                    raise Unsupported("is not a tensor of known rank")
                dtype = form.wide if form else dtype_of(tensor.elem_type)
            except Unsupported as error:
                self._note(str(error), "the input", name)
                continue
            dims = tensor.shape.dim
            shape = tuple(
                x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else FreeDimension
                for x in dims
            )
            axes: tuple[Axis, ...] = ()
            if shape[:1] == (FreeDimension,) and name not in self._metadata.unbatched:
                batch_name = batch_name or dims[0].dim_param or name
                axes = (BATCH_AXIS,) if batch_name == (dims[0].dim_param or name) else ()
            if name in self._metadata.sequences:
                axes = (BATCH_AXIS, Axis(self._metadata.sequences[name][0]))
            variable = new_variable("Input", Type(shape[len(axes) :], dtype, axes), name)
            variable.is_declared_sparse = name in self._metadata.sparse
            variable.carries_gradient = name in self._metadata.differentiable
            self.inputs.append(variable)
            if form:
                name = self._narrowed(name, "Cast", to=tensor.elem_type, saturate=0)
            self._variables[name] = self._padded(variable) if len(axes) > 1 else variable

    def _padded(self, variable: Variable) -> Variable:
        """A sequence as the file takes it. This also defines its lengths."""
        lengths = self._metadata.sequences[variable.name][1]
        if self._sequences.setdefault(lengths, variable) is variable:
            counted = sequence.reduce_sum(ops.cast(sequence.is_last(variable) >= 0, np.float64))
            cast = node_of("Cast", ["count"], [lengths], to=element_type_of(INT64))
            (self._variables[lengths],) = self._built(
                [cast], {"count": counted.output}, [], [lengths]
            )
        return sequence.unpack(variable, 0, no_mask_output=True).output

    def add(self, node: protos.NodeProto) -> None:
        """Build a node, or note why not."""
        outputs, names = [name for name in node.output if name], names_used(node)
        for inner in nodes_in([node]):
            if problem := obstacle(inner, self._opset):
                self._note(problem, inner.op_type)
                self._lost.update(outputs)
        if not self._lost.isdisjoint([*names, *outputs]):
            return self._lost.update(outputs)
        if missing := [x for x in names if not self._has(x)]:
            raise ValueError(
                f"{node.op_type} takes {missing[0]!r}, which nothing before it computes"
            )
        if tensor := tensor_constant(node):
            return self._add_tensor(outputs[0], tensor, is_trained=False)
        if node.op_type in _GIVE_SEQUENCES:
            return self._deferred.update(dict.fromkeys(outputs, node))
        with self._noting_problems(node.op_type, outputs):
            try:
                results = self._apply(node, outputs)
            except NotTensors as found:
                if any(x.op_type.startswith(DRAWING) for x in nodes_in([node])):
                    raise Unsupported("draws random numbers into a sequence") from None
                pairs = zip(outputs, found.results, strict=True)
                others = [name for name, value in pairs if not isinstance(value, Node)]
                self._deferred.update(dict.fromkeys(others, node))
                outputs = [name for name in outputs if name not in others]
                results = self._apply(node, outputs) if outputs else []
            self._variables.update(zip(outputs, results, strict=True))

    @contextmanager
    def _noting_problems(self, operator: str, outputs: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self._has_unknown_shape |= isinstance(error, NotKnown)
            self._note(str(error), f"the {operator} for", *outputs)

    def _has(self, name: str) -> bool:
        return name in self._variables or name in self._embedded or name in self._deferred

    def _apply(self, node: protos.NodeProto, outputs: Sequence[str]) -> list[Variable]:
        """Some of a node's results."""

        def sources(name: str) -> list[str]:
            return names_used(self._deferred[name]) if name in self._deferred else []

        names = postorder(names_used(node), sources)
        earlier = {id(x): x for name in names if (x := self._deferred.get(name)) is not None}
        operands = {x: self._variables[x] for x in names if x in self._variables}
        constants = [self._embedded[x] for x in names if x in self._embedded]
        return self._built([*earlier.values(), node], operands, constants, outputs)

    def _built(
        self,
        nodes: Sequence[protos.NodeProto],
        operands: Mapping[str, Variable],
        constants: Sequence[protos.TensorProto],
        outputs: Sequence[str],
    ) -> list[Variable]:
        takes, gives = [
            [protos.ValueInfoProto(name=x) for x in side] for side in (operands, outputs)
        ]
        graph = protos.GraphProto(
            node=nodes, name="", input=takes, output=gives, initializer=constants
        )
        applied = OnnxNode(graph, self._opset, list(operands.values()), outputs[0], self._mode)
        applied.refresh()
        return applied.outputs

    def outputs(self, name: str) -> list[Variable]:
        """One of the model's results under its name, or for a sequence, `name[0]` and so on."""
        if not self._has(name):
            raise ValueError(f"nothing computes the output {name!r}")
        variable, found = self._variables.get(name), []
        if variable is not None and isinstance(variable.producer, OnnxNode):
            return [self._as_declared(name, variable)]
        with self._noting_problems("output", [name]):
            try:
                (copy,) = self._apply(node_of("Identity", [name], [name]), [name])
                found = [self._as_declared(name, copy)]
            except NotTensors as other:
                found = self._as_tensors(name, *other.results)
        return found

    def _as_tensors(self, name: str, value: Value) -> list[Variable]:
        if isinstance(value, Narrow):
            to = element_type_of(value.wide.dtype)
            return self._apply(node_of("Cast", [name], [name], to=to), [name])
        count = value.length if isinstance(value, (Items, Stack)) else 0
        if not isinstance(count, int):
            raise NotKnown("is a sequence whose length is not fixed")
        names = [f"{name}[{k}]" for k in range(count)]
        return self._apply(node_of("graphkit.Items", [name], names), names) if names else []

    def _as_declared(self, name: str, variable: Variable) -> Variable:
        """An output with the sequence axis that it had in graphkit, if any."""
        if name not in self._metadata.sequences:
            return variable
        variable.given_name = variable.producer.name = ""  # type: ignore[union-attr]
        lengths = self._metadata.sequences[name][1]
        if lengths in self._sequences:
            return ops.to_sequence_like(variable, self._sequences[lengths], name).output
        counted = ops.cast(self._variables[lengths], variable.dtype)
        self._sequences[lengths] = ops.to_sequence(variable, counted, name=name).output
        return self._sequences[lengths]
