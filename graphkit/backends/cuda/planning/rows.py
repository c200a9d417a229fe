"""Finding the nests that work on the same rows, so that they become stages of one kernel."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import Area, Chip
from graphkit.backends.cuda.kernels.nests import Stage, is_fold
from graphkit.backends.cuda.planning.nests import Part, fold_parts
from graphkit.compiler.nest import Address, Load, as_rows, loop_name
from graphkit.ir import Size
from graphkit.ir.sizes import evaluate

#: Keeps a kernel within its registers, and the search short.
_MAX_STAGES, _MAX_WAITING = 8, 8


def must_follow(later: Any, earlier: Any) -> bool:
    """Whether one of two things, which have `buffers` and `writes`, changes what the other uses."""
    return not (
        set(later.writes).isdisjoint(earlier.buffers)
        and set(earlier.writes).isdisjoint(later.buffers)
    )


def with_rows_joined(
    items: Iterable[Any], inputs: set[Area], sizes: Mapping[str, int], chip: Chip
) -> Iterator[Any]:
    """The same work, with a list in place of each `Part` and those that join it."""
    run: _Run | None = None
    waiting: list[Any] = []
    for item in items:
        is_update = not inputs.isdisjoint(item.writes)
        if run is not None:
            is_free = isinstance(item, Part) and not any(must_follow(item, x) for x in waiting)
            if is_free and not is_update and run.take(item):
                continue
            is_own = isinstance(item, Part) and _can_start(item.stage, sizes, chip)
            if not is_own and len(waiting) < _MAX_WAITING:
                waiting.append(item)
                continue
            yield from _finished(run, waiting)
            run, waiting = None, []
        if isinstance(item, Part) and _can_start(item.stage, sizes, chip):
            run = _Run(item)
        else:
            yield [item] if isinstance(item, Part) else item
    if run is not None:
        yield from _finished(run, waiting)


def _finished(run: "_Run", waiting: list[Any]) -> list[Any]:
    return [run.parts, *[[x] if isinstance(x, Part) else x for x in waiting]]


def _can_start(stage: Stage, sizes: Mapping[str, int], chip: Chip) -> bool:
    is_plain = all(x.address.lookup is None for x in stage.nest.writes)
    return is_plain and stage.folded == (stage.vector,) and fold_parts(stage, sizes, chip) == 1


class _Run:
    """Stages so far. The first folds each row."""

    def __init__(self, first: Part) -> None:
        self.parts: list[Part] = []
        self._rows, self._columns = map(first.stage.turns, (first.stage.kept, first.stage.folded))
        #: For each buffer that is written, which element a thread has.
        self._written: dict[Area, Any] = {}
        self._add(first)

    def take(self, part: Part) -> bool:
        """Add a part, if it has these rows, and each thread reads only what it wrote itself."""
        if len(self.parts) >= _MAX_STAGES or (stage := self._on_these_rows(part.stage)) is None:
            return False
        loads = [x.address for x in stage.nest.body if isinstance(x, Load)]
        own = [
            (self._written[part.buffers[x.buffer]], _place(stage, x))
            for x in loads
            if part.buffers[x.buffer] in self._written
        ]
        if not own or any(before is None or before != now for before, now in own):
            return False
        if any(x in earlier.buffers for x in part.writes for earlier in self.parts):
            return False
        self._add(part._replace(stage=stage))
        return True

    def _add(self, part: Part) -> None:
        self.parts.append(part)
        for buffer, write in zip(part.writes, part.stage.nest.writes, strict=True):
            is_sole = part.writes.count(buffer) == 1
            self._written[buffer] = _place(part.stage, write.address) if is_sole else None

    def _on_these_rows(self, stage: Stage) -> Stage | None:
        nest, vector, rows, columns = stage.nest, stage.vector, self._rows, self._columns
        if any(x.combine and not is_fold(x) for x in nest.writes):
            return None
        if not stage.folded:
            if ir.product(nest.extents) == rows:
                return Stage(nest, tuple(range(len(nest.extents))), (), None)
            if nest.extents == (rows * columns,):
                return Stage(as_rows(nest, rows, columns), (0,), (1,), 1)
            stage = stage._replace(kept=stage.kept[:-1], folded=stage.kept[-1:])
        counts = stage.turns(stage.kept), stage.turns(stage.folded)
        return stage if stage.folded == (vector,) and counts == (rows, columns) else None


def _place(stage: Stage, address: Address) -> tuple[Size, Size, Size] | None:
    """The address at row 0 and column 0, and its steps along each, if it is that simple."""
    along_rows = address.step(stage.kept[-1]) if stage.kept else 0
    is_even = all(
        address.step(loop) == along_rows * stage.turns(stage.kept[k + 1 :])
        for k, loop in enumerate(stage.kept)
    )
    if address.lookup is not None or not is_even:
        return None
    start = evaluate(address.offset, {loop_name(x): 0 for x in stage.kept + stage.folded})
    return start, along_rows, address.step(stage.folded[0]) if stage.folded else 0
