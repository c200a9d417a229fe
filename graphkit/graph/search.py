"""Finding nodes and variables by name."""

from __future__ import annotations

from collections.abc import Iterator

from graphkit.graph.apply import Apply
from graphkit.graph.cloning import Block
from graphkit.graph.variables import Variable


def walk(root: Apply, depth: int) -> Iterator[Apply | Variable]:
    """Nodes and leaves, from the root down. Blocks are entered `depth` deep; with -1, all are."""
    pending: list[tuple[Apply | Variable, int]] = [(root, depth)]
    seen: set[Apply | Variable] = set()
    while pending:
        item, remaining = pending.pop()
        if isinstance(item, Variable):
            if item._binding is not None:
                continue
            item = item._owner or item
        if item in seen:
            continue
        seen.add(item)
        yield item
        if isinstance(item, Apply):
            pending += [(variable, remaining) for variable in reversed(item.inputs)]
        if isinstance(item, Block) and remaining:
            pending.append((item.body, remaining - 1))
