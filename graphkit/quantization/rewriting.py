"""Internal: putting `QuantizeLinear` and `DequantizeLinear` around the products of an ONNX graph.

A runtime fuses them with the product into one kernel on integers. For a convolution, that takes a
result in 8 bits too. A matrix product gives floats.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkit.quantization.calibration import Grid

#: Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits, and saturates.
#: With weights up to 64 it cannot: 2 * 255 * 64 < 2 ** 15.
_PRODUCT_LIMIT, _STORAGE_LIMIT = 64, 127
#: A bias leaves half of int32 to the sum that it is added to.
_BIAS_LIMIT = 2**30
#: These only move or pick elements, so their results are on their operand's grid.
_KEEP_GRID = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}


class _Product(NamedTuple):
    """The values that must be in 8 bits for a node to work on integers."""

    operand: str
    result: str | None


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _channel_axes(node: onnx.NodeProto) -> dict[int, int]:
    """For each input that may be weights, the axis along which each channel gets its own scale."""
    match node.op_type:
        case "Conv":
            return {1: 0}
        case "ConvTranspose":
            return {1: 1}
        case "MatMul":
            return {0: -2, 1: -1}
        case "Gemm":
            return {0: _attribute(node, "transA", 0), 1: 1 - _attribute(node, "transB", 0)}
        case "LSTM" | "GRU" | "RNN":
            return {1: 1, 2: 1}
    return {}


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Inner graphs come before the one that holds them."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs_in(attribute.g)
    yield graph


class Rewriter:
    """Changes a folded graph in place. What it leaves unused is still to be pruned."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._graphs = graph, list(_graphs_in(graph))
        self._taken = {x.name for g in self._graphs for x in (*g.input, *g.initializer)}
        self._taken.update(name for g in self._graphs for x in g.node for name in x.output)
        self._numbers = itertools.count()
        self._floats = {
            x.name: x for g in self._graphs for x in g.initializer if x.data_type == x.FLOAT
        }
        self._users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in [node for g in self._graphs for node in g.node]:
            for name in node.input:
                self._users[name].append(node)
        self._outputs = {x.name for x in graph.output}
        #: By each one's first output. Inside loops and branches, nothing can be measured.
        self._candidates = {x.output[0]: p for x in graph.node if (p := self._product(x))}
        #: The nodes that make weights from bytes. They come first, so a loop runs them only once.
        self._first: list[onnx.NodeProto] = []
        self._made: dict[tuple[Any, ...], Any] = {}
        self.products = self.integer_products = self.tables = 0

    def values_to_measure(self) -> list[str]:
        """Those that `rewrite` wants grids for."""
        return list(dict.fromkeys(x for pair in self._candidates.values() for x in pair if x))

    def rewrite(self, grids: Mapping[str, Grid]) -> None:
        """Put weights into 8 bits, and the products whose values all have a grid."""
        chosen = {
            name: product
            for name, product in self._candidates.items()
            if all(x in grids for x in product if x)
        }
        grids, whole = self._spread(grids, chosen)
        for graph in self._graphs:
            nodes, rounded = [], {}
            for node in graph.node:
                product = chosen.get(node.output[0]) if graph is self._graph else None
                for place, name in enumerate(node.input if graph is self._graph else []):
                    if name in whole or (product and place == 0):
                        if name not in rounded:
                            nodes += self._round_trip(name, grids[name])
                            rounded[name] = nodes[-1].output[0]
                        node.input[place] = rounded[name]
                if product:
                    nodes += self._on_integers(node, grids[product.operand])
                else:
                    nodes += self._with_small_weights(node)
            nodes = [*self._first, *nodes] if graph is self._graph else nodes
            copy = onnx.GraphProto(node=nodes)
            graph.ClearField("node")
            graph.node.extend(copy.node)

    # ---- Choosing

    def _weights(self, name: str) -> np.ndarray | None:
        if name not in self._floats or len(self._floats[name].dims) < 2:
            return None
        array = numpy_helper.to_array(self._floats[name])
        return array if array.size and np.isfinite(array).all() else None

    def _product(self, node: onnx.NodeProto) -> _Product | None:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in self._floats:
            return None
        if (weights := self._weights(node.input[1])) is None:
            return None
        if node.op_type != "Conv":
            is_plain = _attribute(node, "alpha", 1) == _attribute(node, "beta", 1) == 1
            return _Product(node.input[0], None) if is_plain and weights.ndim == 2 else None
        result, users = node.output[0], self._users[node.output[0]]
        if [x.op_type for x in users] == ["Relu"] and result not in self._outputs:
            result = users[0].output[0]  # a grid that starts at 0 does its work
        has_own_bias = any(node.input[2:]) and self._bias(node, len(weights)) is None
        return None if has_own_bias or result in self._outputs else _Product(node.input[0], result)

    def _bias(self, node: onnx.NodeProto, channels: int) -> np.ndarray | None:
        """The third input, if it is a fixed number for each channel."""
        if len(node.input) < 3 or node.input[2] not in self._floats:
            return None
        bias = numpy_helper.to_array(self._floats[node.input[2]])
        is_plain = bias.shape in ((channels,), (1, channels)) and np.isfinite(bias).all()
        return bias.ravel().astype(np.float64) if is_plain else None

    def _spread(
        self, measured: Mapping[str, Grid], chosen: Mapping[str, _Product]
    ) -> tuple[dict[str, Grid], set[str]]:
        """The grids, and the values that all users take in 8 bits: those around convolutions."""
        grids = dict(measured)
        whole = {x for product in chosen.values() if product.result for x in product if x}
        for node in self._graph.node:
            if node.op_type in _KEEP_GRID and node.input[0] in whole:
                grids[node.output[0]] = grids[node.input[0]]
                whole.add(node.output[0])
        return grids, whole

    # ---- Writing

    def _name(self) -> str:
        return next(name for k in self._numbers if (name := f"q{k}") not in self._taken)

    def _tensor(self, array: Any) -> str:
        name = self._name()
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _node(self, op_type: str, *inputs: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(op_type, inputs, [self._name()], **attributes)

    def _round_trip(self, name: str, grid: Grid) -> list[onnx.NodeProto]:
        if grid not in self._made:
            self._made[grid] = [self._tensor(x) for x in grid]
        to_bytes = self._node("QuantizeLinear", name, *self._made[grid])
        return [to_bytes, self._node("DequantizeLinear", to_bytes.output[0], *self._made[grid])]

    def _stored(self, name: str, weights: np.ndarray, scales: np.ndarray, axis: int) -> str:
        """The weights as they come back from bytes."""
        if (key := (name, axis, scales.tobytes())) not in self._made:
            parts = _bytes(weights, scales), scales.ravel(), np.zeros(scales.size, np.int8)
            self._first.append(self._node("DequantizeLinear", *map(self._tensor, parts), axis=axis))
            self._made[key] = self._first[-1].output[0]
        return self._made[key]

    def _on_integers(self, node: onnx.NodeProto, operand: Grid) -> list[onnx.NodeProto]:
        self.products, self.integer_products = self.products + 1, self.integer_products + 1
        weights = numpy_helper.to_array(self._floats[node.input[1]])
        axis = _channel_axes(node)[1] % weights.ndim
        scales, nodes = _scales(weights, axis, _PRODUCT_LIMIT), [node]
        if (bias := self._bias(node, scales.size)) is not None:
            least = np.abs(bias) / operand.scale / _BIAS_LIMIT
            scales = np.maximum(scales, least.reshape(scales.shape).astype(np.float32))
            steps = scales.ravel() * operand.scale
            parts = np.rint(bias / steps).astype(np.int32), steps
            self._first.append(self._node("DequantizeLinear", *map(self._tensor, parts), axis=0))
            node.input[2] = self._first[-1].output[0]
        elif any(node.input[2:]):  # what a Gemm adds is no bias, so it is added afterwards
            product = self._name()
            nodes.append(helper.make_node("Add", [product, node.input.pop()], node.output))
            node.output[0] = product
        node.input[1] = self._stored(node.input[1], weights, scales, axis)
        return nodes

    def _with_small_weights(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type == "Gather" and _attribute(node, "axis", 0) == 0:
            return self._lookup(node)
        has_weights = False
        for place, axis in _channel_axes(node).items():
            if (weights := self._weights(name := node.input[place])) is not None:
                scales = _scales(weights, axis % weights.ndim, _STORAGE_LIMIT)
                node.input[place] = self._stored(name, weights, scales, axis % weights.ndim)
                has_weights = True
        self.products += has_weights
        return [node]

    def _lookup(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Rows are picked first and scaled then, so that no run expands a whole table."""
        name, indices = node.input
        table = self._weights(name)
        # Whole numbers may be indices, and a row of a few numbers is no smaller with its scale.
        if table is None or table[0].size < 4 or np.array_equal(table, np.rint(table)):
            return [node]
        if (name,) not in self._made:
            scales = _scales(table, 0, _STORAGE_LIMIT)
            self._made[name,] = self._tensor(_bytes(table, scales)), self._tensor(scales)
            self.tables += 1
        rows, factors = [self._node("Gather", x, indices) for x in self._made[name,]]
        floats = self._node("Cast", rows.output[0], to=onnx.TensorProto.FLOAT)
        scaled = helper.make_node("Mul", [floats.output[0], factors.output[0]], node.output)
        return [rows, factors, floats, scaled]


def _scales(weights: np.ndarray, axis: int, limit: int) -> np.ndarray:
    """One for each channel, in a shape that broadcasts against the weights."""
    others = tuple(k for k in range(weights.ndim) if k != axis)
    # A channel of zeros needs a scale too, and one that survives being multiplied by another.
    return np.maximum(np.abs(weights).max(others, keepdims=True) / limit, np.float32(1e-20))


def _bytes(weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.rint(weights / scales).astype(np.int8)
