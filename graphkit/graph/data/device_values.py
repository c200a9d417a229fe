"""A result that stays on the GPU that computed it."""

from typing import Any

import numpy as np

from graphkit.device import DeviceDescriptor, DeviceKind
from graphkit.graph.data.values import Value


class DeviceValue(Value):
    """What `as_numpy=False` gives on a GPU. Other libraries can take it without a copy.

    Whatever needs its numbers on the host waits for the GPU, and gets a copy that is read-only.
    """

    def __init__(self, array: Any, lengths: np.ndarray | None = None) -> None:
        """Internal: if `array` has sequences, none of them is padded."""
        self._on_device, self.lengths, self.starts = array, lengths, None

    @property
    def contents(self) -> np.ndarray:
        """Internal: a copy on the host."""
        rows = np.asarray(self._on_device.settled())
        if self.lengths is not None:
            rows = rows.reshape(int(self.lengths.sum()), *rows.shape[2:])
        rows.flags.writeable = False
        return rows

    def __len__(self) -> int:
        return len(self._on_device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._on_device.shape

    @property
    def dtype(self) -> type:
        return self._on_device.dtype.type

    @property
    def device(self) -> DeviceDescriptor:
        return DeviceDescriptor(DeviceKind.GPU, self._on_device.gpu.number)

    @property
    def is_sparse(self) -> bool:
        return False

    @property
    def is_read_only(self) -> bool:
        return True

    def deep_clone(self) -> Value:
        """A copy on the host."""
        return Value.from_rows(self.contents.copy(), self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Value.from_rows, (self.contents.copy(), self.lengths)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._on_device.cuda_array_interface()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._on_device.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """It is complete when this returns, so any `stream` can use it."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                f"this value is handed over only as it lies on {self.device!r}. Copy what you get, "
                "or use asarray() for a copy on the host."
            )
        return self._on_device.dlpack(max_version)


def wrap(result: Any, as_numpy: bool) -> Any:
    """A result in the form that the user asked for. Sequences are a list of arrays."""
    if isinstance(result, Value):
        return result.as_sequences() if as_numpy else result
    if as_numpy:
        return result
    is_on_host = isinstance(result, (np.ndarray, np.generic))
    return Value.from_rows(result, None) if is_on_host else DeviceValue(result)


def sequences_of(array: Any, lengths: Any) -> Value:
    """A padded result as sequences. It stays on a GPU only if there is no padding to take out."""
    if type(array) is not np.ndarray:
        lengths = np.asarray(lengths, np.int64)
        if not isinstance(array, np.ndarray) and (lengths == array.shape[1]).all():
            return DeviceValue(array, lengths)
        array = np.asarray(array)
    return Value.from_padded(array, lengths)
