"""Running a program on a GPU: one copy up, one graph, one copy down.

Whatever is small travels in a parcel, which holds in this order the small inputs, the record of
failures, the small residents, and the small outputs.

A run waits for the GPU only if it has a result for the host, or a check that can fail. So an error
always comes from the call that caused it, and nothing has to be undone later.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.backends.buffer import Buffer
from graphkit.backends.cuda.kernels.launches import FAILED, Area, Chip
from graphkit.backends.cuda.planning.stream import Stream
from graphkit.backends.cuda.runtime.arrays import DeviceArray
from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.cuda.runtime.issuing import Issuer, raise_if_failed
from graphkit.backends.cuda.runtime.memory import Owned
from graphkit.backends.cuda.runtime.mirrors import Mirror
from graphkit.backends.cuda.runtime.timing import Timer
from graphkit.backends.cuda.runtime.transfers import Copy
from graphkit.backends.interface import Callback, InterruptedAfterRun, Request
from graphkit.backends.runtime import Compiled, Placement
from graphkit.compiler.memory import ALIGNMENT, byte_count
from graphkit.compiler.steps import Schedule
from graphkit.ir import INT64, Node, Shape

_MAX_PARCELLED_BYTES = 2**15
#: Residents up to this size that only the host changes, such as rates, are sent with each run.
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
        self._updated = set(executable.updated)
        self._travelling: dict[Node, tuple[Buffer, np.ndarray]] = {}
        self._mirrored: list[tuple[Buffer, Mirror]] = []
        for node, buffer in zip(packing.residents, executable.residents, strict=True):
            view = self._view(node, node.shape, node.dtype)
            if view is None or buffer in self._updated:
                self._mirror(node, buffer)
            else:
                self._travelling[node] = buffer, view
        self._inputs = [self._view(x, x.shape, x.dtype) for x in packing.fed]
        self._outputs = [self._view(x, shape, x.dtype) for x, shape in packing.schedule.outputs]
        self._failed = self._view(FAILED, (3,), INT64)
        gpu.library.provide(packing.stream.entries())
        observer = executable.observer
        self._timer = Timer(gpu, packing.schedule, packing.stream, observer) if observer else None
        self._graph: Owned | None = None
        self._is_worth_capturing = False

    def _mirror(self, node: Node, buffer: Buffer) -> None:
        mirror = Mirror.of(buffer, self._gpu)
        self._mirrored.append((buffer, mirror))
        self._where[node] = mirror.address

    def _view(self, buffer: Area, shape: Shape, dtype: np.dtype) -> Any:
        """A buffer in the host's copy of the parcel, or None if it is not there."""
        if (offset := self._packing.parcel.get(buffer)) is None:
            return None
        return np.ndarray(self._packing.shape(shape), dtype, self._parcel, offset)

    def run(self, fed: Sequence[Any], callbacks: Sequence[Callback]) -> list[Any]:
        """The outputs for these inputs, which may be on a GPU."""
        gpu, kept = self._gpu, fed.kept if isinstance(fed, Request) else 0
        # Another GPU's array is fetched now, so that no thread holds two GPUs.
        fed = [np.asarray(x) if isinstance(x, DeviceArray) and x.gpu != gpu else x for x in fed]
        with gpu.current():
            results = self._room_for_results(kept)
            self._use_new_mirrors()
            self._send(fed)
            try:
                self._issue(callbacks)
            finally:  # after an error they are as they were, and marking them does no harm
                for buffer, mirror in self._mirrored:
                    if buffer in self._updated:
                        mirror.mark_changed(buffer)
            try:
                self._receive(results)
            except KeyboardInterrupt:
                if not self._updated:
                    raise
                self._receive(results)  # to learn whether a check has failed
                raise InterruptedAfterRun from None
            if self._timer:
                self._timer.report()
        return results

    def _room_for_results(self, kept: int | None) -> list[Any]:
        types = [(self._packing.shape(n), x.dtype) for x, n in self._packing.schedule.outputs]
        on_device = [DeviceArray.empty(self._gpu, *x) for x in types[:kept]]
        return on_device + [np.empty(*x) for x in types[len(on_device) :]]

    def _use_new_mirrors(self) -> None:
        """A small resident that another program keeps on the GPU would have to be fetched first."""
        for node in [node for node, (x, _) in self._travelling.items() if self._gpu in x.mirrors]:
            self._graph = None
            self._mirror(node, self._travelling.pop(node)[0])

    def _send(self, fed: Sequence[Any]) -> None:
        gpu, packing = self._gpu, self._packing
        for resident, mirror in self._mirrored:
            mirror.catch_up(resident)
        for resident, view in self._travelling.values():
            view[...] = resident.memory()
        self._failed[0] = 0
        copies = [Copy(self._address, self._parcel.ctypes.data, packing.sent_bytes)]
        earlier_results, alive = [], []
        for buffer, view, array in zip(packing.fed, self._inputs, fed, strict=True):
            target = self._where[buffer]
            if isinstance(array, DeviceArray) and array.is_shared:
                copies.append(Copy(target, array.address, array.nbytes, is_from_host=False))
            elif isinstance(array, DeviceArray):
                earlier_results.append((target, array.address, array.nbytes))
            elif view is None:
                alive.append(array := np.ascontiguousarray(array))
                copies.append(Copy(target, array.ctypes.data, array.nbytes))
            else:
                view[...] = array
        gpu.transfers.send(copies)
        for copy in earlier_results:
            gpu.copy(*copy)

    def _issue(self, callbacks: Sequence[Callback]) -> None:
        gpu, stream = self._gpu, self._packing.stream
        issue = functools.partial(
            Issuer(gpu, self._packing.sizes, callbacks).issue, stream, self._where, self._timer
        )
        if self._is_worth_capturing and self._graph is None:
            self._graph = gpu.capture(issue)
        if self._graph is None:
            issue()
            # Sizes that come only once never pay for a capture.
            self._is_worth_capturing = stream.can_be_captured()
        else:
            gpu.replay(self._graph)

    def _receive(self, results: Sequence[Any]) -> None:
        gpu, packing, start = self._gpu, self._packing, self._packing.parcel[FAILED]
        small, large = [], []
        for (buffer, _), view, result in zip(
            packing.schedule.outputs, self._outputs, results, strict=True
        ):
            if isinstance(result, DeviceArray):
                gpu.copy(result.address, self._where[buffer], result.nbytes)
            elif view is None:
                large.append((result, self._where[buffer]))
            else:
                small.append((result, view))
        if small or packing.stream.can_fail:
            gpu.download(self._parcel[start:], self._address + start)
            raise_if_failed(self._failed)
        for result, view in small:
            result[...] = view
        for result, address in large:
            gpu.download(result, address)
