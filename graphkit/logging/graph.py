"""Searching and drawing a graph.

On each way from the root, a search enters the first `depth` blocks; with -1, all of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from graphkit.files import FileName
from graphkit.graph.function import Function
from graphkit.graph.nodes import Combine, GraphNode, Variable, as_variable, find_one, search
from graphkit.logging.drawing import draw

__all__ = [
    "depth_first_search",
    "find_all_with_name",
    "find_by_name",
    "find_by_uid",
    "get_node_outputs",
    "plot",
]


def _node_of(root: Any) -> GraphNode:
    if isinstance(root, Function):
        return root.root_node
    variable = as_variable(root)
    return variable.producer or Combine([variable], "")


def _walk(root: Any, depth: int) -> Iterator[GraphNode | Variable]:
    return search(_node_of(root), depth)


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
    return find_one(_node_of(root), depth, attribute, wanted)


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
