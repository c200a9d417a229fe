"""The source of minibatches from files."""

import functools
import math
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from graphkit.device import DeviceKind, require_device, use_default_device
from graphkit.io.ahead import Ahead
from graphkit.io.chunks import Chunk
from graphkit.io.deserializer import Decoding, Deserializer
from graphkit.io.joining import Joined
from graphkit.io.minibatch import (
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    MinibatchData,
    sequence_data,
    whole_number,
    worker_share,
)
from graphkit.io.shuffling import Piles, Shuffle
from graphkit.io.streams import StreamInformation
from graphkit.io.timeline import Cut, Position, Request, Timeline
from graphkit.io.user_deserializer import UserChunks, UserDeserializer
from graphkit.variables import Record

#: How many chunks are shuffled together, unless a source is told otherwise.
DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS = 128


class MinibatchSource:
    """Minibatches from a deserializer, or from a list of them joined by sequence id.

    It repeats for ever, unless it has `max_samples` or `max_sweeps`. With `randomize`, each sweep
    is shuffled within a window of chunks or of samples, which is held in memory. `frame_mode`
    insists on sequences of one step, and `truncation_length` cuts long ones into pieces. Images are
    decoded on several threads unless `multithreaded_deserializer` is False, and up to `max_errors`
    unreadable ones are skipped, with a warning unless `trace_level` is 0.
    """

    def __init__(
        self,
        deserializers: Any,
        max_samples: int = INFINITELY_REPEAT,
        max_sweeps: int = INFINITELY_REPEAT,
        randomization_window_in_chunks: int = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
        randomization_window_in_samples: int = 0,
        randomization_seed: int = 0,
        trace_level: Any = 1,
        multithreaded_deserializer: bool | None = None,
        frame_mode: bool = False,
        truncation_length: int = 0,
        randomize: bool = True,
        max_errors: int = 0,
    ) -> None:
        self._is_infinite = max_samples == max_sweeps == INFINITELY_REPEAT
        if INFINITELY_REPEAT not in (max_samples, max_sweeps):
            raise ValueError("give max_samples or max_sweeps, not both.")
        if frame_mode and truncation_length:
            raise ValueError("give frame_mode or truncation_length, not both.")
        self._deserializer = _combine(deserializers)
        self._seed = whole_number(randomization_seed, "randomization_seed")
        window = _window(randomization_window_in_chunks, randomization_window_in_samples)
        self._timeline = Timeline(
            Piles(self._deserializer, Shuffle(self._seed, *window) if randomize else None),
            whole_number(max_samples, "max_samples", least=1),
            1 if max_samples == FULL_DATA_SWEEP else whole_number(max_sweeps, "max_sweeps"),
        )
        self._frame_mode = frame_mode
        self._truncation_length = whole_number(truncation_length, "truncation_length")
        self._max_errors = whole_number(max_errors, "max_errors")
        self._warns = getattr(trace_level, "value", trace_level) != 0
        self._uses_threads = multithreaded_deserializer is None or multithreaded_deserializer
        self._position = Position()
        self._errors = 0
        self._ahead, self._device = Ahead(), None
        # Truncation: how many sequences are under way, the step they have reached, and their data.
        self._slots = self._step = 0
        self._under_way: Cut | None = None
        #: The streams by name: `source.streams.features`.
        self.streams = Record(**{stream.name: stream for stream in self._deserializer.streams})

    def __getitem__(self, name: str) -> StreamInformation:
        return self.stream_info(name)

    def stream_infos(self) -> list[StreamInformation]:
        """The streams."""
        return list(self._deserializer.streams)

    def stream_info(self, name: str) -> StreamInformation:
        """The stream of this name."""
        if name not in self.streams:
            raise ValueError(f"no stream is named {name!r}; the streams are {self.stream_infos()}.")
        return self.streams[name]

    def is_infinite(self) -> bool:
        """Whether it repeats for ever."""
        return self._is_infinite

    def next_minibatch(
        self,
        minibatch_size_in_samples: int,
        input_map: Mapping[Any, StreamInformation] | None = None,
        device: Any = None,
        num_data_partitions: int | None = None,
        partition_index: int | None = None,
    ) -> dict[Any, MinibatchData]:
        """The next whole sequences that fit and at least one, or `{}` when none are left.

        The keys are the streams, or the keys of an `input_map` from variables to streams. With
        `num_data_partitions`, the size and the sequences are shared out among that many workers.
        """
        require_device(device)
        self._device = device
        size = whole_number(minibatch_size_in_samples, "the minibatch size", least=1)
        workers, rank = worker_share(num_data_partitions, partition_index)
        names = self._names(input_map)
        request = Request(max(1, size // workers + (rank < size % workers)), workers, rank)
        continues = self._step > 0
        cut = self._next_piece(request) if self._truncation_length else self._next_whole(request)
        return self._delivered(cut, names, continues)

    def _next_share(
        self, size: int, input_map: Mapping[Any, Any], workers: int, rank: int
    ) -> dict[Any, MinibatchData]:
        """A worker's share of the very minibatch that a single process would get, or `{}`.

        So all workers are at one position, from which any number of them can go on.
        """
        continues, request = self._step > 0, Request(size, 1, 0)
        if not self._truncation_length:
            cut = self._next_whole(request, slice(rank, None, workers))
        elif cut := self._next_piece(request):
            cut = cut._replace(chunk=cut.chunk[rank::workers])
        return self._delivered(cut, self._names(input_map), continues)

    def _delivered(
        self, cut: Cut | None, names: list[tuple[Any, str]], continues: bool
    ) -> dict[Any, MinibatchData]:
        if cut is None:
            return {}
        self._position, streams = cut.end, cut.chunk.streams
        if not len(cut.chunk):
            return {}
        return {
            key: sequence_data(streams[n], self.streams[n], cut.ends_sweep, continues)
            for key, n in names
        }

    def _names(self, input_map: Mapping[Any, Any] | None) -> list[tuple[Any, str]]:
        """Each key of a minibatch, with the name of its stream."""
        streams = input_map or {stream: stream for stream in self.stream_infos()}
        return [(key, self[getattr(s, "name", s)].name) for key, s in streams.items()]

    def _next_whole(self, request: Request, share: slice | None = None) -> Cut | None:
        start, ends_sweep = self._position, False
        while cut := self._timeline.cut(start, request):
            if self._frame_mode and (steps := cut.chunk.longest().max()) > 1:
                raise ValueError(f"frame_mode needs sequences of one step, but one has {steps}.")
            if (chunk := self._ahead.take((start, request, share))) is None:
                chunk = self._decode(cut.chunk, start, request, share, self._skip)
            ends_sweep |= cut.ends_sweep
            if len(chunk) or (share is not None and self._any_readable(cut.chunk)):
                self._read_ahead(cut.end, request, share)
                return Cut(chunk, cut.end, ends_sweep)
            start = self._position = cut.end
        return None

    def _read_ahead(self, start: Position, request: Request, share: slice | None) -> None:
        """Only for a GPU, since training on the CPU leaves no core idle."""
        is_slow = self._deserializer.decodes_late and self._uses_threads
        if not is_slow or (self._device or use_default_device()).type() != DeviceKind.GPU:
            return
        with suppress(Exception):  # the next call meets the error again, in its turn
            if cut := self._timeline.cut(start, request):
                decode = functools.partial(self._decode, cut.chunk, start, request, share, _give_up)
                self._ahead.start((start, request, share), decode)

    def _any_readable(self, minibatch: Chunk) -> bool:
        """If no worker can read its share, all must go on, as `{}` on all would end the job."""
        trial = Decoding((), map, lambda error: None)
        singles = (minibatch[at : at + 1] for at in range(len(minibatch)))
        return any(len(self._deserializer.decode(single, trial)) for single in singles)

    def _next_piece(self, request: Request) -> Cut | None:
        """The next steps of a group of sequences. The position moves when all of them are over."""
        length = self._truncation_length
        if self._under_way is None:
            slots = self._slots or max(1, request.size // length)
            group = self._next_whole(request._replace(size=slots, counts_sequences=True))
            if group is None:
                return None
            self._slots, self._under_way = slots, group._replace(chunk=_longest_first(group.chunk))
        group, first = self._under_way, self._step
        piece = Chunk({name: s.steps(first, length) for name, s in group.chunk.streams.items()})
        if first + length < group.chunk.longest()[0]:
            self._step += length
            return Cut(piece, self._position, False)
        self._slots, self._step, self._under_way = 0, 0, None
        return group._replace(chunk=piece)

    def _decode(
        self, minibatch: Chunk, start: Position, request: Request, share: slice | None, skip: Any
    ) -> Chunk:
        """With a `share`, only the worker's own images are decoded."""
        minibatch = minibatch if share is None else minibatch[share]
        seed = self._seed, start.sequences, request.rank if share is None else share.start
        if not (self._deserializer.decodes_late and len(minibatch)):
            return minibatch
        if not self._uses_threads:
            return self._deserializer.decode(minibatch, Decoding(seed, map, skip))
        with ThreadPoolExecutor() as pool:
            return self._deserializer.decode(minibatch, Decoding(seed, pool.map, skip))

    def _skip(self, error: ValueError) -> None:
        if self._errors >= self._max_errors:
            raise error
        self._errors += 1
        if self._warns:
            warnings.warn(f"skipped {error}", stacklevel=2)

    def get_checkpoint_state(self) -> dict[str, int]:
        """The position, as a dict of integers."""
        extras = {"errors": self._errors, "slots": self._slots, "step": self._step}
        return self._position._asdict() | extras

    def restore_from_checkpoint(self, checkpoint: Mapping[str, int]) -> None:
        """Return to the position of a source that had the same data, seed and window."""
        keys = self.get_checkpoint_state().keys()
        if not (isinstance(checkpoint, Mapping) and checkpoint.keys() == keys):
            raise ValueError(f"{checkpoint!r} is not the checkpoint state of a MinibatchSource.")
        *fields, errors, slots, step = (whole_number(checkpoint[key], key) for key in keys)
        position = Position(*fields)
        if position.window + position.pile >= self._deserializer.chunk_count:
            raise ValueError("the checkpoint is past the end of the data, which must have changed.")
        if step and not self._truncation_length:
            raise ValueError("the checkpoint is from a source with a truncation_length.")
        self._position, self._errors = position, errors
        self._slots, self._step, self._under_way = slots, step, None

    @property
    def current_position(self) -> dict[str, int]:
        """The checkpoint state. Assigning one restores it."""
        return self.get_checkpoint_state()

    @current_position.setter
    def current_position(self, position: Mapping[str, int]) -> None:
        self.restore_from_checkpoint(position)


def _give_up(error: ValueError) -> None:
    raise error


def _combine(deserializers: Any) -> Deserializer:
    given = deserializers if isinstance(deserializers, (list, tuple)) else [deserializers]
    parts = [UserChunks(part) if isinstance(part, UserDeserializer) else part for part in given]
    if not (parts and all(isinstance(part, Deserializer) for part in parts)):
        raise TypeError(f"a source needs a deserializer or a list of them, not {deserializers!r}.")
    names = [stream.name for part in parts for stream in part.streams]
    if len(set(names)) < len(names):
        raise ValueError(f"every stream needs a name of its own, but the names are {names}.")
    return parts[0] if len(parts) == 1 else Joined(parts)


def _window(chunks: int, samples: int) -> tuple[float, float]:
    chunks = whole_number(chunks, "randomization_window_in_chunks")
    samples = whole_number(samples, "randomization_window_in_samples")
    if not samples:
        return chunks or DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, math.inf
    if chunks not in (0, DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS):
        raise ValueError("give the randomization window in chunks or in samples, not both.")
    return math.inf, samples


def _longest_first(group: Chunk) -> Chunk:
    """Sequences end from the last slot backwards, so those that go on stay in their slots."""
    lengths = group.longest()
    for name, sequences in group.streams.items():
        if not np.array_equal(sequences.lengths, lengths):
            raise ValueError(
                f"truncation_length needs streams of equal lengths, but {name!r} is shorter."
            )
    return group[np.argsort(-lengths, kind="stable")]
