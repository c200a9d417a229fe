"""Stand-ins for NVIDIA's libraries for arithmetic, on the simulated driver."""

import ctypes
import functools
import itertools
import math
import traceback
import types

import ml_dtypes
import numpy as np

from graphkit.backends.cuda.libraries import blas, blas_lt, dnn, dnn_attention, native
from tests.cuda.simulated import at, on_stream

FAULT = 700
DTYPES = {0: np.dtype("f"), 1: np.dtype("d"), 14: np.dtype(ml_dtypes.bfloat16)}
#: The types of the operands, the result and the arithmetic that cuBLAS takes.
COMBINATIONS = (0, 0, 68), (0, 0, 77), (14, 0, 68), (1, 1, 70)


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
    def cublasGemmStridedBatchedEx(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, arithmetic, algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        assert a[1] == b[1] and (a[1], c[1], arithmetic) in COMBINATIONS and algorithm == -1
        wide = DTYPES[c[1]]
        assert (at(alpha, 1, wide)[0], at(beta, 1, wide)[0]) == (1, 0)
        self.driver.calls["tensor cores"] += arithmetic == 77 or a[1] == 14

        def matrices(address, kind, leading, stride, rows, columns, is_transposed):
            if is_transposed:
                return matrices(address, kind, leading, stride, columns, rows, False).swapaxes(1, 2)
            assert leading >= rows
            span, dtype = (count - 1) * stride + (columns - 1) * leading + rows, DTYPES[kind]
            strides = np.array([stride, 1, leading]) * dtype.itemsize
            memory = self.device(address, span * dtype.itemsize)
            return np.ndarray((count, rows, columns), dtype, memory, 0, strides)

        def run():
            operands = (
                matrices(*a, m, k, flip_a).astype(wide),
                matrices(*b, k, n, flip_b).astype(wide),
            )
            with np.errstate(all="ignore"):
                product = np.matmul(*map(as_tf32, operands) if arithmetic == 77 else operands)
            matrices(*c, m, n, False)[...] = product

        return run


class BlasLt(StandIn):
    """It refuses 20 columns."""

    relu = np.maximum

    def __init__(self, driver):
        self.descriptors = [None]
        super().__init__(driver, blas_lt.PROTOTYPES)

    def create(self, place, *fields):
        at(place, 1, np.int64)[0] = len(self.descriptors)
        self.descriptors.append({"fields": fields})

    def set(self, descriptor, attribute, value, size):
        self.descriptors[descriptor][attribute] = at(value, 1, f"u{size}").item()

    cublasLtCreate = cublasLtMatmulDescCreate = create
    cublasLtMatrixLayoutCreate = cublasLtMatmulPreferenceCreate = create
    cublasLtMatmulDescSetAttribute = cublasLtMatmulPreferenceSetAttribute = set

    def cublasLtMatmulAlgoGetHeuristic(
        self, handle, operation, a, b, c, d, wish, most, found, count
    ):
        at(count, 1, np.int32)[0] = self.descriptors[d]["fields"][1] != 20

    def cublasLtMatmul(self, handle, operation, alpha, *rest):
        how, (a, b, d) = dict(self.descriptors[operation]), (rest[:2], rest[2:4], rest[7:9])
        assert (at(alpha, 1, "f")[0], at(rest[4], 1, "f")[0], how["fields"][1]) == (1, 0, 0)
        assert not any(address % 16 for address in (a[0], b[0], d[0], how[8]))
        self.driver.calls["tensor cores"] += (
            how["fields"][0] == 77 or self.descriptors[a[1]]["fields"][0] == 14
        )
        self.multiply(how, a, b, d)

    @on_stream
    def multiply(self, how, a, b, d):
        def matrix(address, layout, is_transposed=False):
            kind, rows, columns, leading = self.descriptors[layout]["fields"]
            size = DTYPES[kind].itemsize
            memory = self.device(address, ((columns - 1) * leading + rows) * size)
            found = np.ndarray((rows, columns), DTYPES[kind], memory, 0, (size, leading * size))
            return found.T if is_transposed else found

        def run():
            operands = matrix(*a, how[3]).astype("f"), matrix(*b, how[4]).astype("f")
            with np.errstate(all="ignore"):
                product = np.matmul(*map(as_tf32, operands) if how["fields"][0] == 77 else operands)
                product += self.device(how[8], len(product), "f")[:, None]
            matrix(*d)[...] = {4: product, 6: self.relu(product, 0)}[how[7]]

        return run


class Dnn(StandIn):
    """It offers a transform first, and refuses a stride of 3."""

    def __init__(self, driver):
        self.descriptors = [None]
        for kind in ("", "TensorDescriptor", "FilterDescriptor", "ConvolutionDescriptor"):
            setattr(self, f"cudnnCreate{kind}", self.create)
        for name in ("Forward", "BackwardData", "BackwardFilter"):
            setattr(self, f"cudnnGetConvolution{name}Algorithm_v7", self.estimate)
            setattr(self, f"cudnnGetConvolution{name}WorkspaceSize", self.workspace)
            setattr(self, f"cudnnConvolution{name}", functools.partial(self.convolve, name))
        super().__init__(driver, dnn.PROTOTYPES)

    def create(self, place):
        at(place, 1, np.int64)[0] = len(self.descriptors)
        self.descriptors.append(types.SimpleNamespace())

    def cudnnSetStream(self, handle, stream):
        assert self.captured is None

    def cudnnSetTensorNdDescriptor(self, descriptor, kind, rank, lengths, strides):
        assert kind == 0 and rank in (4, 5)
        own = self.descriptors[descriptor]
        own.shape, own.strides = [at(x, rank, np.int32).tolist() for x in (lengths, strides)]

    def cudnnSetFilterNdDescriptor(self, descriptor, kind, layout, rank, lengths):
        assert (kind, layout) == (0, 1)
        own = self.descriptors[descriptor]
        own.shape = outputs, channels, *taps = at(lengths, rank, np.int32).tolist()
        first, *others, last = np.empty((outputs, *taps, channels), np.uint8).strides
        own.strides = first, last, *others

    def cudnnSetConvolutionNdDescriptor(self, descriptor, rank, padding, strides, gaps, mode, kind):
        assert (mode, kind) == (1, 0)
        columns = [at(x, rank, np.int32).tolist() for x in (padding, strides, gaps)]
        self.descriptors[descriptor].windows = list(zip(*columns, strict=True))

    def cudnnSetConvolutionGroupCount(self, descriptor, count):
        self.descriptors[descriptor].groups = count

    def cudnnSetConvolutionMathType(self, descriptor, kind):
        self.descriptors[descriptor].allows_tf32 = kind != 3

    def estimate(self, handle, first, second, convolution, result, most, count, estimates):
        if any(stride == 3 for _, stride, _ in self.descriptors[convolution].windows):
            return 3000
        at(count, 1, np.int32)[0] = 3
        at(estimates, 12 * most, np.int32).reshape(most, 12)[:3, :2] = (5, 0), (0, 3000), (1, 0)
        return 0

    def workspace(self, handle, first, second, convolution, result, algorithm, size):
        at(size, 1, np.int64)[0] = 1000 * algorithm

    @on_stream
    def convolve(self, direction, handle, alpha, *rest):
        first, second, (convolution, algorithm, workspace, size, beta) = (
            rest[:2],
            rest[2:4],
            rest[4:9],
        )
        assert (at(alpha, 1, "f")[0], at(beta, 1, "f")[0], algorithm, size) == (1, 0, 1, 1000)
        how = self.descriptors[convolution]
        self.driver.calls["tensor cores"] += how.allows_tf32

        def array(descriptor, address):
            own = self.descriptors[descriptor]
            memory = self.device(address, math.prod(own.shape), "f")
            return np.ndarray(own.shape, "f", memory, 0, np.multiply(own.strides, 4))

        def run():
            self.device(workspace, size)[:] = 0xFF
            operands, result = [array(*first), array(*second)], array(*rest[9:])
            operands = [as_tf32(x) if how.allows_tf32 else x for x in operands]
            result[...] = convolved(direction, *operands, result, how)

        return run


def convolved(direction, first, second, result, how):
    """Tap by tap, from cuDNN's definition."""
    images, filters, maps = {
        "Forward": (first, second, np.zeros_like(result)),
        "BackwardData": (np.zeros_like(result), first, second),
        "BackwardFilter": (first, np.zeros(result.shape), second),
    }[direction]
    padded = np.pad(images, [(0, 0), (0, 0), *[(x[0], x[0]) for x in how.windows]])
    axes = list(zip(how.windows, padded.shape[2:], filters.shape[2:], maps.shape[2:], strict=True))
    assert all(n == 1 + (length - (taps - 1) * x[2] - 1) // x[1] for x, length, taps, n in axes)
    for tap, group in itertools.product(np.ndindex(filters.shape[2:]), range(how.groups)):
        seen = [
            slice(k * x[2], k * x[2] + (n - 1) * x[1] + 1, x[1])
            for k, (x, _, _, n) in zip(tap, axes, strict=True)
        ]
        x = np.split(padded, how.groups, 1)[group][:, :, *seen]
        w, y = (
            np.split(filters, how.groups)[group][:, :, *tap],
            np.split(maps, how.groups, 1)[group],
        )
        if direction == "Forward":
            y += np.einsum("nc...,kc->nk...", x, w)
        elif direction == "BackwardData":
            x += np.einsum("nk...,kc->nc...", y, w)
        else:
            w += np.tensordot(y, x, [[0, *range(2, x.ndim)]] * 2)
    inside = [slice(x[0], length - x[0]) for x, length, _, _ in axes]
    return {"Forward": maps, "BackwardData": padded[:, :, *inside], "BackwardFilter": filters}[
        direction
    ]


class Tensor(types.SimpleNamespace):
    def __getattr__(self, setter):
        return lambda value: vars(self).update({setter.removeprefix("set_"): value}) or self


class Graph:
    """The frontend's graph of one attention. It refuses a width of 24."""

    def __init__(self, driver, name, *data_types, handle):
        assert data_types == (DTYPES[14], DTYPES[0], DTYPES[0]) and handle
        self.driver = driver

    captured = StandIn.captured

    def tensor(self, dim, stride, data_type, uid):
        return Tensor(dim=dim, stride=stride, data_type=data_type, uid=uid)

    def sdpa(self, q, k, v, *, generate_stats, **settings):
        return self.remember([q, k, v], 2, **settings)

    def sdpa_backward(self, q, k, v, o, grad, stats, **settings):
        return self.remember([q, k, v, o, grad, stats], 3, **settings)

    def remember(self, operands, count, attn_scale, use_causal_mask):
        self.operands, self.results = operands, [Tensor() for _ in range(count)]
        self.scale, self.is_causal = attn_scale, use_causal_mask
        return self.results

    def build(self, modes):
        if self.operands[0].dim[-1] == 24:
            raise NotImplementedError

    def get_workspace_size(self):
        return 512

    @on_stream
    def execute(self, addresses, workspace, handle):
        self.driver.calls["cuDNN's attention"] += 1

        def array(x):
            memory = self.driver.device(addresses[x.uid], math.prod(x.dim) * x.data_type.itemsize)
            return np.ndarray(
                x.dim, x.data_type, memory, 0, np.multiply(x.stride, x.data_type.itemsize)
            )

        def run():
            self.driver.device(workspace, 512)[:] = 0xFF
            q, k, v, *others = [array(x).astype("d") for x in self.operands]
            scores = q @ k.mT * self.scale
            scores = (
                np.where(np.tri(*scores.shape[-2:]), scores, -np.inf) if self.is_causal else scores
            )
            stats = others[2] if others else np.logaddexp.reduce(scores, -1, keepdims=True)
            weights = np.exp(scores - stats)
            found = weights @ v, stats
            if others:
                o, grad, _ = others
                slopes = weights * (grad @ v.mT - (grad * o).sum(-1, keepdims=True)) * self.scale
                found = slopes @ k, slopes.mT @ q, weights.mT @ grad
            for tensor, value in zip(self.results, found, strict=True):
                array(tensor)[...] = value

        return run


def frontend(driver):
    return types.SimpleNamespace(
        pygraph=functools.partial(Graph, driver),
        data_type=types.SimpleNamespace(BFLOAT16=DTYPES[14], FLOAT=DTYPES[0]),
        heur_mode=types.SimpleNamespace(A=0, FALLBACK=1),
        cudnnGraphNotSupportedError=NotImplementedError,
        create_handle=lambda: 1,
        set_stream=lambda handle, stream: None,
    )


def as_tf32(x):
    return (np.array(x, "f").view(np.uint32) & 0xFFFFE000).view("f")


def install(driver, monkeypatch):
    stand_ins = {"cublas": Blas, "cublasLt": BlasLt, "cudnn": Dnn}
    monkeypatch.setattr(native, "find", lambda name: stand_ins[name](driver).library)
    monkeypatch.setattr(dnn_attention, "find_frontend", lambda: frontend(driver))
    monkeypatch.setattr(blas, "WORKSPACE_BYTES", 64)
