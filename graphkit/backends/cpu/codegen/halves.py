"""Conversions of float16, for which LLVM calls functions on an x86 that lacks the instruction.

GCC's library has had them since version 12. Windows and an older Linux have none.
"""

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.codegen.numbers import Number, llvm_type
from graphkit.backends.codegen.statements import Statements
from graphkit.backends.cpu.codegen.code import HostRoutine
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.ir import FLOAT16, FLOAT32, FLOAT64, INT64

_UINT16 = np.dtype(np.uint16)
_SIGN, _INFINITY, _NAN, _LEAST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
#: How many more bits of fraction a float64 has, and how much larger its exponent's bias is.
_EXTRA_BITS, _EXTRA_BIAS = 42, 1008


class Conversion(HostRoutine):
    """A function from one float dtype to another, one of which is float16."""

    def __init__(self, source: np.dtype, result: np.dtype) -> None:
        super().__init__(source, result)
        self.source, self.result = source, result

    def define(self, module: llvm.Module, machine: Machine) -> None:
        signature = llvm.FunctionType(llvm_type(self.result), [llvm_type(self.source)])
        code = Statements(function := llvm.Function(module, signature, self.name))
        x = Number(code.builder, function.args[0], self.source)
        result = _widened(x).to(self.result) if x.dtype == FLOAT16 else _narrowed(x.to(FLOAT64))
        code.builder.ret(result.llvm)


def _widened(x: Number) -> Number:
    bits = x.bits_as(_UINT16).to(INT64)
    size = bits & (_SIGN - 1)
    normal = (size << _EXTRA_BITS) + (_EXTRA_BIAS << 52)
    tiny = (size.to(FLOAT64) * 2.0**-24).bits_as(INT64)
    wide = (size < _LEAST_NORMAL).select(tiny, normal)
    wide = (size < _INFINITY).select(wide, wide | (0x7FF << 52))
    return (wide | ((bits & _SIGN) << 48)).bits_as(FLOAT64)


def _narrowed(x: Number) -> Number:
    size = abs(x)
    # The last bit of the sum is worth 2^-24, so the addition does the rounding.
    tiny = (size + 2.0**28).bits_as(INT64) & (2 * _LEAST_NORMAL - 1)
    bits = size.bits_as(INT64) - (_EXTRA_BIAS << 52)
    is_odd = (bits >> _EXTRA_BITS) & 1  # a tie goes to the even neighbour
    normal = (bits + (2 ** (_EXTRA_BITS - 1) - 1) + is_odd) >> _EXTRA_BITS
    half = (size < 2.0**-14).select(tiny, (normal < _INFINITY).select(normal, _INFINITY))
    half = x.differs_from(x).select(_NAN, half)
    return (half | ((x.bits_as(INT64) >> 48) & _SIGN)).to(_UINT16).bits_as(FLOAT16)


#: By the names that LLVM calls.
CONVERSIONS = {
    "__extendhfsf2": Conversion(FLOAT16, FLOAT32),
    "__extendhfdf2": Conversion(FLOAT16, FLOAT64),
    "__truncsfhf2": Conversion(FLOAT32, FLOAT16),
    "__truncdfhf2": Conversion(FLOAT64, FLOAT16),
}
