"""`graphkit.ops.sequence` under its shorter name."""

from graphkit.ops.sequence import *  # noqa: F403
from graphkit.ops.sequence import __all__ as __all__
