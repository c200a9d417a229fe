"""Copying a graph with substitutions, filling its placeholders in place, and blocks."""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from graphkit import ir
from graphkit.graph.apply import (
    Apply,
    Combine,
    applies_under,
    leaves_under,
    sources_of,
    undelayed_sources,
)
from graphkit.graph.variables import Constant, Stored, Type, Variable, copy_of, new_placeholder

if TYPE_CHECKING:
    from graphkit.graph.lowering import Lowering


class CloneMethod(enum.Enum):
    """What a clone does with parameters and constants."""

    #: It uses the same ones, so training either graph changes both.
    share = "share"
    #: It gets copies.
    clone = "clone"
    #: It gets copies, and the parameters become constants.
    freeze = "freeze"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"a clone's method is 'share', 'clone' or 'freeze', not {value!r}.")


class Cloner:
    """Copies nodes. Each variable is copied once, unless it has a substitute."""

    def __init__(self, method: CloneMethod, substitutions: Mapping[Variable, Variable]) -> None:
        self.method = method
        #: The method that the user chose. A block's body is copied with its leaves substituted.
        self.purpose = method
        self.clones = dict(substitutions)
        self._nodes: dict[Apply, Apply] = {}

    def all(self, variables: Sequence[Variable]) -> list[Variable]:
        """The clones of `variables`."""

        def uncopied(items: Sequence[Variable]) -> list[Apply]:
            return [x._owner for x in items if x not in self.clones and x._owner is not None]

        self._copy_all(ir.postorder(uncopied(variables), lambda node: uncopied(node.inputs)))
        for variable in variables:
            if variable not in self.clones:
                self.clones[variable] = self._leaf(variable)
        return [self.clones[variable] for variable in variables]

    def node(self, node: Apply) -> Apply:
        """The clone of a node."""
        self.all(node.inputs)
        self._copy_all([node])
        return self._nodes[node]

    def _copy_all(self, order: list[Apply]) -> None:
        """On a cycle, an input that has no clone yet gets a placeholder until it has."""
        gaps: dict[Variable, Variable] = {}
        copies = []
        for node in [node for node in order if node not in self._nodes]:
            for variable in node.inputs:
                if variable not in self.clones and variable._owner is not None:
                    gaps[variable] = self.clones[variable] = new_placeholder()
            copy = self._nodes[node] = node.copy(self)
            copy.origin, copy.custom_attributes = node.origin, dict(node.custom_attributes)
            copies.append(copy)
            for output, clone in zip(node.outputs, copy.outputs, strict=True):
                if output in gaps or output not in self.clones:
                    self.clones[output] = clone
        if gaps:
            filled = {gap: self.clones[variable] for variable, gap in gaps.items()}
            for copy in copies:
                copy.replace_inputs([filled.get(variable, variable) for variable in copy.inputs])
            Variable._edits += 1
        for copy in copies:
            copy.refresh()

    def root(self, node: Apply) -> Apply:
        """The clone of a graph's last node, whose outputs may themselves have substitutes."""
        is_replaced = all(output in self.clones for output in node.outputs)
        return Combine(self.all(node.outputs), "") if is_replaced else self.node(node)

    def _leaf(self, variable: Variable) -> Variable:
        if not isinstance(variable, Stored) or variable._awaits_dtype:
            return copy_of(variable)
        if self.method is CloneMethod.share:
            return variable
        return copy_of(variable, Constant._kind if self.method is CloneMethod.freeze else "")


def clone_graph(
    root: Apply, method: CloneMethod, substitutions: Mapping[Variable, Variable]
) -> tuple[Apply, Cloner]:
    """The clone of the graph under `root`, and the cloner that knows each variable's clone.

    As in CNTK, a substitute that is built on something that gets copied is cloned too, and joins
    the copy there. So an actor put into its critic goes on sharing the critic's input.
    """
    reached = _down_to(substitutions, root.outputs)
    copied = {x for x in reached if method is not CloneMethod.share or not isinstance(x, Stored)}
    copied -= substitutions.keys()
    joints = {
        old: [x for x in _down_to(copied, [substitutions[old]]) if x in copied]
        for old in reached
        if old in substitutions
    }
    gaps = {old: new_placeholder(old.name) for old in joints if joints[old]}
    cloner = Cloner(method, {**substitutions, **gaps})
    clone = cloner.root(root)
    for old in gaps:
        joined = Cloner(method, {joint: cloner.clones[joint] for joint in joints[old]})
        (cloner.clones[old],) = joined.all([substitutions[old]])
    if gaps:
        replace_placeholders(clone, {gap: cloner.clones[old] for old, gap in gaps.items()})
    return clone, cloner


