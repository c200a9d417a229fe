"""Graphs for `pickle` and `copy.deepcopy`, which recurse along every link that they are shown.

So nodes and variables show none. A function brings the links under it along as a flat `Wiring`.
Whatever is pickled together shares afterwards what it shared before.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphkit import ir

#: Nodes and variables, which pickle themselves through this module.
_Node: TypeAlias = Any
_Variable: TypeAlias = Any
#: A leaf, or a node and the position of an output.
_Reference: TypeAlias = _Variable | tuple[_Node, int]


class Wiring:
    """The links of the graph under `root`. Unpickling it restores them."""

    def __init__(self, root: _Node) -> None:
        self._root = root

    def __reduce__(self) -> tuple[Any, ...]:
        inputs, bindings = [], []
        items: list[Any] = ir.postorder([self._root], _linked)
        for item in items:
            if hasattr(item, "inputs"):
                inputs.append((item, [*map(_reference, item.inputs)]))
            elif item.binding is not None:
                bindings.append((item, _reference(item.binding)))
        return _connect, (self._root, inputs, bindings)


def _linked(item: Any) -> Sequence[Any]:
    if not hasattr(item, "inputs"):
        return [x for x in (item.producer, item.binding) if x is not None]
    return [*item.inputs, *item.placeholders, item.body] if hasattr(item, "body") else item.inputs


def _reference(variable: _Variable) -> _Reference:
    owner = variable.producer
    return variable if owner is None else (owner, owner.outputs.index(variable))


def _variable(reference: _Reference) -> _Variable:
    return reference[0].outputs[reference[1]] if isinstance(reference, tuple) else reference


def _connect(
    root: _Node,
    inputs: list[tuple[_Node, list[_Reference]]],
    bindings: list[tuple[_Variable, _Reference]],
) -> _Node:
    for node, references in inputs:
        node.inputs[:] = map(_variable, references)
    for placeholder, reference in bindings:
        placeholder.binding = _variable(reference)
    return root


def output_of(node: _Node, position: int) -> _Variable:
    """What an output is unpickled by."""
    return node.outputs[position]
