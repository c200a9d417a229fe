"""The one name that CNTK programs take from its native module: the base of progress writers."""

from graphkit.logging import ProgressWriter

__all__ = ["ProgressWriter"]
