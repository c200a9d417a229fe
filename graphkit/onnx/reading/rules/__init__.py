"""The meaning of ONNX's operators, a module for each family."""

from graphkit.onnx.reading.rules import (
    arithmetic,
    control,
    cumulative,
    indexing,
    patterns,
    reductions,
    scattering,
    shapes,
)
