"""Internal: what an exported file keeps so that it can be trained again.

Dropout and batch normalisation are written as ONNX's operators for them, in inference mode. What
those have no attribute for is in the node's `doc_string`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.graph.lower import OPERATIONS, Lowering, OperationNode, Tensor
from graphkit.graph.nodes import Stored, Variable
from graphkit.ir import Node

NATIVE_NORMALIZATION = OPERATIONS["BatchNormalization/batch_normalization"]
_PREFIX = "graphkit "


class Averaging(NamedTuple):
    """The arguments of the `batch_normalization` that a node was written from."""

    normalization_time_constant: float
    blend_time_constant: float
    sync: bool
    running_count: float

    def text(self) -> str:
        """For a `doc_string`."""
        return _PREFIX + json.dumps(self._asdict())

    @staticmethod
    def read(text: str) -> Averaging | None:
        """What a `doc_string` holds, if graphkit wrote it."""
        if not text.startswith(_PREFIX + "{"):
            return None
        found = Averaging(**json.loads(text.removeprefix(_PREFIX)))
        return Averaging(float(found[0]), float(found[1]), bool(found[2]), float(found[3]))


class IdleDropout(ir.Composite):
    """Its first operand. The second is the rate. Two with different labels draw differently."""

    label: int

    def expand(self, x: Node, rate: Node) -> Node:
        return x

    def vjp(self, grad: Node, out: Node, x: Node, rate: Node) -> Sequence[Node | None]:
        return [grad, None]


class RunningNormalization(ir.Composite):
    """Of an array, and a scale, bias, mean and variance along its axis 1."""

    epsilon: float
    momentum: float
    note: str

    def expand(self, x: Node, *vectors: Node) -> Node:
        channels = (x.shape[1], *[1] * (x.rank - 2))
        scale, bias, mean, variance = [ir.reshape(vector, channels) for vector in vectors]
        return (x - mean) * (scale / ir.sqrt(variance + self.epsilon)) + bias

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        apart = [ir.Distinct(k)(x) for k, x in enumerate(inputs)]  # two may be one node
        return ir.gradients([self.expand(*apart)], apart, [grad])


def real_rows(x: Node) -> Node | None:
    """Which rows of a normalisation's operand are no padding, if it was a batch of sequences.

    The file says so with a `Where` that chooses between the operand and itself.
    """
    is_marked = x.op == ir.Elementwise("select") and x.inputs[1] is x.inputs[2]
    return ir.reshape(x.inputs[0], x.shape[:1]) if is_marked else None


class KeepingTraining(Lowering):
    """Lowers for evaluation, but leaves whole the ops that do something else in training."""

    def idle_dropout(self, x: Node, rate: Node) -> Node:
        return x if ir.is_literal(rate, 0) else IdleDropout(next(self._labels))(x, rate)

    def lower_one(self, variable: Variable) -> None:
        is_new, node = variable not in self.tensors, variable.producer
        super().lower_one(variable)
        if is_new and isinstance(node, OperationNode) and node.operation is NATIVE_NORMALIZATION:
            self.tensors[variable] = self._normalization(node, self.tensors[variable])
            self._keep_apart([variable] if variable.is_distinct else [])

    def _normalization(self, node: OperationNode, result: Tensor) -> Tensor:
        x, *vectors, _ = [self.tensors[variable] for variable in node.inputs]
        options: dict[str, Any] = node.attributes
        pixels = x.shape[1:] if options["spatial"] else ()
        channels, dtype = vectors[0].node.size, result.node.dtype
        rows = ir.reshape(x.node, (ir.product(x.dynamic_shape), channels, *pixels))
        rows = ir.cast(rows, dtype)
        if x.is_sequence and x.steps.current is None:
            is_real = x.positions < x.steps.column
            flags = ir.reshape(is_real, (rows.shape[0], *[1] * (rows.rank - 1)))
            rows = ir.select(flags, rows, rows)
        count = node.inputs[-1].resolved()
        averaging = Averaging(
            float(options["normalization_time_constant"]),
            float(options["blend_time_constant"]),
            bool(options.get("sync")),
            float(count.asarray().item()) if isinstance(count, Stored) else 0.0,
        )
        flat = [ir.reshape(ir.cast(vector.node, dtype), (channels,)) for vector in vectors]
        epsilon = float(np.float32(options["epsilon"]))  # all that an attribute holds
        if dtype == ir.FLOAT64 and epsilon != options["epsilon"]:
            flat[3] = flat[3] + (options["epsilon"] - epsilon)
        whole = RunningNormalization(epsilon, 0.9, averaging.text())(rows, *flat)
        return result.holding(ir.reshape(whole, result.node.shape))
