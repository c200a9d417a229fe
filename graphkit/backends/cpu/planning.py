"""From the steps of a schedule to launches, for known sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphkit import ir
from graphkit.backends.cpu.code import Inside, Launch
from graphkit.backends.cpu.fused import Fused
from graphkit.backends.cpu.machine import host
from graphkit.backends.cpu.matmul import MatMul
from graphkit.backends.cpu.top import Top
from graphkit.backends.cpu.turn import Moving, repeated
from graphkit.compiler.memory import Temporary, byte_count, place_apart, place_buffers
from graphkit.compiler.nest import Nest
from graphkit.compiler.schedule import Product, Repeat, Step
from graphkit.ir.sizes import evaluate

Planner = Callable[[Mapping[str, int]], list[Launch]]

_fused = functools.lru_cache(maxsize=1024)(Fused)
_matmul = functools.cache(MatMul)
_top = functools.cache(Top)


def planner_for(step: Step, is_guarded: bool = False) -> Planner:
    """The function from sizes to a step's launches. Its kernels are the same for all sizes."""
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        return functools.partial(_fused(work, host()).launches, buffers)
    if isinstance(work, Product):
        kernel = _matmul(buffers[0].dtype, host(), bool(work.left_rows))
        return lambda sizes: [kernel.launch(work, buffers, sizes)]
    if isinstance(work, Repeat):
        planners = [planner_for(x, is_guarded) for x in work.body.steps]
        return functools.partial(_loop, work, planners, is_guarded)
    if isinstance(work, ir.NativeCall):
        from graphkit.backends.cpu import native

        return functools.partial(native.launches, work, step.reads)
    if isinstance(work, ir.TopIndices):
        return lambda sizes: [_top(buffers[0].dtype).launch(buffers[0], buffers[1], sizes)]
    return lambda sizes: []


def buffers_used(steps: Sequence[Step], launches: Iterable[list[Launch]]) -> list[list[Any]]:
    """The buffers that each step touches."""
    return [
        [*step.reads, *step.writes, *[x for item in group for x in item.temporaries()]]
        for step, group in zip(steps, launches, strict=True)
    ]


def _loop(
    work: Repeat, planners: list[Planner], is_guarded: bool, sizes: Mapping[str, int]
) -> list[Launch]:
    """The body's launches, with its buffers in an arena of their own or in those outside."""
    groups = [planner(sizes) for planner in planners]
    uses = buffers_used(work.body.steps, groups)
    outside = work.fixed | work.sliced
    own = {x: byte_count(x, sizes) for buffers in uses for x in buffers if x not in outside}
    offsets, arena_bytes = place_apart(own) if is_guarded else place_buffers(uses, own)
    arena, length = Temporary(arena_bytes, offsets), evaluate(work.length, sizes)

    def placed(argument: Any) -> Any:
        if isinstance(argument, int):
            return argument
        buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
        if buffer in work.sliced:
            return Moving(Inside(work.sliced[buffer], offset), byte_count(buffer, sizes))
        if buffer in work.fixed:
            return Inside(work.fixed[buffer], offset)
        return Inside(arena, offsets[buffer] + offset)

    body = [x._replace(arguments=[*map(placed, x.arguments)]) for group in groups for x in group]
    return repeated(body, length, work.is_reversed, work.stop)
