"""Finding the user's line, however deep in graphkit a message arises."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside graphkit, and its `stacklevel` for this function's caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    """Its file and number, for a message."""
    frame, _ = _user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"


def warn(message: str) -> None:
    """A warning that is shown, and counted, as the user's line's."""
    warnings.warn(message, stacklevel=_user_frame()[1])
