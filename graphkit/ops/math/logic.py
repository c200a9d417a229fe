"""Comparisons and logic. Of floats they give 1 and 0 in the same dtype, and otherwise bools."""

from typing import Any

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.lower import NodeAsItIs
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node

__all__ = [
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "element_and",
    "element_not",
    "element_or",
    "element_select",
    "element_xor",
    "equal",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "not_equal",
]


@operation("Less/less", takes=Takes.COMPARABLES)
def less(left: Node, right: Node) -> Node:
    """left < right."""
    return left < right


@operation("LessEqual/less_equal", takes=Takes.COMPARABLES)
def less_equal(left: Node, right: Node) -> Node:
    """left <= right."""
    return left <= right


@operation("Greater/greater", takes=Takes.COMPARABLES)
def greater(left: Node, right: Node) -> Node:
    """left > right."""
    return left > right


@operation("GreaterEqual/greater_equal", takes=Takes.COMPARABLES)
def greater_equal(left: Node, right: Node) -> Node:
    """left >= right."""
    return left >= right


@operation("Equal/equal", takes=Takes.COMPARABLES)
def equal(left: Node, right: Node) -> Node:
    """Whether the elements are equal. Between two variables, `==` asks whether they are one."""
    return ir.equal(left, right)


@operation("NotEqual/not_equal", takes=Takes.COMPARABLES)
def not_equal(left: Node, right: Node) -> Node:
    """Whether the elements differ."""
    return ir.not_equal(left, right)


@operation("And/element_and", takes=Takes.COMPARABLES)
def element_and(x: Node, y: Node) -> Node:
    """Whether both are positive."""
    return (x > 0) & (y > 0)


@operation("Or/element_or", takes=Takes.COMPARABLES)
def element_or(x: Node, y: Node) -> Node:
    """Whether either is positive."""
    return (x > 0) | (y > 0)


@operation("Xor/element_xor", takes=Takes.COMPARABLES)
def element_xor(x: Node, y: Node) -> Node:
    """Whether exactly one is positive."""
    return ir.elementwise("xor", x > 0, y > 0)


@operation("Not/element_not", takes=Takes.COMPARABLES)
def element_not(x: Node) -> Node:
    """Whether `x` is not positive."""
    return ~(x > 0)


def _bitwise(name: str, *operands: Node) -> Node:
    return ir.elementwise(name, *[x > 0 if ir.is_float(x.dtype) else x for x in operands])


@operation("BitwiseAnd/bitwise_and", takes=Takes.BITS)
def bitwise_and(x: Node, y: Node) -> Node:
    """`x & y`, bit by bit for integers. For floats it is `element_and`.

    >>> ids = C.input_variable(2, dtype=np.int64)
    >>> (ids & 6).eval([[3, 12]]), ((ids > 2) & (ids < 9)).eval([[3, 12]])
    (array([[2, 4]]), array([[ True, False]]))
    """
    return _bitwise("and", x, y)


@operation("BitwiseOr/bitwise_or", takes=Takes.BITS)
def bitwise_or(x: Node, y: Node) -> Node:
    """`x | y`, bit by bit for integers. For floats it is `element_or`."""
    return _bitwise("or", x, y)


@operation("BitwiseXor/bitwise_xor", takes=Takes.BITS)
def bitwise_xor(x: Node, y: Node) -> Node:
    """`x ^ y`, bit by bit for integers. For floats it is `element_xor`."""
    return _bitwise("xor", x, y)


@operation("BitwiseNot/bitwise_not", takes=Takes.BITS)
def bitwise_not(x: Node) -> Node:
    """`~x`, bit by bit for integers. For floats it is `element_not`."""
    return _bitwise("not", x)


def equality_operator(x: Any, numbers: Any, is_equal: bool = True) -> Function:
    """Internal: `x == numbers`, or else `x != numbers`."""
    compare = equal if is_equal else not_equal
    result = compare(x, int(numbers) if isinstance(numbers, bool) else numbers)
    result.root_node.as_python_sees_it = not is_equal
    return result


@operation("Select/element_select", takes=Takes.ANYTHING)
def element_select(flag: NodeAsItIs, value_if_true: Node, value_if_false: Node) -> Node:
    """`value_if_true` where `flag` is not 0, and otherwise `value_if_false`.

    >>> x = C.constant([-1, 2, -3])
    >>> C.element_select(x > 0, x, 0).eval()
    array([0., 2., 0.], dtype=float32)
    """
    return ir.select(ir.not_equal(flag, 0), value_if_true, value_if_false)
