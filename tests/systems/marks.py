"""Marks for tests of what only some systems have."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from graphkit.system import IS_WINDOWS

#: The variable that says what `~` stands for.
HOME = "USERPROFILE" if IS_WINDOWS else "HOME"


def _can_link():
    """Windows lets only some users make symbolic links, and Wine 8 only pretends to."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(OSError):
            Path(folder, "link").symlink_to("target")
        return Path(folder, "link").is_symlink()


needs_links = pytest.mark.skipif(IS_WINDOWS and not _can_link(), reason="no links can be made")
windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="it is about Windows")


def posix_only(feature):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {feature}")
