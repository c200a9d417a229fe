"""Replacing chosen nodes throughout a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkit.graph.function import Function, as_function
from graphkit.graph.nodes import (
    Block,
    CloneMethod,
    Cloner,
    Combine,
    GraphNode,
    Variable,
    as_variables,
    leaves_under,
    new_placeholder,
    nodes_under,
    replace_placeholders,
)


def convert(
    root_func: Function, filter: Callable[[Function], Any], converter: Callable[[Function], Any]
) -> Function:
    """The graph with `converter(node)` in place of each node for which `filter(node)` holds.

    Blocks are entered. The converter builds on the node's `inputs`. The result shares the inputs
    and the parameters of `root_func`, which stays as it is.
    """
    root = _converted(root_func.root_node, filter, converter)
    if root is root_func.root_node:
        return root_func
    return as_function(root, root_func._signature)


def _converted(
    root: GraphNode, filter: Callable[..., Any], converter: Callable[..., Any]
) -> GraphNode:
    replacements: dict[GraphNode, Sequence[Variable]] = {}
    for node in nodes_under(root.outputs):
        if filter(node.handle):
            replacements[node] = made = as_variables(converter(node.handle))
            if len(made) != len(node.outputs):
                raise ValueError(
                    f"the converter gave {len(made)} outputs for {node.label}, which has "
                    f"{len(node.outputs)}."
                )
        elif isinstance(node, Block):
            body = _converted(node.body, filter, converter)
            if body is not node.body:
                replacements[node] = Block(body, node.arguments, node.op_name, node.name).outputs
    return _replaced(root, replacements) if replacements else root


def _replaced(root: GraphNode, replacements: dict[GraphNode, Sequence[Variable]]) -> GraphNode:
    """A copy of the graph. The replaced nodes are gaps at first, because they may be on a cycle."""
    everything = [*root.outputs, *[x for made in replacements.values() for x in made]]
    gaps = {output: new_placeholder() for node in replacements for output in node.outputs}
    cloner = Cloner(CloneMethod.share, {x: x for x in leaves_under(everything)} | gaps)
    cloner.all([x for node in replacements for x in node.inputs])
    copy = cloner.root(root)
    filled: dict[Variable, Variable] = {}
    for node, made in replacements.items():
        # A replacement may be built on the very node that it replaces.
        others = {old: new for old, new in cloner.clones.items() if old.producer is not node}
        clones = Cloner(CloneMethod.share, others).all(made)
        filled.update(zip([gaps[output] for output in node.outputs], clones, strict=True))
    for gap in filled:
        while filled[gap] in filled:  # a node was replaced by its own input, which is replaced too
            filled[gap] = filled[filled[gap]]
    replace_placeholders(Combine([*copy.outputs, *filled.values()], ""), filled)
    outputs = [filled.get(output, output) for output in copy.outputs]
    last = outputs[0].producer
    is_whole = last is not None and last.outputs == outputs and not isinstance(root, Combine)
    return last if last is not None and is_whole else Combine(outputs, root.name)
