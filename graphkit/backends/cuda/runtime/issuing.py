"""Putting a `Stream`'s items on the GPU's, with addresses for its buffers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import FAILED, Area
from graphkit.backends.cuda.planning.actions import OnHost
from graphkit.backends.cuda.planning.starts import Start
from graphkit.backends.cuda.planning.stream import Stream, Turns
from graphkit.backends.cuda.runtime.arrays import DeviceArray
from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.cuda.runtime.timing import Timer
from graphkit.backends.interface import Callback, check_error
from graphkit.backends.reference import call_native
from graphkit.compiler.memory import byte_count
from graphkit.compiler.steps import Step
from graphkit.ir import FLOAT64, INT64, Node
from graphkit.ir.primitives.external import Collective
from graphkit.ir.sizes import evaluate

Addresses = Mapping[Area, int]


class Issuer:
    """Walks a stream for one run."""

    def __init__(self, gpu: Gpu, sizes: Mapping[str, int], callbacks: Sequence[Callback]) -> None:
        self._gpu, self._sizes, self._callbacks = gpu, sizes, callbacks

    def issue(self, stream: Stream, where: Addresses, timer: Timer | None = None) -> None:
        """It waits for the GPU only before a user's function, and in large loops that may stop."""
        if timer:
            timer.mark(0)
        for count, item in enumerate(stream.items, 1):
            if isinstance(item, Start):
                words = [x if isinstance(x, int) else where[x] for x in item.words]
                self._gpu.launch(item.entry, item.blocks, item.rows, words)
            elif isinstance(item, Turns):
                self._loop(item, where)
            elif isinstance(item, OnHost):
                self._call_host(item.step, where)
            else:
                self._gpu.handles.issue(item, [where[buffer] for buffer in item.buffers])
            if timer:
                timer.mark(count)

    def _loop(self, loop: Turns, where: Addresses) -> None:
        inner = {x: where[loop.buffers[0]] + offset for x, offset in loop.body.offsets.items()}
        inner |= {x: where[outer] for x, outer in loop.repeat.fixed.items()}
        inner[FAILED] = where[FAILED]
        strides = {x: byte_count(x, self._sizes) for x in loop.repeat.sliced}
        for step in self._steps(loop, where):
            inner |= {x: where[y] + step * strides[x] for x, y in loop.repeat.sliced.items()}
            self.issue(loop.body, inner)

    def _steps(self, loop: Turns, where: Addresses) -> Iterator[int]:
        def limit() -> int:
            if loop.repeat.stop is None:
                return loop.length
            self._raise_if_failed(where)
            return min(loop.length, self._fetch(loop.repeat.stop, where).item())

        if loop.repeat.is_reversed:
            yield from reversed(range(limit()))
        else:
            step = 0
            while step < limit():
                yield step
                step += 1

    def _call_host(self, step: Step, where: Addresses) -> None:
        self._raise_if_failed(where)
        if isinstance(step.work, ir.HostCall):
            take = self._in_place if isinstance(step.work, Collective) else self._fetch
            outputs, operands = step.writes[1:], [take(x, where) for x in step.reads]
            results = self._callbacks[step.work.callback](*operands)
        else:
            assert isinstance(step.work, ir.NativeCall)
            outputs, arrays = step.writes, [self._fetch(x, where) for x in step.reads]
            results = arrays[-len(outputs) :]
            call_native(step.work, arrays[: -len(outputs)], results)
        for buffer, result in zip(outputs, results, strict=True):
            if isinstance(result, DeviceArray):
                self._gpu.copy(where[buffer], result.address, result.nbytes)
            else:
                array = self._empty(buffer)
                array[...] = result
                self._gpu.upload(where[buffer], array)

    def _in_place(self, buffer: Node, where: Addresses) -> DeviceArray:
        shape = tuple([evaluate(size, self._sizes) for size in buffer.shape])
        return DeviceArray(self._gpu, where[buffer], shape, buffer.dtype, None)

    def _empty(self, buffer: Node) -> np.ndarray:
        return np.empty([evaluate(size, self._sizes) for size in buffer.shape], buffer.dtype)

    def _fetch(self, buffer: Node, where: Addresses) -> np.ndarray:
        return self._gpu.download(self._empty(buffer), where[buffer])

    def _raise_if_failed(self, where: Addresses) -> None:
        raise_if_failed(self._gpu.download(np.empty(3, INT64), where[FAILED]))


def raise_if_failed(record: np.ndarray) -> None:
    """Given a copy of the record of failures."""
    if record[0]:
        raise check_error(record.view(FLOAT64)[2], int(record[1]))
