"""Operations along the sequence axis."""

from graphkit.ops.sequence.steps import *
from graphkit.ops.sequence.steps import __all__ as __all__
