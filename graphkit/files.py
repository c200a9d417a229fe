"""Internal: writing a user's files so that a failure leaves the old ones as they were."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

FileName: TypeAlias = str | os.PathLike[str]


def user_path(filename: FileName) -> Path:
    """The path that a user means, with `~` for their home."""
    return Path(filename).expanduser()


@contextmanager
def replacing(filename: FileName) -> Iterator[Path]:
    """A place to write `filename`, and any files beside it. They move in when all are whole."""
    target = user_path(filename).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".graphkit-") as folder:
        yield Path(folder, target.name)
        for written in sorted(Path(folder).iterdir(), key=lambda path: path.name == target.name):
            with written.open("rb") as file:
                os.fsync(file.fileno())
            written.replace(target.with_name(written.name))
