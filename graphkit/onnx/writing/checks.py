"""Internal: making a run fail where graphkit would raise."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from graphkit import ir
from graphkit.ir import INT64, Node, Op, Size, TensorType
from graphkit.onnx.writing.builder import Builder
from graphkit.onnx.writing.operators import TO_ONNX_OPS, write


class _Alarm(Op):
    """The int64 0 if its operand is false. Otherwise the run fails, or at the least it is 1."""

    problem: str

    def infer(self, is_wrong: Node) -> TensorType:
        return TensorType((), INT64)


@write.register
def _alarm(op: _Alarm, graph: Builder, node: Node) -> str:
    return graph.alarm(node.inputs[0], op.problem)


@TO_ONNX_OPS.on(ir.Elementwise)
def _fail_or_give_nan(node: Node) -> Node | None:
    """A runtime that clamps indices must not give a plausible value either."""
    flags = node.inputs[0]
    while isinstance(flags.op, ir.Reshape):  # as `vmap` leaves it
        (flags,) = flags.inputs
    failures = [x for x in flags.inputs if isinstance(x.op, ir.Fail)]
    if node.op.name != "select" or not failures:
        return None
    is_wrong = ir.reshape(failures[0].inputs[0] > 0, node.inputs[0].shape)
    alarm = _Alarm("a while_loop has reached max_steps")(is_wrong)
    fill = ir.literal(math.nan if ir.is_float(node.dtype) else 0, node.dtype)
    return ir.select(ir.equal(alarm, 0), node.inputs[1], fill)


def is_negative(bounds: Sequence[Size]) -> Node:
    """Whether any is. As floats, they are not taken for arithmetic on shapes when imported."""
    return functools.reduce(ir.minimum, [ir.size_value(x, ir.FLOAT32) for x in bounds]) < 0


def checked(values: Sequence[Node], problems: Mapping[str, Node]) -> list[Node]:
    """`values`, unless one of the scalars in `problems` is true."""
    if not problems:
        return list(values)
    alarms = [_Alarm(problem)(is_wrong) for problem, is_wrong in problems.items()]
    zero = functools.reduce(operator.add, alarms)
    return [ir.Gather(0, 0)(ir.expand_dims(x, 0), zero) for x in values]
