"""The language that kernels are written in: functions, variables, loops and branches."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.backends.cpu.codegen.numbers import (
    Number,
    Operand,
    Pointer,
    call,
    constant,
    llvm_type,
)
from graphkit.compiler.memory import Temporary
from graphkit.ir import INT64

_WORD = llvm_type(INT64)

#: The memory that each thread has to itself while it runs a kernel.
SCRATCH_BYTES = 2**20


class Mutable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, slot: llvm.Value, first: Number) -> None:
        self._slot, self._first = slot, first
        self.set(first)

    def get(self) -> Number:
        """The current value."""
        return self._first.holding(self._first.builder.load(self._slot))

    def set(self, value: Operand) -> None:
        """Replace the value."""
        value = value if isinstance(value, Number) else self._first.like(value)
        self._first.builder.store(value.llvm, self._slot)


class Code:
    """A function being written. It takes 64-bit integers and returns one."""

    def __init__(self, module: llvm.Module, name: str, arity: int, machine: Machine) -> None:
        function = llvm.Function(module, llvm.FunctionType(_WORD, [_WORD] * arity), name)
        function.attributes.add("nounwind")
        self.machine = machine
        self._entry = llvm.IRBuilder(function.append_basic_block("variables"))
        self.builder = llvm.IRBuilder(function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.parameters = [Number(self.builder, argument, INT64) for argument in function.args]

    def number(self, value: Operand, dtype: np.dtype = INT64, lanes: int = 1) -> Number:
        """A Python number as a constant. A `Number` stays as it is."""
        return value if isinstance(value, Number) else constant(self.builder, value, dtype, lanes)

    def ramp(self, lanes: int, dtype: np.dtype = INT64) -> Number:
        """The vector 0, 1, ..."""
        return Number(self.builder, llvm_type(dtype, lanes)(list(range(lanes))), dtype)

    def variable(self, first: Operand) -> Mutable:
        """A new variable, set to `first` here."""
        value = self.number(first)
        return Mutable(self._entry.alloca(value.llvm.type), value)

    def when(self, condition: Number, likely: bool | None = None) -> AbstractContextManager[Any]:
        """`with code.when(condition):` writes an `if`."""
        return self.builder.if_then(condition.llvm, likely)

    def either(self, condition: Number) -> AbstractContextManager[Any]:
        """`with code.either(condition) as (then, otherwise):` gives a block for each outcome."""
        return self.builder.if_else(condition.llvm)

    @contextmanager
    def repeat(self, is_hot: bool = False) -> Iterator[Callable[[Number], None]]:
        """An endless loop. It gives a function that leaves the loop unless a condition holds."""
        builder = self.builder
        head, after = builder.append_basic_block("loop"), builder.append_basic_block("after")

        def only_while(condition: Number) -> None:
            rest = builder.append_basic_block("turn")
            branch = builder.cbranch(condition.llvm, rest, after)
            if is_hot:
                branch.set_weights([2**14, 1])
            builder.position_at_end(rest)

        builder.branch(head)
        builder.position_at_end(head)
        yield only_while
        builder.branch(head).set_metadata("llvm.loop", _as_written(builder.module))
        builder.position_at_end(after)

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, is_hot: bool = False
    ) -> Iterator[Number]:
        """`for counter in range(start, stop, step)`, with a positive step.

        LLVM gives registers to the deepest loops first, unless it is told that another `is_hot`.
        """
        counter = self.variable(start)
        with self.repeat(is_hot) as only_while:
            current = counter.get()
            only_while(current < stop)
            yield current
            counter.set(current + step)

    def call_c(self, name: str, result: np.dtype, *arguments: Number) -> Number:
        """Call a function of the C library."""
        outcome = call(self.builder, name, llvm_type(result), *[x.llvm for x in arguments])
        return Number(self.builder, outcome, result)

    def call_address(self, address: Number, *arguments: Number) -> Number:
        """Call another function of this language."""
        signature = llvm.FunctionType(_WORD, [_WORD] * len(arguments))
        function = self.builder.inttoptr(address.llvm, signature.as_pointer())
        return address.holding(self.builder.call(function, [x.llvm for x in arguments]))

    def leave(self, status: Operand) -> None:
        """Return from the function."""
        self.builder.ret(self.number(status).llvm)


def _as_written(module: llvm.Module) -> llvm.MDValue:
    """Loop metadata that stops LLVM from unrolling and vectorising what is already both."""
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", llvm.IntType(32)(1)]),
    ]
    # A loop's node starts with a reference to itself, which llvmlite cannot build directly.
    node = llvm.MDValue(module, (), str(len(module.metadata)))
    node.operands = (node, *hints)
    return node


class Routine:
    """A native function. Its class and its description say everything about its code."""

    arity = 1
    #: For one that is not written here, a numba `cfunc`.
    compiled: Any = None

    def __init__(self, *description: object) -> None:
        self._description = description

    @functools.cached_property
    def name(self) -> str:
        """The symbol. It is made from the content, so equal routines are compiled once."""
        digest = hashlib.sha256(repr(self._description).encode()).hexdigest()
        return f"{type(self).__name__}_{digest[:32]}"

    def write(self, code: Code) -> None:
        """Write the whole function."""
        raise NotImplementedError


class Kernel(Routine):
    """A routine that does one chunk of a step.

    It returns 0, or 1 for an error, or else the number of words that the driver is to move by.
    """

    arity = 3

    def write(self, code: Code) -> None:
        table, chunk, scratch = code.parameters
        words = ((table.pointer(INT64) + position).load() for position in itertools.count())
        self.write_chunk(code, words, chunk, scratch)
        code.leave(0)

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        """Write the work of one chunk. `words` gives the arguments of the launch, in order."""
        raise NotImplementedError


class Inside(NamedTuple):
    """The address that is `offset` bytes into a buffer."""

    buffer: Any
    offset: int


class Launch(NamedTuple):
    """A kernel, with what it takes to run it for known sizes."""

    kernel: Kernel
    #: Integers, and buffers and kernels that stand for their addresses.
    arguments: Sequence[Any]
    chunks: int
    #: A rough count of processor cycles for all chunks together.
    cycles: int

    def temporaries(self) -> list[Temporary]:
        """The buffers among its arguments that are not its step's."""
        buffers = [x.buffer if isinstance(x, Inside) else x for x in self.arguments]
        return [buffer for buffer in buffers if isinstance(buffer, Temporary)]


