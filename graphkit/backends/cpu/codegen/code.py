"""Functions for the CPU, and how their work is cut into chunks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.codegen.numbers import Number, Operand, Pointer, call, llvm_type
from graphkit.backends.codegen.routine import Routine
from graphkit.backends.codegen.statements import Statements
from graphkit.backends.cpu.codegen.machine import Machine
from graphkit.compiler.memory import Temporary
from graphkit.ir import INT64

_WORD = llvm_type(INT64)

#: The memory that each thread has to itself while it runs a kernel.
SCRATCH_BYTES = 2**21


class Code(Statements):
    """A function being written. It takes 64-bit integers and returns one."""

    def __init__(self, module: llvm.Module, name: str, arity: int, machine: Machine) -> None:
        super().__init__(llvm.Function(module, llvm.FunctionType(_WORD, [_WORD] * arity), name))
        self.machine = machine
        self.parameters = [Number(self.builder, x, INT64) for x in self.builder.function.args]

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


class HostRoutine(Routine):
    """One for the CPU."""

    arity = 1
    #: For one that is not written here, a numba `cfunc`.
    compiled: Any = None

    def define(self, module: llvm.Module, machine: Machine) -> None:
        self.write(Code(module, self.name, self.arity, machine))

    def write(self, code: Code) -> None:
        """Write the whole function."""
        raise NotImplementedError


class Kernel(HostRoutine):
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
    #: How often the loops around it run it, at most.
    turns: int = 1

    @property
    def is_worth_sharing(self) -> bool:
        """Whether it has work for several threads."""
        return self.chunks > 1 and self.cycles >= PARALLEL_CYCLES

    def temporaries(self) -> list[Temporary]:
        """The buffers among its arguments that are not its step's."""
        buffers = [x.buffer if isinstance(x, Inside) else x for x in self.arguments]
        return [buffer for buffer in buffers if isinstance(buffer, Temporary)]


#: What it takes to start a kernel, however little it does.
LAUNCH_CYCLES = 20
#: Less work than this is not worth waking another thread for.
PARALLEL_CYCLES = 60_000


def chunk_count(cycles: int, items: int) -> int:
    """Into how many chunks to cut some work. It depends on nothing but shapes, as results must."""
    return 1 if cycles < PARALLEL_CYCLES else min(items, tapered(4 * cycles // PARALLEL_CYCLES, 64))


def tapered(count: int, knee: int) -> int:
    """Past `knee`, it grows as the square root. Large jobs then suit many cores, and few alike."""
    return min(count, math.isqrt(count * knee))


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
