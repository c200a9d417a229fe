"""Blocks, and the search for names in and around them."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from graphkit.graph.nodes.cloning import Cloner
from graphkit.graph.nodes.node import CloneMethod, GraphNode, leaves_under, nodes_under
from graphkit.graph.nodes.stored import Stored
from graphkit.graph.nodes.variables import Type, Variable, new_placeholder


class Block(GraphNode):
    """A graph that looks like one node. Its body is its own, with placeholders bound to its inputs.

    The inputs are the body's parameters and constants, then the arguments.
    """

    only_groups = True

    def __init__(
        self,
        body: GraphNode,
        arguments: Sequence[tuple[Variable, Variable]],
        op_name: str,
        name: str,
        outer: Cloner | None = None,
    ) -> None:
        self.op_name = op_name
        self.placeholders = [new_placeholder(inner.name) for inner, _ in arguments]
        substitutions = {}
        for placeholder, (inner, actual) in zip(self.placeholders, arguments, strict=True):
            placeholder.binding, substitutions[inner] = actual, placeholder
        # In a copy, any variable may stand in for a parameter. It then becomes an argument.
        held = [
            x
            for x in leaves_under(body.outputs)
            if isinstance(x, Stored) and x not in substitutions
        ]
        for variable, clone in zip(held, outer.all(held) if outer else held, strict=True):
            if not isinstance(clone, Stored):
                self.placeholders.append(new_placeholder(variable.name))
                self.placeholders[-1].binding, clone = clone, self.placeholders[-1]
            substitutions[variable] = clone
        cloner = Cloner(CloneMethod.share, substitutions)
        cloner.purpose = outer.purpose if outer else CloneMethod.share
        self.body = cloner.node(body)
        own = [
            x for x in leaves_under(self.body.outputs, for_arguments=False) if isinstance(x, Stored)
        ]
        super().__init__([*own, *[x.binding for x in self.placeholders]], name, len(body.outputs))  # type: ignore[list-item]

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
            placeholder.binding = actual

    def forget_types(self) -> None:
        super().forget_types()
        for node in nodes_under(self.body.outputs):
            node.forget_types()

    def output_types(self) -> Sequence[Type]:
        return [output.resolved().known for output in self.body.outputs]

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        actual = inputs[len(inputs) - len(self.placeholders) :]
        arguments = list(zip(self.placeholders, actual, strict=True))
        outer = Cloner(method, dict(zip(self.inputs, inputs, strict=True)))
        block = Block(self.body, arguments, self.op_name, self.name, outer)
        for output, copy in zip(self.outputs, block.outputs, strict=True):
            copy.given_name = output.name
        return block


def _first_visit(
    item: GraphNode | Variable, seen: set[GraphNode | Variable]
) -> GraphNode | Variable | None:
    """The node or leaf that `item` stands for, unless it has been seen or is a block's argument."""
    if isinstance(item, Variable):
        if item.binding is not None:
            return None
        item = item.producer or item
    if item in seen:
        return None
    seen.add(item)
    return item


def walk(root: GraphNode, depth: int) -> Iterator[GraphNode | Variable]:
    """Nodes and leaves, from the root down. Blocks are entered `depth` deep; with -1, all are."""
    pending: list[tuple[GraphNode | Variable, int]] = [(root, depth)]
    seen: set[GraphNode | Variable] = set()
    while pending:
        reached, remaining = pending.pop()
        if (item := _first_visit(reached, seen)) is None:
            continue
        yield item
        if isinstance(item, GraphNode):
            pending += [(variable, remaining) for variable in reversed(item.inputs)]
        if isinstance(item, Block) and remaining:
            pending.append((item.body, remaining - 1))


def search(root: GraphNode, depth: int) -> Iterator[GraphNode | Variable]:
    """`walk`, in CNTK's order and with its count: a block that is entered uses up one of `depth`.

    That holds for the way on to its arguments too. Those, and its inside, wait for their turn.
    """
    pending: deque[tuple[GraphNode | Variable, int]] = deque([(root, depth)])
    seen: set[GraphNode | Variable] = set()
    while pending:
        reached, remaining = pending.popleft()
        if (item := _first_visit(reached, seen)) is None:
            continue
        yield item
        if isinstance(item, Block) and remaining:
            pending += [(actual, remaining - 1) for _, actual in item.arguments]
            pending.append((item.body, remaining - 1))
        elif isinstance(item, GraphNode):
            pending.extendleft((variable, remaining) for variable in reversed(item.inputs))


def find_one(root: GraphNode, depth: int, attribute: str, wanted: str) -> Any:
    """The function or leaf with this "name" or "uid", or None. Beyond `search`, it tries `walk`."""
    for items in (search(root, depth), walk(root, depth)):
        found = [item for item in items if getattr(item, attribute) == wanted]
        if len(found) > 1:
            raise ValueError(f"{len(found)} things are named {wanted!r}; use find_all_with_name.")
        if found:
            return found[0].handle if isinstance(found[0], GraphNode) else found[0]
    return None
