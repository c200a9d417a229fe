"""The one driver that applies rewrite rules to a graph, and plain substitution."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkit.ir.node import Composite, Node, Op, postorder
from graphkit.ir.sizes import Polynomial, Size, evaluate

#: States one fact: an equal node that is in some way simpler, or None where it does not apply.
Rule = Callable[[Node], Node | None]


class Rules:
    """A list of rules, looked up by the class of a node's op."""

    def __init__(self) -> None:
        self._rules: list[tuple[tuple[type[Op], ...], Rule]] = []
        self._by_class: dict[type[Op], list[Rule]] = {}

    def on(self, *classes: type[Op]) -> Callable[[Rule], Rule]:
        """A decorator that adds a rule for ops of these classes. Earlier rules are tried first."""

        def add(rule: Rule) -> Rule:
            self._rules.append((classes, rule))
            return rule

        return add

    def followed_by(self, later: Rules) -> Rules:
        """Add the rules of another list."""
        self._rules += later._rules
        return self

    def apply(self, roots: Sequence[Node]) -> list[Node]:
        """Rewrite from the inputs upwards until no rule applies anywhere."""
        final: dict[Node, Node] = {}
        replaced: dict[Node, Node] = {}
        pending = list(roots)
        while pending:
            node = pending[-1]
            if node in final:
                pending.pop()
            elif node in replaced:
                final[node] = final[replaced.pop(node)]
            elif waiting := [operand for operand in node.inputs if operand not in final]:
                pending += waiting
            else:
                inputs = tuple([final[operand] for operand in node.inputs])
                better = self._first_match(node) if inputs == node.inputs else node.op(*inputs)
                if better is None:
                    final[node] = node
                else:
                    assert better.type == node.type, f"a rewrite turned {node} into {better}"
                    replaced[node] = better
                    pending.append(better)
        return [final[root] for root in roots]

    def _first_match(self, node: Node) -> Node | None:
        kind = type(node.op)
        if kind not in self._by_class:
            self._by_class[kind] = [rule for on, rule in self._rules if issubclass(kind, on)]
        for rule in self._by_class[kind]:
            better = rule(node)
            if better is not None and better is not node:
                return better
        return None


def expand_composite(node: Node) -> Node:
    """The rule that replaces a composite by its definition."""
    return node.op.expand(*node.inputs)


#: Leaves only primitives.
EXPAND_COMPOSITES = Rules()
EXPAND_COMPOSITES.on(Composite)(expand_composite)


def substituted(
    roots: Sequence[Node],
    replacements: Mapping[Node, Node],
    change: Callable[[Op], Op] = lambda op: op,
) -> list[Node]:
    """`roots`, computed from other nodes, and perhaps by changed ops."""
    new = dict(replacements)
    for node in postorder(roots, lambda x: () if x in replacements else x.inputs):
        if node not in new:
            new[node] = change(node.op)(*[new[x] for x in node.inputs])
    return [new[root] for root in roots]


def with_sizes(
    roots: Sequence[Node], replacements: Mapping[Node, Node], sizes: Mapping[str, Size]
) -> list[Node]:
    """The same, with values for some symbols, in the bodies of loops too."""
    in_bodies: dict[Node, Node] = {}

    def changed(item: Any) -> Any:
        if isinstance(item, Node):
            for node in postorder([item], lambda x: () if x in in_bodies else x.inputs):
                if node not in in_bodies:
                    in_bodies[node] = changed(node.op)(*[in_bodies[x] for x in node.inputs])
            return in_bodies[item]
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(changed, item))
        if isinstance(item, Op):
            return item.map_attributes(changed)
        return evaluate(item, sizes) if isinstance(item, Polynomial) else item

    return substituted(roots, replacements, changed)
