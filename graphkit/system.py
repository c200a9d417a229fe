"""Internal: what depends on the operating system. It imports nothing of graphkit.

Outside Windows, a call that not every POSIX system has is used only where it exists.
"""

import ctypes
import functools
import os
import secrets
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

IS_WINDOWS = sys.platform == "win32"
HAS_CONTROL_GROUPS = sys.platform == "linux"
CUDA_DRIVER = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"
OPEN_MPI_LIBRARY = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"


@functools.cache
def _dll(name: str) -> Any:
    return ctypes.WinDLL(name, use_last_error=True)  # type: ignore[attr-defined]


def _checked(result: int) -> int:
    """The result of one of Windows' functions, which give 0 for a failure."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())  # type: ignore[attr-defined]
    return result


# ---- Processes, cores and memory

#: For `subprocess`: a helper of a program with no console must not open one.
HELPER_FLAGS: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)
#: Whether a process can tell from `os.getppid` that its parent has ended.
NOTICES_PARENTS_END = not IS_WINDOWS


def at_fork(**hooks: Callable[[], Any]) -> None:
    """`os.register_at_fork`, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def yield_core() -> None:
    """Let another thread have this core, if one is waiting for it."""
    if hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(0)


def allowed_cores() -> int:
    """On how many cores this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if IS_WINDOWS:
        this_process, own, whole = ctypes.c_void_p(-1), ctypes.c_size_t(), ctypes.c_size_t()
        _dll("kernel32").GetProcessAffinityMask(this_process, *map(ctypes.byref, (own, whole)))
        if own.value != whole.value:  # a mask shows only 64 cores, so a full one says nothing
            return own.value.bit_count()
    return os.cpu_count() or 1


def physical_memory() -> int:
    """The machine's memory in bytes, or a huge number if the system does not tell."""
    if IS_WINDOWS:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        _checked(_dll("kernel32").GlobalMemoryStatusEx(status))
        return status[1]
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sys.maxsize


# ---- What machine code calls. A call is a C function's name and its arguments, and gives an int32.

YIELD_CALL = ("SwitchToThread",) if IS_WINDOWS else ("sched_yield",)
#: What a `sleep_call` gives if nothing can wake it any more.
ALARM_IS_CLOSED = -1 if IS_WINDOWS else 0


def new_alarm() -> tuple[int, int]:
    """What threads sleep on, and what wakes them: a pipe's two ends, or one semaphore."""
    if not IS_WINDOWS:
        return os.pipe()
    create = _dll("kernel32").CreateSemaphoreW
    create.restype = ctypes.c_void_p
    semaphore = _checked(create(None, 0, 2**31 - 1, None))
    return semaphore, semaphore


def sleep_call(end: Any, spare_memory: Any) -> tuple[Any, ...]:
    """The call that sleeps on an alarm until it is woken."""
    return ("WaitForSingleObject", end, -1) if IS_WINDOWS else ("read", end, spare_memory, 1)


def wake_call(end: Any, spare_memory: Any, count: Any) -> tuple[Any, ...]:
    """The call that wakes `count` sleepers, now or as soon as they fall asleep."""
    if IS_WINDOWS:
        return "ReleaseSemaphore", end, count, 0
    return "write", end, spare_memory, count


def c_function(name: str) -> int | None:
    """The address of a function, where LLVM's own search cannot be trusted to find it.

    A process on Windows may hold several C libraries, and LLVM would take any. This takes Python's.
    """
    for library in ("ucrtbase", "kernel32", "ntdll") if IS_WINDOWS else ():
        with suppress(AttributeError):
            return ctypes.cast(_dll(library)[name], ctypes.c_void_p).value
    return None


# ---- Files

#: Windows replaces no file that is open, and a virus scanner or a reader may have it for a moment.
_SECONDS_TO_WAIT_FOR_A_FILE = 2 if IS_WINDOWS else 0
_ACCESS_LIST = 4


def cache_home() -> Path:
    """The folder for this user's caches."""
    named = os.environ.get("LOCALAPPDATA" if IS_WINDOWS else "XDG_CACHE_HOME")
    return Path(named or os.path.expanduser("~/.cache"))


def file_name(spelling: bytes) -> str:
    """The name that bytes in a list of files stand for. Any bytes will do."""
    try:
        return os.fsdecode(spelling)
    except UnicodeDecodeError:  # only on Windows, whose older programs write in its code page
        return spelling.decode("mbcs", "replace")


def draft_name(folder: Path) -> Path:
    """An unused name. On Windows, `tempfile` tries for hours in a folder that is closed to it."""
    return folder / f".graphkit-{secrets.token_hex(6)}"


def is_descriptor(path: Path) -> bool:
    """Whether it names a file that a process has open, as /dev/stdout does."""
    if IS_WINDOWS:
        return False
    return str(path.parent) in ("/dev", "/dev/fd") or path.parent.resolve().match("/proc/*/fd")


def flush(path: Path) -> None:
    """Wait until a file is on the disk. For a folder, some systems raise an `OSError`."""
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(draft: Path, target: Path) -> None:
    """Rename a file over another, in one step."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_FILE
    while True:
        try:
            draft.replace(target)
            return
        except PermissionError as error:
            if not _SECONDS_TO_WAIT_FOR_A_FILE:
                raise
            if time.monotonic() > deadline:
                problem = "The file cannot be replaced. Close any program that has it open"
                raise PermissionError(error.errno, problem, str(target)) from None
        time.sleep(0.02)


def copy_permissions(old: Path, new: Path) -> None:
    """Open `new` to those who may use `old`, and to nobody else."""
    if IS_WINDOWS:
        return _copy_access_list(old, new)
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.chown(new, owner, group)
    with suppress(OSError, AttributeError):  # an access list that Linux gave it from the folder
        os.removexattr(new, "system.posix_acl_access")
    with suppress(PermissionError):  # some file systems have no modes
        shutil.copystat(old, new)  # with the old access list
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def give_usual_permissions(new: Path, folder: Path) -> None:
    """Those of a file made in `folder`. On Windows, it has those of the folder it was made in."""
    if IS_WINDOWS:
        (example := draft_name(folder)).touch(exist_ok=False)
        try:
            _copy_access_list(example, new)
        finally:
            with suppress(OSError):
                os.unlink(example)


def _copy_access_list(old: Path, new: Path) -> None:
    """Some file systems have no such lists. After any other failure, `new` keeps its own."""
    security, size = _dll("advapi32"), ctypes.c_uint32()
    security.GetFileSecurityW(str(old), _ACCESS_LIST, None, 0, ctypes.byref(size))
    found = ctypes.create_string_buffer(size.value)
    if security.GetFileSecurityW(str(old), _ACCESS_LIST, found, size, ctypes.byref(size)):
        security.SetFileSecurityW(str(new), _ACCESS_LIST, found)
