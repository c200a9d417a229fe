"""Running a program on a GPU: one copy up, one graph, one copy down.

Whatever is small travels in a parcel, which holds in this order the small inputs, the record of
failures, the small residents, and the small outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.backends.cuda.kernels.launches import FAILED, Area, Chip
from graphkit.backends.cuda.planning.stream import Stream
from graphkit.backends.cuda.runtime.foreign import DeviceArray
from graphkit.backends.cuda.runtime.hardware import Gpu, Owned
from graphkit.backends.cuda.runtime.issuing import Issuer, raise_if_failed
from graphkit.backends.cuda.runtime.mirrors import Mirror
from graphkit.backends.interface import Callback
from graphkit.backends.runtime import Compiled, Placement
from graphkit.compiler.memory import ALIGNMENT, byte_count
from graphkit.compiler.steps import Schedule
from graphkit.ir import INT64, Shape

_MAX_PARCELLED_BYTES = 2**15
#: Residents up to this size, such as rates and random states, live on the host.
_MAX_TRAVELLING_BYTES = 256


class Packing(Placement):
    """The stream for known sizes, with a parcel and then the other buffers in the arena."""

    def __init__(self, schedule: Schedule, fed_count: int, sizes: dict[str, int], chip: Chip):
        super().__init__(schedule, fed_count, sizes)
        #: Each small buffer's place in the parcel.
        self.parcel: dict[Area, int] = {}
        self.parcel_bytes = 0
        self._pack(self.fed, _MAX_PARCELLED_BYTES)
        self._pack([FAILED, *self.residents], _MAX_TRAVELLING_BYTES)
        self.sent_bytes = self.parcel_bytes
        self._pack([buffer for buffer, _ in self.schedule.outputs], _MAX_PARCELLED_BYTES)
        self.stream = Stream(self.schedule, self.sizes, chip, {*self.parcel, *self.residents})
        self.arena_bytes = self.parcel_bytes + self.stream.arena_bytes

    def _pack(self, buffers: Sequence[Area], most: int) -> None:
        for buffer in buffers:
            if (size := byte_count(buffer, self.sizes)) <= most:
                self.parcel[buffer] = self.parcel_bytes
                self.parcel_bytes += size + -size % ALIGNMENT


class Binding:
    """A packing with addresses. Memory can run out only before anything is written."""

    def __init__(self, gpu: Gpu, packing: Packing, address: int, executable: Compiled) -> None:
        self._gpu, self._packing, self._address = gpu, packing, address
        self._parcel = np.zeros(packing.parcel_bytes, np.uint8)
        arena = address + packing.parcel_bytes
        self._where = {buffer: address + offset for buffer, offset in packing.parcel.items()}
        self._where |= {buffer: arena + offset for buffer, offset in packing.stream.offsets.items()}
        self._travelling, self._mirrored, updated = [], [], set(executable.updated)
        for node, buffer in zip(packing.residents, executable.residents, strict=True):
            if (view := self._view(node, node.shape, node.dtype)) is not None:
                self._travelling.append((buffer, view, buffer in updated))
            else:
                mirror = Mirror.of(buffer, gpu)
                self._mirrored.append((buffer, mirror, buffer in updated))
                self._where[node] = mirror.address
        self._inputs = [self._view(x, x.shape, x.dtype) for x in packing.fed]
        self._outputs = [self._view(x, shape, x.dtype) for x, shape in packing.schedule.outputs]
        self._failed = self._view(FAILED, (3,), INT64)
        gpu.library.provide(packing.stream.entries())
        for call in packing.stream.library_calls():
            gpu.handles.prepare(call)
        self._graph: Owned | None = None
        self._is_worth_capturing = False

    def _view(self, buffer: Area, shape: Shape, dtype: np.dtype) -> Any:
        """A buffer in the host's copy of the parcel, or None if it is not there."""
        if (offset := self._packing.parcel.get(buffer)) is None:
            return None
        return np.ndarray(self._packing.shape(shape), dtype, self._parcel, offset)

    def run(self, fed: Sequence[Any], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        """The outputs for these inputs, which may be on a GPU."""
        with self._gpu.current():
            return self._run(fed, callbacks)

    def _run(self, fed: Sequence[Any], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        gpu, packing = self._gpu, self._packing
        issue = functools.partial(
            Issuer(gpu, packing.sizes, callbacks).issue, packing.stream, self._where
        )
        if self._is_worth_capturing and self._graph is None:
            self._graph = gpu.capture(issue)
        self._send(fed)
        if self._graph is None:
            issue()
            # Sizes that come only once never pay for a capture.
            self._is_worth_capturing = packing.stream.can_be_captured()
        else:
            gpu.replay(self._graph)
        return self._receive()

    def _send(self, fed: Sequence[Any]) -> None:
        gpu, packing = self._gpu, self._packing
        for resident, mirror, _ in self._mirrored:
            mirror.catch_up(resident)
        for resident, view, _ in self._travelling:
            view[...] = resident.memory()
        self._failed[0], on_device = 0, []
        for buffer, view, array in zip(packing.fed, self._inputs, fed, strict=True):
            if isinstance(array, DeviceArray):
                on_device.append((self._where[buffer], array.address, array.nbytes))
            elif view is None:
                gpu.upload(self._where[buffer], np.ascontiguousarray(array))
            else:
                view[...] = array
        gpu.upload(self._address, self._parcel[: packing.sent_bytes])
        for transfer in on_device:
            gpu.copy(*transfer)

    def _receive(self) -> list[np.ndarray]:
        gpu, packing, start = self._gpu, self._packing, self._packing.parcel[FAILED]
        gpu.download(self._parcel[start:], self._address + start)
        raise_if_failed(self._failed)
        for resident, mirror, is_updated in self._mirrored:
            if is_updated:
                mirror.mark_changed(resident)
        for resident, view, is_updated in self._travelling:
            if is_updated:
                resident.edit().transpose(resident.order)[...] = view
        return [
            gpu.download(np.empty(packing.shape(shape), buffer.dtype), self._where[buffer])
            if view is None
            else view.copy()
            for (buffer, shape), view in zip(packing.schedule.outputs, self._outputs, strict=True)
        ]
