"""The variables, loops and branches of a kernel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.codegen.numbers import Number, Operand, constant, llvm_type
from graphkit.ir import INT64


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


class Statements:
    """The body of a function that is being written."""

    #: The dtype of counters and sizes.
    index = INT64

    def __init__(self, function: llvm.Function) -> None:
        function.attributes.add("nounwind")
        self._entry = llvm.IRBuilder(function.append_basic_block("variables"))
        self.builder = llvm.IRBuilder(function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))

    def number(self, value: Operand, dtype: np.dtype | None = None, lanes: int = 1) -> Number:
        """A Python number as a constant. A `Number` stays as it is."""
        if isinstance(value, Number):
            return value
        return constant(self.builder, value, self.index if dtype is None else dtype, lanes)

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


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """The quotient, rounded up, of integers or of a kernel's values."""
    return (numerator + denominator - 1) // denominator
