"""Products by cuBLASLt, which adds a bias and may apply ReLU as it stores the result."""

from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any, NamedTuple

from graphkit.backends.cuda.libraries.blas import WORKSPACE_BYTES
from graphkit.backends.cuda.libraries.native import Functions

_P = c_void_p
PROTOTYPES: dict[str, list[Any]] = {
    "cublasLtCreate": [_P],
    "cublasLtMatmulDescCreate": [_P, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": [_P, c_int, _P, c_size_t],
    "cublasLtMatrixLayoutCreate": [_P, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatmulPreferenceCreate": [_P],
    "cublasLtMatmulPreferenceSetAttribute": [_P, c_int, _P, c_size_t],
    "cublasLtMatmulAlgoGetHeuristic": [*[_P] * 7, c_int, _P, _P],
    "cublasLtMatmul": [*[_P] * 14, c_size_t, _P],
}
#: Every buffer of a call starts at a multiple of this.
ALIGNMENT = 16
_TRANSPOSES, _EPILOGUE, _BIAS_ADDRESS, _BIAS, _BIAS_AND_RELU = (3, 4), 7, 8, 4, 6
_MAX_WORKSPACE, _ALIGNMENTS, _FLOAT32, _OUT_OF_MEMORY = 1, (5, 6, 7, 8), 0, 3
#: cuBLASLt's answer has this many words, of which the algorithm comes first.
_ANSWER_WORDS = 12


class Problem(NamedTuple):
    """In cuBLAS's terms. A matrix is its rows, its columns, and the step between its columns."""

    first: tuple[int, int, int]
    second: tuple[int, int, int]
    result: tuple[int, int, int]
    are_transposed: tuple[bool, bool]
    data_type: int
    arithmetic: int
    has_relu: bool


class Method(NamedTuple):
    """How cuBLASLt does one."""

    operation: c_void_p
    layouts: Sequence[c_void_p]
    algorithm: Any


class Affine(NamedTuple):
    """A call. Its buffers are the first and the second operand, the bias and the result."""

    method: Method
    buffers: Sequence[Any]
    work: int

    @property
    def writes(self) -> Sequence[Any]:
        """The result."""
        return self.buffers[3:]


class BlasLt:
    """A handle. It shares the workspace of cuBLAS, as both are on one stream."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        self._functions = Functions(library, PROTOTYPES, [_OUT_OF_MEMORY])
        self._handle, self._place = (
            self._functions.created("cublasLtCreate"),
            (workspace, WORKSPACE_BYTES, stream),
        )
        self._preference = self._functions.created("cublasLtMatmulPreferenceCreate")
        self._set("Preference", self._preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        for attribute in _ALIGNMENTS:
            self._set("Preference", self._preference, attribute, c_int(ALIGNMENT))
        self._methods: dict[Problem, Method | None] = {}

    def method_for(self, problem: Problem) -> Method | None:
        """The one that it expects to be quickest, or None if it refuses the problem."""
        if problem not in self._methods:
            try:
                self._methods[problem] = self._chosen(problem)
            except RuntimeError:
                self._methods[problem] = None
        return self._methods[problem]

    def multiply(self, call: Affine, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        (operation, (of_first, of_second, of_result), algorithm) = call.method
        first, second, bias, result = addresses
        self._set("Desc", operation, _BIAS_ADDRESS, c_void_p(bias))
        self._functions.call(
            "cublasLtMatmul",
            *(self._handle, operation, byref(c_float(1)), first, of_first, second, of_second),
            *(byref(c_float(0)), result, of_result, result, of_result, algorithm, *self._place),
        )

    def _chosen(self, problem: Problem) -> Method | None:
        created = self._functions.created
        operation = created("cublasLtMatmulDescCreate", problem.arithmetic, _FLOAT32)
        for attribute, is_transposed in zip(_TRANSPOSES, problem.are_transposed, strict=True):
            self._set("Desc", operation, attribute, c_int(is_transposed))
        self._set(
            "Desc", operation, _EPILOGUE, c_int(_BIAS_AND_RELU if problem.has_relu else _BIAS)
        )
        self._set("Desc", operation, _BIAS_ADDRESS, c_void_p(ALIGNMENT))  # for its alignment
        types = problem.data_type, problem.data_type, _FLOAT32
        layouts = [
            created("cublasLtMatrixLayoutCreate", kind, *matrix)
            for kind, matrix in zip(types, problem[:3], strict=True)
        ]
        answer, count = (c_uint64 * _ANSWER_WORDS)(), c_int()
        question = self._handle, operation, *layouts, layouts[2], self._preference
        self._functions.call("cublasLtMatmulAlgoGetHeuristic", *question, 1, answer, byref(count))
        return Method(operation, layouts, answer) if count.value else None

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        name = f"cublasLtMatmul{kind}SetAttribute"
        self._functions.call(name, descriptor, attribute, byref(value), sizeof(value))
