"""The devices that graphs run on: the CPU, which is the default, and NVIDIA GPUs."""

import dataclasses
import enum
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from graphkit import backends
from graphkit.backends.cpu.runtime import threads
from graphkit.backends.cuda import devices
from graphkit.backends.cuda.devices import GPUProperties

__all__ = [
    "DeviceDescriptor",
    "DeviceKind",
    "all_devices",
    "cpu",
    "get_gpu_properties",
    "get_num_threads",
    "gpu",
    "set_excluded_devices",
    "set_num_threads",
    "try_set_default_device",
    "use_default_device",
]


class DeviceKind(enum.IntEnum):
    """The kinds of device."""

    CPU = 0
    GPU = 1


@dataclasses.dataclass(frozen=True, repr=False)
class DeviceDescriptor:
    """A device. Get one from `cpu`, `gpu` or `all_devices`."""

    _kind: DeviceKind = DeviceKind.CPU
    _id: int = 0

    def __repr__(self) -> str:
        return "CPU" if self._kind == DeviceKind.CPU else f"GPU[{self._id}]"

    def id(self) -> int:
        """Its number among the devices of its kind."""
        return self._id

    def type(self) -> DeviceKind:
        """Its kind."""
        return self._kind

    def is_locked(self) -> bool:
        """Whether another process has reserved it. graphkit reserves no device."""
        return False

    def _backend(self) -> backends.Backend | None:
        return None if self._kind == DeviceKind.CPU else devices.backend(self._id)


_default = DeviceDescriptor()
_excluded: set[DeviceDescriptor] = set()


def cpu() -> DeviceDescriptor:
    """The CPU."""
    return DeviceDescriptor()


def gpu(device_id: int | None = None) -> DeviceDescriptor:
    """An NVIDIA GPU. If it cannot be used, a ValueError says what is missing.

    Without a number it is the first, and under `mpiexec` a different one for each rank of a
    machine, as far as they go round.
    """
    number = devices.own_gpu() if device_id is None else operator.index(device_id)
    devices.require_gpu(number)
    return DeviceDescriptor(DeviceKind.GPU, number)


def get_gpu_properties(device: DeviceDescriptor) -> GPUProperties:
    """A GPU's name, compute capability, cores and memory."""
    require_device(device)
    if device.type() != DeviceKind.GPU:
        raise ValueError(f"{device!r} is not a GPU.")
    return devices.properties(device.id())


def all_devices() -> tuple[DeviceDescriptor, ...]:
    """Every device that can be used: the GPUs, then the CPU."""
    return (*map(gpu, range(devices.gpu_count())), cpu())


def use_default_device() -> DeviceDescriptor:
    """The device that is used where none is named."""
    return _default


def try_set_default_device(
    new_default_device: DeviceDescriptor, acquire_device_lock: bool = False
) -> bool:
    """Make a device the default, and say whether that worked. No device can be locked."""
    global _default
    require_device(new_default_device)
    if acquire_device_lock or new_default_device in _excluded:
        return False
    _default, backends.of_default_device = new_default_device, new_default_device._backend()
    return True


def set_excluded_devices(excluded_devices: Iterable[DeviceDescriptor]) -> None:
    """Keep devices from becoming the default."""
    if _default in (excluded := set(excluded_devices)):
        raise ValueError(f"{_default!r} is the default device, so it cannot be excluded.")
    _excluded.clear()
    _excluded.update(excluded)


def set_num_threads(count: int) -> None:
    """Run the CPU's kernels on this many threads from now on. Results do not depend on it."""
    threads.request(operator.index(count))


def get_num_threads() -> int:
    """How many threads run the CPU's kernels: by default, one for each core the process may use."""
    return threads.thread_count()


def require_device(device: object) -> None:
    """Internal: check an optional `device` argument. Data moves to whichever device runs it."""
    if device is not None and not isinstance(device, DeviceDescriptor):
        raise TypeError(f"device must be a device such as C.cpu(), not {device!r}.")


@contextmanager
def running_on(device: Any) -> Iterator[None]:
    """Internal: within it, this thread runs graphs on `device`, unless that is None."""
    require_device(device)
    outer = backends.of_this_call.get(backends.of_default_device)
    token = backends.of_this_call.set(outer if device is None else device._backend())
    try:
        yield
    finally:
        backends.of_this_call.reset(token)
