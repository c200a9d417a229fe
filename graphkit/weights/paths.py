"""The path of each weight. It follows from names and connections alone, never from uids."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphkit.graph.function import Function
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import Block, GraphNode, Stored, Variable, nodes_under, walk

#: The operands that an op overwrites. They are state, whether they have a name or not.
_OVERWRITTEN = {"BatchNormalization": slice(3, 6), "Assign": slice(1)}
#: safetensors keeps this key for itself.
_RESERVED = "__metadata__"


class _Part(NamedTuple):
    """A weight, or a block with weights in it."""

    name: str
    kind: str
    #: By the rest of their paths, which for a weight itself is empty.
    weights: list[tuple[str, Any]]


def named_weights(model: Function) -> dict[str, Any]:
    """Each parameter, running statistic and named constant by its path, from the inputs onwards.

    A path joins the names of the blocks around a weight, and its own, with dots. What has no name
    goes by its kind and a number. A shared weight is listed once, in the first block that holds it.

    >>> layers = [C.layers.Dense(4), C.layers.Dense(2, name="scores")]
    >>> weights = C.named_weights(C.layers.Sequential(layers)(C.input_variable(3)))
    >>> list(weights), weights["scores.W"].shape
    (['Dense_0.W', 'Dense_0.b', 'scores.W', 'scores.b'], (4, 2))
    """
    if not isinstance(model, Function):
        raise TypeError(
            f"expected a model, not {type(model).__name__}. For several, use C.combine."
        )
    state = {
        operand.resolved()
        for node in walk(model.root_node, -1)
        if isinstance(node, OperationNode) and node.op_name in _OVERWRITTEN
        for operand in node.inputs[_OVERWRITTEN[node.op_name]]
    }
    found = _weights_under(model.outputs, state, set())
    # Names with dots in them can make the paths of different blocks meet.
    paths = _distinct([(_RESERVED, ""), *[(path, "") for path, _ in found]])[1:]
    return {path: weight for path, (_, weight) in zip(paths, found, strict=True)}


def _weights_under(
    outputs: Sequence[Variable], state: set[Variable], seen: set[Any]
) -> list[tuple[str, Any]]:
    """Those that have not been `seen`, with their paths from this level down."""
    nodes = nodes_under(outputs)
    # Blocks go first, so that a table which is also used outside its layer is named after that.
    inside = {x: _weights_under(x.body.outputs, state, seen) for x in nodes if isinstance(x, Block)}

    def loose(variables: Sequence[Variable]) -> Iterator[_Part]:
        for x in variables:
            if isinstance(x, Stored) and (x.is_parameter or x.name or x in state) and x not in seen:
                seen.add(x)
                yield _Part(x.name, x.kind, [("", x)])

    parts: list[_Part] = []
    for node in nodes:
        parts += loose(node.inputs)
        if isinstance(node, Block) and inside[node]:
            parts.append(_Part(node.name, node.op_name, inside[node]))
        for statistic in _held_statistics(node):
            if statistic.buffer not in seen:
                seen.add(statistic.buffer)
                parts.append(_Part(statistic.name, "Constant", [("", statistic)]))
    parts += loose(outputs)
    labels = _distinct([(part.name, part.kind) for part in parts])
    return [
        (f"{label}.{rest}" if rest else label, weight)
        for label, part in zip(labels, parts, strict=True)
        for rest, weight in part.weights
    ]


def _held_statistics(node: GraphNode) -> Sequence[Any]:
    if not hasattr(node, "opset"):  # so onnx is imported only for a model that came from it
        return []
    from graphkit.onnx.reading.statistics import held_statistics

    return held_statistics(node)


def _distinct(names_and_kinds: Sequence[tuple[str, str]]) -> list[str]:
    """The first with a name keeps it. Repeats count from 1, and kinds without a name from 0."""
    taken, kept, labels = {name for name, _ in names_and_kinds}, {""}, []
    counters: dict[tuple[str, bool], Iterator[int]] = defaultdict(itertools.count)
    for name, kind in names_and_kinds:
        label = name
        if name in kept:
            numbers = counters[name or kind, bool(name)]
            while label in taken:
                label = f"{name or kind}_{next(numbers) + bool(name)}"
        kept.add(name)
        taken.add(label)
        labels.append(label)
    return labels
