"""Graphs for `pickle` and `copy.deepcopy`, which recurse along every link that they are shown.

So nodes and variables show none. A function brings the links under it along as a flat `Wiring`.
Whatever is pickled together shares afterwards what it shared before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from graphkit import ir

if TYPE_CHECKING:
    from graphkit.graph.apply import Apply
    from graphkit.graph.variables import Variable

#: A leaf, or a node and the position of an output.
_Reference: TypeAlias = "Variable | tuple[Apply, int]"


class Wiring:
    """The links of the graph under `root`. Unpickling it restores them."""

    def __init__(self, root: Apply) -> None:
        self._root = root

    def __reduce__(self) -> tuple[Any, ...]:
        inputs, bindings = [], []
        items: list[Any] = ir.postorder([self._root], _linked)
        for item in items:
            if hasattr(item, "inputs"):
                inputs.append((item, [*map(_reference, item.inputs)]))
            elif item._binding is not None:
                bindings.append((item, _reference(item._binding)))
        return _connect, (self._root, inputs, bindings)


def _linked(item: Any) -> Sequence[Any]:
    if not hasattr(item, "inputs"):
        return [x for x in (item._owner, item._binding) if x is not None]
    return [*item.inputs, *item.placeholders, item.body] if hasattr(item, "body") else item.inputs


def _reference(variable: Variable) -> _Reference:
    owner = variable._owner
    return variable if owner is None else (owner, owner.outputs.index(variable))


def _variable(reference: _Reference) -> Variable:
    return reference[0].outputs[reference[1]] if isinstance(reference, tuple) else reference


def _connect(
    root: Apply,
    inputs: list[tuple[Apply, list[_Reference]]],
    bindings: list[tuple[Variable, _Reference]],
) -> Apply:
    for node, references in inputs:
        node.inputs[:] = map(_variable, references)
    for placeholder, reference in bindings:
        placeholder._binding = _variable(reference)
    return root


def output_of(node: Apply, position: int) -> Variable:
    """What an output is unpickled by."""
    return node.outputs[position]
