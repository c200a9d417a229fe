"""From the steps of a schedule to launches, for known sizes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphkit import ir
from graphkit.backends.cpu.codegen.code import PARALLEL_CYCLES, Inside, Kernel, Launch
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.cpu.kernels.attention import attention_launches
from graphkit.backends.cpu.kernels.fused import Fused
from graphkit.backends.cpu.kernels.matmul import MatMul
from graphkit.backends.cpu.kernels.put import put_launches
from graphkit.backends.cpu.kernels.running_sum import running_sum_launches
from graphkit.backends.cpu.kernels.tile_maps import tile_map_launches
from graphkit.backends.cpu.kernels.top import Top
from graphkit.backends.cpu.runtime.host_calls import host_launches
from graphkit.backends.cpu.runtime.shares import side_by_side
from graphkit.backends.cpu.runtime.threads import thread_count
from graphkit.backends.cpu.runtime.turn import Moving, repeated
from graphkit.compiler.attention import Attend, AttendBack
from graphkit.compiler.memory import Temporary, byte_count, place_apart, place_buffers
from graphkit.compiler.nest import Nest, without_starts
from graphkit.compiler.planes import FromPlanes, ToPlanes
from graphkit.compiler.steps import Product, Repeat, Step, Whole
from graphkit.ir.sizes import evaluate, symbols_of

Planner = Callable[[Mapping[str, int]], list[Launch]]

_fused = functools.lru_cache(maxsize=1024)(Fused)
_without_starts = functools.lru_cache(maxsize=1024)(without_starts)
_matmul = functools.cache(MatMul)
_top = functools.cache(Top)

#: The ops that have kernels of their own: from a node, its buffers and the sizes to launches.
WHOLE: dict[type[ir.Op], Callable[..., list[Launch]]] = {
    ir.Put: put_launches,
    ir.Unset: lambda *_: [],
    ir.RunningSum: running_sum_launches,
    ToPlanes: tile_map_launches,
    FromPlanes: tile_map_launches,
    Attend: attention_launches,
    AttendBack: attention_launches,
}

#: Every share of a loop's samples reads all its weights. Unless those stay in a core's cache, that
#: pays only for many samples.
_CACHED_WEIGHT_BYTES, _MIN_SHARE, _MIN_UNCACHED_SHARE = 2**21, 2, 32
#: Ctrl-C cannot interrupt a share, so it lasts under a second.
_MAX_SHARE_CYCLES = 2 * 10**9


def planner_for(step: Step, is_guarded: bool = False) -> Planner:
    """The function from sizes to a step's launches. Its kernels are the same for all sizes."""
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        nest, starts = _without_starts(work)
        places = [Inside(x, starts[k]) if k in starts else x for k, x in enumerate(buffers)]
        return functools.partial(_fused(nest, host()).launches, places)
    if isinstance(work, Product):
        kernel = _matmul(buffers[0].dtype, host(), bool(work.left_rows))
        return lambda sizes: kernel.launches(work, buffers, sizes, thread_count())
    if isinstance(work, Repeat):
        return _Loop(work, is_guarded)
    if isinstance(work, Whole):
        return functools.partial(WHOLE[type(work.node.op)], work.node, buffers)
    if isinstance(work, ir.NativeCall):
        from graphkit.backends.cpu.kernels import native

        return functools.partial(native.launches, work, step.reads)
    if isinstance(work, ir.TopIndices):
        return lambda sizes: [_top(buffers[0].dtype).launch(buffers[0], buffers[1], sizes)]
    return functools.partial(host_launches, step)


def buffers_used(steps: Sequence[Step], launches: Iterable[list[Launch]]) -> list[list[Any]]:
    """The buffers that each step touches."""
    return [
        [*step.reads, *step.writes, *[x for item in group for x in item.temporaries()]]
        for step, group in zip(steps, launches, strict=True)
    ]


class _Loop:
    """The planner of a loop."""

    def __init__(self, work: Repeat, is_guarded: bool) -> None:
        self._work, self._is_guarded = work, is_guarded
        self._planners = [planner_for(step, is_guarded) for step in work.body.steps]

    def __call__(self, sizes: Mapping[str, int]) -> list[Launch]:
        work, body = self._work, self._body(sizes)
        if work.samples is None:
            return self._turns(body, sizes)
        samples, turn = sizes[work.samples], [x for group in body for x in group]
        cycles = evaluate(work.length, sizes) * sum(x.cycles for x in turn)
        count = self._share_count(samples, cycles, turn, sizes)
        edges = [samples * share // count for share in range(count + 1)]
        shares = [
            (self._body({**sizes, work.samples: stop - start}), range(start, stop))
            for start, stop in itertools.pairwise(edges if count > 1 else ())
        ]
        # Partial results would make the order of a sum depend on the number of threads.
        bodies = [body, *[share for share, _ in shares]]
        if count == 1 or any(x.temporaries() for own in bodies for group in own for x in group):
            return self._turns(body, sizes)
        return [side_by_side([self._turns(x, sizes, own) for x, own in shares], cycles)]

    def _body(self, sizes: Mapping[str, int]) -> list[list[Launch]]:
        return [planner(sizes) for planner in self._planners]

    def _share_count(
        self, samples: int, cycles: int, turn: list[Launch], sizes: Mapping[str, int]
    ) -> int:
        common = [x for x in self._work.fixed if self._work.samples not in symbols_of(*x.shape)]
        is_cached = sum(byte_count(x, sizes) for x in common) <= _CACHED_WEIGHT_BYTES
        count = min(thread_count(), samples // (_MIN_SHARE if is_cached else _MIN_UNCACHED_SHARE))
        idles_threads = count < thread_count() and any(
            x.cycles >= count * PARALLEL_CYCLES for x in turn
        )
        is_worthwhile = PARALLEL_CYCLES <= cycles <= count * _MAX_SHARE_CYCLES
        return count if is_worthwhile and not idles_threads else 1

    def _turns(
        self, body: list[list[Launch]], sizes: Mapping[str, int], share: range | None = None
    ) -> list[Launch]:
        """The body's launches, with its buffers in an arena of their own or in those outside."""
        work, uses = self._work, buffers_used(self._work.body.steps, body)

        def bytes_for(buffer: Any, samples: int) -> int:
            return byte_count(buffer, {**sizes, str(work.samples): samples})

        outside = work.fixed | work.sliced
        own = {
            x: byte_count(x, sizes) if share is None else bytes_for(x, len(share))
            for buffers in uses
            for x in buffers
            if x not in outside
        }
        offsets, arena_bytes = place_apart(own) if self._is_guarded else place_buffers(uses, own)
        arena = Temporary(arena_bytes, {x: (offsets[x], own[x]) for x in own})

        def placed(argument: Any) -> Any:
            if isinstance(argument, (int, Kernel)):
                return argument
            buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
            if buffer not in outside:
                return Inside(arena, offsets[buffer] + offset)
            if share is not None:
                offset += bytes_for(buffer, share.start) - bytes_for(buffer, 0)
            start = Inside(outside[buffer], offset)
            return Moving(start, byte_count(buffer, sizes)) if buffer in work.sliced else start

        turn = [x._replace(arguments=[*map(placed, x.arguments)]) for group in body for x in group]
        return repeated(turn, evaluate(work.length, sizes), work.is_reversed, work.stop)
