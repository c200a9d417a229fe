"""How much graphkit says of its own accord."""

import enum
import sys


class TraceLevel(enum.IntEnum):
    """At `Warning`, a training session says when it resumes. At `Info`, also when it saves."""

    Error = 0
    Warning = 1
    Info = 2


_level = TraceLevel.Warning


def get_trace_level() -> TraceLevel:
    """The level in force."""
    return _level


def set_trace_level(value: TraceLevel | int) -> None:
    """Choose the level for the whole process."""
    global _level
    _level = TraceLevel(value)


def notify(level: TraceLevel, message: str) -> None:
    """Internal: print a message on standard error, if the user wants those of this level."""
    if level <= _level:
        print(message, file=sys.stderr)
