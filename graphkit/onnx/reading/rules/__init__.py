"""The meaning of ONNX's operators, a module for each family."""

from graphkit.onnx.reading.rules import (
    arithmetic,
    control,
    convolutions,
    cumulative,
    einsum,
    fourier,
    indexing,
    normalization,
    patterns,
    pools,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    shapes,
    training,
)