def _down_to(ends: Container[Variable], variables: Sequence[Variable]) -> list[Variable]:
    """`variables` and what they are computed from, but nothing behind `ends`."""
    return ir.postorder(variables, lambda x: () if x in ends or not x._owner else x._owner.inputs)


class Block(Apply):
    """A graph that looks like one node. Its body is its own, with placeholders bound to its inputs.

    The inputs are the body's parameters and constants, then the arguments.
    """

    def __init__(
        self,
        body: Apply,
        arguments: Sequence[tuple[Variable, Variable]],
        op_name: str,
        name: str,
        outer: Cloner | None = None,
    ) -> None:
        self.op_name = op_name
        self.placeholders = [new_placeholder(inner.name) for inner, _ in arguments]
        substitutions = {}
        for placeholder, (inner, actual) in zip(self.placeholders, arguments, strict=True):
            placeholder._binding, substitutions[inner] = actual, placeholder
        # In a copy, any variable may stand in for a parameter. It then becomes an argument.
        held = [
            x
            for x in leaves_under(body.outputs)
            if isinstance(x, Stored) and x not in substitutions
        ]
        for variable, clone in zip(held, outer.all(held) if outer else held, strict=True):
            if not isinstance(clone, Stored):
                self.placeholders.append(new_placeholder(variable.name))
                self.placeholders[-1]._binding, clone = clone, self.placeholders[-1]
            substitutions[variable] = clone
        cloner = Cloner(CloneMethod.share, substitutions)
        cloner.purpose = outer.purpose if outer else CloneMethod.share
        self.body = cloner.node(body)
        own = [
            x for x in leaves_under(self.body.outputs, for_arguments=False) if isinstance(x, Stored)
        ]
        super().__init__([*own, *[x._binding for x in self.placeholders]], name, len(body.outputs))  # type: ignore[list-item]

    @property
    def arguments(self) -> list[tuple[Variable, Variable]]:
        """Each placeholder of the body, with the variable outside that it stands for."""
        actual = self.inputs[len(self.inputs) - len(self.placeholders) :]
        return list(zip(self.placeholders, actual, strict=True))

    def sources(self, output: Variable) -> Sequence[Variable]:
        return [self.body.outputs[self.outputs.index(output)]]

    def replace_inputs(self, inputs: Sequence[Variable]) -> None:
        super().replace_inputs(inputs)
        for placeholder, actual in self.arguments:
            placeholder._binding = actual

    def forget_types(self) -> None:
        super().forget_types()
        for node in applies_under(self.body.outputs):
            node.forget_types()

    def output_types(self) -> Sequence[Type]:
        return [output._resolved()._type for output in self.body.outputs]

    def lower(self, lowering: Lowering, output: Variable) -> None:
        lowering.tensors[output] = lowering.tensors[self.sources(output)[0]]

    def copy(self, cloner: Cloner) -> Apply:
        actual = cloner.all([variable for _, variable in self.arguments])
        arguments = list(zip(self.placeholders, actual, strict=True))
        block = Block(self.body, arguments, self.op_name, self.name, cloner)
        for output, copy in zip(self.outputs, block.outputs, strict=True):
            copy._name = output.name
        return block


def replace_placeholders(root: Apply, substitutions: Mapping[Variable, Variable]) -> None:
    """Rewire the graph under `root`. If the result is not a valid graph, nothing changes."""
    nodes = applies_under(root.outputs) + ([root] if isinstance(root, Combine) else [])
    before = [node.inputs for node in nodes]

    def rewire(all_inputs: list[list[Variable]]) -> None:
        for node, inputs in zip(nodes, all_inputs, strict=True):
            node.replace_inputs(inputs)
        Variable._edits += 1

    rewire([[substitutions.get(variable, variable) for variable in inputs] for inputs in before])
    try:
        _require_delays_on_cycles(root)
        root.refresh()
    except Exception:
        rewire(before)
        raise


def _require_delays_on_cycles(root: Apply) -> None:
    earlier: set[Variable] = set()
    for variable in ir.postorder(ir.postorder(root.outputs, sources_of), undelayed_sources):
        if not earlier.issuperset(undelayed_sources(variable)):
            raise ValueError(
                "a variable cannot be replaced by a value that depends on it, unless that goes "
                "through past_value or future_value."
            )
        earlier.add(variable)
