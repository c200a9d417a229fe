"""Internal: sweep after sweep as one line of sequences, and the cutting of minibatches from it."""

from typing import NamedTuple

import numpy as np

from graphkit.io.chunks import Chunk
from graphkit.io.shuffling import Pile, Piles


class Position(NamedTuple):
    """Where the next sequence is, and how much came before it."""

    sweep: int = 0
    window: int = 0
    pile: int = 0
    offset: int = 0
    sequences: int = 0
    samples: int = 0


class Request(NamedTuple):
    """The size of one worker's minibatch. Sequences go to the workers in turn."""

    size: int
    workers: int
    rank: int
    counts_sequences: bool = False


class Cut(NamedTuple):
    """A minibatch, and the position after it."""

    chunk: Chunk
    end: Position
    ends_sweep: bool


class Timeline:
    """The caller holds the position, so a read that fails loses nothing."""

    def __init__(self, piles: Piles, max_samples: int, max_sweeps: int) -> None:
        self._piles = piles
        self._max_samples = max_samples
        self._max_sweeps = max_sweeps

    def cut(self, start: Position, request: Request) -> Cut | None:
        """The whole sequences from `start` that fit, and at least one. None if none are left."""
        parts: list[Chunk] = []
        at, room = start, request.size
        while room > 0 and at.sweep < self._max_sweeps and at.samples < self._max_samples:
            pile = self._piles.get(at.sweep, at.window, at.pile)
            stop = self._limit(pile, at)
            first = at.offset + (request.rank - at.sequences) % request.workers
            own = np.arange(first, min(stop, first + room * request.workers), request.workers)
            sizes = np.ones_like(own) if request.counts_sequences else pile.sizes[own]
            totals = sizes.cumsum()
            count = int(totals.searchsorted(room, "right"))
            if len(own) and not parts:
                count = max(count, 1)
            if count:
                parts.append(pile.chunk[first : own[count - 1] + 1 : request.workers])
                room -= int(totals[count - 1])
            if room <= 0:
                stop = int(own[count - 1]) + 1
            elif count < len(own):
                stop, room = int(own[count]), 0
            at = self._advance(at, pile, stop)
        return Cut(Chunk.concatenate(parts), at, at.sweep > start.sweep) if parts else None

    def _limit(self, pile: Pile, at: Position) -> int:
        """The first sequence of the pile that would begin at or after `max_samples`."""
        if at.offset and at.offset >= len(pile.chunk):
            raise ValueError("the position is past the end of the data, which must have changed.")
        left = min(self._max_samples - at.samples, int(pile.bounds[-1]))
        return int(pile.bounds[:-1].searchsorted(pile.bounds[at.offset] + left))

    def _advance(self, at: Position, pile: Pile, offset: int) -> Position:
        """Move to an offset in the pile, and from its end to the next sequence or sweep."""
        sweep, window, number = at.sweep, at.window, at.pile
        sequences = at.sequences + offset - at.offset
        samples = at.samples + int(pile.bounds[offset] - pile.bounds[at.offset])
        while offset == len(pile.chunk):
            window, number = (window + number + 1, 0) if pile.is_last else (window, number + 1)
            if window == self._piles.deserializer.chunk_count:
                if not sequences:
                    raise ValueError("the source has no sequences to read.")
                return Position(sweep + 1, 0, 0, 0, sequences, samples)
            pile, offset = self._piles.get(sweep, window, number), 0
        return Position(sweep, window, number, offset, sequences, samples)
