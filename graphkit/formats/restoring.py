"""Copying a file's values into a graph that is built like the saved one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit.axis import Axis
from graphkit.formats.archive import Unusable
from graphkit.formats.describing import Entry, Item, Listing
from graphkit.formats.user_states import changed_attributes
from graphkit.graph.lower import OperationNode, new_random_stream
from graphkit.graph.nodes import GraphNode, Stored, Variable, fits

#: What makes two entries the same part of a graph, besides their shapes and attributes.
_STRUCTURE = ("kind", "key", "op_name", "inputs", "body", "arguments", "graph")
#: The attributes that `set_attribute` can change.
_ADJUSTABLE = ("dropout_rate", "seed")


class _AsSaved(Listing):
    """A graph without the constants that an earlier release kept inside its imported nodes."""

    def __init__(self, listing: Listing, graphs: dict[Any, bytes], held: set[Variable]) -> None:
        self._graphs, self._held = graphs, held
        self.items = [item for item in listing.items if item not in held]
        self.positions = {item: position for position, item in enumerate(self.items)}
        self.root = self.positions[listing.items[listing.root]]

    def references(self, variables: Sequence[Variable]) -> list[list[int]]:
        return super().references([x for x in variables if x not in self._held])

    def entry(self, item: Item) -> Entry:
        return super().entry(item) | ({"graph": self._graphs[item]} if item in self._graphs else {})


def as_saved(listing: Listing, document: dict[str, Any]) -> Listing:
    """The listing in the form that the release which wrote `document` gave to the same graph."""
    graphs = [x["graph"] for x in document["entries"] if x["kind"] == "OnnxNode"]
    if not graphs or len(listing.items) <= len(document["entries"]):
        return listing
    from graphkit.onnx.reading.earlier_files import OnnxNode, operands_held_by

    pairs = zip([x for x in listing.items if isinstance(x, OnnxNode)], graphs, strict=False)
    found = [(node, graph, operands_held_by(graph, node)) for node, graph in pairs]
    changed = {node: graph for node, graph, held in found if held}
    return _AsSaved(listing, changed, {x for *_, held in found for x in held})


def restorer(listing: Listing, document: dict[str, Any]) -> Callable[[], None]:
    """Check that a document fits a graph, and return the action that copies its values in."""
    entries = document["entries"][: document["root"] + 1]
    pairs = list(zip(listing.items[: listing.root + 1], entries, strict=False))
    for item, saved in pairs:
        if difference := _difference(listing.entry(item), saved):
            label = item.label if isinstance(item, GraphNode) else repr(item)
            raise Unusable(f"holds another graph: at {label}, {difference}")
    if listing.root != document["root"]:
        raise Unusable(
            f"holds another graph, with {len(entries)} nodes and leaves in place of "
            f"{listing.root + 1}"
        )
    states = [(item, _state(item, saved)) for item, saved in pairs]
    users = [
        (item.handle, changed_attributes(item, saved))
        for item, saved in pairs
        if isinstance(item, GraphNode) and saved["kind"] == "UserFunction"
    ]

    imported: list[Any] = [pair for pair in pairs if pair[1]["kind"] == "OnnxNode"]
    actions = [node.restorer(saved) for node, saved in imported]

    def restore() -> None:
        for user, attributes in users:
            vars(user).update(attributes)
        for action in actions:
            action()
        for item, state in states:
            if isinstance(item, Stored) and state is not None:
                item.value = state
            elif isinstance(item, OperationNode) and state is not None:
                if item.random_stream is None:
                    item.random_stream = new_random_stream(0)
                item.random_stream.edit()[:] = state  # compiled programs hold this very buffer

    return restore


def _difference(own: Entry, saved: Entry) -> str | None:
    compared = [(key, own.get(key), saved.get(key)) for key in _STRUCTURE]
    compared += [
        (key, _comparable(value), _comparable(saved["attributes"][key]))
        for key, value in own.get("attributes", {}).items()
        if key in saved.get("attributes", ()) and key not in _ADJUSTABLE
    ]
    if own["kind"] in ("Parameter", "Constant") and own["kind"] == saved["kind"]:
        if not fits(saved["shape"], own["shape"]):
            compared.append(("shape", own["shape"], saved["shape"]))
        compared.append(("dtype", own["dtype"].name, saved["dtype"].name))
    for key, here, there in compared:
        if here != there:
            return f"the file has {key}={there!r:.80} in place of {here!r:.80}"
    return None


def _comparable(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_comparable, attribute))
    if isinstance(attribute, Axis) and attribute.is_sequence_axis:
        return "a sequence axis"  # its name may have a serial number in it
    return "nan" if attribute != attribute else attribute


def _state(item: Item, saved: Entry) -> np.ndarray | None:
    if not 0 <= (rate := saved.get("attributes", {}).get("dropout_rate", 0)) < 1:
        raise ValueError(f"it has the dropout rate {rate}")
    if "random_state" in saved:
        return np.array(saved["random_state"], np.int64).reshape(2)
    if not isinstance(item, Stored):
        return None
    if "value" not in saved or saved["value"].shape != saved["shape"]:
        raise Unusable(f"has no value for {item!r}, whose shape was not known when it was saved")
    return np.asarray(saved["value"], item.dtype)
