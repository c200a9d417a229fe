"""Internal: several deserializers as one, with their sequences matched by id."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from graphkit.io.chunks import Chunk, offsets
from graphkit.io.deserializer import Decoding, Deserializer


class Joined(Deserializer):
    """The first deserializer's sequences, in its order, without those that another one lacks."""

    def __init__(self, parts: Sequence[Deserializer]) -> None:
        self._parts = parts
        self._first, *self._others = map(_Index, parts)
        self.streams = [stream for part in parts for stream in part.streams]
        self.chunk_count = parts[0].chunk_count
        self.is_constant = all(part.is_constant for part in parts)
        self.decodes_late = any(part.decodes_late for part in parts)

    def read(self, index: int) -> Chunk:
        ids = self._first.ids[index]
        places = [other.find(ids) for other in self._others]
        matched = np.flatnonzero(np.min(places, axis=0) >= 0)
        streams = self._first.read(index)[matched].streams
        for other, found in zip(self._others, places, strict=True):
            streams |= other.gather(found[matched]).streams
        if lost := len(ids) - len(matched):
            message = (
                f"{lost} of {len(ids)} sequences are left out: a deserializer lacks their ids."
            )
            warnings.warn(message, stacklevel=2)
        return Chunk(streams)

    def decode(self, minibatch: Chunk, decoding: Decoding) -> Chunk:
        for part in self._parts:
            minibatch = part.decode(minibatch, decoding)
        return minibatch


class _Index:
    """A deserializer's sequences by id. A sequence's place is its number, counted across chunks."""

    def __init__(self, deserializer: Deserializer) -> None:
        self._deserializer = deserializer
        self._latest: dict[int, Chunk] = {}

    def read(self, index: int) -> Chunk:
        if index not in self._latest or not self._deserializer.is_constant:
            self._latest = {index: self._deserializer.read(index)}
        return self._latest[index]

    @cached_property
    def ids(self) -> list[np.ndarray]:
        """The ids in each chunk. Where the data has none, they are the places."""
        ids, count = [], 0
        for chunk in map(self.read, range(self._deserializer.chunk_count)):
            places = np.arange(count, count + len(chunk), dtype=np.uint64)
            ids.append(places if chunk.ids is None else chunk.ids)
            count += len(chunk)
        return ids

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(np.concatenate(self.ids), return_index=True)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The first place that has each id, or -1."""
        known, places = self._sorted
        if known.dtype.kind != ids.dtype.kind:  # one file has names where the other has numbers
            known, ids = known.astype(str), ids.astype(str)
            known, places = np.sort(known), places[known.argsort()]
        if not len(known):
            return np.full(len(ids), -1)
        nearest = known.searchsorted(ids).clip(max=len(known) - 1)
        return np.where(known[nearest] == ids, places[nearest], -1)

    def gather(self, places: np.ndarray) -> Chunk:
        """The sequences at these places."""
        if not len(places):
            return self.read(0)[:0]
        bounds = offsets(np.array([len(ids) for ids in self.ids]))
        homes = bounds.searchsorted(places, "right") - 1
        parts = [self.read(i)[places[homes == i] - bounds[i]] for i in np.unique(homes).tolist()]
        return Chunk.concatenate(parts)[homes.argsort(kind="stable").argsort()]
