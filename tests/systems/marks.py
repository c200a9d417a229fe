"""Marks for tests of what only some systems have."""

import pytest

from graphkit.system import IS_WINDOWS

windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="it is about Windows")


def posix_only(feature):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {feature}")
