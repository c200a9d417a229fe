"""Internal: a stretch of a CTF file as a chunk, or an error that says where it is wrong."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from graphkit.io.chunks import Chunk, Sequences, offsets, sparse_rows
from graphkit.io.ctf import parser
from graphkit.io.ctf.parser import Fault
from graphkit.io.streams import StreamInformation
from graphkit.io.watched import WatchedFile

_WORD = re.compile(rb"[^ \t\r\n|]*")
_FIELD = re.compile(rb"[^\r\n|]*")
_EXPECTED = {
    Fault.LINE_START: "a field such as '|name 1 2', after an optional sequence id, in UTF-8",
    Fault.REPEATED_FIELD: "each field only once on a line",
    Fault.NUMBER: "a number",
    Fault.TOO_MANY: "no more than {dim} values",
    Fault.PAIR: "index:number, as the stream is sparse",
    Fault.INDEX: "an index below {dim}",
    Fault.LARGE_ID: "a sequence id below 2**64",
    Fault.INTEGER: "a whole number that int64 can hold",
}


class Text:
    """The whole lines of a file from byte `begin` up to byte `end`."""

    def __init__(self, file: WatchedFile, begin: int, end: int) -> None:
        self._file, self._begin = file, begin
        self._bytes = np.empty(end - begin + 1, np.uint8)
        self._bytes[-1] = ord("\n")
        with file.open() as opened:
            opened.seek(begin)
            opened.readinto(self._bytes[:-1].data)

    def parse(self, fields: Mapping[StreamInformation, str], uses_ids: bool) -> Chunk:
        """The sequences of these streams, each read from its field."""
        lines, ids, has_id, starts = self._find(list(fields.values()))
        firsts = np.arange(len(lines))
        if uses_ids:
            firsts = np.flatnonzero(has_id)
            firsts = firsts[np.concatenate([[True], ids[firsts[1:]] != ids[firsts[:-1]]])]
        streams = {}
        for (stream, field), column in zip(fields.items(), starts.T, strict=True):
            lengths = np.add.reduceat(column > 0, firsts, dtype=np.int64)
            if not lengths.all():
                self._fail(lines[firsts[lengths.argmin()]], f"expected a field '|{field}'", stream)
            streams[stream.name] = Sequences(self._rows(stream, column[column > 0]), lengths)
        chunk = Chunk(streams, ids[firsts] if uses_ids else None)
        if (uneven := chunk.longest() < np.diff(firsts, append=len(lines))).any():
            problem = f"expected one of the streams {list(streams)} on every line of this sequence"
            self._fail(lines[firsts[uneven.argmax()]], problem)
        return chunk

    def _find(self, fields: list[str]) -> tuple[np.ndarray, ...]:
        names = [field.encode() for field in fields]
        joined = np.frombuffer(b"".join(names), np.uint8)
        bounds = offsets(np.array([len(name) for name in names]))
        most = self._count("|")
        lines, ids = np.empty(most, np.int64), np.empty(most, np.uint64)
        found = lines, ids, np.empty(most, bool), np.zeros((most, len(names)), np.int64)
        fault, count = parser.find_fields(self._bytes, joined, bounds, *found)
        self._check(fault, count)
        return tuple(array[:count] for array in found)

    def _rows(self, stream: StreamInformation, starts: np.ndarray) -> Any:
        text, dim = self._bytes, math.prod(stream.sample_shape)
        if stream.is_sparse:
            values = np.empty(self._count(":"), np.float32)
            columns, bounds = np.empty(len(values), np.int64), np.zeros(len(starts) + 1, np.int64)
            fault, at, doubtful = parser.read_sparse(text, starts, dim, values, columns, bounds)
        elif stream.dtype == np.int64:
            values, doubtful = np.empty((len(starts), dim), np.int64), []
            fault, at = parser.read_integers(text, starts, values)
        else:
            values = np.empty((len(starts), dim), np.float32)
            fault, at, doubtful = parser.read_dense(text, starts, values)
        self._check(fault, at, stream)
        for index, at in doubtful:
            values.flat[index] = self._nearest_float(at, stream)
        if stream.is_sparse:
            return sparse_rows(values[: bounds[-1]], columns[: bounds[-1]], bounds, dim)
        return values.reshape(len(starts), *stream.sample_shape)

    def _nearest_float(self, at: int, stream: StreamInformation) -> float:
        """A number so close to halfway between two float32s that it takes exact arithmetic."""
        word = self._word(at)
        with np.errstate(over="ignore"):
            sides = float(word) * (1 + 4 * parser.DOUBT * np.array([-1, 1]))
            below, above = sorted(sides.astype(np.float32).tolist())
        halfway = (below + above) / 2
        if math.isinf(halfway):
            self._fail(at, f"expected a number that float32 can hold, found {word[:40]!r}", stream)
        exact, tie = Decimal(word), Decimal.from_float(halfway)
        return halfway if exact == tie else below if exact < tie else above

    def _count(self, character: str) -> int:
        return int(np.count_nonzero(self._bytes == ord(character)))

    def _word(self, at: int, pattern: re.Pattern[bytes] = _WORD) -> str:
        match = pattern.match(self._bytes.data, at)
        assert match
        return match[0].decode(errors="replace")

    def _check(self, fault: Fault, at: int, stream: StreamInformation | None = None) -> None:
        dim = stream and math.prod(stream.sample_shape)
        if fault == Fault.TOO_FEW:
            found = len(self._word(at, _FIELD).split())
            self._fail(at, f"expected {dim} values, zeros included, found {found}", stream)
        if fault:
            expected = _EXPECTED[fault].format(dim=dim)
            self._fail(at, f"expected {expected}, found {self._word(at)[:40]!r}", stream)

    def _fail(self, at: int, problem: str, stream: StreamInformation | None = None) -> NoReturn:
        line, left = 0, self._begin + at
        with self._file.path.open(encoding="latin-1", newline="") as file:
            while left >= 0 and (text := file.readline()):
                line, left = line + 1, left - len(text)
        where = f", stream {stream.name!r}" if stream else ""
        raise ValueError(f"{self._file}, line {line}{where}: {problem}.")
