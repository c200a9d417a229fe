"""Internal: what a source needs from a file format."""

import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from graphkit.io.chunks import Chunk
from graphkit.io.streams import StreamInformation

#: How much of a text file is read at once. It is CNTK's size, so windows in chunks mean the same.
CHUNK_BYTES = 32 << 20


@dataclass
class Decoding:
    """What a source lends to the deserializers that decode a minibatch."""

    #: The same whenever the source returns to this minibatch.
    seed: tuple[int, ...]
    #: The built-in `map`, or that of a pool of threads.
    map: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
    #: Told of each sequence that is left out. It raises if that is one too many.
    skip: Callable[[ValueError], None]


class Deserializer(abc.ABC):
    """Data in chunks that fit in memory and can be read in any order. `str` names it."""

    streams: list[StreamInformation]
    chunk_count: int
    #: Whether a chunk is the same at every reading, so that it may be kept.
    is_constant = True
    #: Whether the data names its sequences. If not, they are numbered from 0.
    has_ids = False
    #: Whether `decode` has work to do.
    decodes_late = False

    @abc.abstractmethod
    def read(self, index: int) -> Chunk:
        """One of the chunks."""

    def decode(self, minibatch: Chunk, decoding: Decoding) -> Chunk:
        """Replace the rows that stand for data too large to keep, such as images, by that data."""
        return minibatch
