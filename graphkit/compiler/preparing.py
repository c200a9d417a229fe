"""Splitting off the steps that read nothing but weights, so that they run once for each version.

They rearrange or convert a weight for its kernel, or combine the numbers of a normalisation.
"""

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

from graphkit import ir
from graphkit.compiler.memory import byte_count
from graphkit.compiler.nest import Nest
from graphkit.compiler.steps import Product, Schedule, Step, Whole
from graphkit.ir import Node
from graphkit.ir.sizes import symbols_of

#: Less is computed again sooner than the versions of the weights are compared.
_WORTH_KEEPING = 2**16
#: A result is bulky if it is larger than this, and than twice what it is made from.
_ANY_RESULT = 2**20


class Prepared(NamedTuple):
    """Two schedules, whose last inputs are the buffers that are `kept`. The first fills those."""

    first: Schedule
    rest: Schedule
    kept: tuple[Node, ...]
    #: The inputs that they are made from.
    sources: tuple[Node, ...]


def split_off_preparation(schedule: Schedule, fed_count: int) -> Prepared | None:
    """None if too little would be saved."""
    steps, residents = schedule.steps, schedule.inputs[fed_count:]
    written = {x for step in steps for x in step.writes}
    weights = [x for x in residents if x not in written]
    if not (fed_count and weights):
        return None
    barred = {*schedule.inputs, *[x for x, _ in schedule.outputs]}
    while True:  # what is barred may be needed by later steps, which are then barred too
        first, rest, sources, unfit = _parted(steps, weights, barred)
        kept = [*dict.fromkeys(x for y in rest for x in y.reads if x in sources and x in written)]
        bulky = [x for x in kept if _size([x]) > max(_ANY_RESULT, 2 * _size(sources[x]))]
        unfit += _beyond(_size(weights) // 2, bulky)
        if not unfit:
            break
        barred.update(unfit)
    if _size(kept) < _WORTH_KEEPING:
        return None
    used = {x for buffer in kept for x in sources[buffer]}
    return Prepared(
        Schedule((*residents, *kept), tuple(first), ()),
        Schedule((*schedule.inputs, *kept), tuple(rest), schedule.outputs),
        tuple(kept),
        tuple(x for x in weights if x in used),
    )


def _parted(
    steps: Collection[Step], weights: list[Node], barred: set[Node]
) -> tuple[list[Step], list[Step], dict[Node, frozenset[Node]], list[Node]]:
    """The steps that could run ahead, the others, and the weights behind each result of the former.

    Last come the results that forbid this order, as a loop or a `Put` works on them in place.
    """
    first, rest, sources = list[Step](), list[Step](), {x: frozenset([x]) for x in weights}
    used_by_rest, unfit = set[Node](), list[Node]()
    for step in steps:
        is_fixed = step.reads and sources.keys() >= set(step.reads) and _is_static(step)
        if is_fixed and barred.isdisjoint(step.writes):
            first.append(step)
            own = functools.reduce(frozenset.union, [sources[x] for x in step.reads])
            sources |= {x: own | sources.get(x, own) for x in step.writes}
            unfit += used_by_rest.intersection(step.writes)
        else:
            rest.append(step)
            used_by_rest.update(step.reads, step.writes)
            unfit += sources.keys() & step.writes
    return first, rest, sources, unfit


def _is_static(step: Step) -> bool:
    """Whether it does the same for all sizes, and cannot fail."""
    if symbols_of(*[size for x in step.writes for size in x.shape]):
        return False
    if isinstance(step.work, Nest):
        return not (step.work.can_fail or step.work.size_symbols())
    if isinstance(step.work, Product):
        return not symbols_of(*step.work[:4], *step.work.left, *step.work.right)
    return isinstance(step.work, (Whole, ir.TopIndices))


def _beyond(budget: int, buffers: list[Node]) -> list[Node]:
    """Those for which there is no room, if the smallest come first."""
    buffers = sorted(buffers, key=lambda x: _size([x]))
    totals = itertools.accumulate(_size([x]) for x in buffers)
    return [x for x, total in zip(buffers, totals, strict=True) if total > budget]


def _size(buffers: Collection[Node]) -> int:
    return sum(byte_count(x, {}) for x in buffers)
