"""How the CPU walks a loop nest.

    for item in this chunk:          the outer loops and the strips, flattened
        for the inner loops:         short loops that revisit the same data
            for vector in strip:     the vector loop

A sum that one item completes goes straight to its buffer. Any other is private: each chunk has a
copy of the buffer, and the copies are merged afterwards, in order.
"""

from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.compiler.access import CHECK_COST, GATHER_COST
from graphkit.compiler.nest import Check, Compute, Load, Nest, Write
from graphkit.compiler.unrolling import unrolled
from graphkit.ir import FLOAT32, FLOAT64, Size
from graphkit.ir.sizes import divides, estimate

#: The inner loops together turn at most this often, which keeps their float32 sums accurate.
_MAX_INNER_TURNS = 512
#: Vectors in a strip. With inner loops, a strip of each array has to stay in the cache.
_SHORT_STRIP, _LONG_STRIP = 128, 256
#: More elements than this, walked between two visits, push an array out of the cache.
_CACHED_ELEMENTS = 2**13
#: A scatter that adds this many updates to a cell, on average, sums them in float64.
_CROWDED = 1024
#: Unrolling stops at these many turns and instructions, which bounds the time to compile.
_MAX_UNROLLED_TURNS, _MAX_UNROLLED_BODY = 7, 128
#: A series is a long chain in which each instruction waits for the last. So a large nest that has
#: one takes several vectors in each turn.
_SERIES, _INTERLEAVED, _LARGE = {"exp", "expm1", "log", "log1p", "tanh"}, 4, 2**14


class Tiling(NamedTuple):
    """The role of each loop of a nest."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]
    vector: int
    lanes: int
    strip: int
    strips: Size
    #: The dtype of each private buffer's copies.
    private: dict[int, np.dtype]
    #: The estimated cost of one turn of the vector loop.
    cycles: int


def with_short_sums_unrolled(nest: Nest, machine: Machine) -> Nest:
    """A sum over a few turns, such as a window's taps, is then made in registers."""
    while len(nest.extents) > 1:
        folded = {loop for write in nest.writes for loop in folded_loops(nest, write)}
        short = [
            loop
            for loop in choose_tiling(nest, machine).inner
            if loop in folded and estimate(nest.extents[loop]) <= _MAX_UNROLLED_TURNS
        ]
        if not short or len((longer := unrolled(nest, short[-1])).body) > _MAX_UNROLLED_BODY:
            break
        nest = longer
    return nest


def choose_tiling(nest: Nest, machine: Machine) -> Tiling:
    """Decide from the nest's shape alone. It has at least one loop."""
    dtypes = {item.dtype for item in nest.body}
    lanes = machine.lanes(FLOAT64 if FLOAT64 in dtypes and FLOAT32 not in dtypes else FLOAT32)
    dependences = nest.dependences()
    costs = {loop: _cycles(nest, dependences, loop, lanes) for loop in range(len(nest.extents))}
    vector = min(reversed(costs), key=lambda loop: _per_element(nest, loop, costs[loop], lanes))
    inner = _inner_loops(nest, vector)
    outer = tuple(loop for loop in costs if loop != vector and loop not in inner)
    strip = lanes * (_SHORT_STRIP if inner else _LONG_STRIP)
    together = _INTERLEAVED if _waits_for_itself(nest, vector, lanes) else 1
    strips = (nest.extents[vector] + strip - 1) // strip
    spanning = {*outer} if strips == 1 else {*outer, vector}
    private = {
        write.address.buffer: _partial_dtype(nest, write)
        for write in nest.writes
        if write.combine
        and (write.address.lookup is not None or spanning.intersection(folded_loops(nest, write)))
    }
    lanes, cycles = together * lanes, together * costs[vector]
    return Tiling(outer, inner, vector, lanes, strip, strips, private, cycles)


def _waits_for_itself(nest: Nest, vector: int, lanes: int) -> bool:
    functions = {item.function for item in nest.body if isinstance(item, Compute)}
    extent, width = nest.extents[vector], _INTERLEAVED * lanes
    return (
        not _SERIES.isdisjoint(functions)
        and all(ir.FUNCTIONS[x].cost < 50 for x in functions - {"cast"})
        and all(x.lookup is None and x.step(vector) in (0, 1) for x in nest.addresses())
        and estimate(ir.product(nest.extents)) >= _LARGE
        and (divides(width, extent) or estimate(extent, 1) >= 8 * width)
    )


def folded_loops(nest: Nest, write: Write) -> list[int]:
    """The loops along which a reduction keeps writing to one element."""
    if not write.combine or write.address.lookup is not None:
        return []
    return [loop for loop in range(len(nest.extents)) if write.address.step(loop) == 0]


def _cycles(nest: Nest, dependences: list[frozenset[int]], loop: int, lanes: int) -> int:
    """The cost of one vector along `loop`. What does not vary with it is computed outside."""
    total = 1
    for item, loops in zip(nest.body, dependences, strict=True):
        if loop not in loops:
            continue
        if isinstance(item, Load):
            lookup = item.address.lookup
            is_scattered = lookup is not None and loop in dependences[lookup]
            total += max(lanes, GATHER_COST) if is_scattered or item.address.step(loop) != 1 else 1
        elif isinstance(item, Compute) and item.function != "cast":
            total += ir.FUNCTIONS[item.function].cost
        else:
            total += CHECK_COST if isinstance(item, Check) else 1
    for write in nest.writes:
        lookup, step = write.address.lookup, write.address.step(loop)
        is_plain = (
            step in (0, 1) if lookup is None else step == 1 and loop not in dependences[lookup]
        )
        total += 1 if is_plain else 2 * lanes
    return total


def _per_element(nest: Nest, loop: int, cycles: int, lanes: int) -> float:
    extent = estimate(nest.extents[loop])
    entering = 4 + len(nest.addresses())
    return (cycles * -(-extent // lanes) + entering) / extent


def _inner_loops(nest: Nest, vector: int) -> tuple[int, ...]:
    wanted = [set(folded_loops(nest, write)) for write in nest.writes]
    for loop in range(len(nest.extents)):
        is_far_apart = estimate(ir.product(nest.extents[loop + 1 :])) > _CACHED_ELEMENTS
        if is_far_apart and any(
            address.step(loop) == 0 and address.step(vector) != 0 for address in nest.addresses()
        ):
            wanted.append({loop})
    inner: set[int] = set()
    for loops in wanted:
        turns = ir.product(nest.extents[loop] for loop in (inner | loops) - {vector})
        is_long_row = vector in loops and estimate(nest.extents[vector]) > _MAX_INNER_TURNS
        if isinstance(turns, int) and turns <= _MAX_INNER_TURNS and not is_long_row:
            inner |= loops - {vector}
    return tuple(sorted(inner))


def _partial_dtype(nest: Nest, write: Write) -> np.dtype:
    dtype = nest.body[write.value].dtype
    is_crowded = (
        write.address.lookup is None
        or estimate(write.size) <= _CACHED_ELEMENTS
        or estimate(ir.product(nest.extents)) >= _CROWDED * estimate(write.size)
    )
    return FLOAT64 if dtype == FLOAT32 and write.combine == "add" and is_crowded else dtype
