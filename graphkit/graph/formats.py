"""The file formats of models."""

from __future__ import annotations

import enum
from collections.abc import Callable


class ModelFormat(enum.Enum):
    """What `Function.save` is asked to write."""

    CNTKv2 = 0
    ONNX = 1


#: The writer for each format. The packages that build on this one add theirs.
WRITERS: dict[ModelFormat, Callable[..., None]] = {}
