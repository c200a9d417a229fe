"""Internal: reading the members of zip archives, from any thread or forked process."""

import io
import os
import threading
import unicodedata
import zipfile
from pathlib import Path
from typing import IO, Any

from graphkit import system
from graphkit.io.watched import WatchedFile

_IS_UTF8 = 0x800


class Archives:
    """Any number of archives. Only their tables of contents are kept, and no open file."""

    def __init__(self) -> None:
        self._files: dict[Path, WatchedFile] = {}
        # By process, as a fork may copy a lock while another thread holds it. ZipFile has one too.
        self._locks: dict[int, threading.Lock] = {}
        self._tables: dict[tuple[int, Path], _Table] = {}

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
                self._tables[process, path] = _Table(cursor)
        return self._tables[process, path].read(member)


class _Table:
    """One archive. macOS stores names in UTF-8 without saying so, and with their accents apart."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file)
        self._aliases: dict[str, str] = {}
        for entry in self._archive.infolist():
            if not (name := entry.filename).isascii():
                is_utf8 = entry.flag_bits & _IS_UTF8
                meant = name if is_utf8 else system.file_name(name.encode("cp437"))
                self._aliases[unicodedata.normalize("NFC", meant)] = name

    def read(self, member: str) -> bytes:
        if member not in self._archive.NameToInfo:
            member = self._aliases.get(unicodedata.normalize("NFC", member), member)
        return self._archive.read(member)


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
