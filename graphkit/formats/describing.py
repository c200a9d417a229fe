"""A graph as a flat list of entries: one for each leaf and each node, those in blocks included."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import (
    Block,
    CloneMethod,
    Cloner,
    Combine,
    GraphNode,
    Stored,
    Variable,
    leaves_under,
)
from graphkit.graph.user_function import UserFunction
from graphkit.initializer import Initializer

Item: TypeAlias = GraphNode | Variable
Entry: TypeAlias = dict[str, Any]


class Listing:
    """The items of a graph, each after those it needs, except where a delay closes a cycle.

    Graphs that are built alike are listed alike, whatever their names and uids.
    """

    def __init__(self, function: Function) -> None:
        root, self._signature = function.root_node, function._signature
        if any(leaf.binding is not None for leaf in leaves_under(root.outputs)):
            root = Cloner(CloneMethod.share, {}).node(root)  # a block's inside, cut loose
        root.refresh()
        self.items = ir.postorder([root, *(self._signature or ())], _needs)
        self.positions = {item: position for position, item in enumerate(self.items)}
        self.root = self.positions[root]

    def __contains__(self, variable: Variable) -> bool:
        return _item(variable) in self.positions

    def references(self, variables: Sequence[Variable]) -> list[list[int]]:
        """For each variable, the position of its entry and its place among that one's outputs."""
        return [
            [self.positions[_item(x)], x.producer.outputs.index(x) if x.producer else 0]
            for x in variables
        ]

    def variable(self, reference: Sequence[int]) -> Variable:
        """The reverse of `references`."""
        item = self.items[reference[0]]
        return item.outputs[reference[1]] if isinstance(item, GraphNode) else item

    def document(self) -> dict[str, Any]:
        """All that a model's file holds. Its arrays are those of the graph, not copies."""
        nodes = [item for item in self.items if isinstance(item, GraphNode)]
        axes = " ".join({x.name for node in nodes for y in node.outputs for x in y.dynamic_axes})
        entries = list(map(self.entry, self.items))
        for entry in entries:
            if entry["uid"] in axes and re.search(uid_pattern(entry["uid"]), axes):
                entry["names_an_axis"] = True
        signature = None if self._signature is None else self.references(self._signature)
        return {"entries": entries, "root": self.root, "signature": signature}

    def entry(self, item: Item) -> Entry:
        """The description of a leaf or a node."""
        fields = self._node(item) if isinstance(item, GraphNode) else self._leaf(item)
        return fields | {"uid": item.uid, "serial": item.serial, "name": item.name}

    def _leaf(self, leaf: Variable) -> Entry:
        if leaf.binding is not None:
            return {"kind": "Argument", "inputs": self.references([leaf.binding])}
        shape, dtype, axes = leaf.known
        entry: Entry = {"kind": leaf.kind, "shape": shape and leaf.shape, "dtype": dtype}
        if not isinstance(leaf, Stored):
            flags = {"needs_gradient": leaf.carries_gradient, "is_sparse": leaf.is_declared_sparse}
            return entry | {"dynamic_axes": axes} | flags
        if leaf.awaits_dtype:
            entry["awaits_dtype"] = True
            if leaf.integers is not None:
                entry["integers"] = leaf.integers
        if isinstance(leaf.initial, Initializer):
            return entry | {"initializer": leaf.initial._asdict()}
        return entry | {"value": leaf.initial if leaf.buffer is None else leaf.buffer.read()}

    def _node(self, node: GraphNode) -> Entry:
        entry = self._particulars(node) | {"inputs": self.references(node.inputs)}
        if not isinstance(node, Combine):
            entry["output_names"] = [output.name for output in node.outputs]
        if node.custom_attributes:
            entry["custom_attributes"] = node.custom_attributes
        return entry

    def _particulars(self, node: GraphNode) -> Entry:
        if isinstance(node, Combine):
            return {"kind": "Combine"}
        if isinstance(node, OperationNode):
            return _operation(node)
        if isinstance(node, Block):
            return {
                "kind": "Block",
                "op_name": node.op_name,
                "body": self.positions[node.body],
                "arguments": self.references(node.placeholders),
            }
        if not isinstance(user := node.handle, UserFunction):
            imported: Any = node  # importing its class would import onnx
            return {"kind": "OnnxNode"} | imported.entry()
        return {
            "kind": "UserFunction",
            "op_name": user.op_name,
            "module": type(user).__module__,
            "class": type(user).__qualname__,
            "state": user.serialize(),
        }


def _operation(node: OperationNode) -> Entry:
    entry: Entry = {"kind": "Operation", "key": node.operation.key, "attributes": node.attributes}
    if node.random_stream is not None:
        entry["random_state"] = node.random_stream.read().tolist()
    shape = node.outputs[0].known.shape
    if node.delay and shape is not None and all(isinstance(length, int) for length in shape):
        entry["state_shape"] = shape  # a cycle alone may not determine it
    return entry


def uid_pattern(uid: str) -> str:
    """Finds a uid in the name of an axis, such as the one that `sequence.where` makes."""
    return re.escape(uid) + r"(?!\d)"


def _item(variable: Variable) -> Item:
    return variable.producer or variable


def _needs(item: Item) -> Sequence[Item]:
    if isinstance(item, Variable):
        return [] if item.binding is None else [_item(item.binding)]
    inside: list[Item] = [*item.placeholders, item.body] if isinstance(item, Block) else []
    return [*map(_item, item.inputs), *inside]
