"""Loops that can stop: their turns are counted first, so a gradient keeps only those that run.

The length of such a loop is a symbol (`Lowering.room_for_turns`). While nothing is kept for each
turn, it stands for the loop's limit at no cost.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import backends, ir
from graphkit.ir import Node, Program, Size
from graphkit.ir.primitives.external import Collective
from graphkit.ir.program import parts_by_owner
from graphkit.ir.sizes import evaluate, symbols_of

#: Clearing this many bytes takes no longer than the call that would count the turns.
_NEGLIGIBLE_BYTES = 2**18
_LEAST_ROOM = 8


class Counter(NamedTuple):
    """A program that gives the most turns that one loop makes."""

    symbol: str
    program: Program
    #: What is kept for the turns that there is room for.
    kept_bytes: Size


def counters_for(program: Program, limits: Mapping[str, int]) -> list[Counter]:
    """One for each loop whose turns are kept, in the order in which they must run."""
    counters: list[Counter] = []
    for name in list(limits)[::-1]:  # an inner loop's count is kept for each turn of an outer one
        kept = sum(_kept_bytes(x, name) for x in (program, *[x.program for x in counters]))
        if kept == 0 or (turns := _most_turns(program.roots, ir.symbol(name))) is None:
            continue
        counting = Program(program.inputs, (turns,))
        # Other ranks may have smaller batches, and would not take part in the counting.
        is_alone = not any(isinstance(x.op, Collective) for x in counting.nodes())
        if is_alone and _kept_bytes(counting, name) == 0:
            counters.insert(0, Counter(name, counting, kept))
    return counters


def _kept_bytes(program: Program, name: str) -> Size:
    stacks = [x for x in program.nodes() if isinstance(x.op, ir.Stacked)]
    return sum(x.size * x.dtype.itemsize for x in stacks if name in symbols_of(*x.shape))


def _most_turns(roots: Sequence[Node], length: Size) -> Node | None:
    """Of the first loop of that length, at any depth. The later ones are its derivatives."""
    order = ir.toposort(roots)
    parts = parts_by_owner(order)
    for scan in [x for x in order if isinstance(x.op, ir.Scan)]:
        if scan.op.length == length:
            return ir.Final(0)(scan)
        stacked = [x.op.value for x in parts[scan] if isinstance(x.op, ir.Stacked)]
        if (inner := _most_turns([*scan.op.updates, *stacked], length)) is not None:
            return ir.reshape(ir.reduce("maximum", ir.Stacked(inner)(scan), [0]), ())
    return None


#: From sizes to a program that is ready for them.
RunFor = Callable[[Mapping[str, int]], backends.Run]


def counting_first(
    main: RunFor, counters: Sequence[tuple[Counter, RunFor]], sizes: Mapping[str, int]
) -> backends.Run:
    """`main`, with room for the turns that are counted. In `sizes`, each loop has its limit."""
    counters = [x for x in counters if evaluate(x[0].kept_bytes, sizes) > _NEGLIGIBLE_BYTES]
    if not counters:
        return main(sizes)
    unfinished = {str(ir.failure(ir.UNFINISHED, sizes[x.symbol])) for x, _ in counters}
    ready: dict[tuple[int, ...], backends.Run] = {}

    def attempt(run_for: RunFor, rooms: list[int], *arguments: Any) -> list[np.ndarray]:
        names = [counter.symbol for counter, _ in counters[: len(rooms)]]
        while True:
            if (key := tuple(rooms)) not in ready:
                ready[key] = run_for({**sizes, **dict(zip(names, rooms, strict=True))})
            try:
                return ready[key](*arguments)
            except ValueError as error:
                # Other kernels may round another way, and need more turns. Nothing is written yet.
                rooms[:] = [min(4 * n, sizes[name]) for name, n in zip(names, key, strict=True)]
                if tuple(rooms) == key or str(error) not in unfinished:
                    raise

    def run(fed: Sequence[np.ndarray], callbacks: Sequence[backends.Callback]) -> list[np.ndarray]:
        rooms: list[int] = []
        for counter, run_for in counters:
            turns = attempt(run_for, rooms, fed, callbacks)[0].item()
            # Powers of two, so that few sizes are ever prepared.
            rooms.append(min(max(1 << turns.bit_length(), _LEAST_ROOM), sizes[counter.symbol]))
        return attempt(main, rooms, fed, callbacks)

    return run
