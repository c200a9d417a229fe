"""Small programs that give a device array the layout and the dtype that an input needs."""

import functools
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.cuda.runtime.arrays import DeviceArray
from graphkit.backends.cuda.runtime.foreign import Strided
from graphkit.backends.interface import Backend, Executable, Request

#: A smaller array goes through the host, which needs no kernel to be compiled.
_LEAST_BYTES = 2**15


def cast(backend: Backend, array: DeviceArray, dtype: np.dtype) -> Any:
    """Its numbers in another dtype, unchecked."""
    if array.nbytes < _LEAST_BYTES:
        with np.errstate(over="ignore"):
            return np.asarray(array, dtype)
    run = _casting(backend, array.dtype, dtype).for_sizes({"count": array.size})
    return run(Request([array.reshape((array.size,))], 1), ())[0].reshape(array.shape)


def contiguous(backend: Backend, array: Strided) -> Any:
    """Its elements side by side."""
    span, first, shape, strides = array
    if span.nbytes < _LEAST_BYTES:
        offset, *steps = [x * span.dtype.itemsize for x in (first, *strides)]
        return np.ndarray(shape, span.dtype, np.asarray(span), offset, steps)
    sizes = {"count": span.size} | {f"length{axis}": n for axis, n in enumerate(shape)}
    run = _gathering(backend, span.dtype, len(shape)).for_sizes(sizes)
    fed: list[Any] = [span, *[np.array(x, ir.INT64) for x in (first, *strides)]]
    return run(Request(fed, 1), ())[0]


@functools.lru_cache(maxsize=8)
def _casting(backend: Backend, given: np.dtype, wanted: np.dtype) -> Executable:
    numbers = ir.Input(0, (ir.symbol("count"),), given)()
    return backend.load(ir.Program((numbers,), (ir.cast(numbers, wanted),)), [])


@functools.lru_cache(maxsize=8)
def _gathering(backend: Backend, dtype: np.dtype, rank: int) -> Executable:
    span = ir.Input(0, (ir.symbol("count"),), dtype)()
    first, *strides = [ir.Input(slot, (), ir.INT64)() for slot in range(1, rank + 2)]
    places = first
    for axis, stride in enumerate(strides):
        length = ir.symbol(f"length{axis}")
        along = ir.reshape(ir.Iota(length, ir.INT64)(), ir.with_axis((1,) * rank, axis, length))
        places = places + along * stride
    program = ir.Program((span, first, *strides), (ir.Gather(0, 0)(span, places),))
    return backend.load(program, [])
