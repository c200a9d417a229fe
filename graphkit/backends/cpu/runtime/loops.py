"""The launches of a loop: its turns for all samples at once, or for one share after another.

Shares let threads work without meeting. Small ones also keep what they work on in a core's cache
through all turns, as for the many seeds of a `vmap`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from graphkit import ir
from graphkit.backends.cpu.codegen.code import (
    LAUNCH_CYCLES,
    PARALLEL_CYCLES,
    Inside,
    Kernel,
    Launch,
)
from graphkit.backends.cpu.runtime.host_calls import CallHost
from graphkit.backends.cpu.runtime.shares import side_by_side
from graphkit.backends.cpu.runtime.threads import thread_count
from graphkit.backends.cpu.runtime.turn import Arena, Moving, repeated
from graphkit.compiler.memory import byte_count, overwritable, place_apart, place_buffers
from graphkit.compiler.nest import copy_nest
from graphkit.compiler.steps import Repeat, Step
from graphkit.ir.sizes import evaluate, symbols_of

Sizes: TypeAlias = Mapping[str, int]
Planner: TypeAlias = Callable[[Sizes], list[Launch]]
#: The launches of each step of a body.
_Body: TypeAlias = list[list[Launch]]

#: Every share of a loop's samples reads all its weights. Unless those stay in a core's cache, that
#: pays only for many samples.
_CACHED_WEIGHT_BYTES, _MIN_SHARE, _MIN_UNCACHED_SHARE = 2**21, 2, 32
#: Ctrl-C cannot interrupt a launch, so the shares that a thread takes in one last under a second.
_MAX_SHARE_CYCLES = 2 * 10**9
#: A small share works on this many bytes, unless its kernels would then get too short.
_SHARE_BYTES, _MIN_KERNEL_CYCLES = 2**18, 2000
#: Fewer small shares than this gain little, and more make the table long.
_FEWEST_SMALL_SHARES, _MOST_SMALL_SHARES = 8, 256


def buffers_used(steps: Sequence[Step], launches: Iterable[list[Launch]]) -> list[list[Any]]:
    """The buffers that each step touches."""
    return [
        [*step.reads, *step.writes, *[x for item in group for x in item.temporaries()]]
        for step, group in zip(steps, launches, strict=True)
    ]


class LoopPlanner:
    """`planner_for(step, may_share)` gives the planners of the body. A share is not split again."""

    def __init__(
        self, work: Repeat, planner_for: Callable[..., Planner], is_guarded: bool, may_share: bool
    ) -> None:
        self._work, self._planner_for = work, planner_for
        self._is_guarded, self._may_share = is_guarded, may_share
        self._spent = overwritable(work.body.steps)
        self._planners = functools.cache(
            lambda may_share: [planner_for(x, is_guarded, may_share) for x in work.body.steps]
        )

    def __call__(self, sizes: Sizes) -> list[Launch]:
        is_divisible = self._may_share and self._work.samples is not None
        shares = self._in_shares(sizes) if is_divisible else None
        return shares or self._turns(self._body(sizes, self._may_share), sizes)

    def _body(self, sizes: Sizes, may_share: bool = False) -> _Body:
        return [planner(sizes) for planner in self._planners(may_share)]

    def _in_shares(self, sizes: Sizes) -> list[Launch] | None:
        name, whole = str(self._work.samples), self._body(sizes)
        samples, turn = sizes[name], [x for group in whole for x in group if x.chunks]
        length = evaluate(self._work.length, sizes)
        if (cycles := length * sum(x.cycles * x.turns for x in turn)) < PARALLEL_CYCLES:
            return None
        small = self._small_share_count(whole, turn, sizes)
        count = small or self._share_count(whole, turn, sizes)
        cycles += count * length * LAUNCH_CYCLES * (1 + sum(x.turns for x in turn))
        if count < 2 or cycles > count * _MAX_SHARE_CYCLES:
            return None
        edges = [samples * share // count for share in range(count + 1)]
        shares = [*itertools.starmap(range, itertools.pairwise(edges))]
        bodies = {n: self._body({**sizes, name: n}) for n in set(map(len, shares))}
        # Partial results would make the order of a sum depend on the number of threads.
        if not small and any(
            map(_has_partial_results, [self._body(sizes, True), *bodies.values()])
        ):
            return None
        launches, tables = [], []
        for share in shares:
            # All shares compute what they have in common, but only the first one's is kept.
            own: dict[ir.Node, Any] = {
                x: Arena(byte_count(x, sizes)) for x in self._work.common if share.start
            }
            for state in [x for x in own if x in self._work.fixed]:
                first = self._work.fixed[state]
                copy = Step(copy_nest(state.size, state.dtype), (first,), (own[state],))
                launches += self._planner_for(copy)(sizes)
            tables.append(self._turns(bodies[len(share)], sizes, share, own))
        width = thread_count() * (count * _MAX_SHARE_CYCLES // cycles)
        for start in range(0, count, width):
            together = tables[start : start + width]
            launches += side_by_side(together, cycles * len(together) // count)
        return launches

    def _weight_bytes(self, sizes: Sizes) -> int:
        common = [x for x in self._work.fixed if self._work.samples not in symbols_of(*x.shape)]
        return sum(byte_count(x, sizes) for x in common)

    def _small_share_count(self, whole: _Body, turn: list[Launch], sizes: Sizes) -> int:
        """How many would each fit the cache, or 0. It depends on shapes alone, as results must."""
        work, weights = self._work, self._weight_bytes(sizes)
        used = self._arena(whole, sizes, None, False).size
        used += sum(byte_count(x, sizes) for x in work.fixed) - weights
        kernel_cycles = sum(x.cycles * x.turns for x in turn) // sum(x.turns for x in turn)
        limits = used // _SHARE_BYTES, kernel_cycles // _MIN_KERNEL_CYCLES, _MOST_SMALL_SHARES
        count = min(sizes[str(work.samples)], *limits)
        return count if count >= _FEWEST_SMALL_SHARES and weights <= _SHARE_BYTES else 0

    def _share_count(self, whole: _Body, turn: list[Launch], sizes: Sizes) -> int:
        samples = sizes[name := str(self._work.samples)]
        is_cached = self._weight_bytes(sizes) <= _CACHED_WEIGHT_BYTES
        count = min(thread_count(), samples // (_MIN_SHARE if is_cached else _MIN_UNCACHED_SHARE))
        # A product of only a few rows sums in another order, which must not depend on the threads.
        kernels = _kernels(whole)
        while count > 1 and _kernels(self._body({**sizes, name: samples // count})) != kernels:
            count -= 1
        idles_threads = count < thread_count() and any(
            x.cycles >= count * PARALLEL_CYCLES for x in turn
        )
        return 1 if idles_threads else count

    def _arena(self, body: _Body, sizes: Sizes, share: range | None, is_guarded: bool) -> Arena:
        """For the buffers of the body that are not outside it."""
        work, uses = self._work, buffers_used(self._work.body.steps, body)
        sizes = sizes if share is None else {**sizes, str(work.samples): len(share)}
        outside = work.fixed | work.sliced
        own = {x: byte_count(x, sizes) for buffers in uses for x in buffers if x not in outside}
        offsets, size = place_apart(own) if is_guarded else place_buffers(uses, own, self._spent)
        return Arena(size, {x: (offsets[x], own[x]) for x in own})

    def _turns(
        self,
        body: _Body,
        sizes: Sizes,
        share: range | None = None,
        private: Mapping[ir.Node, Arena] | None = None,
    ) -> list[Launch]:
        """The body's launches, with its buffers in an arena of their own or in those outside."""
        work, arena = self._work, self._arena(body, sizes, share, self._is_guarded)
        outside, private = work.fixed | work.sliced, private or {}

        def bytes_for(buffer: Any, samples: int) -> int:
            return byte_count(buffer, {**sizes, str(work.samples): samples})

        def placed(argument: Any) -> Any:
            if isinstance(argument, (int, Kernel)):
                return argument
            buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
            if buffer in private:
                return Inside(private[buffer], offset)
            if buffer not in outside:
                return Inside(arena, arena.places[buffer][0] + offset)
            if share is not None:
                offset += bytes_for(buffer, share.start) - bytes_for(buffer, 0)
            start = Inside(outside[buffer], offset)
            return Moving(start, byte_count(buffer, sizes)) if buffer in work.sliced else start

        turn = [x._replace(arguments=[*map(placed, x.arguments)]) for group in body for x in group]
        stop = None if work.stop is None else private.get(work.body.inputs[0], work.stop)
        return repeated(turn, evaluate(work.length, sizes), work.is_reversed, stop)


def at_once(planners: Sequence[Planner], sizes: Sizes) -> list[Launch]:
    """Each loop gets a thread, unless one of them has work for several or has to call Python."""
    loops = [planner(sizes) for planner in planners]
    launches = [launch for loop in loops for launch in loop]
    cycles = [sum(x.cycles * x.turns for x in loop) for loop in loops]
    if any(x.is_worth_sharing or isinstance(x.kernel, CallHost) for x in launches):
        return launches
    total = sum(cycles) + LAUNCH_CYCLES * sum(x.turns for x in launches if x.chunks)
    is_worthwhile = min(cycles) >= PARALLEL_CYCLES and total <= _MAX_SHARE_CYCLES
    return side_by_side(loops, total) if is_worthwhile else launches


def _kernels(body: _Body) -> list[type]:
    return [type(launch.kernel) for group in body for launch in group]


def _has_partial_results(body: _Body) -> bool:
    def inside(buffer: Any) -> Iterable[Any]:
        return getattr(buffer, "places", ())

    temporaries = [x for group in body for launch in group for x in launch.temporaries()]
    return not all(isinstance(x, (Arena, ir.Node)) for x in ir.postorder(temporaries, inside))
