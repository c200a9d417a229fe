"""Convolutions by cuDNN."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from graphkit.backends.cuda.libraries.native import Functions

#: For each direction: its two operands and its result, among the images, filters and maps. Then
#: the algorithms that add up plain products, as transforms lose digits and spread NaN.
DIRECTIONS = {
    "Forward": ((0, 1, 2), (0, 1)),
    "BackwardData": ((1, 2, 0), (0, 1)),
    "BackwardFilter": ((0, 2, 1), (0, 1, 3)),
}
_P = c_void_p
PROTOTYPES: dict[str, list[Any]] = {
    "cudnnCreate": [_P],
    "cudnnSetStream": [_P, _P],
    **{f"cudnnCreate{kind}Descriptor": [_P] for kind in ("Tensor", "Filter", "Convolution")},
    "cudnnSetTensorNdDescriptor": [_P, c_int, c_int, _P, _P],
    "cudnnSetFilterNdDescriptor": [_P, c_int, c_int, c_int, _P],
    "cudnnSetConvolutionNdDescriptor": [_P, c_int, _P, _P, _P, c_int, c_int],
    "cudnnSetConvolutionGroupCount": [_P, c_int],
    "cudnnSetConvolutionMathType": [_P, c_int],
    **{f"cudnnGetConvolution{x}Algorithm_v7": [*[_P] * 5, c_int, _P, _P] for x in DIRECTIONS},
    **{f"cudnnGetConvolution{x}WorkspaceSize": [*[_P] * 5, c_int, _P] for x in DIRECTIONS},
    **{f"cudnnConvolution{x}": [*[_P] * 7, c_int, _P, c_size_t, _P, _P, _P] for x in DIRECTIONS},
}
_FLOAT, _CHANNELS_LAST, _CROSS_CORRELATION, _OUT_OF_MEMORY = 0, 1, 1, (4003, 4004)
#: cuDNN's default rounds float32 operands to TF32, and the other does not.
_DEFAULT_MATH, _FMA_MATH = 0, 3
_MAX_WORKSPACE_BYTES, _ALGORITHMS = 2**30, 8


class Estimate(ctypes.Structure):
    """What cuDNN expects of an algorithm."""

    _fields_ = (
        *(("algorithm", c_int), ("status", c_int), ("time", c_float), ("memory", c_size_t)),
        *(("determinism", c_int), ("math", c_int), ("reserved", c_int * 3)),
    )


class Problem(NamedTuple):
    """A float32 convolution along two or three axes, with equal padding on both sides."""

    direction: str
    #: Of the images, the filters and the maps, with the channels last.
    shapes: tuple[tuple[int, ...], ...]
    padding: tuple[int, ...]
    strides: tuple[int, ...]
    gaps: tuple[int, ...]
    groups: int
    #: Whether the operands have so few digits that tensor cores multiply them exactly.
    is_rounded: bool


class Method(NamedTuple):
    """How cuDNN does one. The descriptors are of the operands, the convolution and the result."""

    direction: str
    descriptors: Sequence[c_void_p]
    algorithm: int
    workspace_bytes: int


class Convolve(NamedTuple):
    """A call. Its buffers are the operands in cuDNN's order, the workspace and the result."""

    method: Method
    buffers: Sequence[Any]
    work: int

    @property
    def writes(self) -> Sequence[Any]:
        """The last two."""
        return self.buffers[2:]


class Dnn:
    """A cuDNN handle on one stream of the current context."""

    def __init__(self, library: Any, stream: int) -> None:
        self._functions = Functions(library, PROTOTYPES, _OUT_OF_MEMORY)
        self._call, self._handle = self._functions.call, self._functions.created("cudnnCreate")
        self._call("cudnnSetStream", self._handle, stream)
        self._methods: dict[Problem, Method | None] = {}

    def method_for(self, problem: Problem) -> Method | None:
        """The one that cuDNN expects to be quickest, or None if it refuses the problem."""
        if problem not in self._methods:
            try:
                self._methods[problem] = self._chosen(problem)
            except RuntimeError:
                self._methods[problem] = None
        return self._methods[problem]

    def convolve(self, call: Convolve, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        method, (first, second, workspace, result) = call.method, addresses
        of_first, of_second, of_convolution, of_result = method.descriptors
        self._call(
            f"cudnnConvolution{method.direction}",
            *(self._handle, byref(c_float(1)), of_first, first, of_second, second),
            *(of_convolution, method.algorithm, workspace, method.workspace_bytes),
            *(byref(c_float(0)), of_result, result),
        )

    def _chosen(self, problem: Problem) -> Method | None:
        (order, algorithms), name = (
            DIRECTIONS[problem.direction],
            f"cudnnGetConvolution{problem.direction}",
        )
        first, second, result = [self._described(problem.shapes[k], k == 1) for k in order]
        arguments = self._handle, first, second, self._convolution(problem), result
        estimates, count, size = (Estimate * _ALGORITHMS)(), c_int(), c_size_t()
        self._call(f"{name}Algorithm_v7", *arguments, _ALGORITHMS, byref(count), estimates)
        for estimate in estimates[: count.value]:
            if estimate.status == 0 and estimate.algorithm in algorithms:
                self._call(f"{name}WorkspaceSize", *arguments, estimate.algorithm, byref(size))
                if size.value <= _MAX_WORKSPACE_BYTES:
                    return Method(problem.direction, arguments[1:], estimate.algorithm, size.value)
        return None

    def _described(self, shape: Sequence[int], is_filter: bool) -> c_void_p:
        """cuDNN lists the channels second, wherever they are in memory."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        lengths, steps = [_integers([x[0], x[-1], *x[1:-1]]) for x in (shape, strides)]
        kind = "Filter" if is_filter else "Tensor"
        layout = (
            (_CHANNELS_LAST, len(shape), lengths) if is_filter else (len(shape), lengths, steps)
        )
        descriptor = self._functions.created(f"cudnnCreate{kind}Descriptor")
        self._call(f"cudnnSet{kind}NdDescriptor", descriptor, _FLOAT, *layout)
        return descriptor

    def _convolution(self, problem: Problem) -> c_void_p:
        descriptor = self._functions.created("cudnnCreateConvolutionDescriptor")
        windows = map(_integers, (problem.padding, problem.strides, problem.gaps))
        for name, *arguments in (
            ("NdDescriptor", len(problem.padding), *windows, _CROSS_CORRELATION, _FLOAT),
            ("GroupCount", problem.groups),
            ("MathType", _DEFAULT_MATH if problem.is_rounded else _FMA_MATH),
        ):
            self._call(f"cudnnSetConvolution{name}", descriptor, *arguments)
        return descriptor


def _integers(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)
