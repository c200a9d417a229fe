"""graphkit as an `onnx.backend.base.Backend`, which ONNX's own test suite can run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from graphkit.graph.function import Function
from graphkit.onnx.reading.call import NotKnown, Unsupported
from graphkit.onnx.reading.graphs import nodes_in
from graphkit.onnx.reading.loading import with_functions_inlined
from graphkit.onnx.reading.model import to_function
from graphkit.onnx.reading.tensors import array_of

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]

#: The most elements that an input which decides a shape is taken to have.
_MAX_SETTING = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class BackendRep(base.BackendRep):
    """A model that is ready to run.

    If the values of some inputs decide shapes, as a fed list of axes does, the model is built anew
    when they change. A backend is judged by recorded results, so a run that would draw random
    numbers is refused. `Function.load` takes such models.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = with_functions_inlined(model)
        constants = {tensor.name for tensor in model.graph.initializer}
        self._names = [x.name for x in model.graph.input if x.name not in constants]
        nodes = nodes_in(self._model.graph.node)
        self._drawing = [x for x in nodes if x.op_type.startswith((*_RANDOM, "Dropout"))]
        self._special: tuple[Any, Function] | None = None
        try:
            self._general: Function | None = to_function(self._model, "file")
        except NotKnown:
            self._general = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of arrays or a dict of them by name."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            inputs = dict(zip(self._names, arrays, strict=True))
        if any(self._is_random(node, inputs) for node in self._drawing):
            raise Unsupported(
                "the model draws random numbers, for which ONNX has no fixed results."
            )
        function = self._general or self._specialised(inputs)
        values = function.eval(
            {x: np.asarray(inputs[x.name]) for x in function.signature}, function.outputs
        )
        results = [values[x] if isinstance(values, dict) else values for x in function.outputs]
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

    def _specialised(self, inputs: Mapping[str, Any]) -> Function:
        arrays = {name: np.asarray(inputs[name]) for name in self._names}
        settings = {k: x for k, x in arrays.items() if x.ndim <= 1 and x.size <= _MAX_SETTING}
        key = [(name, x.dtype, x.shape, x.tobytes()) for name, x in settings.items()]
        special = self._special
        if special is None or special[0] != key:
            special = self._special = key, to_function(self._model, "file", settings)
        return special[1]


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
        takes = [
            onnx.helper.make_tensor_value_info(
                k, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for k, x in arrays.items()
        ]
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
