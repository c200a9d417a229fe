"""What the steps of a schedule become for known sizes, before launches are put together."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphkit import ir
from graphkit.backends.cuda.kernels.attention import attention_launches
from graphkit.backends.cuda.kernels.launches import FAILED, Area, Chip, Launch
from graphkit.backends.cuda.kernels.put import put_launches
from graphkit.backends.cuda.kernels.top import top_launch
from graphkit.backends.cuda.libraries import dnn_attention
from graphkit.backends.cuda.libraries.blas import Gemm
from graphkit.backends.cuda.libraries.blas_lt import Affine
from graphkit.backends.cuda.libraries.dnn import Convolve
from graphkit.backends.cuda.planning.epilogues import with_epilogues
from graphkit.backends.cuda.planning.library_calls import IN_LIBRARIES, library_call, plain_steps
from graphkit.backends.cuda.planning.nests import launches_of, parts_of
from graphkit.backends.cuda.planning.products import TERMS_PER_ELEMENT, product_launches
from graphkit.backends.cuda.planning.rows import with_rows_joined
from graphkit.compiler.attention import Attend, AttendBack
from graphkit.compiler.memory import Temporary, byte_count, place_buffers
from graphkit.compiler.nest import Nest
from graphkit.compiler.steps import Product, Repeat, Schedule, Step, Whole
from graphkit.ir.sizes import evaluate

#: The ops that have kernels of their own: from a node, its buffers, the sizes and the chip.
WHOLE: dict[type[ir.Op], Callable[..., Sequence[Any]]] = {
    ir.Put: put_launches,
    ir.Unset: lambda *_: [],
    Attend: attention_launches,
    AttendBack: attention_launches,
}

#: A block works through this many elements in the time that it takes to start a kernel.
START_WORK = 2**12
#: Asking the GPU whether a loop goes on costs this many starts.
_ROUND_TRIP = 10
#: Keeps a chain's code and its parameters small.
MAX_LINKS, MAX_OPERANDS = 64, 100


class Loop(NamedTuple):
    """`length` turns of a body, whose own buffers are in the first of `buffers`.

    If it has `shares`, blocks take those through every turn. Otherwise the host issues the turns.
    """

    repeat: Repeat
    length: int
    body: Sequence[Action]
    offsets: Mapping[Area, int]
    buffers: Sequence[Area]
    writes: Sequence[Area]
    #: The sizes for the whole loop, and for its body.
    sizes: tuple[Mapping[str, int], Mapping[str, int]]
    shares: int = 0
    arena_bytes: int = 0

    @property
    def work(self) -> int:
        """That of one share."""
        return self.length * sum(map(work_of, self.body))


class OnHost(NamedTuple):
    """A user's function, for which the GPU waits."""

    step: Step
    buffers: Sequence[Area]
    writes: Sequence[Area]


Action: TypeAlias = Launch | Gemm | Affine | Convolve | dnn_attention.Attend | Loop | OnHost


def actions_of(schedule: Schedule, sizes: Mapping[str, int], chip: Chip) -> list[Action]:
    """In an order in which they can run."""
    items = [x for step in schedule.steps for x in _items(step, sizes, chip)]
    items = with_epilogues(items, [buffer for buffer, _ in schedule.outputs], sizes, chip)
    joined = with_rows_joined(items, set(schedule.inputs), sizes, chip)
    return [
        y for x in joined for y in (launches_of(x, sizes, chip) if isinstance(x, list) else [x])
    ]


def placed(
    actions: Iterable[Any], schedule: Schedule, sizes: Mapping[str, int], outside: Container[Area]
) -> tuple[dict[Area, int], int]:
    """The offset of each buffer that is not `outside`, and the size of their arena."""
    outputs = [buffer for buffer, _ in schedule.outputs]
    uses: list[Sequence[Area]] = [schedule.inputs, *[x.buffers for x in actions], outputs]
    own = {x for buffers in uses for x in buffers if x not in outside and x is not FAILED}
    return place_buffers(uses, {x: byte_count(x, sizes) for x in own})


def work_of(action: Any) -> int:
    """A rough count of elements."""
    if isinstance(action, Gemm):
        return action.stack * action.rows * action.depth * action.columns // TERMS_PER_ELEMENT
    return 0 if isinstance(action, OnHost) else action.work


def link_count(actions: Iterable[Action]) -> int:
    """How many kernels a chain of them has. It is above the limit if one needs the host."""
    return sum(
        link_count(x.body)
        if isinstance(x, Loop) and x.shares
        else 1
        if can_link(x)
        else MAX_LINKS + 1
        for x in actions
    )


def can_link(action: Action | None) -> bool:
    """Whether it is a launch that can be one of many in a chain."""
    if not isinstance(action, Launch):
        return False
    return action.kernel.can_be_linked and len(action.buffers) <= MAX_OPERANDS


def _items(step: Step, sizes: Mapping[str, int], chip: Chip) -> Sequence[Any]:
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        return parts_of(work, buffers)
    if isinstance(work, Product):
        return product_launches(work, buffers, sizes, chip)
    if isinstance(work, Whole) and isinstance(work.node.op, IN_LIBRARIES):
        if call := library_call(work.node, buffers, sizes, chip):
            return [call]
        return [x for own in plain_steps(work.node, buffers) for x in _items(own, sizes, chip)]
    if isinstance(work, Whole):
        return WHOLE[type(work.node.op)](work.node, buffers, sizes, chip)
    if isinstance(work, ir.TopIndices):
        return [top_launch(buffers[0], buffers[1], sizes)]
    if isinstance(work, Repeat):
        return [_loop(step, work, sizes, chip)]
    return [OnHost(step, buffers, step.writes)]


def _loop(step: Step, work: Repeat, sizes: Mapping[str, int], chip: Chip) -> Loop:
    """In blocks, unless a turn has so much work that it pays to start kernels for it."""
    # Blocks would all write what the samples have in common.
    samples = sizes[work.samples] if work.samples and chip.processors and not work.common else 1
    most = max(1, samples // max(1, chip.processors))
    each = next(n for n in range(most, 0, -1) if samples % n == 0)
    own = {**sizes, str(work.samples): each} if samples > 1 else sizes
    in_block, shares = actions_of(work.body, own, Chip(0)), samples // each
    length, buffers = evaluate(work.length, sizes), (*step.reads, *step.writes)
    on_grid = actions_of(work.body, sizes, chip) if chip.processors else in_block
    by_host = Loop(work, length, on_grid, {}, buffers, step.writes, (sizes, sizes))
    if link_count(in_block) > MAX_LINKS or len(buffers) > 8 * MAX_OPERANDS:
        return by_host
    if chip.processors:
        starts = len(on_grid) + _ROUND_TRIP * (work.stop is not None)
        everywhere = starts * START_WORK + sum(map(work_of, on_grid)) // chip.processors
        if -(-shares // chip.processors) * sum(map(work_of, in_block)) > everywhere:
            return by_host
    offsets, size = placed(in_block, work.body, own, {*work.body.inputs, *work.sliced})
    arena = Temporary(size * min(shares, chip.blocks))
    return Loop(
        work, length, in_block, offsets, (arena, *buffers), step.writes, (sizes, own), shares, size
    )