#: Less work than this is not worth waking another thread for.
PARALLEL_CYCLES = 60_000


def chunk_count(cycles: int, items: int) -> int:
    """Into how many chunks to cut some work. It depends on nothing but shapes, as results must."""
    return 1 if cycles < PARALLEL_CYCLES else min(items, tapered(4 * cycles // PARALLEL_CYCLES, 64))


def tapered(count: int, knee: int) -> int:
    """Past `knee`, it grows as the square root. Large jobs then suit many cores, and few alike."""
    return min(count, math.isqrt(count * knee))


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """The quotient, rounded up, of integers or of a kernel's values."""
    return (numerator + denominator - 1) // denominator


def share_of(chunk: Number, chunks: Number, items: Operand) -> tuple[Number, Number]:
    """The range of items that a chunk covers."""
    return chunk * items // chunks, (chunk + 1) * items // chunks


def fill(code: Code, target: Pointer, size: Operand, number: float) -> None:
    """Set `size` elements to `number`."""
    for lanes, position in sweep(code, 0, size, code.machine.lanes(target.dtype)):
        (target + position).store(code.number(number, target.dtype, lanes))


def sweep(code: Code, start: Operand, stop: Operand, lanes: int) -> Iterator[tuple[int, Number]]:
    """Loop over a range in whole vectors, then in scalars. The caller's body is written twice."""
    end = code.number(stop)
    whole = end - (end - start) % lanes
    with code.loop(start, whole, lanes) as position:
        yield lanes, position
    with code.loop(whole, end) as position:
        yield 1, position
