"""Internal: a file that is indexed when it is opened, and read in parts long afterwards."""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import NamedTuple

from graphkit.files import FileName, user_path

_HEAD_BYTES = 4096
#: A file up to this size has a checksum, so that it may be written again with the same bytes.
_SMALL_BYTES = 16 << 20


class _Stamp(NamedTuple):
    size: int
    time: int
    #: A small file can be written twice in one tick of the clock.
    head: bytes


class FileChangedError(ValueError):
    """What is known about a file no longer holds. No source skips this, whatever `max_errors`."""


class WatchedFile:
    """A file that must stay as it is. It is never kept open, so forked workers share no offset."""

    def __init__(self, filename: FileName) -> None:
        self.path = user_path(filename).absolute()
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise ValueError(f"{self.path} is not a plain file, as a reader needs to seek in it.")
        with self.path.open("rb") as file:
            self._stamp = _stamp(file)
            self.size = self._stamp.size
            self._checksum = _checksum(file) if self.size <= _SMALL_BYTES else None

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """The file, to be read. If it has changed by the end of the block, that is the error."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise self._changed("been moved or deleted") from None
        with file:
            before = _stamp(file)
            if before != self._stamp:
                may_be_same = self._checksum is not None and before.size == self.size
                if not (may_be_same and _checksum(file) == self._checksum):
                    raise self._changed("changed")
                self._stamp = before
            file.seek(0)
            try:
                yield file
            finally:
                if _stamp(file) != before:
                    raise self._changed("changed") from None

    def read(self, begin: int, length: int) -> bytes:
        """Up to `length` bytes from byte `begin`."""
        with self.open() as file:
            file.seek(begin)
            return file.read(length)

    def _changed(self, how: str) -> FileChangedError:
        return FileChangedError(
            f"{self.path} has {how} since it was opened. Make a new deserializer to read it again."
        )


def _stamp(file: BufferedReader) -> _Stamp:
    file.seek(0)
    head, status = file.read(_HEAD_BYTES), os.fstat(file.fileno())
    return _Stamp(status.st_size, status.st_mtime_ns, head)


def _checksum(file: BufferedReader) -> int:
    file.seek(0)
    return zlib.crc32(file.read())
