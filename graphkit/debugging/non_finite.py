"""Finding the op that first makes NaN or infinity.

The graph is lowered again, with a `Watch` behind each op and before it. They are ordinary nodes,
so they go wherever their op goes: into loops, and into derivatives of any order.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower import Lowering, OperationNode, Role
from graphkit.graph.nodes import Block, GraphNode, Stored, Variable, subject_of
from graphkit.ir import Node
from graphkit.ir.primitives.external import InParts, Watch


class NanLowering(Lowering):
    """Internal: builds a program that raises FloatingPointError at the first NaN."""

    #: Whether infinity counts too.
    stops_at_infinity = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fixed: dict[Node, bool] = {}
        self._holders: dict[Buffer, Variable] = {}
        self._depth = 0

    def lower_one(self, variable: Variable) -> None:
        """Record the tensor of a variable, with its node watched."""
        node = variable.producer
        if isinstance(variable, Stored):
            self._holders[variable.storage()] = variable
        if variable in self.tensors or node is None or not _computes_itself(node):
            return super().lower_one(variable)
        operands = {x: self.tensors[x] for x in node.inputs}
        for operand, tensor in operands.items():
            if self._can_watch(tensor.node):
                check = functools.partial(self._check_gradient, node, operand)
                self.tensors[operand] = tensor.holding(Watch(None, check)(tensor.node))
        self._depth += 1
        super().lower_one(variable)
        self._depth -= 1
        self.tensors.update(operands)
        shown = [ir.elementwise("stop_gradient", _numbers(x.node)) for x in operands.values()]
        for output in node.outputs:
            if self._can_watch((tensor := self.tensors[output]).node):
                check = functools.partial(self._check_result, node, list(operands))
                self.tensors[output] = tensor.holding(Watch(check, None)(tensor.node, *shown))

    def write(self, buffer: Buffer, value: Node) -> None:
        """Have the run end by overwriting a buffer. A learner's value is watched here."""
        if not self._depth and self._can_watch(value):
            holder = self._holders.get(buffer)
            subject = "its running averages" if holder is None else subject_of(holder)
            value = Watch(functools.partial(self._check_update, subject), None)(value)
        super().write(buffer, value)

    def _can_watch(self, node: Node) -> bool:
        """Not what other ops have to recognise: sparse rows, parts, and arithmetic on shapes."""
        for x in ir.postorder([node], lambda x: () if x in self._fixed else x.inputs):
            if x not in self._fixed:
                is_number = isinstance(x.op, (ir.Literal, ir.SizeValue, ir.Iota))
                self._fixed[x] = all(map(self._fixed.get, x.inputs)) if x.inputs else is_number
        is_special = self._fixed[node] or isinstance(node.op, (ir.Sparse, InParts))
        return ir.is_float(node.dtype) and not is_special

    def _check_result(
        self,
        node: GraphNode,
        variables: Sequence[Variable],
        result: np.ndarray,
        *operands: np.ndarray,
    ) -> None:
        if not (found := self._find(result)):
            return
        # An infinity that is only handed on was put there on purpose, as a mask is.
        if found.startswith("NaN") or not any(np.isinf(x).any() for x in operands):
            lines = [f"{_named(node)} produced {found}."]
            lines += [
                f"{subject_of(x)} {_summary(array)}."
                for x, array in zip(variables, operands, strict=True)
            ]
            raise FloatingPointError("\n  ".join(lines))

    def _check_gradient(self, node: GraphNode, operand: Variable, gradient: np.ndarray) -> None:
        if found := self._find(gradient):
            raise FloatingPointError(
                f"the derivative of {_named(node)} produced {found}, in the gradient for "
                f"{subject_of(operand)}."
            )

    def _check_update(self, subject: str, value: np.ndarray) -> None:
        if found := self._find(value):
            raise FloatingPointError(f"the learner's update of {subject} produced {found}.")

    def _find(self, array: np.ndarray) -> str | None:
        kinds = {"NaN": np.isnan} | ({"infinity": np.isinf} if self.stops_at_infinity else {})
        for kind, test in kinds.items():
            if count := np.count_nonzero(test(array)):
                return f"{kind} in {count} of {array.size} elements"
        return None


class NonFiniteLowering(NanLowering):
    """Internal: builds a program that also stops at the first infinity."""

    stops_at_infinity = True


def _computes_itself(node: GraphNode) -> bool:
    """Blocks, loops and derivatives are made of other nodes, which are watched."""
    differentiates = isinstance(node, OperationNode) and node.operation.role is Role.DIFFERENTIATES
    return not (isinstance(node, Block) or node.body_results or differentiates)


def _numbers(node: Node) -> Node:
    return node.inputs[1] if isinstance(node.op, ir.Sparse) else node


def _named(node: GraphNode) -> str:
    return f"{node.label}{f' named {node.name!r}' if node.name else ''} ({node.origin})"


def _summary(array: np.ndarray) -> str:
    if np.isnan(array).any():
        return "already holds NaN"
    return f"runs from {array.min():.6g} to {array.max():.6g}" if array.size else "is empty"
