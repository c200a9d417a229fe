"""Internal: finding a formula in the IR.

A pattern is a name, which stands for any one node, or a tuple of an op and its operands' patterns.
The op is an elementwise function's name or a class.
"""

from collections.abc import Iterator
from typing import Any

from graphkit import ir
from graphkit.compiler.access import squeezed
from graphkit.ir import Node

Found = dict[str, Node]


def bare(node: Node) -> Node:
    """The node under any views that only add or drop axes of length 1."""
    while isinstance(node.op, ir.Reshape) and squeezed(node.shape) == squeezed(
        node.inputs[0].shape
    ):
        (node,) = node.inputs
    return node


def matches(pattern: Any, node: Node, found: Found | None = None) -> Iterator[Found]:
    """Each way in which the names can stand for nodes, given those already `found`."""
    found = found or {}
    if isinstance(pattern, str):
        if bare(found.get(pattern, node)) is bare(node):
            yield {pattern: node} | found
        return
    (op, *operands), node = pattern, bare(node)
    is_same = node.op == ir.Elementwise(op) if isinstance(op, str) else isinstance(node.op, op)
    if is_same and len(operands) == len(node.inputs):
        for inputs in [node.inputs, node.inputs[::-1]][: 1 + (op in ("add", "multiply"))]:
            yield from _all(list(zip(operands, inputs, strict=True)), found)


def _all(pairs: list[tuple[Any, Node]], found: Found) -> Iterator[Found]:
    if not pairs:
        yield found
        return
    for more in matches(*pairs[0], found):
        yield from _all(pairs[1:], more)
