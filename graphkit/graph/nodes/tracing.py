"""Graphs from Python functions, and the arguments of a call."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

from graphkit import ir
from graphkit.graph.nodes.blocks import Block
from graphkit.graph.nodes.cloning import Cloner
from graphkit.graph.nodes.node import CloneMethod, Combine, GraphNode, inputs_in_scope, leaves_under
from graphkit.graph.nodes.operands import as_operands, flatten_outputs
from graphkit.graph.nodes.signatures import required_parameters
from graphkit.graph.nodes.stored import Stored
from graphkit.graph.nodes.variables import UNKNOWN_SHAPE, Variable, new_placeholder


def declared_input(type: Any, name: str) -> Variable:
    """An input from a shape, or from anything with a variable's `shape`, `dtype` and axes."""
    if not hasattr(type, "shape"):
        return Variable(type, name=name)
    if type.shape == UNKNOWN_SHAPE:
        return new_placeholder(name)
    keys = ("dtype", "needs_gradient", "is_sparse", "dynamic_axes")
    return Variable(
        type.shape, name=name, **{k: getattr(type, k) for k in keys if hasattr(type, k)}
    )


def trace(
    function: Callable[..., Any], block_names: tuple[str, str] | None
) -> tuple[GraphNode, list[Variable]]:
    """The graph that `function` builds, and a variable for each of its required parameters."""
    arguments = [
        declared_input(x.annotation, x.name) if _is_type(x.annotation) else new_placeholder(x.name)
        for x in required_parameters(function)
    ]
    return rooted(function(*arguments), arguments, block_names), arguments


def rooted(
    result: Any, arguments: list[Variable], block_names: tuple[str, str] | None
) -> GraphNode:
    """The graph of `result` as a function of `arguments`, perhaps as a block with these names."""
    root = _root_of(result)
    used = [leaf for leaf in leaves_under(root.outputs) if not isinstance(leaf, Stored)]
    captured = [leaf for leaf in used if leaf not in arguments]
    if block_names is not None:
        reached = ir.postorder(root.outputs, inputs_in_scope)
        captured = [x for x in captured if x in reached] + [
            x for x in reached if x.is_open_argument
        ]
        root = Block(root, [(x, x) for x in (*arguments, *captured)], *block_names)
    elif [leaf for leaf in used if leaf in arguments] != arguments:
        root = _in_order(root, arguments, captured)
    root.refresh()
    return root


def captured_results(root: GraphNode, start: int, bound: Container[Variable]) -> list[Variable]:
    """What a traced function uses of the results from before the serial number `start`.

    Not those computed from `bound`, or from placeholders: filling those would change the function.
    """
    order, users = ir.postorder(root.outputs, inputs_in_scope), defaultdict(list)
    for variable in order:
        for operand in inputs_in_scope(variable):
            users[operand].append(variable)
    varying = {
        *ir.postorder([x for x in order if x in bound or x.is_placeholder], users.__getitem__)
    }
    return [x for x in order if x.serial < start and x.is_output and x not in varying]


def _is_type(annotation: Any) -> bool:
    return isinstance(getattr(annotation, "shape", None), tuple)


def _root_of(result: Any) -> GraphNode:
    if result is None:
        raise TypeError("the function returned None; it must return what it builds.")
    if isinstance(getattr(result, "root_node", None), GraphNode):
        return result.root_node
    results = flatten_outputs(result if isinstance(result, tuple) else [result])
    return Combine(as_operands(results), "")


def _in_order(root: GraphNode, arguments: list[Variable], captured: list[Variable]) -> GraphNode:
    """Pass the arguments through one block, so that every walk of the graph meets them in order."""
    together = Block(Combine(arguments, ""), [(x, x) for x in arguments], "Tuple", "")
    together.refresh()
    substitutions = dict(zip(arguments, together.outputs, strict=True)) | {x: x for x in captured}
    return Cloner(CloneMethod.share, substitutions).node(root)


def match_arguments(
    parameters: Sequence[Variable], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[Variable, Any]:
    """Pair the arguments of a call with the variables that they are for."""
    names = [parameter.name or parameter.uid for parameter in parameters]
    if len(args) + len(kwargs) != len(parameters):
        raise TypeError(
            f"the function takes {len(parameters)} arguments, {names}, but got "
            f"{len(args) + len(kwargs)}."
        )
    matched = dict(zip(parameters, args, strict=False))
    for name, value in kwargs.items():
        if names.count(name) != 1 or parameters[names.index(name)] in matched:
            raise TypeError(f"{name!r} does not name one remaining argument among {names}.")
        matched[parameters[names.index(name)]] = value
    return matched
