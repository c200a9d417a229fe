"""The kernel language on a GPU, where a kernel is written for one thread of a block.

The threads of a block can wait for each other at a barrier, and have some memory that they share.
Each 32 of them are a warp, whose threads can also exchange registers, by a "shuffle".
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.codegen import functions
from graphkit.backends.codegen.numbers import Number, Pointer, call, llvm_type
from graphkit.backends.codegen.routine import Routine
from graphkit.backends.codegen.statements import Statements
from graphkit.ir import FLOAT32, FLOAT64, INT32, INT64

THREADS, WARP = 256, 32
#: LLVM's numbers for the GPU's memory, and for that of a block.
GLOBAL, _SHARED = 1, 3
#: The widest load or store.
ACCESS_BYTES = 16

_IN_LIBRARY = (
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "atanh",
    "fmod",
)
FUNCTIONS = functions.FUNCTIONS | {x: functions.from_library(f"__nv_{x}") for x in _IN_LIBRARY}
FUNCTIONS["power"] = functions.from_library("__nv_pow")


class Thread(Statements):
    """A function being written. With an `index` of 32 bits, addresses take half the work."""

    def __init__(self, function: llvm.Function, index: np.dtype = INT64) -> None:
        super().__init__(function)
        function.attributes.add("convergent")
        self.index = index
        #: Its place in the block.
        self.place = self.ask("gpu_thread").to(index)

    def ask(self, primitive: str, *operands: Number) -> Number:
        """The result of one of the functions in `machine.py`."""
        found = call(self.builder, primitive, llvm_type(INT32), *[x.llvm for x in operands])
        return Number(self.builder, found, INT32)

    def do(self, primitive: str, *operands: Number | Pointer) -> None:
        """Call one that has no result."""
        call(self.builder, primitive, llvm.VoidType(), *[x.llvm for x in operands])

    def barrier(self) -> None:
        """Wait for all threads of the block, and see what they have written."""
        self.do("gpu_barrier")

    def shared(self, purpose: str, count: int, dtype: np.dtype) -> Pointer:
        """Memory of the block. Kernels that ask alike get the same."""
        module, name = self.builder.module, f"{purpose}_{count * dtype.itemsize}"
        if name not in module.globals:
            kind = llvm.ArrayType(llvm.IntType(8), count * dtype.itemsize)
            memory = llvm.GlobalVariable(module, kind, name, _SHARED)
            memory.linkage, memory.align = "internal", ACCESS_BYTES
            memory.type = llvm.PointerType(addrspace=_SHARED)
        return Pointer(self.builder, module.globals[name], dtype)

    def shuffle(self, value: Number, apart: int) -> Number:
        """The value of the thread whose place differs in the bit `apart`."""
        if value.lanes > 1:
            return gathered([self.shuffle(value.lane(k), apart) for k in range(value.lanes)])
        if value.dtype.itemsize == 8:
            bits = value.bits_as(INT64)
            low, high = [self.shuffle(x.to(INT32), apart).to(INT64) for x in (bits, bits >> 32)]
            return ((high << 32) | (low & 2**32 - 1)).bits_as(value.dtype)
        wide = value.to(FLOAT32 if value.is_float else INT32)
        other = self.ask("gpu_shuffle", wide.bits_as(INT32), self.number(apart, INT32))
        return other.bits_as(wide.dtype).to(value.dtype)

    def fold_across(self, value: Number, combine: str, count: int, apart: int = 1) -> Number:
        """Combine the values of `count` threads that are `apart` places apart. Each gets the total.

        They are within a warp, or else they span the block. All threads must take part.
        """
        function, span = FUNCTIONS[combine], count * apart
        while apart < min(span, WARP):
            value, apart = function(value, self.shuffle(value, apart)), 2 * apart
        if apart == span:
            return value
        assert span == THREADS
        cells = self.shared("fold", 4 * THREADS, FLOAT64).seen_as(value.dtype)
        (cells + self.place * value.lanes).store(value)
        self.barrier()
        first = cells + self.place % apart * value.lanes
        total = self.variable(first.load(value.lanes))
        with self.loop(apart, THREADS, apart) as other:
            total.set(function(total.get(), (first + other * value.lanes).load(value.lanes)))
        self.barrier()
        return total.get()

    def add_atomically(self, cell: Pointer, value: Number) -> None:
        """Add a scalar, or four float32 at an aligned address."""
        if value.lanes > 1:
            self.do("gpu_add4", cell, *map(value.lane, range(4)))
        elif value.dtype == FLOAT32:
            self.do("gpu_add", cell, value)
        else:
            operation = "fadd" if value.is_float else "add"
            self.builder.atomic_rmw(operation, cell.llvm, value.llvm, "monotonic")


def gathered(scalars: Sequence[Number]) -> Number:
    """A vector of these."""
    vector = scalars[0].spread(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.with_lane(lane, scalar)
    return vector


def vector_at(cell: Pointer, lanes: int) -> Pointer:
    """The address of some elements that are aligned to their size, or to the widest access."""
    return cell.aligned(min(lanes, ACCESS_BYTES // cell.dtype.itemsize))


class Grid(Thread):
    """A thread that knows its block, and where to report a failed check."""

    def __init__(self, function: llvm.Function, index: np.dtype) -> None:
        super().__init__(function, index)
        self.block, self.blocks = [
            Number(self.builder, x, INT32).to(index) for x in function.args[:2]
        ]
        self._failures = Number(self.builder, function.args[2], INT64).pointer(INT64, GLOBAL)

    def each_of(self, count: Number) -> AbstractContextManager[Number]:
        """A loop over this thread's share of `count` items."""
        return self.loop(self.block * THREADS + self.place, count, self.blocks * THREADS)

    def fail(self, value: Number, bound: Number) -> None:
        """End this thread. The first to fail leaves its value and the bound."""
        with self.when(self._failures.update_atomic("add", 1).equals(0)):
            (self._failures + 1).store(bound)
            (self._failures + 2).seen_as(FLOAT64).store(value)
        self.do("gpu_exit")


