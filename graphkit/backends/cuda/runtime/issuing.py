"""Putting a plan's actions on the stream, with addresses for its buffers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphkit import ir
from graphkit.backends.cuda.kernels import ptx
from graphkit.backends.cuda.kernels.launches import CULPRIT, FAILED, Area, Clear, Launch
from graphkit.backends.cuda.libraries.blas import Gemm
from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.cuda.runtime.planning import Actions, Loop
from graphkit.backends.interface import Callback, check_error
from graphkit.backends.reference import call_native
from graphkit.compiler.memory import byte_count
from graphkit.compiler.steps import Step
from graphkit.ir import FLOAT64, INT64, Node
from graphkit.ir.sizes import evaluate

Addresses = Mapping[Area, int]


class Issuer:
    """Walks a plan for one run."""

    def __init__(self, gpu: Gpu, sizes: Mapping[str, int], callbacks: Sequence[Callback]) -> None:
        self._gpu, self._sizes, self._callbacks = gpu, sizes, callbacks

    def issue(self, plan: Actions, where: Addresses) -> None:
        """It waits for the GPU only before a user's function, and in loops that may stop."""
        for action in plan.actions:
            if isinstance(action, Launch):
                words: list[int] = []
                for buffer, dtype in zip(action.buffers, action.kernel.dtypes, strict=True):
                    length = plan.byte_counts[buffer] // dtype.itemsize
                    words += ptx.array_words(where[buffer], length, dtype.itemsize)
                self._gpu.launch(*action[:3], [*words, *action.numbers])
            elif isinstance(action, Clear):
                (buffer,) = action.buffers
                self._gpu.clear(where[buffer], plan.byte_counts[buffer])
            elif isinstance(action, Gemm):
                self._gpu.blas.multiply(action, [where[buffer] for buffer in action.buffers])
            elif isinstance(action, Loop):
                self._loop(action, where)
            else:
                self._call_host(action.step, where)

    def _loop(self, loop: Loop, where: Addresses) -> None:
        inner = {x: where[loop.buffers[0]] + offset for x, offset in loop.body.offsets.items()}
        inner |= {x: where[outer] for x, outer in loop.work.fixed.items()}
        inner |= {x: where[x] for x in (FAILED, CULPRIT)}
        strides = {x: byte_count(x, self._sizes) for x in loop.work.sliced}
        for step in self._steps(loop, where):
            inner |= {x: where[y] + step * strides[x] for x, y in loop.work.sliced.items()}
            self.issue(loop.body, inner)

    def _steps(self, loop: Loop, where: Addresses) -> Iterator[int]:
        def limit() -> int:
            if loop.work.stop is None:
                return loop.length
            self._raise_if_failed(where)
            return min(loop.length, self._fetch(loop.work.stop, where).item())

        if loop.work.is_reversed:
            yield from reversed(range(limit()))
        else:
            step = 0
            while step < limit():
                yield step
                step += 1

    def _call_host(self, step: Step, where: Addresses) -> None:
        self._raise_if_failed(where)
        if isinstance(step.work, ir.HostCall):
            outputs, operands = step.writes[1:], [self._fetch(x, where) for x in step.reads]
            results = self._callbacks[step.work.callback](*operands)
        else:
            assert isinstance(step.work, ir.NativeCall)
            outputs, arrays = step.writes, [self._fetch(x, where) for x in step.reads]
            results = arrays[-len(outputs) :]
            call_native(step.work, arrays[: -len(outputs)], results)
        for buffer, result in zip(outputs, results, strict=True):
            array = self._empty(buffer)
            array[...] = result
            self._gpu.upload(where[buffer], array)

    def _empty(self, buffer: Node) -> np.ndarray:
        return np.empty([evaluate(size, self._sizes) for size in buffer.shape], buffer.dtype)

    def _fetch(self, buffer: Node, where: Addresses) -> np.ndarray:
        return self._gpu.download(self._empty(buffer), where[buffer])

    def _raise_if_failed(self, where: Addresses) -> None:
        count, bound = self._gpu.download(np.empty(2, INT64), where[FAILED])
        if count:
            culprit = self._gpu.download(np.empty(1, FLOAT64), where[CULPRIT])
            raise check_error(culprit[0], int(bound))
