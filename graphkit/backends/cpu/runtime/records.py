"""One step's part of a table. It is made again only when a size that it depends on changes.

So a model whose key/value cache grows with each token plans just its attention anew.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from graphkit.backends.cpu.codegen import cache
from graphkit.backends.cpu.codegen.code import LAUNCH_CYCLES, Inside, Kernel
from graphkit.backends.cpu.runtime.driver import record_of
from graphkit.backends.cpu.runtime.host_calls import CallHost
from graphkit.backends.cpu.runtime.loops import Planner, Sizes, buffers_used
from graphkit.compiler.memory import byte_count
from graphkit.compiler.steps import Step


class _Watched(Mapping[str, int]):
    """Sizes that note which of them are read."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self.read = sizes, dict[str, int]()

    def __getitem__(self, name: str) -> int:
        self.read[name] = size = self._sizes[name]
        return size

    def __contains__(self, name: object) -> bool:
        return name in self._sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)


class Records:
    """A step's launches for known sizes. `is_updating` says that Ctrl-C must wait for it."""

    def __init__(
        self, step: Step, planner: Planner, sizes: Sizes, threads: int, is_updating: bool
    ) -> None:
        watched, self._threads, self._is_updating = _Watched(sizes), threads, is_updating
        self._launches = launches = planner(watched)
        #: The bytes of each buffer that it touches.
        self.buffers = {x: byte_count(x, watched) for x in buffers_used([step], [launches])[0]}
        self._read = watched.read
        words = [x for launch in launches for x in (launch.kernel, *launch.arguments)]
        self.kernels = [word for word in words if isinstance(word, Kernel)]
        #: The cycles of its largest launch that threads could share.
        self.largest = max([x.cycles for x in launches if x.chunks > 1], default=0)

    def hold_for(self, sizes: Sizes, threads: int) -> bool:
        """Whether planning again would give the same."""
        return threads == self._threads and self._read.items() <= sizes.items()

    @functools.cached_property
    def written(self) -> tuple[list[int], list[tuple[int, Any]], dict[int, CallHost]]:
        """The words; those that are offsets, with their buffers; and where calls of Python end."""
        words, mentions, calls = list[int](), list[tuple[int, Any]](), dict[int, CallHost]()
        addresses = dict(zip(self.kernels, cache.addresses(self.kernels), strict=True))
        for launch in self._launches:
            is_shared = launch.is_worth_sharing and self._threads > 1
            # Updates count as no work, so that Ctrl-C finds all of them made or none.
            cycles = 0 if self._is_updating else min(launch.cycles, 2**62) + LAUNCH_CYCLES
            for argument in record_of(launch, is_shared, cycles):
                if isinstance(argument, (int, Kernel)):
                    words.append(argument if isinstance(argument, int) else addresses[argument])
                else:
                    buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
                    mentions.append((len(words), buffer))
                    words.append(offset)
            if isinstance(launch.kernel, CallHost):
                assert not self._is_updating, "whatever can fail comes before the updates"
                calls[len(words)] = launch.kernel
        return words, mentions, calls
