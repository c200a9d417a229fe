"""The meaning of ONNX's operators, a module for each family."""

from graphkit.onnx.reading.rules import (
    arithmetic,
    control,
    cumulative,
    einsum,
    fourier,
    indexing,
    patterns,
    quantization,
    random,
    reductions,
    scattering,
    shapes,
)
