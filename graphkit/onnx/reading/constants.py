"""Which of a model's tensors are parameters, which constants, and which part of a node."""

from collections.abc import Sequence

from graphkit.backends.buffer import Buffer
from graphkit.graph.nodes import Constant, Parameter, Variable
from graphkit.ir import is_float
from graphkit.onnx.metadata import Metadata
from graphkit.onnx.reading.graphs import nodes_in
from graphkit.onnx.reading.narrow_types import NARROW_TYPES, widened
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import array_of, dtype_of, is_external, size_of, tensor_of
from graphkit.onnx.reading.weights import Weights
from graphkit.onnx.training import Averaging

#: The float inputs, by position, that are statistics or settings and not weights.
_NOT_TRAINED: dict[str, Sequence[int]] = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Pow", "Dropout", "OneHot"], (1, 2)),
    **dict.fromkeys(["Range", "QuantizeLinear", "DequantizeLinear"], (0, 1, 2)),
    "NonMaxSuppression": (3, 4),
    "DynamicQuantizeMatMul": (2,),
    "MatMulIntegerToFloat": (2, 3),
    "QAttention": (3, 4),
    "QEmbedLayerNormalization": range(8, 13),
}
#: A float constant up to this size is part of the node that takes it.
_MAX_EMBEDDED = 16
#: So are integers that might decide a shape. More of them are weights.
_MAX_EMBEDDED_INTEGER_BYTES = 2**15


class Constants:
    """The tensors of one graph. `weights` has those that are external."""

    def __init__(
        self, graph: protos.GraphProto, metadata: Metadata, weights: Weights | None
    ) -> None:
        self._parameters, self._weights = metadata.parameters, weights
        nodes = list(nodes_in(graph.node))
        self._settings = {
            node.input[position]
            for node in nodes
            for position in _NOT_TRAINED.get(node.op_type, ())
            if position < len(node.input)
        }
        #: Those of graphkit's own layers stay constants however small, as layers may share them.
        self._statistics = {
            name
            for node in nodes
            if node.op_type == "BatchNormalization" and Averaging.read(node.doc_string)
            for name in node.input[3:]
        }

    def is_trained(self, initializer: protos.TensorProto) -> bool:
        """Whether it is a parameter, if it is of floats."""
        if self._parameters is not None:
            return initializer.name in self._parameters
        return initializer.name not in self._settings and len(initializer.dims) > 0

    def held(
        self, name: str, tensor: protos.TensorProto, is_trained: bool
    ) -> Variable | protos.TensorProto:
        """A variable, or a tensor for the nodes that take it. A narrow type is widened."""
        size, weights = size_of(tensor), self._weights if is_external(tensor) else None
        if tensor.data_type in NARROW_TYPES:
            return Constant.holding(
                Buffer(widened(weights.whole(tensor) if weights else tensor)), name
            )
        if is_float(dtype := dtype_of(tensor.data_type)):
            is_embedded = not is_trained and size <= _MAX_EMBEDDED and name not in self._statistics
        else:
            is_embedded = size * dtype.itemsize <= _MAX_EMBEDDED_INTEGER_BYTES
        if is_embedded:
            return tensor_of(weights.buffer(tensor).read() if weights else array_of(tensor), name)
        buffer = weights.buffer(tensor) if weights else Buffer(array_of(tensor))
        if is_float(dtype) and is_trained:
            return Parameter.holding(buffer, (self._parameters or {}).get(name, name))
        return Constant.holding(buffer, name)
