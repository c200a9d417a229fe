"""How each value of a program depends on the samples. An op that is not known here mixes them."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from graphkit import ir
from graphkit.ir import Node, Size
from graphkit.ir.sizes import Polynomial, coefficient, symbols_of


class Own(NamedTuple):
    """Each sample has its own elements, which depend on no other sample.

    One axis grows with the batch. It passes through all samples `rounds` times.
    """

    rounds: Size = 1


class Whole(enum.Enum):
    """A value that is not each sample's own."""

    #: It depends on no sample.
    SHARED = enum.auto()
    #: It is the sum of what it is for each part of the batch.
    SUMMED = enum.auto()
    #: It is computed from such sums and from shared values.
    FROM_SUMS = enum.auto()
    #: Anything else.
    MIXED = enum.auto()


Dependence: TypeAlias = Own | Whole
SHARED, SUMMED, FROM_SUMS, MIXED = Whole

_ALONG_AN_AXIS = (ir.Slice, ir.Pad, ir.Windows, ir.Concatenate)
_ELEMENTWISE = (ir.Elementwise, ir.Cast, ir.ToIndex)


class SampleFlow:
    """The dependences in a program, or in a loop's body whose `inputs` have known ones.

    `batch` is the symbol that counts the samples.
    """

    def __init__(self, batch: str, inputs: Mapping[Node, Dependence] | None = None) -> None:
        self._batch, self._known = batch, dict(inputs or {})
        self._bodies: dict[Node, SampleFlow] = {}

    def of(self, root: Node) -> Dependence:
        """That of any node."""
        for node in ir.postorder([root], lambda x: () if x in self._known else x.inputs):
            if node not in self._known:
                found = self._derived(node, [self._known[x] for x in node.inputs])
                fits = isinstance(found, Own) == bool(_batch_axes(node, self._batch))
                self._known[node] = found if fits and _is_regular(node, self._batch) else MIXED
        return self._known[root]

    def _derived(self, node: Node, operands: list[Dependence]) -> Dependence:
        op = node.op
        if isinstance(op, ir.Scan):
            return self._loop(node, operands)
        if isinstance(op, (ir.Stacked, ir.Final)) and node.inputs[0] in self._bodies:
            (scan,) = node.inputs
            states = scan.op.body_inputs(scan.inputs)
            inner = states[op.state] if isinstance(op, ir.Final) else op.value
            return self._bodies[scan].of(inner) if operands == [SHARED] else MIXED
        if all(x is SHARED for x in operands) and not _batch_axes(node, self._batch):
            return SHARED
        if isinstance(op, ir.Composite):
            return self.of(op.expand(*node.inputs))
        if isinstance(op, ir.TensorProduct):
            left, right = node.inputs
            return self.of(ir.matmul(ir.reshape(left, (*node.shape[:2], right.shape[1])), right))
        if all(x is SHARED for x in operands):
            return Own() if isinstance(op, (ir.Input, ir.Broadcast)) else MIXED
        if own := {x for x in operands if isinstance(x, Own)}:
            is_alike = len(own) == 1 and set(operands) <= {*own, SHARED}
            return _from_own(node, own.pop(), self._batch) if is_alike else MIXED
        if MIXED in operands:
            return MIXED
        return SUMMED if _is_linear(node, operands) else FROM_SUMS

    def _loop(self, scan: Node, operands: list[Dependence]) -> Dependence:
        """If it has samples, its body decides for each result, and its own token is shared."""
        if not any(isinstance(x, Own) or x is MIXED for x in operands) and set(operands) - {SHARED}:
            return FROM_SUMS
        inputs = scan.op.body_inputs(scan.inputs)
        known = dict(zip(inputs, operands, strict=True))
        while True:  # a state only ever goes from zero to a sum, and from anything to mixed
            body, before = SampleFlow(self._batch, known), dict(known)
            for state, first, update in zip(inputs, scan.inputs, scan.op.updates, strict=False):
                found = body.of(update)
                if known[state] is SHARED and _is_zero(first) and found in (SUMMED, FROM_SUMS):
                    known[state] = SUMMED
            if known == before:
                pairs = zip(inputs, scan.op.updates, strict=False)
                known |= {state: MIXED for state, x in pairs if body.of(x) != known[state]}
            if known == before:
                self._bodies[scan] = body
                return known[inputs[0]] if scan.op.can_stop else SHARED


