"""Numbers, vectors and pointers of a kernel. Using their operators emits LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir as llvm

from graphkit.ir import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, is_bfloat16, is_float

_INT8, _UINT16 = np.dtype(np.int8), np.dtype(np.uint16)
_TYPES = {
    BOOL: (llvm.IntType(1), "i1"),
    **{
        np.dtype(f"{sign}int{bits}"): (llvm.IntType(bits), f"i{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    FLOAT16: (llvm.HalfType(), "f16"),
    FLOAT32: (llvm.FloatType(), "f32"),
    FLOAT64: (llvm.DoubleType(), "f64"),
}

Operand: TypeAlias = "Number | float"


def _stored(dtype: np.dtype) -> np.dtype:
    """LLVM sees a bfloat16 as an integer, so that no processor needs instructions for it."""
    return _UINT16 if is_bfloat16(dtype) else dtype


def llvm_type(dtype: np.dtype, lanes: int = 1) -> llvm.Type:
    """The type of a scalar, or of a vector of several lanes."""
    scalar = _TYPES[_stored(dtype)][0]
    return scalar if lanes == 1 else llvm.VectorType(scalar, lanes)


def constant(builder: llvm.IRBuilder, number: float, dtype: np.dtype, lanes: int = 1) -> Number:
    """`number` in every lane."""
    if is_bfloat16(dtype):
        number = np.array(number, dtype).view(_UINT16).item()
    scalar = llvm_type(dtype)(float(dtype.type(number)) if dtype.kind == "f" else int(number))
    return Number(builder, scalar, dtype).spread(lanes)


def call(builder: llvm.IRBuilder, name: str, result: llvm.Type, *arguments: llvm.Value) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = llvm.FunctionType(result, [argument.type for argument in arguments])
        function = llvm.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _binary(for_floats: str, for_integers: str, swap: bool = False) -> Callable[..., Number]:
    def method(self: Number, other: Operand) -> Number:
        left, right = unify(other, self) if swap else unify(self, other)
        if is_bfloat16(left.dtype):
            return _binary(for_floats, "")(left.to(FLOAT32), right.to(FLOAT32)).to(left.dtype)
        emit = getattr(self.builder, for_floats if self.is_float else for_integers)
        return left.holding(emit(left.llvm, right.llvm))

    return method


def _comparison(symbol: str) -> Callable[..., Number]:
    def method(self: Number, other: Operand) -> Number:
        left, right = unify(self, other)
        if is_bfloat16(left.dtype):
            return method(left.to(FLOAT32), right.to(FLOAT32))
        builder = self.builder
        for_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        for_integers = builder.icmp_signed if left.dtype.kind == "i" else builder.icmp_unsigned
        compare = for_floats if self.is_float else for_integers
        return Number(builder, compare(symbol, left.llvm, right.llvm), BOOL)

    return method


class Number:
    """A scalar or vector. Python numbers and scalars beside it take its dtype and lanes."""

    def __init__(self, builder: llvm.IRBuilder, value: llvm.Value, dtype: np.dtype) -> None:
        self.builder, self.llvm, self.dtype = builder, value, dtype
        self.lanes: int = getattr(value.type, "count", 1)
        self.is_float = is_float(dtype)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", swap=True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swap=True)
    # Kernels divide only sizes and counters, which are never negative.
    __floordiv__, __rfloordiv__ = _binary("", "udiv"), _binary("", "udiv", swap=True)
    __mod__ = _binary("", "urem")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    shift_in_zeros = _binary("", "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals, differs_from = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Number:
        if is_bfloat16(self.dtype):
            return (self.bits_as(_UINT16) ^ 0x8000).bits_as(self.dtype)
        return self.holding(self.builder.fneg(self.llvm)) if self.is_float else 0 - self

    def __invert__(self) -> Number:
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> Number:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is being written")

    def holding(self, value: llvm.Value) -> Number:
        """Another value of this dtype."""
        return Number(self.builder, value, self.dtype)

    def like(self, number: float) -> Number:
        """A constant with this dtype and these lanes."""
        return constant(self.builder, number, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Number:
        """Apply an LLVM intrinsic whose operands and result all have one type."""
        operands = unify(self, *others)
        first = operands[0]
        if is_bfloat16(first.dtype):
            first, *rest = [x.to(FLOAT32) for x in operands]
            return first.intrinsic(name, *rest).to(self.dtype)
        name = f"llvm.{name}.{_suffix(first.dtype, first.lanes)}"
        return self.holding(call(self.builder, name, first.llvm.type, *[x.llvm for x in operands]))

    def is_below(self, bound: Operand) -> Number:
        """For integers, 0 <= self < bound in one comparison."""
        left, right = unify(self, bound)
        return Number(self.builder, self.builder.icmp_unsigned("<", left.llvm, right.llvm), BOOL)

    def at_most(self, limit: Operand) -> Number:
        """The smaller of the two, or this value if it is NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Number:
        """The larger of the two, or this value if it is NaN."""
        return (self < limit).select(limit, self)

    def select(self, if_true: Operand, if_false: Operand) -> Number:
        """Choose by this truth value. At least one of the choices is a `Number`."""
        left, right = unify(if_true, if_false, lanes=self.lanes)
        return left.holding(self.builder.select(self.llvm, left.llvm, right.llvm))

    def to(self, dtype: np.dtype) -> Number:
        """The same number in another dtype. Floats are truncated, and must fit."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs_from(0)
        if is_bfloat16(self.dtype):
            return (self.bits_as(_UINT16).to(INT32) << 16).bits_as(FLOAT32).to(dtype)
        if is_bfloat16(dtype):
            bits = self._to_odd_float32().rounded_off(16).bits_as(INT32)
            return bits.shift_in_zeros(16).to(_UINT16).bits_as(dtype)
        wider = dtype.itemsize > self.dtype.itemsize
        if self.is_float and dtype.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif self.is_float:
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            name = "sitofp" if self.dtype.kind == "i" else "uitofp"
        elif wider or self.dtype == BOOL:
            name = "sext" if self.dtype.kind == "i" else "zext"
        else:
            name = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        converted = getattr(self.builder, name)(self.llvm, llvm_type(dtype, self.lanes))
        return Number(self.builder, converted, dtype)

    def rounded_off(self, dropped: int) -> Number:
        """The nearest float32 whose last `dropped` bits are 0. A tie goes to the even one."""
        bits = self.bits_as(INT32)
        bits += (bits.shift_in_zeros(dropped) & 1) + ((1 << dropped - 1) - 1)
        nearest = (bits & -(1 << dropped)).bits_as(FLOAT32)
        return self.differs_from(self).select(np.nan, nearest)

    def _to_odd_float32(self) -> Number:
        """A float32 whose last bit is set if any were lost, so that rounding it again is right."""
        if self.dtype == FLOAT32 or self.dtype.itemsize <= 2:
            return self.to(FLOAT32)
        wide = self.to(FLOAT64)
        if not self.is_float and self.dtype.itemsize == 8:  # the same, for float64's 53 bits
            odd = (self & 0x7FF).equals(0).select(self, self & -0x800 | 0x800)
            wide = (abs(wide) < 2.0**53).select(wide, odd.to(FLOAT64))
        nearest = wide.to(FLOAT32)
        bits, back = nearest.bits_as(INT32), nearest.to(FLOAT64)
        odd = (abs(back) > abs(wide)).select(bits - 1, bits) | 1
        return back.equals(wide).select(nearest, odd.bits_as(FLOAT32))

    def bits_as(self, dtype: np.dtype) -> Number:
        """The same bits, read as another dtype of the same size."""
        changed = self.builder.bitcast(self.llvm, llvm_type(dtype, self.lanes))
        return Number(self.builder, changed, dtype)

    def pointer(self, dtype: np.dtype, space: int = 0) -> Pointer:
        """This integer as the address of elements of `dtype`. A GPU has several spaces."""
        address = self.builder.inttoptr(self.llvm, llvm.PointerType(addrspace=space))
        return Pointer(self.builder, address, dtype)

    def spread(self, lanes: int) -> Number:
        """A vector with this scalar in every lane. A vector stays as it is."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.llvm, llvm.Constant):
            return self.holding(vector([self.llvm] * lanes))
        first = self.builder.insert_element(vector(None), self.llvm, llvm_type(INT32)(0))
        return self.holding(
            self.builder.shuffle_vector(first, first, llvm_type(INT32, lanes)(None))
        )

    def lane(self, position: int | Number) -> Number:
        """One lane, as a scalar."""
        if self.lanes == 1:
            return self
        index = position.llvm if isinstance(position, Number) else llvm_type(INT32)(position)
        return self.holding(self.builder.extract_element(self.llvm, index))

    def with_lane(self, position: int, scalar: Number) -> Number:
        """This vector with one lane replaced."""
        if self.lanes == 1:
            return scalar
        place = llvm_type(INT32)(position)
        return self.holding(self.builder.insert_element(self.llvm, scalar.llvm, place))

    def shuffle(self, positions: Iterable[int], second: Number | None = None) -> Number:
        """The lanes at `positions`. Those of `second` are numbered after this vector's."""
        chosen = list(positions)
        if len(chosen) == 1:
            return self.lane(chosen[0])
        other = self if second is None else second
        mask = llvm_type(INT32, len(chosen))(chosen)
        return self.holding(self.builder.shuffle_vector(self.llvm, other.llvm, mask))

    def fold(self, combine: Callable[[Number, Number], Number]) -> Number:
        """All lanes combined into a scalar, pairwise."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        total = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(
            combine
        )
        return combine(total, self.lane(2 * half)) if self.lanes % 2 else total

    def lane_bits(self) -> Number:
        """Truth values as an integer with one bit for each lane."""
        bits = self.builder.bitcast(self.llvm, llvm.IntType(self.lanes))
        return Number(self.builder, self.builder.zext(bits, llvm_type(INT64)), INT64)


def unify(*operands: Operand, lanes: int = 1) -> list[Number]:
    """The operands with one dtype and one number of lanes."""
    values = [operand for operand in operands if isinstance(operand, Number)]
    builder, dtype = values[0].builder, values[0].dtype
    lanes = max(lanes, *[value.lanes for value in values])
    return [
        x.spread(lanes) if isinstance(x, Number) else constant(builder, x, dtype, lanes)
        for x in operands
    ]


def transposed(rows: list[Number]) -> list[Number]:
    """Interleaving the two halves of a square block, log2(n) times over, transposes it."""
    count, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * count for lane in range(count)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [rows[n].shuffle(part, rows[n + half]) for n in range(half) for part in (low, high)]
    return rows


class Pointer:
    """The address of an element. Adding a vector gives one address for each lane."""

    def __init__(self, builder: llvm.IRBuilder, address: llvm.Value, dtype: np.dtype) -> None:
        self.builder, self.llvm, self.dtype = builder, address, dtype
        self.lanes: int = getattr(address.type, "count", 1)
        self._element = _INT8 if dtype == BOOL else dtype
        self._alignment = dtype.itemsize

    def __add__(self, offset: Number | int) -> Pointer:
        index = offset.llvm if isinstance(offset, Number) else llvm_type(INT64)(offset)
        moved = self.builder.gep(self.llvm, [index], source_etype=llvm_type(self._element))
        if isinstance(index.type, llvm.VectorType):
            moved.type = llvm.VectorType(llvm.PointerType(), index.type.count)
        return Pointer(self.builder, moved, self.dtype)

    def address(self) -> Number:
        """This pointer as an integer."""
        return Number(self.builder, self.builder.ptrtoint(self.llvm, llvm_type(INT64)), INT64)

    def seen_as(self, dtype: np.dtype) -> Pointer:
        """The same address, for elements of another dtype."""
        return Pointer(self.builder, self.llvm, dtype)

    def aligned(self, lanes: int) -> Pointer:
        """The same address, which is known to be a multiple of that many elements."""
        pointer = self.seen_as(self.dtype)
        pointer._alignment *= lanes
        return pointer

    def load(self, lanes: int = 1, mask: Number | None = None) -> Number:
        """Consecutive elements, or one for each address. Lanes that `mask` rules out read as 0."""
        builder, kind = self.builder, llvm_type(self._element, lanes)
        if mask is None and self.lanes == 1:
            loaded = builder.load(self.llvm, typ=kind, align=self._alignment)
        else:
            name = self._masked("gather" if self.lanes > 1 else "load", lanes)
            loaded = call(builder, name, kind, *self._access(lanes, mask), kind(None))
        return Number(builder, loaded, self._element).to(self.dtype)

    def store(self, value: Operand, mask: Number | None = None) -> None:
        """Write consecutive elements, or one at each address, leaving those `mask` rules out."""
        if not isinstance(value, Number):
            value = constant(self.builder, value, self.dtype)
        value = value.to(self._element)
        if mask is None and self.lanes == 1:
            self.builder.store(value.llvm, self.llvm, align=self._alignment)
        else:
            name = self._masked("scatter" if self.lanes > 1 else "store", value.lanes)
            call(self.builder, name, llvm.VoidType(), value.llvm, *self._access(value.lanes, mask))

    def prefetch(self) -> None:
        """Start bringing this element's line to the core's own cache. Any address will do."""
        for_reading, second_level, of_data = [llvm_type(INT32)(flag) for flag in (0, 2, 1)]
        arguments = self.llvm, for_reading, second_level, of_data
        call(self.builder, "llvm.prefetch.p0", llvm.VoidType(), *arguments)

    def load_atomic(self) -> Number:
        """Read an integer that other threads write."""
        loaded = self.builder.load_atomic(self.llvm, "acquire", 8, typ=llvm_type(INT64))
        return Number(self.builder, loaded, INT64)

    def update_atomic(self, operation: str, operand: Operand) -> Number:
        """Apply "add" or "xchg" as one indivisible step, and return the old integer."""
        value = self._integer(operand)
        return value.holding(self.builder.atomic_rmw(operation, self.llvm, value.llvm, "seq_cst"))

    def replace_if(self, expected: Operand, new: Operand) -> Number:
        """Compare and swap. Returns whether the integer was still `expected`."""
        old, value = self._integer(expected).llvm, self._integer(new).llvm
        outcome = self.builder.cmpxchg(self.llvm, old, value, "seq_cst")
        return Number(self.builder, self.builder.extract_value(outcome, 1), BOOL)

    def _integer(self, operand: Operand) -> Number:
        return operand if isinstance(operand, Number) else constant(self.builder, operand, INT64)

    def _masked(self, access: str, lanes: int) -> str:
        pointers = f"v{lanes}p0" if self.lanes > 1 else "p0"
        return f"llvm.masked.{access}.{_suffix(self._element, lanes)}.{pointers}"

    def _access(self, lanes: int, mask: Number | None) -> list[llvm.Value]:
        mask = constant(self.builder, True, BOOL) if mask is None else mask
        return [self.llvm, llvm_type(INT32)(self._element.itemsize), mask.spread(lanes).llvm]


def _suffix(dtype: np.dtype, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + _TYPES[_stored(dtype)][1]
