"""Switches for the whole process, and graphs as text."""

from graphkit import initializer
from graphkit.debugging.instruments import switch
from graphkit.debugging.stepping import debug_model
from graphkit.graph.function import Function
from graphkit.graph.nodes import GraphNode, Variable, VariableType, walk

__all__ = [
    "debug_model",
    "dump_function",
    "dump_signature",
    "force_deterministic",
    "set_checked_mode",
    "set_computation_network_trace_level",
    "set_node_timing",
]


def set_checked_mode(enable: bool) -> None:
    """While on, a NaN in any result or update raises RuntimeError, and the update is undone."""
    switch(is_checked=bool(enable))


def set_computation_network_trace_level(level: int) -> None:
    """Above 0, each fused program is listed on standard error before it first runs."""
    switch(lists_programs=level > 0)


def set_node_timing(enable: bool) -> None:
    """While on, functions, trainers and evaluators time their kernels for `print_node_timing`."""
    switch(times_nodes=bool(enable))


def force_deterministic(seed: int) -> None:
    """From now on, use `seed` wherever none is given. Kernels are deterministic anyway.

    As in CNTK, that makes parameters of one shape and initializer start out equal.
    """
    initializer.restart_seeds(seed, is_fixed=True)


def dump_signature(root: Function, tag: str | None = None) -> None:
    """Print the types of a function's arguments and results, after `tag`."""
    print(f"{tag}: {root}" if tag else root)


def dump_function(root: Function, tag: str | None = None) -> None:
    """Print the signature, then a line for every node and leaf, inside blocks too."""
    dump_signature(root, tag)
    for item in walk(root.root_node, -1):
        if isinstance(item, GraphNode):
            inputs, outputs = (", ".join(map(_typed, x)) for x in (item.inputs, item.outputs))
            print(f"  {item.op_name:20} {item.name or item.uid:30} ({inputs}) -> ({outputs})")
        else:
            print(f"  {item.kind:20} {item.name or item.uid:30} {VariableType.of(item)}")


def _typed(variable: Variable) -> str:
    actual = variable.resolved()
    return f"{actual.name or actual.uid}: {VariableType.of(actual)}"
