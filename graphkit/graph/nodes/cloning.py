"""Copying a graph with substitutions, and filling its placeholders in place."""

from collections.abc import Container, Mapping, Sequence

from graphkit import ir
from graphkit.graph.nodes.node import (
    CloneMethod,
    Combine,
    GraphNode,
    inputs_in_scope,
    nodes_under,
    sources_of,
    undelayed_sources,
)
from graphkit.graph.nodes.stored import Constant, Stored, copy_of
from graphkit.graph.nodes.variables import Edge, Variable, new_placeholder


class Cloner:
    """Copies nodes. Each variable is copied once, unless it has a substitute."""

    def __init__(self, method: CloneMethod, substitutions: Mapping[Variable, Variable]) -> None:
        self.method = method
        #: The method that the user chose. A block's body is copied with its leaves substituted.
        self.purpose = method
        self.clones = dict(substitutions)
        self._nodes: dict[GraphNode, GraphNode] = {}

    def all(self, variables: Sequence[Variable]) -> list[Variable]:
        """The clones of `variables`."""

        def uncopied(items: Sequence[Variable]) -> list[GraphNode]:
            self.clones.update({x: x for x in items if x.is_open_argument and x not in self.clones})
            return [x.producer for x in items if x not in self.clones and x.producer is not None]

        self._copy_all(ir.postorder(uncopied(variables), lambda node: uncopied(node.inputs)))
        for variable in variables:
            if variable not in self.clones:
                self.clones[variable] = self._leaf(variable)
        return [self.clones[variable] for variable in variables]

    def node(self, node: GraphNode) -> GraphNode:
        """The clone of a node."""
        self.all(node.inputs)
        self._copy_all([node])
        return self._nodes[node]

    def _copy_all(self, order: list[GraphNode]) -> None:
        """On a cycle, an input that has no clone yet gets a placeholder until it has."""
        gaps: dict[Variable, Variable] = {}
        copies = []
        for node in [node for node in order if node not in self._nodes]:
            for variable in node.inputs:
                if variable not in self.clones and variable.producer is not None:
                    gaps[variable] = self.clones[variable] = new_placeholder()
            copy = self._nodes[node] = node.copy(self.all(node.inputs), self.purpose)
            copy.origin, copy.custom_attributes = node.origin, dict(node.custom_attributes)
            copies.append(copy)
            for output, clone in zip(node.outputs, copy.outputs, strict=True):
                if output in gaps or output not in self.clones:
                    self.clones[output] = clone
        if gaps:
            filled = {gap: self.clones[variable] for variable, gap in gaps.items()}
            for copy in copies:
                copy.replace_inputs([filled.get(variable, variable) for variable in copy.inputs])
            Edge.edits += 1
        for copy in copies:
            copy.refresh()

    def root(self, node: GraphNode) -> GraphNode:
        """The clone of a graph's last node, whose outputs may themselves have substitutes."""
        is_replaced = all(output in self.clones for output in node.outputs)
        return Combine(self.all(node.outputs), "") if is_replaced else self.node(node)

    def _leaf(self, variable: Variable) -> Variable:
        if not isinstance(variable, Stored) or variable.awaits_dtype:
            return copy_of(variable)
        if self.method is CloneMethod.share:
            return variable
        return copy_of(variable, Constant.kind if self.method is CloneMethod.freeze else "")


def clone_graph(
    root: GraphNode, method: CloneMethod, substitutions: Mapping[Variable, Variable]
) -> tuple[GraphNode, Cloner]:
    """The clone of the graph under `root`, and the cloner that knows each variable's clone.

    As in CNTK, a substitute that is built on something that gets copied is cloned too, and joins
    the copy there. So an actor put into its critic goes on sharing the critic's input. But one
    that would then be computed from itself, such as a weight after a gradient step, stays as it is.
    """
    reached = _down_to(substitutions, root.outputs)
    copied = {x for x in reached if method is not CloneMethod.share or not isinstance(x, Stored)}
    copied = {x for x in copied if x not in substitutions and not x.is_open_argument}
    joints = {
        old: [x for x in _down_to(copied, [substitutions[old]]) if x in copied]
        for old in reached
        if old in substitutions
    }
    gaps = {
        old: new_placeholder(old.name)
        for old, found in joints.items()
        if found and not _are_computed_from(old, found)
    }
    cloner = Cloner(method, {**substitutions, **gaps})
    clone = cloner.root(root)
    for old in gaps:
        joined = Cloner(method, {joint: cloner.clones[joint] for joint in joints[old]})
        (cloner.clones[old],) = joined.all([substitutions[old]])
    if gaps:
        replace_placeholders(clone, {gap: cloner.clones[old] for old, gap in gaps.items()})
    return clone, cloner


def _are_computed_from(source: Variable, variables: Sequence[Variable]) -> bool:
    """Through a delay does not count, as that makes a recurrence. A parameter is in none."""
    return source in ir.postorder(
        variables, sources_of if isinstance(source, Stored) else undelayed_sources
    )


def _down_to(ends: Container[Variable], variables: Sequence[Variable]) -> list[Variable]:
    """`variables` and what they are computed from, but nothing behind `ends`."""
    return ir.postorder(variables, lambda x: () if x in ends else inputs_in_scope(x))


def replace_placeholders(root: GraphNode, substitutions: Mapping[Variable, Variable]) -> None:
    """Rewire the graph under `root`. If the result is not a valid graph, nothing changes."""
    nodes = nodes_under(root.outputs) + ([root] if isinstance(root, Combine) else [])
    before = [node.inputs for node in nodes]

    def rewire(all_inputs: list[list[Variable]]) -> None:
        for node, inputs in zip(nodes, all_inputs, strict=True):
            node.replace_inputs(inputs)
        Edge.edits += 1

    rewire([[substitutions.get(variable, variable) for variable in inputs] for inputs in before])
    try:
        _require_delays_on_cycles(root)
        root.refresh()
    except Exception:
        rewire(before)
        raise


def _require_delays_on_cycles(root: GraphNode) -> None:
    earlier: set[Variable] = set()
    for variable in ir.postorder(ir.postorder(root.outputs, sources_of), undelayed_sources):
        if not earlier.issuperset(undelayed_sources(variable)):
            raise ValueError(
                "a variable cannot be replaced by a value that depends on it, unless that goes "
                "through past_value or future_value."
            )
        earlier.add(variable)
