"""Stand-ins for NVIDIA's libraries for arithmetic, on the simulated driver."""

import ctypes
import functools
import traceback
import types

import numpy as np

from graphkit.backends.cuda.libraries import blas
from tests.cuda.simulated import at, on_stream

FAULT = 700


class StandIn:
    """Its `library` has C functions with these prototypes, which call its methods."""

    def __init__(self, driver, prototypes):
        self.driver, self.device, self.library = driver, driver.device, types.SimpleNamespace()
        for name, parameters in prototypes.items():
            function = functools.partial(self.dispatch, name)
            setattr(self.library, name, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function))

    @property
    def captured(self):
        return self.driver.captured

    def dispatch(self, name, *arguments):
        try:
            assert self.driver.depth, f"{name} without a context"
            self.driver.calls[name] += 1
            return getattr(self, name)(*arguments) or 0
        except Exception:
            traceback.print_exc()
            return FAULT


class Blas(StandIn):
    def __init__(self, driver):
        super().__init__(driver, blas.PROTOTYPES)

    def cublasCreate_v2(self, place):
        at(place, 1, np.int64)[0] = 1

    def cublasSetStream_v2(self, *arguments):
        assert self.captured is None

    cublasSetWorkspace_v2 = cublasSetStream_v2

    @on_stream
    def gemm(self, dtype, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, count = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert (at(alpha, 1, dtype)[0], at(beta, 1, dtype)[0]) == (1, 0)

        def matrices(address, leading, stride, rows, columns, is_transposed):
            if is_transposed:
                return matrices(address, leading, stride, columns, rows, False).swapaxes(1, 2)
            assert leading >= rows
            span = (count - 1) * stride + (columns - 1) * leading + rows
            strides = np.array([stride, 1, leading]) * np.dtype(dtype).itemsize
            return np.ndarray(
                (count, rows, columns), dtype, self.device(address, span, dtype), 0, strides
            )

        def run():
            with np.errstate(all="ignore"):
                product = matrices(*a, m, k, flip_a) @ matrices(*b, k, n, flip_b)
            matrices(*c, m, n, False)[...] = product

        return run

    cublasSgemmStridedBatched = functools.partialmethod(gemm, np.float32)
    cublasDgemmStridedBatched = functools.partialmethod(gemm, np.float64)


def install(driver, monkeypatch):
    monkeypatch.setattr(blas, "find_library", lambda: Blas(driver).library)
    monkeypatch.setattr(blas, "WORKSPACE_BYTES", 64)
