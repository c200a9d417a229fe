"""Compiled code on disk. Whatever is missing, damaged or cannot be written only costs time."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from graphkit import system

_DEFAULT_LIMIT_MB = 256
_CHECKSUM_BYTES, _BLOCK_BYTES = 32, 4096
#: The store is measured once for about this share of its limit that is written.
_SHARE_BETWEEN_TRIMS = 1 / 16
_PREFIX = "graphkit-kernels-"


def _digest_of_sources() -> bytes:
    """Of the whole package, since the name of a kernel or a schedule omits the code behind it."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parent.parent):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith((".py", ".pyc"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.digest()


#: Taken on import, since an upgrade may replace the files under a process that is running.
_SOURCES = _digest_of_sources()


class Store:
    """Named files with checksums, in a folder for all that decides their code.

    That is graphkit's sources, the releases of `tools`, numba's settings and the `processor`.
    """

    def __init__(self, processor: Any, tools: Sequence[str]) -> None:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        identity = repr((_SOURCES, processor, [*map(metadata.version, tools)], settings)).encode()
        root = os.environ.get("GRAPHKIT_CACHE_DIR") or system.cache_home() / "graphkit"
        self._root = Path(root).absolute()
        self._folder = self._root / (_PREFIX + hashlib.sha256(identity).hexdigest()[:16])
        limit = os.environ.get("GRAPHKIT_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
        if not limit.isdecimal():
            raise ValueError(f"GRAPHKIT_CACHE_MB must be a whole number, not {limit!r}.")
        self._limit = int(limit) * 2**20

    def read(self, name: str) -> bytes | None:
        """What was written under `name`, if it is still whole."""
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == _checksum(name, content) else None

    def write(self, name: str, content: bytes) -> None:
        """Keep `content`. Other processes see all of it or none."""
        checksum = _checksum(name, content)
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = system.draft_name(self._folder)
            try:
                with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    file.write(checksum + content)
                os.replace(draft, self._folder / name)
            finally:
                draft.unlink(missing_ok=True)
        # The checksum serves as a random number, so processes need no shared count of bytes.
        chance = int.from_bytes(checksum[:4]) / 2**32
        if chance * self._limit * _SHARE_BETWEEN_TRIMS <= len(content) + _BLOCK_BYTES:
            self._trim()

    def _trim(self) -> None:
        """Delete the files that were used longest ago, in all stores, down to the limit."""
        files = []
        for path in self._root.glob(_PREFIX + "*/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
        kept = 0
        for _, size, path in sorted(files, reverse=True):
            kept += size + -size % _BLOCK_BYTES
            if kept > self._limit:
                with contextlib.suppress(OSError):
                    path.unlink()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
