"""The running statistics that an imported node holds itself, rather than in a constant."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit.backends.buffer import Buffer
from graphkit.graph.function import as_function
from graphkit.graph.nodes import Combine, GraphNode
from graphkit.onnx.reading.node import OnnxNode
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import array_of
from graphkit.onnx.training import Averaging

_ROLES = {3: "running_mean", 4: "running_variance", 5: "running_count"}


class HeldStatistic:
    """It is read and assigned like a constant. Until `is_set`, its value is the `first`."""

    is_parameter = False

    def __init__(
        self, name: str, buffer: Buffer, is_set: Buffer | None, first: Callable[[], Any]
    ) -> None:
        self.name, self.buffer, self.is_set, self._first = name, buffer, is_set, first
        self.shape, self.dtype = buffer.shape, buffer.dtype

    @property
    def value(self) -> np.ndarray:
        """A copy of the value."""
        is_own = self.is_set is None or self.is_set.read()
        return np.array(self.buffer.read() if is_own else self._first(), self.dtype)

    @value.setter
    def value(self, new: np.ndarray) -> None:
        self.buffer.write(new)
        if self.is_set is not None:
            self.is_set.write(np.ones((), np.int64))


def held_statistics(node: GraphNode) -> list[HeldStatistic]:
    """Those of a batch normalisation that are small, or computed, or a count."""
    assert isinstance(node, OnnxNode)
    buffers, proto = node._state.statistics, node.graph.node[-1]
    if proto.op_type != "BatchNormalization":
        # Inside a branch the first values are out of reach, so the flags are listed as well.
        return [
            HeldStatistic(f"{node.name}.{key}", buffer, None, buffer.read)
            for key, buffer in sorted(buffers.items())
        ]
    keys = {k: " ".join([proto.output[0], *proto.input[1:], str(k)]) for k in _ROLES}
    return [
        _statistic(node, proto, position, buffers[key], buffers[f"{key} is set"])
        for position, key in keys.items()
        if key in buffers
    ]


def _statistic(
    node: OnnxNode, proto: protos.NodeProto, position: int, buffer: Buffer, is_set: Buffer
) -> HeldStatistic:
    name = f"{node.name}.{_ROLES[position]}"
    if position == 5:
        averaging = Averaging.read(proto.doc_string)
        assert averaging is not None
        return HeldStatistic(name, buffer, is_set, lambda: averaging.running_count)
    source = proto.input[position]
    if tensors := [x for x in node.graph.initializer if x.name == source]:
        return HeldStatistic(source, buffer, is_set, lambda: array_of(tensors[0]))
    operand = node.inputs[[x.name for x in node.graph.input].index(source)]
    return HeldStatistic(name, buffer, is_set, as_function(Combine([operand], "")).eval)
