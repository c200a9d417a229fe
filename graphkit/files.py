"""Internal: writing a user's files so that a failure leaves the old ones as they were.

A file is drafted in a private folder and then `put` in its place.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

FileName: TypeAlias = str | os.PathLike[str]


def user_path(filename: FileName) -> Path:
    """The path that a user means, with `~` for their home."""
    return Path(filename).expanduser()


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open file such as /dev/stdout: not to be replaced."""
    if not path.exists() or path.is_dir():
        return False
    is_descriptor = path.parent.resolve().match("/proc/*/fd") or path.parent == Path("/dev")
    return is_descriptor or not path.is_file()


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
    parent = None
    if not is_stream(path):
        path = path.resolve()
        (parent := path.parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".graphkit-") as folder:
        yield Path(folder, path.name)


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
    _flush(draft)
    if (example := target if target.exists() or like is None else user_path(like)).is_file():
        _copy_permissions(example, draft)
    draft.replace(target)
    with suppress(OSError):  # not every folder can be flushed
        _flush(target.parent)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.chown(new, owner, group)
    with suppress(OSError, AttributeError):  # an access list that Linux gave it from the folder
        os.removexattr(new, "system.posix_acl_access")
    with suppress(PermissionError):  # some file systems have no modes
        shutil.copystat(old, new)  # with the old access list
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
