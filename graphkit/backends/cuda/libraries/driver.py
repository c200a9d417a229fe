"""NVIDIA's driver, through its own Python bindings."""

from typing import Any

from cuda.bindings import driver as bindings

from graphkit import system

ATTRIBUTE = bindings.CUdevice_attribute
POINTER_DEVICE = bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
STREAM_NON_BLOCKING = bindings.CUstream_flags.CU_STREAM_NON_BLOCKING
EVENT_WITHOUT_TIME = bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING
RECORD_IN_GRAPH = bindings.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
CAPTURE_RELAXED = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_OUT_OF_MEMORY = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY

AFTER_A_FORK = (
    "this process was forked from one that had used a GPU, and CUDA does not work after a fork. "
    'Start it with multiprocessing.get_context("spawn"), or fork before the first use of a GPU'
)
#: Whether this process has started CUDA, and whether one that it was forked from had.
_has_started = is_forked = False


def _note_a_fork() -> None:
    global is_forked
    is_forked = _has_started


system.at_fork(after_in_child=_note_a_fork)


def start() -> None:
    """Start CUDA in this process, unless that has been done."""
    global _has_started
    require_no_fork()
    call("cuInit", 0)
    _has_started = True


def require_no_fork(attempt: str = "the GPU cannot be used") -> None:
    """A child inherits the driver's state but not its threads, so its calls would fail or hang."""
    if is_forked:
        raise RuntimeError(f"{attempt}: {AFTER_A_FORK}.")


def call(name: str, *arguments: Any) -> Any:
    """The result of one of the driver's functions, if it has one. A failure is an exception."""
    status, *results = getattr(bindings, name)(*arguments)
    if status:
        text = bindings.cuGetErrorString(status)[1] or b"unknown error"
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed: {text.decode()} (CUDA error {int(status)})")
    return results[0] if results else None
