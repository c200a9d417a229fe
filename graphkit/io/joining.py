"""Internal: several deserializers as one, with their sequences matched by id."""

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
        ids, places = self._first.ids[index], [found[index] for found in self._places]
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

    @cached_property
    def _places(self) -> list[list[np.ndarray]]:
        """For each other deserializer and each chunk, the places of the sequences that match."""
        ends = self._first.bounds[1:-1]
        return [np.split(_match(self._first, other), ends) for other in self._others]

    def decode(self, minibatch: Chunk, decoding: Decoding) -> Chunk:
        for part in self._parts:
            minibatch = part.decode(minibatch, decoding)
        return minibatch


class _Index:
    """A deserializer's sequences by id. A sequence's place is its number, counted across chunks."""

    def __init__(self, deserializer: Deserializer) -> None:
        self.deserializer = deserializer
        self._latest: dict[int, Chunk] = {}
        self._counts: dict[int, int] = {}

    def read(self, index: int) -> Chunk:
        if index not in self._latest or not self.deserializer.is_constant:
            chunk = self.deserializer.read(index)
            if len(chunk) != self._counts.setdefault(index, len(chunk)):
                raise ValueError(
                    f"chunk {index} of {self.deserializer} had {self._counts[index]} sequences and "
                    f"now has {len(chunk)}, so they cannot be joined to the others."
                )
            self._latest = {index: chunk}
        return self._latest[index]

    @cached_property
    def ids(self) -> list[np.ndarray]:
        """The ids in each chunk. Where the data has none, they are the places."""
        ids, count = [], 0
        for chunk in map(self.read, range(self.deserializer.chunk_count)):
            places = np.arange(count, count + len(chunk), dtype=np.uint64)
            ids.append(places if chunk.ids is None else chunk.ids)
            count += len(chunk)
        return ids

    @cached_property
    def bounds(self) -> np.ndarray:
        """The first place of each chunk, and then the number of sequences."""
        return offsets(np.array([len(ids) for ids in self.ids]))

    def gather(self, places: np.ndarray) -> Chunk:
        """The sequences at these places."""
        if not len(places):
            return self.read(0)[:0]
        bounds = self.bounds
        homes = bounds.searchsorted(places, "right") - 1
        parts = [self.read(i)[places[homes == i] - bounds[i]] for i in np.unique(homes).tolist()]
        return Chunk.concatenate(parts)[homes.argsort(kind="stable").argsort()]


def _match(first: _Index, other: _Index) -> np.ndarray:
    """For each sequence of `first`, the place of its id in `other`, or -1."""
    wanted, offered = np.concatenate(first.ids), np.concatenate(other.ids)
    if wanted.dtype.kind != offered.dtype.kind:  # one file has names where the other has numbers
        wanted, offered = wanted.astype(str), offered.astype(str)
    if np.array_equal(wanted, offered):  # even if ids repeat, as in files that were put end to end
        return np.arange(len(wanted))
    if not len(offered):
        raise ValueError(f"{other.deserializer} has no sequences to join.")
    known, places, counts = np.unique(offered, return_index=True, return_counts=True)
    nearest = known.searchsorted(wanted).clip(max=len(known) - 1)
    is_found = known[nearest] == wanted
    problem = f"cannot join {other.deserializer} to {first.deserializer}"
    if (is_unclear := is_found & (counts[nearest] > 1)).any():
        at = nearest[is_unclear.argmax()]
        raise ValueError(
            f"{problem}: {counts[at]} of its sequences have the id {known[at]}. Give each sequence "
            "an id of its own, or list this deserializer first."
        )
    # Without ids, one lost line shifts all that follow, and only the count gives that away.
    have_ids = first.deserializer.has_ids, other.deserializer.has_ids
    if not any(have_ids) and (count := len(np.unique(wanted))) != len(known):
        raise ValueError(
            f"{problem}: they have {len(known)} and {count} sequences, and no ids to pair them by."
        )
    if not (all(have_ids) or is_found.all()):
        raise ValueError(
            f"{problem}: it has no sequence {wanted[is_found.argmin()]}. Sequences without ids are "
            "numbered from 0; give ids in both."
        )
    return np.where(is_found, places[nearest], -1)
