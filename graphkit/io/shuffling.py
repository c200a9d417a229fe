"""Internal: the order of the sequences in a sweep.

A sweep shuffles the chunks and loads a window of them at a time. The window's sequences are dealt
at random into as many piles as it has chunks, and each pile is shuffled when its turn comes. That
makes every order of the window equally likely, and never needs a second copy of all of it.
"""

from typing import NamedTuple

import numpy as np

from graphkit.io.chunks import Chunk, offsets
from graphkit.io.deserializer import Deserializer


class Shuffle(NamedTuple):
    """A window closes when it has reached either of its sizes."""

    seed: int
    window_chunks: float
    window_samples: float


class Pile(NamedTuple):
    """Sequences in their final order."""

    chunk: Chunk
    #: The samples in each sequence.
    sizes: np.ndarray
    #: The samples before each sequence, and then their total.
    bounds: np.ndarray
    #: Whether it is the last of its window.
    is_last: bool


class Piles:
    """The piles of every sweep. Without `shuffle`, they are the chunks as they come."""

    def __init__(self, deserializer: Deserializer, shuffle: Shuffle | None) -> None:
        self.deserializer = deserializer
        self._shuffle = shuffle
        counted = [stream.name for stream in deserializer.streams if stream.m_defines_mb_size]
        if len(counted) > 1:
            raise ValueError(f"only one stream can have defines_mb_size, not all of {counted}.")
        self._counted = counted[0] if counted else None
        self._window_key: tuple[int, int] | None = None
        self._window: dict[int, Chunk] = {}
        self._hands: list[np.ndarray] = []
        self._latest: dict[tuple[int, int, int], Pile] = {}

    def get(self, sweep: int, window: int, pile: int) -> Pile:
        """A pile of the window that begins after `window` of the sweep's chunks."""
        key = (sweep, window, pile)
        if key not in self._latest:
            if self._window_key != (sweep, window):
                self._latest = {}
                self._load(sweep, window)
            chunk = self._deal(*key)
            sizes, is_last = self._sizes(chunk), pile + 1 == len(self._window)
            self._latest = {key: Pile(chunk, sizes, offsets(sizes), is_last)}
        return self._latest[key]

    def _sizes(self, chunk: Chunk) -> np.ndarray:
        """How many samples each sequence counts as."""
        return chunk.longest() if self._counted is None else chunk.streams[self._counted].lengths

    def _load(self, sweep: int, window: int) -> None:
        count, shuffle = self.deserializer.chunk_count, self._shuffle
        order = self._random(sweep).permutation(count) if shuffle else np.arange(count)
        kept = self._window if self.deserializer.is_constant and len(self._window) == count else {}
        self._window_key, self._window, samples = None, {}, 0
        for index in order[window:].tolist():
            chunk = self._window[index] = kept[index] if kept else self.deserializer.read(index)
            samples += self._sizes(chunk).sum()
            held = len(self._window)
            if not shuffle or held >= shuffle.window_chunks or samples >= shuffle.window_samples:
                break
        if shuffle:
            random, dtype = self._random(sweep, window), np.min_scalar_type(held)
            self._hands = [random.integers(0, held, len(c), dtype) for c in self._window.values()]
        self._window_key = (sweep, window)

    def _deal(self, sweep: int, window: int, pile: int) -> Chunk:
        chunks = list(self._window.values())
        if not self._shuffle:
            return chunks[0]
        if len(chunks) > 1:
            dealt = zip(chunks, self._hands, strict=True)
            chunks = [chunk[np.flatnonzero(hand == pile)] for chunk, hand in dealt]
        whole = Chunk.concatenate(chunks)
        return whole[self._random(sweep, window, pile).permutation(len(whole))]

    def _random(self, sweep: int, *place: int) -> np.random.Generator:
        assert self._shuffle
        # As in CNTK, the second sweep of one seed is the first sweep of the next.
        seeds = np.random.SeedSequence(self._shuffle.seed + sweep, spawn_key=place)
        return np.random.default_rng(seeds)
