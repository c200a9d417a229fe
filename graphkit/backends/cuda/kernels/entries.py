"""The ways to start kernels: one alone, a batch side by side, or a chain one after another.

Starting a kernel takes about as long as a small one runs, so fewer starts make a faster step. Each
entry has one parameter, an array of 64-bit words. The first is the address of the record of
failures. Once that is set every entry does nothing, so no bad index is used, and no weight changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir as llvm

from graphkit.backends.codegen.numbers import Number, Pointer, llvm_type
from graphkit.backends.codegen.routine import Routine
from graphkit.backends.cuda.kernels.thread import GLOBAL, THREADS, Kernel, Thread
from graphkit.ir import INT32, INT64


class Entry(Routine):
    """A function that the driver can start, with `word_count` words."""

    def __init__(self, word_count: int, *description: object) -> None:
        super().__init__(word_count, *description)
        self.word_count = word_count

    def define(self, module: llvm.Module, machine: Any) -> None:
        array = llvm.ArrayType(llvm_type(INT64), self.word_count)
        signature = llvm.FunctionType(llvm.VoidType(), [array.as_pointer()])
        function = llvm.Function(module, signature, self.name)
        function.calling_convention = "ptx_kernel"
        function.args[0].add_attribute("byval")
        # Without the second, the assembler spills registers to fit more blocks on a processor.
        for bound, value in (("maxntidx", THREADS), ("minctasm", 1)):
            module.add_named_metadata(
                "nvvm.annotations", [function, bound, llvm_type(INT32)(value)]
            )
        self._code = code = Thread(function)
        self._words = Pointer(code.builder, function.args[0], INT64)
        self._stop_after_a_failure()
        self.write(code)
        code.builder.ret_void()
        del self._code, self._words

    def write(self, code: Thread) -> None:
        """Write the calls."""
        raise NotImplementedError

    def _word(self, position: Number | int) -> Number:
        return (self._words + position).load()

    def _stop_after_a_failure(self) -> None:
        with self._code.when(self._word(0).pointer(INT64, GLOBAL).load().differs_from(0)):
            self._code.builder.ret_void()


class Batch(Entry):
    """One kernel, with `arity` words for each row of the grid. It has room for `count` rows."""

    def __init__(self, kernel: Kernel, arity: int, count: int) -> None:
        super().__init__(1 + arity * count, kernel, arity)
        self._kernel, self._arity, self._count = kernel, arity, count

    def write(self, code: Thread) -> None:
        first = code.ask("gpu_instance") * self._arity + 1 if self._count > 1 else 1
        grid = code.ask("gpu_block"), code.ask("gpu_blocks"), self._word(0)
        self._kernel.call(code, grid, [self._word(first + k) for k in range(self._arity)])


class Value(NamedTuple):
    """One of the words plus `offset`, plus further words that each multiply a counter.

    The counters are the block, its share of the samples, then the step of each loop from outside.
    """

    word: int
    offset: int = 0
    strides: tuple[tuple[int, int], ...] = ()


BLOCK, SHARE, FIRST_STEP = range(3)


class Link(NamedTuple):
    """A kernel in a chain."""

    kernel: Kernel
    arguments: tuple[Value, ...]


class Cycle(NamedTuple):
    """A loop in a chain. `stop` is the address of a number that the steps stay below."""

    length: Value
    is_reversed: bool
    stop: Value | None
    body: tuple[Item, ...]


Item: TypeAlias = Link | Cycle


class Chain(Entry):
    """A block runs every item by itself, for each of its shares. Word 1 is the count of those."""

    def __init__(self, items: tuple[Item, ...], word_count: int) -> None:
        super().__init__(word_count, items)
        self._items = items

    def write(self, code: Thread) -> None:
        block = code.ask("gpu_block").to(INT64)
        with code.loop(block, self._word(1), code.ask("gpu_blocks").to(INT64)) as share:
            self._write_items(self._items, [block, share])

    def _write_items(self, items: Sequence[Item], counters: list[Number]) -> None:
        code = self._code
        for item in items:
            if isinstance(item, Cycle):
                self._write_cycle(item, counters)
                continue
            alone = code.number(0, INT32), code.number(1, INT32), self._word(0)
            item.kernel.call(code, alone, [self._value(x, counters) for x in item.arguments])
            code.barrier()
            if item.kernel.can_fail:
                self._stop_after_a_failure()

    def _write_cycle(self, cycle: Cycle, counters: list[Number]) -> None:
        code = self._code

        def limit() -> Number:
            length = self._value(cycle.length, counters)
            if cycle.stop is None:
                return length
            stop = self._value(cycle.stop, counters).pointer(INT64, GLOBAL).load()
            code.barrier()  # before the body changes it
            return stop.at_most(length)

        step = code.variable(limit() - 1 if cycle.is_reversed else 0)
        with code.repeat() as only_while:
            current = step.get()
            only_while(current >= 0 if cycle.is_reversed else current < limit())
            self._write_items(cycle.body, [*counters, current])
            step.set(current + (-1 if cycle.is_reversed else 1))

    def _value(self, value: Value, counters: list[Number]) -> Number:
        moves = [counters[counter] * self._word(word) for counter, word in value.strides]
        return sum(moves, self._word(value.word) + value.offset)
