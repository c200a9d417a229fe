"""An ONNX node as a node of the user's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphkit import ir
from graphkit.graph.apply import Apply
from graphkit.graph.cloning import Cloner
from graphkit.graph.dtypes import working_dtype
from graphkit.graph.feeding import Feed
from graphkit.graph.lowering import Lowering
from graphkit.graph.tensor import BATCH, BATCH_AXIS, Tensor
from graphkit.graph.variables import UNKNOWN, Type, Variable
from graphkit.ir import Node, ShapeError
from graphkit.onnx.reading.call import Unsupported
from graphkit.onnx.reading.interpreter import Interpreter


class OnnxNode(Apply):
    """`graph` holds one ONNX node, and the small constants that it takes.

    It sees a batch axis as its operands' first axis, and a result has one if that is its first.
    """

    def __init__(
        self, graph: onnx.GraphProto, opset: int, inputs: Sequence[Variable], name: str
    ) -> None:
        super().__init__(inputs, name, len(graph.output))
        self.graph, self.opset, self.op_name = graph, opset, graph.node[0].op_type
        self.origin = f"ONNX node {graph.node[0].name or name!r}"
        self._arrays: dict[Any, np.ndarray] = {}
        self._known: list[np.ndarray | None] = []
        for output, declared in zip(self.outputs, graph.output, strict=True):
            output._name = declared.name

    @staticmethod
    def from_bytes(graph: bytes, opset: int, inputs: Sequence[Variable], name: str) -> OnnxNode:
        """The node of a saved model."""
        try:
            return OnnxNode(onnx.GraphProto.FromString(graph), opset, inputs, name)
        except DecodeError as error:
            raise ValueError(f"an ONNX node is damaged: {error}") from None

    def copy(self, cloner: Cloner) -> Apply:
        return OnnxNode(self.graph, self.opset, cloner.all(self.inputs), self.name)

    def output_types(self) -> Sequence[Type]:
        operands = [variable._resolved() for variable in self.inputs]
        if not all(operand._type.is_settled for operand in operands):
            return [UNKNOWN] * len(self.outputs)
        if any(operand.has_sequence_axis() for operand in operands):
            raise ShapeError("cannot take a sequence.\nPad it first, with C.sequence.unpack.")
        interpreter = Interpreter(Lowering(Feed([])), self.opset, self._arrays)
        stand_ins = []
        for slot, operand in enumerate(operands):
            shape = (
                *[ir.symbol(BATCH) for _ in operand.dynamic_axes],
                *(operand._type.shape or ()),
            )
            stand_ins.append(ir.Input(-1 - slot, shape, np.dtype(operand.dtype))())
            owner = operand._owner
            if (
                isinstance(owner, OnnxNode)
                and (value := owner._known[owner.outputs.index(operand)]) is not None
            ):
                interpreter.known.define(stand_ins[-1], value)
        results = self._run(interpreter, stand_ins)
        self._known = [interpreter.known.value(result) for result in results]
        has_batch = [result.shape[:1] == (ir.symbol(BATCH),) for result in results]
        return [
            Type(x.shape[n:], x.dtype, (BATCH_AXIS,) * n)
            for x, n in zip(results, has_batch, strict=True)
        ]

    def lower(self, lowering: Lowering, output: Variable) -> None:
        operands = [lowering.result(variable) for variable in self.inputs]
        with self.explaining_errors(operands):
            interpreter = Interpreter(lowering, self.opset, self._arrays)
            results = self._run(interpreter, [operand.node for operand in operands])
        for variable, node in zip(self.outputs, results, strict=True):
            node = ir.cast(node, working_dtype(node.dtype))
            lowering.tensors[variable] = Tensor(node, variable.dynamic_axes)

    def _run(self, interpreter: Interpreter, operands: list[Node]) -> list[Node]:
        try:
            return interpreter.run(self.graph, operands)
        except (ShapeError, Unsupported):
            raise
        except Exception as error:  # rules trust a node to be what its operator's schema allows
            raise ShapeError(f"is not a valid node: {type(error).__name__}: {error}") from error
