"""Running a program on a GPU: one copy up, one graph, one copy down.

Whatever is small travels in a parcel, which holds in this order the small inputs, the record of
failures, the small residents, and the small outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.backends.cuda.foreign import DeviceArray
from graphkit.backends.cuda.hardware import Gpu, Owned
from graphkit.backends.cuda.issuing import Issuer
from graphkit.backends.cuda.launches import CULPRIT, FAILED, Buffer, Chip
from graphkit.backends.cuda.mirrors import mirror_of
from graphkit.backends.cuda.planning import Plan
from graphkit.backends.interface import Callback, Run, RunFactory, check_error
from graphkit.backends.residence import MAX_TRAVELLING_BYTES
from graphkit.compiler.memory import ALIGNMENT, byte_count
from graphkit.compiler.schedule import Schedule, build_schedule
from graphkit.ir import FLOAT64, INT64, Program, Shape
from graphkit.ir.sizes import evaluate

_MAX_PARCELLED_BYTES = 2**15
#: How many programs and plans, and how many sets of sizes for each workspace, are remembered.
_MAX_PROGRAMS, _MAX_PLANS, _MAX_SIZES = 128, 512, 64

_Sizes = tuple[tuple[str, int], ...]
_schedule = functools.lru_cache(maxsize=_MAX_PROGRAMS)(build_schedule)


def load(gpu: Gpu, program: Program, residents: Sequence[np.ndarray]) -> RunFactory:
    """The CUDA backend."""
    idle: list[_Workspace] = []

    def for_sizes(sizes: Mapping[str, int]) -> Run:
        layout = _layout(program, len(residents), tuple(sizes.items()), gpu.chip)

        def run(fed: Sequence[Any], callbacks: Sequence[Callback]) -> list[np.ndarray]:
            with gpu.current():
                # A user's function may call the same program, which then needs other memory.
                workspace = idle.pop() if idle else _Workspace(gpu, residents)
                try:
                    return workspace.bound(layout).run(fed, callbacks)
                finally:
                    idle.append(workspace)

        return run

    return for_sizes


class _Layout:
    """Everything about a run that depends on sizes but not on addresses."""

    def __init__(self, program: Program, resident_count: int, sizes: _Sizes, chip: Chip) -> None:
        self.schedule: Schedule = _schedule(program)
        self.sizes = dict(sizes)
        split = len(program.inputs) - resident_count
        self.fed, self.residents = program.inputs[:split], program.inputs[split:]
        self.updated = {target for target, _ in program.updates}
        #: Each small buffer's place in the parcel.
        self.parcel: dict[Buffer, int] = {}
        self.parcel_bytes = 0
        self._pack(self.fed, _MAX_PARCELLED_BYTES)
        self._pack([FAILED, CULPRIT, *self.residents], MAX_TRAVELLING_BYTES)
        self.sent_bytes = self.parcel_bytes
        self._pack([buffer for buffer, _ in self.schedule.outputs], _MAX_PARCELLED_BYTES)
        self.plan = Plan(self.schedule, self.sizes, chip, {*self.parcel, *self.residents})

    def _pack(self, buffers: Sequence[Buffer], most: int) -> None:
        for buffer in buffers:
            if (size := byte_count(buffer, self.sizes)) <= most:
                self.parcel[buffer] = self.parcel_bytes
                self.parcel_bytes += size + -size % ALIGNMENT

    def shape(self, shape: Shape) -> list[int]:
        return [evaluate(size, self.sizes) for size in shape]


_layout = functools.lru_cache(maxsize=_MAX_PLANS)(_Layout)


class _Workspace:
    """The device memory of one call: a parcel, then an arena. It grows to fit the largest sizes."""

    def __init__(self, gpu: Gpu, residents: Sequence[np.ndarray]) -> None:
        self._gpu, self._residents = gpu, residents
        self._memory, self._size = Owned(0), -1
        self._bindings: dict[_Layout, _Binding] = {}

    def bound(self, layout: _Layout) -> _Binding:
        if layout not in self._bindings:
            size = layout.parcel_bytes + layout.plan.arena_bytes
            if size > self._size or len(self._bindings) >= _MAX_SIZES:
                self._bindings.clear()
                self._memory, self._size = Owned(0), -1  # the old memory goes first
                self._memory, self._size = self._gpu.allocate(size), size
            self._bindings[layout] = _Binding(
                self._gpu, layout, self._memory.handle, self._residents
            )
        return self._bindings[layout]


class _Binding:
    """A layout with addresses. Memory can run out only before anything is written."""

    def __init__(
        self, gpu: Gpu, layout: _Layout, address: int, residents: Sequence[np.ndarray]
    ) -> None:
        self._gpu, self._layout, self._address = gpu, layout, address
        self._parcel = np.zeros(layout.parcel_bytes, np.uint8)
        arena = address + layout.parcel_bytes
        self._where = {buffer: address + offset for buffer, offset in layout.parcel.items()}
        self._where |= {buffer: arena + offset for buffer, offset in layout.plan.offsets.items()}
        self._travelling, self._mirrored = [], []
        for buffer, array in zip(layout.residents, residents, strict=True):
            if (view := self._view(buffer, array.shape, array.dtype)) is not None:
                self._travelling.append((array, view, buffer in layout.updated))
            else:
                self._mirrored.append(
                    (array, mirror := mirror_of(array, gpu), buffer in layout.updated)
                )
                self._where[buffer] = mirror.address
        self._inputs = [self._view(x, x.shape, x.dtype) for x in layout.fed]
        self._outputs = [self._view(x, shape, x.dtype) for x, shape in layout.schedule.outputs]
        self._failed, self._culprit = (
            self._view(FAILED, (2,), INT64),
            self._view(CULPRIT, (), FLOAT64),
        )
        for kernel in layout.plan.kernels():
            gpu.load(kernel)
        self._graph: Owned | None = None
        self._is_worth_capturing = False

    def _view(self, buffer: Buffer, shape: Shape, dtype: np.dtype) -> Any:
        """A buffer in the host's copy of the parcel, or None if it is not there."""
        if (offset := self._layout.parcel.get(buffer)) is None:
            return None
        return np.ndarray(self._layout.shape(shape), dtype, self._parcel, offset)

    def run(self, fed: Sequence[Any], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        gpu, layout = self._gpu, self._layout
        issue = functools.partial(
            Issuer(gpu, layout.sizes, callbacks).issue, layout.plan, self._where
        )
        if self._is_worth_capturing and self._graph is None:
            self._graph = gpu.capture(issue)
        self._send(fed)
        if self._graph is None:
            issue()
            # Sizes that come only once never pay for a capture.
            self._is_worth_capturing = layout.plan.can_be_captured()
        else:
            gpu.replay(self._graph)
        return self._receive()

    def _send(self, fed: Sequence[Any]) -> None:
        gpu, layout = self._gpu, self._layout
        for array, mirror, _ in self._mirrored:
            mirror.take_over(array)
        for array, view, _ in self._travelling:
            view[...] = array
        self._failed[0], on_device = 0, []
        for buffer, view, array in zip(layout.fed, self._inputs, fed, strict=True):
            if isinstance(array, DeviceArray):
                on_device.append((self._where[buffer], array.address, array.nbytes))
            elif view is None:
                gpu.upload(self._where[buffer], np.ascontiguousarray(array))
            else:
                view[...] = array
        gpu.upload(self._address, self._parcel[: layout.sent_bytes])
        for transfer in on_device:
            gpu.copy(*transfer)

    def _receive(self) -> list[np.ndarray]:
        gpu, layout, start = self._gpu, self._layout, self._layout.parcel[FAILED]
        gpu.download(self._parcel[start:], self._address + start)
        if self._failed[0]:
            raise check_error(self._culprit[()], int(self._failed[1]))
        for array, mirror, is_updated in self._mirrored:
            if is_updated:
                mirror.mark_changed(array)
        for array, view, is_updated in self._travelling:
            if is_updated:
                array[...] = view
        return [
            gpu.download(np.empty(layout.shape(shape), buffer.dtype), self._where[buffer])
            if view is None
            else view.copy()
            for (buffer, shape), view in zip(layout.schedule.outputs, self._outputs, strict=True)
        ]
