"""Finding the cycles of a graph. Each passes through a delay, such as `past_value`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from graphkit.ir import postorder

_T = TypeVar("_T")


def components(roots: Iterable[_T], children: Callable[[_T], Iterable[_T]]) -> list[list[_T]]:
    """Like `postorder`, but items that depend on each other form one group (Kosaraju's method)."""
    order = postorder(roots, children)
    if len(order) <= 1:
        return [order] if order else []
    position = {item: number for number, item in enumerate(order)}
    parents: dict[_T, list[_T]] = defaultdict(list)
    has_cycle = False
    for item in order:
        for child in children(item):
            parents[child].append(item)
            has_cycle = has_cycle or position[child] > position[item]
    if not has_cycle:
        return [[item] for item in order]
    groups: list[list[_T]] = []
    grouped: set[_T] = set()
    for item in reversed(order):
        if item not in grouped:
            group = postorder([item], lambda x: [y for y in parents[x] if y not in grouped])
            grouped.update(group)
            groups.append(sorted(group, key=position.__getitem__))
    return groups[::-1]
