"""Grouping the stored values into loop nests.

Each value gets a stage: the number of times that memory must be complete before it can be computed.
Values of one stage that loop over the same space and have something in common share a nest.
"""

from collections import defaultdict
from typing import NamedTuple

from graphkit import ir
from graphkit.compiler.access import COLLECTING, OPAQUE, inlined, is_aligned, is_cheap, squeezed
from graphkit.compiler.target import Target
from graphkit.ir import Node, Program, Shape
from graphkit.ir.sizes import estimate

_UPDATE_STAGE = 2**62
#: More updates than this, or larger ones, share a nest only where they must.
_MAX_UPDATES, _MAX_UPDATE_SIZE = 32, 2**14
#: Each sum wants a register. Beyond this many results, nests that are alike compile far sooner.
_MAX_SINKS = 12
#: A value that is made from more arrays than this is stored, however little arithmetic it takes.
_MAX_REREAD_ARRAYS = 2


class Sink(NamedTuple):
    """Something that a nest writes: the buffer of `node`, from the elements of `sources`."""

    node: Node
    sources: tuple[Node, ...]
    #: Which operand this is, for a concatenation.
    part: int = 0

    @property
    def space(self) -> Shape:
        """The extents of the loops that write it."""
        return squeezed(self.sources[-1].shape)

    @property
    def is_update(self) -> bool:
        """Whether it overwrites an input of the program."""
        return isinstance(self.node.op, ir.Input)

    @property
    def is_pointwise(self) -> bool:
        """Whether it computes `node` element by element, so that its nest can use the values."""
        return self.sources[0] is self.node and not self.is_update


def fuse(
    program: Program, order: list[Node], stored: set[Node], target: Target
) -> list[list[Sink]]:
    """The sinks of each nest, in an order in which they can run. This may add to `stored`."""
    buckets: dict[tuple[int, Shape], list[Sink]] = defaultdict(list)
    for node, stage in _stages(order, stored).items():
        for sink in _sinks_of(node):
            buckets[stage, sink.space].append(sink)
    for old, new in program.updates:
        buckets[_UPDATE_STAGE, squeezed(old.shape)].append(Sink(old, (new,)))
    nests = [
        nest
        for (_, space), sinks in sorted(buckets.items(), key=lambda item: item[0][0])
        if 0 not in space
        for nest in _group(sinks, stored, 2 * target.max_expression)
    ]
    _share_between_nests(nests, order, stored, target)
    return nests


def _sinks_of(node: Node) -> list[Sink]:
    if isinstance(node.op, ir.Concatenate):
        return [Sink(node, (part,), index) for index, part in enumerate(node.inputs)]
    if isinstance(node.op, OPAQUE):
        return []
    return [Sink(node, node.inputs if isinstance(node.op, COLLECTING) else (node,))]


def _stages(order: list[Node], stored: set[Node]) -> dict[Node, int]:
    """The earliest stage of each stored node."""
    in_step: dict[Node, int] = {}  # from when a loop over the node's own space can have it
    anywhere: dict[Node, int] = {}  # from when any of its elements can be read
    stages = {}
    for node in order:
        stage = latest = 0
        for position, operand in enumerate(node.inputs):
            stage = max(stage, (in_step if is_aligned(node, position) else anywhere)[operand])
            latest = max(latest, anywhere[operand])
        in_step[node], anywhere[node] = stage, latest
        if node in stored and not isinstance(node.op, ir.Input):
            stages[node], anywhere[node] = stage, stage + 1
            if isinstance(node.op, (*COLLECTING, *OPAQUE)):
                in_step[node] = stage + 1
    return stages


def _visited(sink: Sink, stored: set[Node]) -> set[Node]:
    nodes = {sink.node}
    for source in sink.sources:
        is_loaded = source in stored and not sink.is_pointwise
        nodes.update([source] if is_loaded else inlined(source, stored))
    return nodes


def _group(sinks: list[Sink], stored: set[Node], limit: int) -> list[list[Sink]]:
    """Split sinks of one stage and space into nests, keeping their order."""
    visits = [_visited(sink, stored) for sink in sinks]
    leader = list(range(len(sinks)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_visitor: dict[Node, int] = {}
    has_loops = bool(sinks[0].space)
    targets = {sink.node for sink in sinks if sink.is_update}
    is_large = bool(targets) and estimate(ir.product(sinks[0].space)) > _MAX_UPDATE_SIZE
    for index, nodes in enumerate(visits):
        for node in nodes & targets if is_large or len(targets) > _MAX_UPDATES else nodes:
            if node.size != 1 or not has_loops:  # sharing a scalar saves a loop nothing
                leader[find(index)] = find(first_visitor.setdefault(node, index))

    nests: list[list[Sink]] = []
    open_nests: dict[int, tuple[list[Sink], set[Node]]] = {}
    for index, sink in enumerate(sinks):
        nest, nodes = open_nests.get(find(index), ([], set()))
        # Updates that read each other's old values are only right in one nest.
        is_full = len(nodes | visits[index]) > limit or (has_loops and len(nest) >= _MAX_SINKS)
        if not nest or (is_full and not sink.is_update):
            nest, nodes = open_nests[find(index)] = [], set()
            nests.append(nest)
        nest.append(sink)
        nodes |= visits[index]
    return nests


def _share_between_nests(
    nests: list[list[Sink]], order: list[Node], stored: set[Node], target: Target
) -> None:
    """Have the first nest that computes a costly value store it for the later ones."""

    def is_worth_storing(node: Node) -> bool:
        budget = target.recompute_budgets[estimate(node.size) >= target.cached_elements]
        if not is_cheap(node, stored, budget):
            return node.size != 1
        arrays = [x for x in inlined(node, stored) if x in stored and x.size == node.size != 1]
        return len(arrays) > _MAX_REREAD_ARRAYS

    users: dict[Node, set[int]] = defaultdict(set)
    homes: dict[Node, set[int]] = defaultdict(set)
    out_of_step: set[Node] = set()
    for number, nest in enumerate(nests):
        for sink in nest:
            if sink.is_update or isinstance(sink.node.op, ir.Concatenate):
                users[sink.sources[0]].add(number)
            else:
                homes[sink.node].add(number)
    for node in reversed(order):
        computed_by = users.pop(node, set())
        if node in stored:
            computed_by = homes[node]
            out_of_step.discard(node)
        elif len(computed_by) > 1 and node not in out_of_step and is_worth_storing(node):
            stored.add(node)
            nests[min(computed_by)].append(Sink(node, (node,)))
            computed_by = {min(computed_by)}
        for position, operand in enumerate(node.inputs):
            users[operand] |= computed_by
            if node in out_of_step or not is_aligned(node, position):
                out_of_step.add(operand)
