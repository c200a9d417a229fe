"""An ONNX node as a node of the user's graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower import BATCH, Computation, Feed, Lowering, Tensor
from graphkit.graph.nodes import (
    BATCH_AXIS,
    UNKNOWN,
    CloneMethod,
    GraphNode,
    Stored,
    Type,
    Variable,
    working_dtype,
)
from graphkit.ir import Node, ShapeError
from graphkit.ir.comparisons import guessed
from graphkit.onnx.reading.call import MODES, Unsupported
from graphkit.onnx.reading.graphs import nodes_in
from graphkit.onnx.reading.inference import Outline, infer
from graphkit.onnx.reading.interpreter import Interpreter, State
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.values import Value


class NotTensors(Unsupported):
    """Some of a node's results cannot be variables of the user's graph."""

    def __init__(self, results: Sequence[Value]) -> None:
        super().__init__("has a result that is not a plain tensor")
        self.results = results


class OnnxNode(Computation):
    """`graph` ends in an ONNX node. Before it are the small constants that it takes, and the nodes
    for those of its operands that are no plain tensors.

    It sees a batch axis as its operands' first axis, and a result has one if that is its first.
    """

    def __init__(
        self, graph: protos.GraphProto, opset: int, inputs: Sequence[Variable], name: str, mode: str
    ) -> None:
        super().__init__(inputs, name, len(graph.output))
        self.graph, self.opset, self.op_name = graph, opset, graph.node[-1].op_type
        self.origin = f"ONNX node {graph.node[-1].name or name!r}"
        #: One of `MODES`.
        self.mode = mode
        self._state = State({}, {}, {})
        self._normalizes = any(x.op_type == "BatchNormalization" for x in nodes_in(graph.node))
        #: Those of its results, and those of the operands that they were inferred from.
        self._outlines: list[Outline] = []
        self._given: list[Outline] | None = None
        #: Whether its results are the same for all data.
        self._is_fixed = False
        for output, declared in zip(self.outputs, graph.output, strict=True):
            output.given_name = declared.name

    @staticmethod
    def from_entry(entry: Mapping[str, Any], inputs: Sequence[Variable]) -> OnnxNode:
        """The node of a saved model. One that was saved without a mode had that of its file."""
        try:
            graph = protos.GraphProto.FromString(entry["graph"])
        except DecodeError as error:
            raise ValueError(f"an ONNX node is damaged: {error}") from None
        if (mode := entry.get("mode", "file")) not in MODES:
            raise ValueError(f"an ONNX node has the mode {mode!r}")
        node = OnnxNode(graph, entry["opset"], inputs, entry["name"], mode)
        node.refresh()
        node.restorer(entry)()
        return node

    def entry(self) -> dict[str, Any]:
        """What a saved model holds of it."""
        entry = {"graph": self.graph.SerializeToString(), "opset": self.opset, "mode": self.mode}
        arrays = {"streams": self._state.streams, "statistics": self._state.statistics}
        return entry | {key: _copies(found) for key, found in arrays.items() if found}

    def restorer(self, entry: Mapping[str, Any]) -> Callable[[], None]:
        """Check a saved entry, and return the action that copies its arrays into the node's."""
        streams = {k: np.array(x, np.int64).reshape(2) for k, x in entry.get("streams", {}).items()}
        # Zeros say that training has not yet written a statistic.
        saved = {k: np.zeros(x.shape, x.dtype) for k, x in self._state.statistics.items()}
        saved |= {k: np.array(x) for k, x in entry.get("statistics", {}).items()}
        if any(x.shape != saved[key].shape for key, x in self._state.statistics.items()):
            raise ValueError(f"{self.origin} has statistics of another shape")

        def restore() -> None:
            for own, arrays in ((self._state.streams, streams), (self._state.statistics, saved)):
                for key, array in arrays.items():
                    own.setdefault(key, Buffer(array)).edit()[...] = array  # programs hold it

        return restore

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        mode = "frozen" if (method, self.mode) == (CloneMethod.freeze, "follow") else self.mode
        twin = OnnxNode(self.graph, self.opset, inputs, self.name, mode)
        statistics = self._state.statistics
        if method is not CloneMethod.share:
            statistics = {key: Buffer(x.read()) for key, x in statistics.items()}
        twin._state = State({}, {}, statistics)
        if mode == self.mode and not self._state.streams:  # inferring is what seeds a stream
            twin._outlines, twin._given = self._outlines, self._given
        return twin

    def output_types(self) -> Sequence[Type]:
        operands = [variable.resolved() for variable in self.inputs]
        if not all(operand.known.is_settled for operand in operands):
            return [UNKNOWN] * len(self.outputs)
        if any(operand.has_sequence_axis() for operand in operands):
            raise ShapeError("cannot take a sequence.\nPad it first, with C.sequence.unpack.")
        self._is_fixed = all(map(_is_fixed, operands))
        given = [*map(_outline, operands)]
        if self._given is None or not all(map(Outline.is_same, given, self._given)):
            self._outlines, self._given = infer(self._outline_results, given), given
        has_batch = [[*map(guessed, x.shape[:1])] == [ir.symbol(BATCH)] for x in self._outlines]
        return [
            Type(x.shape[n:], x.dtype, (BATCH_AXIS,) * n)
            for x, n in zip(self._outlines, has_batch, strict=True)
        ]

    def _outline_results(self, operands: Sequence[Outline]) -> list[Outline]:
        lowering = Lowering(Feed([]), _OwnSymbols(self.serial))
        interpreter = Interpreter(lowering, self.opset, self.mode, self._state)
        interpreter.may_measure = all(x.guess is None for x in operands)  # a guess says more
        stand_ins = [ir.Input(-1 - k, x.shape, x.dtype)() for k, x in enumerate(operands)]
        for stand_in, operand in zip(stand_ins, operands, strict=True):
            if operand.value is not None:
                interpreter.known.define(stand_in, operand.value)
        results = self._run(interpreter, stand_ins)
        return [Outline(x.shape, x.dtype, interpreter.known.value(x)) for x in results]

    def lower(self, lowering: Lowering) -> None:
        operands = [lowering.result(variable) for variable in self.inputs]
        with self.explaining_errors(operands):
            interpreter = Interpreter(lowering, self.opset, self.mode, self._state)
            results = self._run(interpreter, [operand.node for operand in operands])
        for variable, node in zip(self.outputs, results, strict=True):
            node = ir.cast(node, working_dtype(node.dtype))
            lowering.tensors[variable] = Tensor(node, variable.dynamic_axes)

    def _run(self, interpreter: Interpreter, operands: list[Node]) -> list[Node]:
        for variable, node in zip(map(Variable.resolved, self.inputs), operands, strict=True):
            interpreter.operands[node] = _is_fixed(variable)
            if self._normalizes and isinstance(variable, Stored) and variable.is_constant:
                interpreter.stored[ir.cast(node, working_dtype(node.dtype))] = variable.storage()
        try:
            results = interpreter.run(self.graph, operands)
        except (ShapeError, Unsupported):
            raise
        except Exception as error:  # rules trust a node to be what its operator's schema allows
            raise ShapeError(f"is not a valid node: {type(error).__name__}: {error}") from error
        if not all(isinstance(x, Node) for x in results):
            raise NotTensors(results)
        return results


class _OwnSymbols(dict[str, Any]):
    """Names for what a node measures, so that the lengths of two nodes do not pass for equal."""

    def __init__(self, serial: int) -> None:
        super().__init__(serial=serial)

    def get(self, name: str, default: Any = None, /) -> Any:
        return ir.symbol(f"{name}_{self['serial']}")


def _copies(buffers: Mapping[str, Buffer]) -> dict[str, np.ndarray]:
    return {key: buffer.read().copy() for key, buffer in buffers.items()}


def _outline(operand: Variable) -> Outline:
    shape = (*[ir.symbol(BATCH) for _ in operand.dynamic_axes], *(operand.known.shape or ()))
    if isinstance(owner := operand.producer, OnnxNode):
        return owner._outlines[owner.outputs.index(operand)]._replace(shape=shape)
    return Outline(shape, np.dtype(operand.dtype), None)


def _is_fixed(operand: Variable) -> bool:
    owner = operand.producer
    return owner._is_fixed if isinstance(owner, OnnxNode) else isinstance(operand, Stored)
