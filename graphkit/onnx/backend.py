"""graphkit as an `onnx.backend.base.Backend`, which ONNX's own test suite can run."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from graphkit.graph.function import Function
from graphkit.onnx.reading.call import NotKnown, Unsupported
from graphkit.onnx.reading.graphs import node_of, nodes_in
from graphkit.onnx.reading.loading import with_functions_inlined
from graphkit.onnx.reading.model import DRAWING, to_function
from graphkit.onnx.reading.narrow_types import NARROW_TYPES
from graphkit.onnx.reading.tensors import array_of

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]

#: The most elements that an input which decides a shape is taken to have.
_MAX_SETTING = 64


class BackendRep(base.BackendRep):
    """A model that is ready to run.

    If the values of some inputs decide shapes, as a fed list of axes does, the model is built anew
    when they change. So it is when the length of a sequence does, or whether an optional has a
    value. A backend is judged by recorded results, so a run that would draw random
    numbers is refused. `Function.load` takes such models.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = with_functions_inlined(model)
        constants = {tensor.name for tensor in model.graph.initializer}
        self._names = [x.name for x in model.graph.input if x.name not in constants]
        nodes = nodes_in(self._model.graph.node)
        self._drawing = [x for x in nodes if x.op_type.startswith(DRAWING)]
        self._special: tuple[Any, Function] | None = None
        self._general: Function | None = None
        if not any(_is_container(x.type) for x in model.graph.input):
            with contextlib.suppress(NotKnown):
                self._general = to_function(self._model, "file")

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of arrays or a dict of them by name."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            inputs = dict(zip(self._names, arrays, strict=True))
        if any(self._is_random(node, inputs) for node in self._drawing):
            raise Unsupported(
                "the model draws random numbers, for which ONNX has no fixed results."
            )
        declared = [x for x in self._model.graph.input if x.name in self._names]
        arrays = {
            k: x for item in declared for k, x in _tensors_in(item, inputs[item.name]).items()
        }
        function = self._general or self._specialised(inputs, arrays)
        values = function.eval({x: arrays[x.name] for x in function.signature}, function.outputs)
        found = {
            x.name: values[x] if isinstance(values, dict) else values for x in function.outputs
        }
        results = [_result(x, found) for x in self._model.graph.output]
        return base.namedtupledict("Outputs", [x.name for x in self._model.graph.output])(*results)

    def _is_random(self, node: onnx.NodeProto, inputs: Mapping[str, Any]) -> bool:
        if node.op_type != "Dropout":
            return True
        _, ratio, is_training = [*node.input, "", ""][:3]
        return bool(is_training) and not any(self._is_zero(x, inputs) for x in (ratio, is_training))

    def _is_zero(self, name: str, inputs: Mapping[str, Any]) -> bool:
        graph = self._model.graph
        constants = [x for x in nodes_in(graph.node) if x.op_type == "Constant"]
        tensors = {x.output[0]: x.attribute[0].t for x in constants if x.attribute[0].HasField("t")}
        tensors |= {x.name: x for x in graph.initializer}
        return not np.any(array_of(tensors[name]) if name in tensors else inputs.get(name, 1))

    def _specialised(self, inputs: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> Function:
        """The model for these lengths of sequences, and if need be, for the small inputs."""
        declared = {x.name: x.type for x in self._model.graph.input}
        plain = [k for k in self._names if not _is_container(declared[k])]
        plain = [k for k in plain if declared[k].tensor_type.elem_type not in NARROW_TYPES]
        settings = {k: x for k in plain if (x := arrays[k]).ndim <= 1 and x.size <= _MAX_SETTING}
        key: list[Any] = [(name, x.dtype, x.shape) for name, x in arrays.items()]
        key += [x.tobytes() for x in settings.values()] + [inputs[k] is None for k in self._names]
        special = self._special
        if special is None or special[0] != key:
            model = _taking_tensors(self._model, inputs)
            try:
                function = to_function(model, "file")
            except NotKnown:
                function = to_function(model, "file", settings)
            special = self._special = key, function
        return special[1]


def _is_container(kind: onnx.TypeProto) -> bool:
    return kind.HasField("sequence_type") or kind.HasField("optional_type")


def _is_sequence(kind: onnx.TypeProto) -> bool:
    return kind.HasField("sequence_type") or kind.optional_type.elem_type.HasField("sequence_type")


def _tensors_in(declared: onnx.ValueInfoProto, value: Any) -> dict[str, np.ndarray]:
    """The arrays for an input, by the names that `_taking_tensors` gives them."""
    if _is_container(declared.type):
        items = [] if value is None else value if _is_sequence(declared.type) else [value]
        return {f"{declared.name}[{k}]": np.asarray(x) for k, x in enumerate(items)}
    form = NARROW_TYPES.get(declared.type.tensor_type.elem_type)
    return {declared.name: np.asarray(value).astype(form.wide) if form else np.asarray(value)}


def _taking_tensors(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> onnx.ModelProto:
    """A model that makes its sequences and optionals from an input for each of their tensors."""
    if not (containers := [x for x in model.graph.input if _is_container(x.type)]):
        return model
    model = copy.deepcopy(model)
    for declared in containers:
        model.graph.input.remove(declared)
        arrays = _tensors_in(declared, inputs[declared.name])
        model.graph.input.extend(map(_declaration, arrays, arrays.values()))
        operator = "SequenceConstruct" if arrays else "SequenceEmpty"
        if inputs[declared.name] is None or not _is_sequence(declared.type):
            operator = "Optional"
        model.graph.node.insert(0, node_of(operator, list(arrays), [declared.name]))
    return model


def _declaration(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, element_type, array.shape)


def _result(declared: onnx.ValueInfoProto, found: Mapping[str, np.ndarray]) -> Any:
    """An output in the form that the model declares."""
    if declared.name not in found:
        names = (f"{declared.name}[{k}]" for k in itertools.count())
        items = [found[name] for name in itertools.takewhile(found.__contains__, names)]
        return items if items or declared.type.HasField("sequence_type") else None
    array, element_type = found[declared.name], declared.type.tensor_type.elem_type
    if element_type not in NARROW_TYPES:
        return array
    narrow = array.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if not np.array_equal(narrow.astype(array.dtype), array, equal_nan=True):
        raise ValueError(f"the output {declared.name!r} does not have the type that it declares.")
    return narrow


class Backend(base.Backend):
    """Runs models on graphkit's CPU kernels."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Import a model. Anything unsupported in it is a ValueError."""
        if not cls.supports_device(device):
            raise ValueError(f"the device {device!r} is not supported; use 'CPU'.")
        return BackendRep(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset or in `opset_version`."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        takes = [*map(_declaration, arrays, arrays.values())]
        gives = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = onnx.helper.make_opsetid(
            "", kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        )
        graph = onnx.helper.make_graph([node], "node", takes, gives)
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether it is the CPU."""
        return device.split(":")[0] == "CPU"


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device = Backend.supports_device
