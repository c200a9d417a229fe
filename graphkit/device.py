"""The devices that graphs run on. The CPU is the only one."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NoReturn

__all__ = [
    "DeviceDescriptor",
    "DeviceKind",
    "all_devices",
    "cpu",
    "get_gpu_properties",
    "gpu",
    "set_excluded_devices",
    "try_set_default_device",
    "use_default_device",
]


class DeviceKind(enum.IntEnum):
    """The kinds of device."""

    CPU = 0
    GPU = 1


class DeviceDescriptor:
    """A device. Get one from `cpu` or `all_devices`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceDescriptor)

    def __hash__(self) -> int:
        return hash(DeviceKind.CPU)

    def __repr__(self) -> str:
        return "CPU"

    def id(self) -> int:
        """Its number among the devices of its kind."""
        return 0

    def type(self) -> DeviceKind:
        """Its kind."""
        return DeviceKind.CPU

    def is_locked(self) -> bool:
        """Whether another process has reserved it. The CPU cannot be reserved."""
        return False


def cpu() -> DeviceDescriptor:
    """The CPU."""
    return DeviceDescriptor()


def gpu(device_id: int) -> NoReturn:
    """Raises ValueError, as CNTK does where there is no such GPU."""
    raise ValueError(f"there is no GPU {device_id}: graphkit runs on the CPU. Use C.cpu().")


def get_gpu_properties(device: DeviceDescriptor) -> NoReturn:
    """Raises ValueError, as CNTK does for a device that is not a GPU."""
    raise ValueError(f"{device!r} is not a GPU.")


def all_devices() -> tuple[DeviceDescriptor, ...]:
    """Every device that can be used."""
    return (cpu(),)


def use_default_device() -> DeviceDescriptor:
    """The device that is used where none is named."""
    return cpu()


def try_set_default_device(
    new_default_device: DeviceDescriptor, acquire_device_lock: bool = False
) -> bool:
    """Make a device the default, and say whether that worked. The CPU cannot be locked."""
    require_device(new_default_device)
    return not acquire_device_lock


def set_excluded_devices(excluded_devices: Iterable[DeviceDescriptor]) -> None:
    """Keep devices from becoming the default."""
    if cpu() in list(excluded_devices):
        raise ValueError("the CPU is the only device, so it cannot be excluded.")


def require_device(device: object) -> None:
    """Internal: check an optional `device` argument."""
    if device is not None and not isinstance(device, DeviceDescriptor):
        raise TypeError(f"device must be a device such as C.cpu(), not {device!r}.")
