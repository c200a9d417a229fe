"""From the steps of a schedule to launches, for known sizes."""

import functools
from collections.abc import Callable, Sequence

from graphkit import ir
from graphkit.backends.cpu.codegen.code import Inside, Launch
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.cpu.kernels.attention import attention_launches
from graphkit.backends.cpu.kernels.fused import Fused
from graphkit.backends.cpu.kernels.matmul import pair_launches, product_launches
from graphkit.backends.cpu.kernels.put import put_launches
from graphkit.backends.cpu.kernels.running_sum import running_sum_launches
from graphkit.backends.cpu.kernels.tile_maps import tile_map_launches
from graphkit.backends.cpu.kernels.top import Top
from graphkit.backends.cpu.runtime.host_calls import host_launches
from graphkit.backends.cpu.runtime.loops import LoopPlanner, Planner, Sizes, at_once
from graphkit.backends.cpu.runtime.threads import thread_count
from graphkit.compiler.attention import Attend, AttendBack
from graphkit.compiler.nest import Nest, without_starts
from graphkit.compiler.pairs import PairProduct
from graphkit.compiler.planes import FromPlanes, ToPlanes
from graphkit.compiler.steps import Beside, Product, Repeat, Step, Whole

_fused = functools.lru_cache(maxsize=1024)(Fused)
_without_starts = functools.lru_cache(maxsize=1024)(without_starts)
_top = functools.cache(Top)


def _pair_launches(node: ir.Node, buffers: Sequence[ir.Node], sizes: Sizes) -> list[Launch]:
    return pair_launches(node, buffers, sizes, thread_count())


#: The ops that have kernels of their own: from a node, its buffers and the sizes to launches.
WHOLE: dict[type[ir.Op], Callable[..., list[Launch]]] = {
    ir.Put: put_launches,
    ir.Unset: lambda *_: [],
    ir.RunningSum: running_sum_launches,
    PairProduct: _pair_launches,
    ToPlanes: tile_map_launches,
    FromPlanes: tile_map_launches,
    Attend: attention_launches,
    AttendBack: attention_launches,
}


def planner_for(step: Step, is_guarded: bool = False, may_share: bool = True) -> Planner:
    """The function from sizes to a step's launches. Its kernels are the same for all sizes."""
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        nest, starts = _without_starts(work)
        places = [Inside(x, starts[k]) if k in starts else x for k, x in enumerate(buffers)]
        return functools.partial(_fused(nest, host()).launches, places)
    if isinstance(work, Product):
        return lambda sizes: product_launches(work, buffers, sizes, thread_count())
    if isinstance(work, Repeat):
        return LoopPlanner(work, planner_for, is_guarded, may_share)
    if isinstance(work, Beside):
        return functools.partial(at_once, [planner_for(part, is_guarded) for part in work])
    if isinstance(work, Whole):
        return functools.partial(WHOLE[type(work.node.op)], work.node, buffers)
    if isinstance(work, ir.NativeCall):
        from graphkit.backends.cpu.kernels import native

        return functools.partial(native.launches, work, step.reads)
    if isinstance(work, ir.TopIndices):
        return lambda sizes: [_top(buffers[0].dtype).launch(buffers[0], buffers[1], sizes)]
    return functools.partial(host_launches, step)
