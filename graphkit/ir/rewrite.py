"""The one driver that applies rewrite rules to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphkit.ir.node import Composite, Node, Op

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
