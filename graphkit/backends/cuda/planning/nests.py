"""From a loop nest to launches."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.launches import Area, Chip, Launch, is_narrow
from graphkit.backends.cuda.kernels.nests import (
    HELD_TURNS,
    Nests,
    Shape,
    Stage,
    is_fold,
    symbols_in,
)
from graphkit.backends.cuda.kernels.thread import THREADS, WARP
from graphkit.compiler.memory import Temporary, byte_count
from graphkit.compiler.nest import (
    Address,
    Load,
    Nest,
    Write,
    loop_name,
    renumbered,
    with_only,
    zeros_nest,
)
from graphkit.ir import Node, Size, symbol
from graphkit.ir.sizes import divides, estimate, evaluate, product

#: A thread folds at most about this many elements, which keeps float32 sums accurate. More threads
#: share a fold only if each still has a few.
_MAX_TURNS, _MIN_TURNS = 512, 4
#: Atomic additions to one cell wait for each other, so a scatter has a copy for each this many.
_CROWD, _MAX_COPIES = 256, 64

_kernel = functools.lru_cache(maxsize=4096)(Nests)


class Part(NamedTuple):
    """What one kernel does of a nest, with its buffers by their numbers."""

    stage: Stage
    buffers: Sequence[Area]

    @property
    def writes(self) -> list[Area]:
        """The buffers that it changes."""
        return [self.buffers[x.address.buffer] for x in self.stage.nest.writes]


def parts_of(nest: Nest, buffers: Sequence[Area]) -> list[Part]:
    """One for each set of loops that is folded. The other writes join one along the rows."""
    return [Part(stage, [buffers[k] for k in used]) for stage, used in _stages(nest)]


@functools.lru_cache(maxsize=4096)
def _stages(nest: Nest) -> list[tuple[Stage, list[int]]]:
    loops = range(len(nest.extents))
    vector = max(reversed(loops), key=lambda loop: _consecutive(nest, loop), default=None)
    order = sorted(loops, key=lambda loop: loop == vector)
    groups: dict[tuple[int, ...], list[Write]] = {}
    for write in filter(is_fold, nest.writes):
        groups.setdefault(tuple(x for x in order if write.address.step(x) == 0), []).append(write)
    home = max(groups, key=lambda folded: folded == (vector,), default=())
    groups[home] = [*groups.pop(home, ()), *[x for x in nest.writes if not is_fold(x)]]
    found = []
    for folded, writes in groups.items():
        own, used = with_only(nest, writes)
        found.append((Stage(own, tuple(x for x in order if x not in folded), folded, vector), used))
    return found


def _consecutive(nest: Nest, loop: int) -> int:
    """About how many elements the nest touches that are neighbours along a loop."""
    return sum(
        estimate(
            product(n for k, n in enumerate(nest.extents) if x.lookup is not None or x.step(k) != 0)
        )
        for x in nest.addresses()
        if x.step(loop) == 1
    )


def fold_parts(stage: Stage, sizes: Mapping[str, int], chip: Chip) -> int:
    """How many blocks would share each fold."""
    return _shares([stage], sizes, chip)[2]


def _shares(stages: Sequence[Stage], sizes: Mapping[str, int], chip: Chip) -> tuple[int, int, int]:
    """The lanes of a thread, the threads of a group, and the parts of a fold."""
    extents = [x.nest.extents[x.vector] for x in stages if x.vector is not None]
    lanes = next(n for n in (4, 2, 1) if all(divides(n, x) for x in extents)) if extents else 1
    first = stages[0]
    results, turns = [evaluate(first.turns(x, lanes), sizes) for x in (first.kept, first.folded)]
    group = min(THREADS, _power_of_two(ceil_div(turns, _MIN_TURNS)))
    if first.vector in first.folded:
        group = min(group, WARP) if turns <= HELD_TURNS * WARP else THREADS
    else:  # some neighbours must have neighbouring results
        group = min(group, THREADS // min(WARP, _power_of_two(results)))
    each, tiles = ceil_div(turns, group), ceil_div(results * group, THREADS)
    busy = min(chip.blocks // 2 // tiles, each // (4 * _MIN_TURNS))
    return lanes, group, max(1, busy, each // _MAX_TURNS)


def launches_of(parts: Sequence[Part], sizes: Mapping[str, int], chip: Chip) -> list[Launch]:
    """For one part, or several that are stages of one kernel: clearing, the work, and merging."""
    if len(parts) == 1:
        part, sizes = _for_any_length(parts[0], sizes)
        parts = [part]
    buffers = list(dict.fromkeys(x for part in parts for x in part.buffers))
    stages = tuple(
        x.stage._replace(nest=renumbered(x.stage.nest, [*map(buffers.index, x.buffers)]))
        for x in parts
    )
    first, (lanes, group, shares) = stages[0], _shares(stages, sizes, chip)
    elements = evaluate(first.turns(first.kept + first.folded), sizes)
    blocks = ceil_div(evaluate(first.turns(first.kept, lanes), sizes) * group, THREADS) * shares
    combined = {x.address.buffer: x for stage in stages for x in stage.nest.writes if x.combine}
    scattered = [evaluate(x.size, sizes) for x in combined.values() if not is_fold(x)]
    crowd = elements // (_CROWD * max(scattered)) if scattered else 1
    copies, before, after = max(1, min(crowd, blocks, chip.blocks, _MAX_COPIES)), [], []
    for number, write in combined.items():
        if (count := shares if is_fold(write) else copies) > 1:
            result, dtype = buffers[number], first.nest.dtypes()[number]
            buffers[number] = own = Temporary(count * byte_count(result, sizes))
            after += merge_launches(str(write.combine), dtype, own, result, sizes, chip)
        if not is_fold(write):
            zeros = zeros_nest(count * evaluate(write.size, sizes), first.nest.dtypes()[number])
            before += nest_launches(zeros, [buffers[number]], sizes, chip)
    aligned = tuple(not isinstance(x, Node) or divides(lanes, x.size) for x in buffers)
    shape = Shape(lanes, group, has_copies := max(shares, copies) > 1, aligned)
    kernel = _kernel(stages, shape, is_narrow(buffers, sizes, elements))
    numbers = [*[shares, copies] * has_copies, *[sizes[name] for name in symbols_in(stages)]]
    writes = [buffers[x.address.buffer] for stage in stages for x in stage.nest.writes]
    return [
        *before,
        Launch(kernel, blocks, buffers, numbers, writes, elements * len(stages)),
        *after,
    ]


def nest_launches(
    nest: Nest, buffers: Sequence[Area], sizes: Mapping[str, int], chip: Chip
) -> list[Launch]:
    """All that it takes to run a nest by itself."""
    return [x for part in parts_of(nest, buffers) for x in launches_of([part], sizes, chip)]


def merge_launches(
    combine: str,
    dtype: np.dtype,
    copies: Temporary,
    result: Area,
    sizes: Mapping[str, int],
    chip: Chip,
) -> list[Launch]:
    """Fold the arrays that lie one after another in `copies`."""
    copy, position = symbol(loop_name(0)), symbol(loop_name(1))
    size = byte_count(result, sizes)
    length, sizes = _as_symbol(size // dtype.itemsize, {**sizes, "count": copies.size // size})
    load = Load(Address(0, copy * length + position), None, dtype)
    write = Write(Address(1, position), 0, combine, length)
    nest = Nest((symbol("count"), length), (load,), (write,))
    return nest_launches(nest, (copies, result), sizes, chip)


def _for_any_length(part: Part, sizes: Mapping[str, int]) -> tuple[Part, Mapping[str, int]]:
    """A plain loop takes its length as a number, so the updates of all weights share a kernel."""
    nest = part.stage.nest
    if (
        len(nest.extents) != 1
        or not isinstance(nest.extents[0], int)
        or any(x.combine for x in nest.writes)
    ):
        return part, sizes
    length, sizes = _as_symbol(nest.extents[0], sizes)
    nest = Nest((length,), nest.body, tuple(x._replace(size=0) for x in nest.writes))
    return part._replace(stage=part.stage._replace(nest=nest)), sizes


def _as_symbol(length: int, sizes: Mapping[str, int]) -> tuple[Size, Mapping[str, int]]:
    factor = 1 if length % 4 else 4
    return factor * symbol("any_length"), {**sizes, "any_length": length // factor}


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
