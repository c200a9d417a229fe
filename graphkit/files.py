"""Internal: writing a user's files so that a failure leaves the old ones as they were.

A file is drafted in a private folder and then `put` in its place.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from graphkit import system

FileName: TypeAlias = str | os.PathLike[str]


def user_path(filename: FileName) -> Path:
    """The path that a user means, with `~` for their home."""
    return Path(filename).expanduser()


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open file such as /dev/stdout: not to be replaced."""
    if not path.exists() or path.is_dir():
        return False
    return system.is_descriptor(path) or not path.is_file()


@contextmanager
def replacing(filename: FileName, like: FileName | None = None) -> Iterator[Path]:
    """A place to write `filename`. It moves in if the block ends well. For `like`, see `put`."""
    with drafting(filename) as draft:
        yield draft
        put(draft, filename, like)


@contextmanager
def drafting(filename: FileName) -> Iterator[Path]:
    """A path for a draft of `filename`, in a new folder that only this user can enter."""
    path = user_path(filename)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    if path.exists() and not os.access(path, os.W_OK):  # renaming over it would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if is_stream(path):
        # On Windows, a name such as NUL is that device in every folder.
        path = Path(tempfile.gettempdir(), f"draft{path.suffix}")
    else:
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
    (folder := system.draft_name(path.parent)).mkdir(mode=0o700)
    try:
        yield folder / path.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def put(draft: Path, filename: FileName, like: FileName | None = None) -> None:
    """Move a draft in, behind any links, with the permissions of the file that it replaces.

    If there is none, it gets those of the file `like`, if that exists.
    """
    path = user_path(filename)
    if is_stream(path):
        with draft.open("rb") as source, path.open("ab") as stream:
            shutil.copyfileobj(source, stream)
        return
    target = path.resolve()
    system.flush(draft)
    if (example := target if target.exists() or like is None else user_path(like)).is_file():
        system.copy_permissions(example, draft)
    else:
        system.give_usual_permissions(draft, target.parent)
    system.replace(draft, target)
    with suppress(OSError):  # not every folder can be flushed
        system.flush(target.parent)
