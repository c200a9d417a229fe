"""NVIDIA's driver, through its own Python bindings."""

from typing import Any

from cuda.bindings import driver as bindings

ATTRIBUTE = bindings.CUdevice_attribute
POINTER_DEVICE = bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
STREAM_NON_BLOCKING = bindings.CUstream_flags.CU_STREAM_NON_BLOCKING
CAPTURE_RELAXED = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_OUT_OF_MEMORY = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(name: str, *arguments: Any) -> Any:
    """The result of one of the driver's functions, if it has one. A failure is an exception."""
    status, *results = getattr(bindings, name)(*arguments)
    if status:
        text = bindings.cuGetErrorString(status)[1] or b"unknown error"
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed: {text.decode()} (CUDA error {int(status)})")
    return results[0] if results else None
