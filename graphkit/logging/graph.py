"""Searching and drawing a graph.

On each way from the root, a search enters the first `depth` blocks; with -1, all of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from graphkit.files import FileName
from graphkit.graph.function import Function
from graphkit.graph.nodes import Combine, GraphNode, Variable, as_variable, search
from graphkit.logging.drawing import draw

__all__ = [
    "depth_first_search",
    "find_all_with_name",
    "find_by_name",
    "find_by_uid",
    "get_node_outputs",
    "plot",
]


def _walk(root: Any, depth: int) -> Iterator[GraphNode | Variable]:
    if isinstance(root, Function):
        return search(root.root_node, depth)
    variable = as_variable(root)
    return search(variable.producer or Combine([variable], ""), depth)


def depth_first_search(root: Any, visitor: Callable[[Any], Any], depth: int = 0) -> list[Any]:
    """The nodes and leaves for which `visitor` is true, from the root down."""
    items = (item.handle if isinstance(item, GraphNode) else item for item in _walk(root, depth))
    return [item for item in items if visitor(item)]


def find_all_with_name(node: Any, node_name: str, depth: int = 0) -> list[Any]:
    """The nodes and leaves called `node_name`."""
    return depth_first_search(node, lambda item: item.name == node_name, depth)


def find_by_name(node: Any, node_name: str, depth: int = 0) -> Any:
    """The one node or leaf called `node_name`, or None."""
    return _find_one(node, "name", node_name, depth)


def find_by_uid(node: Any, node_uid: str, depth: int = 0) -> Any:
    """The node or leaf with this `uid`, or None."""
    return _find_one(node, "uid", node_uid, depth)


def _find_one(root: Any, attribute: str, wanted: str, depth: int) -> Any:
    if not isinstance(wanted, str):
        raise ValueError(f"a {attribute} is a string, not {wanted!r}.")
    found = depth_first_search(root, lambda item: getattr(item, attribute) == wanted, depth)
    if len(found) > 1:
        raise ValueError(f"{len(found)} things have the {attribute} {wanted!r}.")
    return found[0] if found else None


def get_node_outputs(node: Any, depth: int = 0) -> list[Variable]:
    """The outputs of every node, from the root down."""
    return [x for item in _walk(node, depth) if isinstance(item, GraphNode) for x in item.outputs]


def plot(root: Any, filename: FileName | None = None) -> str:
    """A line of text for each output of each node. With a `filename`, it also draws the graph.

    A ".dot" file needs nothing else. For ".svg", ".pdf" and ".png", Graphviz must be installed.
    """
    items = list(_walk(root, 0))
    if filename is not None:
        draw(items, filename)
    lines = [
        f"{node.op_name}({', '.join(x.uid for x in node.inputs)}) -> {output.uid};\n"
        for node in items
        if isinstance(node, GraphNode)
        for output in node.outputs
    ]
    return "\n".join(reversed(lines))
