"""Calls of Python, which the driver pauses for. So they may be anywhere, even in a loop."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch
from graphkit.backends.interface import Callback
from graphkit.compiler.steps import Step
from graphkit.ir.sizes import evaluate

#: The driver pauses after any launch that claims so much work.
CYCLES_THAT_PAUSE = 2**40


class CallHost(Kernel):
    """It does nothing. Its arguments are where the call's operands and results are just then."""

    def __init__(self, step: Step, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self._step, self.buffers = step, (*step.reads, *step.writes[1:])
        self._shapes = [[evaluate(size, sizes) for size in x.shape] for x in self.buffers]

    def write(self, code: Code) -> None:
        code.leave(0)

    def call(self, callbacks: Sequence[Callback], addresses: Sequence[int]) -> None:
        """Run the Python function."""
        work: Any = self._step.work
        arrays = list(map(_array_at, addresses, self._shapes, [x.dtype for x in self.buffers]))
        count = len(self._step.reads)
        results = callbacks[work.callback](*map(np.ndarray.copy, arrays[:count]))
        for array, result in zip(arrays[count:], results, strict=True):
            array[...] = result


def _array_at(address: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def host_launches(step: Step, sizes: Mapping[str, int]) -> list[Launch]:
    """For a step that is a `HostCall`."""
    kernel = CallHost(step, sizes)
    return [Launch(kernel, kernel.buffers, 1, CYCLES_THAT_PAUSE)]