def _batch_axes(node: Node, batch: str) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if batch in symbols_of(size)]


def named_sizes(op: ir.Op) -> list[Size]:
    """The symbolic sizes among an op's attributes, such as where a slice starts."""
    return [x for field in op._fields if isinstance(x := getattr(op, field), Polynomial)]


def _is_regular(node: Node, batch: str) -> bool:
    """Whether the batch's size shows in at most one axis, as a factor, and in nothing else."""
    if batch in symbols_of(*named_sizes(node.op)) or len(axes := _batch_axes(node, batch)) > 1:
        return False
    if not axes:
        return True
    each = coefficient(size := node.shape[axes[0]], batch)
    return batch not in symbols_of(each) and each * ir.symbol(batch) == size


def _from_own(node: Node, own: Own, batch: str) -> Dependence:
    """For an op whose operands are shared, or else like `own`."""
    op, first, kept = node.op, node.inputs[0], _batch_axes(node, batch)
    axis = next(iter(_batch_axes(first, batch)), None)
    if isinstance(op, (*_ELEMENTWISE, ir.Broadcast, ir.Transpose, ir.Distinct)):
        return own
    if isinstance(op, (*_ALONG_AN_AXIS, ir.Gather)):
        return MIXED if op.axis == axis else own
    if isinstance(op, ir.TopIndices):
        return MIXED if axis == first.rank - 1 else own
    if isinstance(op, ir.AssumeShape) and axis is not None:
        return own if node.shape[axis] == first.shape[axis] else MIXED
    if isinstance(op, ir.Reshape) and axis is not None and kept:
        return _reshaped(ir.product(first.shape[:axis]) * own.rounds, node.shape, kept[0], batch)
    if isinstance(op, ir.Reduce):
        return own if kept else SUMMED if op.combine == "add" else MIXED
    if isinstance(op, ir.MatMul):
        return own if kept else SUMMED
    if isinstance(op, ir.ScatterAdd) and all(_batch_axes(x, batch) for x in node.inputs[1::2]):
        return MIXED if op.gather.axis in kept else own if kept else SUMMED
    return MIXED


def _reshaped(passes: Size, shape: ir.Shape, axis: int, batch: str) -> Dependence:
    """All elements, in their order, pass through the samples that many times."""
    before, each = ir.product(shape[:axis]), coefficient(shape[axis], batch)
    if 0 in (passes, before):
        return MIXED
    rounds = each if before * each == passes else passes // before
    return Own(rounds) if before * rounds == passes and each // rounds * rounds == each else MIXED


def _is_linear(node: Node, operands: Sequence[Dependence]) -> bool:
    """Whether the op on sums is the sum of the op on their terms."""
    op, pairs = node.op, zip(node.inputs, operands, strict=True)
    sums = [dependence is SUMMED or _is_zero(x) for x, dependence in pairs]
    name = op.name if isinstance(op, ir.Elementwise) else None
    if isinstance(op, (ir.View, ir.Concatenate)) or name in ("add", "subtract", "negative"):
        return all(sums)
    if isinstance(op, ir.MatMul) or name == "multiply":
        return set(operands) == {SUMMED, SHARED}
    if isinstance(op, ir.Gather):
        return operands == [SUMMED, SHARED]
    if isinstance(op, ir.ScatterAdd):
        return set(operands[::2]) == {SHARED} and all(sums[1::2])
    if name == "select":
        return operands[0] is SHARED and all(sums[1:])
    return isinstance(op, ir.Reduce) and op.combine == "add" and all(sums)


def _is_zero(node: Node) -> bool:
    while isinstance(node.op, ir.View):
        (node,) = node.inputs
    return ir.is_literal(node, 0)