class Kernel(Routine):
    """Work for a grid of any number of blocks. `entries.py` has the ways to start it.

    It takes buffers of `dtypes`, of which none overlaps one that is written, and then numbers.
    """

    can_fail = False
    #: Whether it needs so little shared memory that it can be one of many in a chain.
    can_be_linked = True

    def __init__(self, dtypes: Sequence[np.dtype], is_narrow: bool, *description: object) -> None:
        super().__init__(dtypes, is_narrow, *description)
        self.dtypes, self._index = dtypes, INT32 if is_narrow else INT64

    def call(self, thread: Thread, grid: Sequence[Number], words: Sequence[Number]) -> None:
        """Write a call, given the block, the blocks and the address of the failures."""
        module, count = thread.builder.module, len(self.dtypes)
        pointers = [x.pointer(dtype, GLOBAL) for x, dtype in zip(words, self.dtypes, strict=False)]
        operands: list[Number | Pointer] = [*grid, *pointers, *words[count:]]
        arguments = [x.llvm for x in operands]
        if self.name not in module.globals:
            signature = llvm.FunctionType(llvm.VoidType(), [x.type for x in arguments])
            self._define(llvm.Function(module, signature, self.name))
        thread.builder.call(module.globals[self.name], arguments)

    def _define(self, function: llvm.Function) -> None:
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        code, buffers = Grid(function, self._index), []
        for argument, dtype in zip(function.args[3:], self.dtypes, strict=False):
            argument.add_attribute("noalias")
            buffers.append(Pointer(code.builder, argument, dtype))
        numbers = [Number(code.builder, x, INT64) for x in function.args[3 + len(buffers) :]]
        self.write(code, buffers, numbers)
        code.builder.ret_void()

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        """Write the work of one thread."""
        raise NotImplementedError
