"""The deserializer of CNTK's text format."""

import mmap
import re
from typing import Any

import numpy as np

from graphkit.backends.compiling import undisturbed
from graphkit.files import FileName
from graphkit.io import deserializer
from graphkit.io.chunks import Chunk
from graphkit.io.streams import StreamInformation, definitions, refuse_transforms
from graphkit.io.watched import WatchedFile

# The start of a line that has more than comments, with its sequence id if it has one.
_DATA_LINE = re.compile(
    rb"(?<![^\r\n])(?:\xef\xbb\xbf)?[ \t]*+(\d*+)[ \t]*+(?:\|#[^|\r\n]*+)*+\|(?!#)"
)


class CTFDeserializer(deserializer.Deserializer):
    """Reads `streams`, a `StreamDefs`, from lines such as `7 |x 0.5 2 |y 3:1`."""

    def __init__(self, filename: FileName, streams: Any) -> None:
        wanted = definitions(streams)
        refuse_transforms(wanted)
        if not wanted:
            raise ValueError("a CTFDeserializer needs at least one stream.")
        self._fields: dict[StreamInformation, str] = {}
        for number, (name, s) in enumerate(wanted.items()):
            if not re.fullmatch(r"[^\s|#][^\s|]*", s.stream_alias):
                raise ValueError(f"{s.stream_alias!r} cannot be the name of a field in a CTF file.")
            storage = "sparse" if s.is_sparse else "dense"
            layout = storage, s.get("dtype", np.float32), s.get("dim"), s.defines_mb_size
            self._fields[StreamInformation(name, number, *layout)] = s.stream_alias
        self.streams = list(self._fields)
        self._file = WatchedFile(filename)
        if not self._file.size:
            raise ValueError(f"{self._file} is empty.")
        with (
            self._file.open() as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            first = _DATA_LINE.search(text)
            self.has_ids = bool(first and first[1])
            self._bounds = [0]
            at = first.start() if first else len(text)
            while self._bounds[-1] < len(text):
                at = self._next_sequence(text, at + deserializer.CHUNK_BYTES)
                self._bounds.append(at)
        self.chunk_count = len(self._bounds) - 1

    def __str__(self) -> str:
        return str(self._file)

    def _next_sequence(self, text: mmap.mmap, at: int) -> int:
        """A place from `at` on where a sequence surely starts, or the end of the text."""
        ids = set()
        for line in _DATA_LINE.finditer(text, at):
            if line[1]:
                ids.add(int(line[1]))
            if not self.has_ids or len(ids) > 1:
                return line.start()
        return len(text)

    def read(self, index: int) -> Chunk:
        """Internal: one of the chunks."""
        with undisturbed():
            from graphkit.io.ctf.chunk import Text

        text = Text(self._file, self._bounds[index], self._bounds[index + 1])
        return text.parse(self._fields, self.has_ids)
