"""Timing kernels: in a `with` block, into files, or for each function and trainer."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkit.debugging.instruments import set_recording
from graphkit.debugging.times import Profile
from graphkit.files import FileName, user_path

__all__ = ["disable_profiler", "enable_profiler", "profile", "start_profiler", "stop_profiler"]

#: What `start_profiler` began, and the folder for it.
_started: tuple[Profile, Path] | None = None


@contextmanager
def profile() -> Iterator[Profile]:
    """Within a `with` block, time each kernel, on the CPU or on the GPU that runs it.

    Results are the same as without it. On the CPU, timing adds under a microsecond to each kernel.
    On a GPU every call waits for its kernels.
    """
    report = Profile()
    set_recording(report, True)
    try:
        yield report
    finally:
        set_recording(report, False)


def start_profiler(
    dir: FileName = "profiler", sync_gpu: bool = True, reserve_mem: int = 2**25
) -> None:
    """Begin a profile, for `enable_profiler` to fill and `stop_profiler` to write into `dir`.

    It keeps only totals, and always waits for a GPU, so `sync_gpu` and `reserve_mem` make no
    difference.
    """
    global _started
    stop_profiler()
    folder = user_path(dir).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    _started = Profile(), folder


def enable_profiler() -> None:
    """Time kernels from now on, if a profile has been started."""
    if _started:
        set_recording(_started[0], True)


def disable_profiler() -> None:
    """Pause the profile."""
    if _started:
        set_recording(_started[0], False)


def stop_profiler() -> None:
    """End the profile. Write its table and listing as text, and its kernels' times as JSON."""
    global _started
    if _started:
        disable_profiler()
        (report, folder), _started = _started, None
        now = time.strftime("%Y-%m-%d_%H-%M-%S")
        (folder / f"{now}_summary_.txt").write_text(f"{report}\n\n{report.listing()}\n", "utf-8")
        (folder / f"{now}_detail_.json").write_text(
            json.dumps([kernel._asdict() for kernel in report.kernels], indent=1)
        )
