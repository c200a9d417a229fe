"""Comparisons and logic. Truth values are 1 and 0, in the operands' dtype."""

from __future__ import annotations

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.ir import Node

__all__ = [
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


@operation("Less", gives_truth_values=True)
def less(left: Node, right: Node) -> Node:
    """left < right."""
    return left < right


@operation("LessEqual", gives_truth_values=True)
def less_equal(left: Node, right: Node) -> Node:
    """left <= right."""
    return left <= right


@operation("Greater", gives_truth_values=True)
def greater(left: Node, right: Node) -> Node:
    """left > right."""
    return left > right


@operation("GreaterEqual", gives_truth_values=True)
def greater_equal(left: Node, right: Node) -> Node:
    """left >= right."""
    return left >= right


@operation("Equal", gives_truth_values=True)
def equal(left: Node, right: Node) -> Node:
    """Whether the elements are equal. Python's `==` compares the variables themselves."""
    return ir.equal(left, right)


@operation("NotEqual", gives_truth_values=True)
def not_equal(left: Node, right: Node) -> Node:
    """Whether the elements differ."""
    return ir.not_equal(left, right)


@operation("And", gives_truth_values=True)
def element_and(x: Node, y: Node) -> Node:
    """Whether both are positive."""
    return (x > 0) & (y > 0)


@operation("Or", gives_truth_values=True)
def element_or(x: Node, y: Node) -> Node:
    """Whether either is positive."""
    return (x > 0) | (y > 0)


@operation("Xor", gives_truth_values=True)
def element_xor(x: Node, y: Node) -> Node:
    """Whether exactly one is positive."""
    return ir.elementwise("xor", x > 0, y > 0)


@operation("Not", gives_truth_values=True)
def element_not(x: Node) -> Node:
    """Whether `x` is not positive."""
    return ~(x > 0)


@operation("Select")
def element_select(flag: Node, value_if_true: Node, value_if_false: Node) -> Node:
    """`value_if_true` where `flag` is not 0, and otherwise `value_if_false`.

    >>> x = C.constant([-1, 2, -3])
    >>> C.element_select(x > 0, x, 0).eval()
    array([0., 2., 0.], dtype=float32)
    """
    return ir.select(ir.not_equal(flag, 0), value_if_true, value_if_false)
