"""A computation that is lowered once and run many times."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import backends, ir
from graphkit.axis import FreeDimension
from graphkit.graph import upward
from graphkit.graph.lower import Lowering, Tensor
from graphkit.graph.nodes import GraphNode, Variable
from graphkit.graph.run import precision
from graphkit.graph.run.feeding import Feeder, Minibatch, match_keys, settle_from_data
from graphkit.graph.run.grouping import is_very_ragged
from graphkit.graph.run.groups import InGroups
from graphkit.graph.run.numbers import Numbers
from graphkit.graph.run.stages import ReadyProgram, Stages, take_answers

#: Builds the results, and records any updates, in a lowering.
Build = Callable[[Lowering], Sequence[ir.Node | Tensor]]

_MAX_REMEMBERED = 256
_ON_HOST = (type(None), backends.CpuBackend, backends.ReferenceBackend)


class Plan:
    """Takes the user's data for `fed`, and runs what `build` describes.

    `known` are the inputs that the user may name. For `is_detached`, see `Stages`.
    """

    def __init__(
        self,
        fed: Sequence[Variable],
        known: Sequence[Variable],
        build: Build,
        is_training: bool = False,
        is_detached: bool = False,
    ) -> None:
        self.fed, self._known, self._build = list(fed), list(known), build
        self._is_training, self._is_detached = is_training, is_detached
        #: For each `past_value`, the last steps of the last minibatch.
        self.carried: dict[GraphNode, np.ndarray] = {}
        self._feed: Feeder | None = None
        #: For minibatches with sparse rows of very different sizes.
        self._feed_in_pieces: Feeder | None = None
        #: For each feed and kind of lowering, the one that holds for most sizes.
        self._general: dict[tuple[Any, ...], Stages] = {}
        #: For each feed, the lowering for very ragged minibatches, or None if there can be none.
        self._grouped: dict[Feeder, InGroups | None] = {}
        self._resuming: Plan | None = None
        self._keys: dict[tuple[Any, ...], list[Any]] = {}
        #: For a stage and its sizes, the program, or the lowering to go on with in its place.
        self._calls: dict[tuple[Any, ...], ReadyProgram | tuple[Numbers, Stages]] = {}
        self._ready: dict[tuple[Any, ...], tuple[ReadyProgram, list[Any]]] = {}
        precision.watch(self)

    def forget_calls(self) -> None:
        """Drop what is ready to run. A call that is being prepared writes to the old dicts."""
        self._calls = {}
        self._ready = {}

    def run(self, arguments: Any, as_numpy: bool = True) -> list[Any]:
        """The results for the user's data. Unless `as_numpy`, those of a GPU stay on it."""
        call, arrays = self.prepare(arguments)
        return call(arrays if as_numpy else backends.Request(arrays))

    def prepare(self, arguments: Any, memory: Any = None) -> tuple[ReadyProgram, list[np.ndarray]]:
        """Check and convert the data, changing nothing. Data like the last needs neither.

        `memory` has what user functions gave in the pass that this one replays.
        """
        if type(arguments) is np.ndarray and len(self.fed) == 1:
            arguments = {self.fed[0]: arguments}
        signature: Any = [backends.in_force()]
        try:
            for key, data in arguments.items():
                signature += key, type(data), data.shape, data.dtype
            signature = tuple(signature)
            call, keys = self._ready[signature]
        except (AttributeError, KeyError, TypeError):
            pass
        else:
            return call, list(map(arguments.__getitem__, keys))
        arguments, keys = self.match(arguments)
        given = [arguments[key] for key in keys]
        if self._feed is None:
            for variable, data in zip(self.fed, given, strict=True):
                settle_from_data(variable, data)
            self._feed = Feeder(self.fed)
        minibatch = self._feed.converted(given)
        if minibatch.continues is not None:
            return self._resume(given, minibatch.continues, memory)
        return self._finish(minibatch, signature, given, keys, memory)

    def _feed_for(self, minibatch: Minibatch) -> Feeder:
        assert self._feed is not None
        if not minibatch.uneven:
            return self._feed
        # Inputs only ever join, since a program for each set of them would be too many.
        feed = self._feed_in_pieces or self._feed
        if not feed.in_pieces.issuperset(minibatch.uneven):
            feed = Feeder(self.fed, in_pieces=feed.in_pieces.union(minibatch.uneven))
            self._feed_in_pieces = feed
        return feed

    def _finish(
        self, minibatch: Minibatch, signature: Any, given: list[Any], keys: list[Any], memory: Any
    ) -> tuple[ReadyProgram, list[np.ndarray]]:
        feed, ready = self._feed_for(minibatch), self._ready
        groups = self._in_groups(feed) if is_very_ragged(minibatch) else None
        if groups and (prepared := groups.prepare(minibatch)):
            return prepared
        arrays = feed.laid_out(minibatch)
        sizes = dict(fed := feed.sizes(arrays))
        lowered, numbers, number, count = self._in_general(feed), Numbers(), 0, None
        if memory is None and lowered.measures_python_calls:
            memory = {}
        while True:
            key = (backends.in_force(), lowered, number, *sizes.values())
            if (call := self._calls.get(key)) is None:
                holds = lowered.stages[number].holds_for(sizes)
                other = None if holds else self._with_more(feed, numbers, fed, sizes)
                _remember(self._calls, key, call := other or lowered.call(number, dict(sizes)))
            if not isinstance(call, ReadyProgram):
                numbers, lowered = call
                number = numbers.settled(fed, sizes)
                sizes = dict(itertools.islice(sizes.items(), len(fed) + number))
            elif questions := lowered.stages[number].questions:
                count, number = take_answers(questions, call(arrays, memory), sizes), number + 1
            else:
                break
        if number and memory:  # what was measured is what the last stage must get
            call = call.remembering(memory)
        is_direct = number == 0 and len(arrays) == len(given)
        if is_direct and isinstance(signature, tuple) and all(map(operator.is_, arrays, given)):
            _remember(ready, signature, (call, keys))
        return call if count is None else call._replace(sample_count=count), arrays

    def match(self, arguments: Any) -> tuple[Mapping[Any, Any], list[Any]]:
        """The data as a mapping, and its key for each of `fed`."""
        if type(arguments) is dict and (keys := self._keys.get(tuple(arguments))) is not None:
            return arguments, keys
        arguments, keys = match_keys(arguments, self.fed, self._known)
        _remember(self._keys, tuple(arguments), keys)
        return arguments, keys

    def _in_general(self, feed: Feeder) -> Stages:
        if (key := (feed, _kind_of_lowering())) not in self._general:
            self._general[key] = self._lower(feed, None)
        return self._general[key]

    def _in_groups(self, feed: Feeder) -> InGroups | None:
        # A GPU takes about as long for a step of few sequences as for one of many.
        is_on_host = isinstance(backends.in_force(), _ON_HOST)
        if self._is_detached or not is_on_host or _kind_of_lowering() is not Lowering:
            return None
        if feed not in self._grouped:
            self._grouped[feed] = InGroups.lowered(
                feed, self._build, self._is_training, self.carried
            )
        return self._grouped[feed]

    def _lower(self, feed: Feeder, sizes: Mapping[str, int] | None) -> Stages:
        lowering = _kind_of_lowering()(feed, sizes, self._is_training)
        lowering.turn_limits = {}
        results = self._build(lowering)
        upward.require_same_data(lowering)
        return Stages(lowering, results, self._is_detached, self.carried)

    def _with_more(
        self, feed: Feeder, numbers: Numbers, fed: Mapping[str, int], sizes: Mapping[str, int]
    ) -> tuple[Numbers, Stages] | None:
        """With numbers for its symbols, each op either copes or explains what is wrong.

        Those of the empty axes often do, as when a cache starts empty for prompts of any length.
        """
        for more in numbers.more(fed, sizes):
            if not more.are_few:
                return more, self._lower(feed, dict(more.fed + more.measured))
            with contextlib.suppress(ir.ShapeError):
                if (key := (feed, _kind_of_lowering(), more)) not in self._general:
                    self._general[key] = self._lower(feed, dict(more.fed + more.measured))
                return more, self._general[key]
        return None

    def _resume(
        self, given: list[Any], continues: np.ndarray, memory: Any
    ) -> tuple[ReadyProgram, list[np.ndarray]]:
        """Prepare a twin of this plan, which is also fed what the last minibatch left."""
        assert self._feed is not None
        delays = self._in_general(self._feed).delays
        last = continues.nonzero()[0][-1]
        if any(delay not in self.carried or len(self.carried[delay]) <= last for delay in delays):
            raise ValueError(
                f"sequence {last} is marked as continued, but there is no earlier one."
            )
        if self._resuming is None:
            self._resuming = self._resuming_twin(delays)
        twin, rows = self._resuming, np.minimum(np.arange(len(continues)), last)
        given = [*given, continues, *[self.carried[delay][rows] for delay in delays]]
        assert twin._feed is not None
        return twin._finish(twin._feed.converted(given), None, given, [], memory)

    def _resuming_twin(self, delays: list[GraphNode]) -> Plan:
        flags = Variable((), np.float32)
        earlier = {
            delay: Variable(
                (FreeDimension,) * (self.carried[delay].ndim - 1), self.carried[delay].dtype
            )
            for delay in delays
        }
        build = self._build

        def build_resumed(lowering: Lowering) -> Sequence[ir.Node | Tensor]:
            lowering.resumed = {delay: (flags, steps) for delay, steps in earlier.items()}
            return build(lowering)

        fed = [*self.fed, flags, *earlier.values()]
        twin = Plan(fed, [], build_resumed, self._is_training, self._is_detached)
        twin._feed, twin.carried = Feeder(fed), self.carried
        return twin


class Plans(dict[Any, Plan]):
    """The plans of one owner. A copy starts empty, as plans point at the original's parameters."""

    @functools.cached_property
    def is_sparse(self) -> dict[Variable, bool]:
        """For each result that they have given, whether the user gets it as a sparse matrix."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()

    def print_times(self) -> None:
        """Print what the backends have measured of their programs."""
        plans = dict.fromkeys(x for plan in self.values() for x in (plan, plan._resuming) if x)
        lowered = [x for y in plans for x in (*y._general.values(), *y._grouped.values()) if x]
        for stage in [stage for x in lowered for stage in x.all_stages]:
            for text in filter(None, [x.times() for x in stage.loaded.values()]):
                print(text)


def _kind_of_lowering() -> type[Lowering]:
    """A debugging backend may bring its own."""
    return getattr(backends.in_force(), "lowering", None) or Lowering


def _remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value
