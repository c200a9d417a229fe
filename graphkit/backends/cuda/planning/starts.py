"""Putting launches together, so that the driver has few kernels to start."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphkit.backends.cuda.kernels import entries
from graphkit.backends.cuda.kernels.entries import Batch, Chain, Cycle, Entry, Link, Value
from graphkit.backends.cuda.kernels.launches import FAILED, Area, Chip, Launch
from graphkit.backends.cuda.kernels.thread import Kernel
from graphkit.backends.cuda.planning.actions import START_WORK, Action, Loop, can_link
from graphkit.backends.cuda.planning.rows import must_follow
from graphkit.compiler.memory import Temporary, byte_count
from graphkit.ir.sizes import symbols_of

#: Larger parameters make a start slower.
_BATCH_WORDS, _MAX_SMALL = 500, 24
#: For how many actions a launch may wait, while what it reads leaves the cache.
_PATIENCE = 10

_batch, _chain = functools.lru_cache(4096)(Batch), functools.lru_cache(1024)(Chain)


class Start(NamedTuple):
    """An entry on a grid of `blocks` by `rows`. A buffer among its words stands for its address."""

    entry: Entry
    blocks: int
    rows: int
    words: Sequence[Area | int]
    writes: Sequence[Area]

    @property
    def buffers(self) -> list[Area]:
        """Those that it uses."""
        return [x for x in self.words if not isinstance(x, int)]


def started(actions: Sequence[Action], inputs: set[Area], chip: Chip) -> Iterator[Any]:
    """The same work, with a `Start` in place of launches and of loops that run in blocks."""
    main, last = _with_updates_last(actions, inputs)
    small: list[Launch] = []
    for group in [*_near_and_alike(main), *_alike(last), [None]]:
        action = group[0]
        is_small = len(group) == 1 and can_link(action) and action.work <= 2 * START_WORK
        if small and (not is_small or len(small) == _MAX_SMALL):
            yield from _side_by_side(small, chip) if len(small) == 1 else [_chained(small, 1, chip)]
            small = []
        if is_small:
            small.append(action)
        elif isinstance(action, Launch):
            yield from _side_by_side(group, chip)
        elif isinstance(action, Loop) and action.shares:
            yield _chained([action], action.shares, chip)
        elif action is not None:
            yield action


def _with_updates_last(actions: Sequence[Action], inputs: set[Area]) -> tuple[list[Any], list[Any]]:
    """Updates can wait until the end, and so can the merging of the sums that only they need."""
    main, last, used, written = [], [], set[Area](), set[Area]()
    for action in reversed(actions):
        can_wait = used.isdisjoint(action.writes) and written.isdisjoint(action.buffers)
        if can_wait and isinstance(action, Launch) and _is_last_kind(action, inputs):
            last.append(action)
        else:
            main.append(action)
            used.update(action.buffers)
            written.update(action.writes)
    return main[::-1], last[::-1]


def _is_last_kind(launch: Launch, inputs: set[Area]) -> bool:
    is_merge = isinstance(launch.buffers[0], Temporary) and launch.buffers[0] not in launch.writes
    return (is_merge or not inputs.isdisjoint(launch.writes)) and not launch.kernel.can_fail


def _near_and_alike(actions: Sequence[Any]) -> Iterator[list[Any]]:
    """The actions in groups. A launch waits a little for others with its kernel, if it can."""
    waiting: dict[Kernel, tuple[int, list[Launch]]] = {}
    for number, action in enumerate(actions):
        for kernel, (since, group) in list(waiting.items()):
            if number - since > _PATIENCE or any(must_follow(action, x) for x in group):
                yield waiting.pop(kernel)[1]
        if (
            isinstance(action, Launch)
            and action.work > 2 * START_WORK
            and not action.kernel.can_fail
        ):
            waiting.setdefault(action.kernel, (number, []))[1].append(action)
        else:
            yield [action]
    yield from (group for _, group in waiting.values())


def _alike(launches: Iterable[Launch]) -> list[list[Launch]]:
    """Groups with one kernel and grids of a similar size, in an order in which they can run."""
    groups: dict[Any, list[Launch]] = defaultdict(list)
    last_use: dict[Area, int] = defaultdict(int)
    last_write: dict[Area, int] = defaultdict(int)
    for x in launches:
        level = 1 + max(
            [*map(last_use.__getitem__, x.writes), *map(last_write.__getitem__, x.buffers)]
        )
        last_use |= {buffer: max(level, last_use[buffer]) for buffer in x.buffers}
        last_write |= dict.fromkeys(x.writes, level)
        groups[level, x.kernel, x.blocks.bit_length() // 6].append(x)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _side_by_side(launches: Sequence[Launch], chip: Chip) -> Iterator[Start]:
    arity = len(launches[0].buffers) + len(launches[0].numbers)
    room = max(1, _BATCH_WORDS // arity) if len(launches) > 1 else 1
    for first in range(0, len(launches), room):
        own = launches[first : first + room]
        words = [FAILED, *[word for x in own for word in (*x.buffers, *x.numbers)]]
        blocks = min(max(x.blocks for x in own), chip.blocks)
        writes = [buffer for x in own for buffer in x.writes]
        yield Start(_batch(own[0].kernel, arity, room), max(1, blocks), len(own), words, writes)


def _chained(actions: Sequence[Any], shares: int, chip: Chip) -> Start:
    words: list[Area | int] = [FAILED, shares]
    known: dict[Area, int] = {}

    def word(value: Area | int) -> int:
        if isinstance(value, int) or value not in known:
            words.append(value)
        return len(words) - 1 if isinstance(value, int) else known.setdefault(value, len(words) - 1)

    def moving(value: Value, counter: int, stride: int) -> Value:
        return value._replace(strides=(*value.strides, (counter, word(stride))))

    def item(action: Any, where: Callable[[Area], Value], counter: int) -> Link | Cycle:
        if isinstance(action, Launch):
            numbers = [Value(word(x)) for x in action.numbers]
            return Link(action.kernel, (*map(where, action.buffers), *numbers))
        repeat, (whole, own), arena = action.repeat, action.sizes, where(action.buffers[0])
        arena = moving(arena, entries.BLOCK, action.arena_bytes) if action.shares > 1 else arena
        inner = {x: arena._replace(offset=arena.offset + n) for x, n in action.offsets.items()}
        for buffer, outer in (repeat.fixed | repeat.sliced).items():
            inner[buffer] = where(outer)
            if action.shares > 1 and repeat.samples in symbols_of(*buffer.shape):
                inner[buffer] = moving(inner[buffer], entries.SHARE, byte_count(buffer, own))
            if buffer in repeat.sliced:
                inner[buffer] = moving(inner[buffer], counter, byte_count(buffer, whole))
        body = tuple(item(x, inner.__getitem__, counter + 1) for x in action.body)
        stop = None if repeat.stop is None else where(repeat.stop)
        return Cycle(Value(word(action.length)), repeat.is_reversed, stop, body)

    items = tuple(item(x, lambda buffer: Value(word(buffer)), entries.FIRST_STEP) for x in actions)
    writes = [buffer for x in actions for buffer in x.writes]
    return Start(_chain(items, len(words)), min(shares, chip.blocks), 1, words, writes)
