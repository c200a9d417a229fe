"""Internal: reading the members of zip archives, from any thread or forked process."""

from __future__ import annotations

import io
import os
import threading
import zipfile
from pathlib import Path
from typing import Any

from graphkit.io.watched import WatchedFile


class Archives:
    """Any number of archives. Only their tables of contents are kept, and no open file."""

    def __init__(self) -> None:
        self._files: dict[Path, WatchedFile] = {}
        # By process, as a fork may copy a lock while another thread holds it. ZipFile has one too.
        self._locks: dict[int, threading.Lock] = {}
        self._tables: dict[tuple[int, Path], zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Archives, (), {"_files": self._files}

    def read(self, path: Path, member: str) -> bytes:
        """The bytes of a member."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if path not in self._files:
                self._files[path] = WatchedFile(path)
            if (process, path) not in self._tables:
                cursor = io.BufferedReader(_Cursor(self._files[path]))
                self._tables[process, path] = zipfile.ZipFile(cursor)
        return self._tables[process, path].read(member)


class _Cursor(io.RawIOBase):
    """A watched file as a stream, whose offset is in this process's memory."""

    def __init__(self, file: WatchedFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._file.size}[whence]
        if offset < 0:
            raise OSError(f"{self._file} is damaged.")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
