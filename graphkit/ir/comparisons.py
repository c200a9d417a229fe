"""Comparing sizes that are symbolic, as a slice does when it keeps its bounds inside an axis.

A program that is to run may guess, since it is built again with numbers where a guess is wrong.
An exported file and a reported shape get no second try. They are built under `ExactComparisons`,
where the larger of two sizes is a symbol of its own, and once for each answer that is still open.
"""

import contextvars
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from graphkit.ir.node import Node, Op, TensorType
from graphkit.ir.primitives.elementwise import equal, select
from graphkit.ir.primitives.reductions import reduce_sum
from graphkit.ir.primitives.sources import SizeValue
from graphkit.ir.primitives.views import assume_shape, narrow
from graphkit.ir.sizes import Quotient, Shape, Size, evaluate, symbol, symbols_of

#: The length that a guess takes every symbol to have. So unequal symbols are taken to be equal.
TYPICAL = 128
_Range = tuple[float, float]
_Result = TypeVar("_Result")
_FUNCTIONS: dict[str, Callable[[Iterable[int]], int]] = {
    "max": max,
    "min": min,
    "broadcast": lambda lengths: next((n for n in lengths if n != 1), 1),
}


class Derived(str):
    """The name of a symbol that stands for a `function` of other sizes."""

    function: str
    operands: Shape
    #: The operand that it is for typical sizes, in terms of plain symbols.
    guess: Size
    #: Its least and greatest value, if the shortest axis has the length 0, and 1.
    ranges: tuple[_Range, ...]


def derived(function: str, operands: Sequence[Size], guess: Size) -> Size:
    """The "max", "min" or "broadcast" of sizes, or with "either", one that is not told which."""
    operands = tuple(sorted(set(operands), key=str))
    if len(operands) == 1:
        return operands[0]
    digest = hashlib.sha256(repr((operands, guess)[: 1 + (function == "either")]).encode())
    name = Derived(f"{function}_{digest.hexdigest()[:12]}")
    name.function, name.operands, name.guess = function, operands, guessed(guess)
    low, high = {"max": (max, max), "min": (min, min)}.get(function, (min, max))
    ends = [zip(*[range_of(x, shortest) for x in operands], strict=True) for shortest in (0, 1)]
    name.ranges = tuple((low(lows), high(highs)) for lows, highs in ends)
    return symbol(name)


def guessed(size: Size) -> Size:
    """The size without derived symbols, as it is for typical lengths."""
    guesses: dict[str, Size] = {x: x.guess for x in symbols_of(size) if isinstance(x, Derived)}
    return evaluate(size, guesses) if guesses else size


def number_for(size: Size, lengths: dict[str, Any]) -> Size:
    """`evaluate`, which also works out derived symbols, and adds them to `lengths`."""
    for name in symbols_of(size):
        if isinstance(name, Derived) and name not in lengths:
            values: list[Any] = [number_for(operand, lengths) for operand in name.operands]
            is_known = all(isinstance(value, int) for value in values)
            lengths[name] = _FUNCTIONS[name.function](values) if is_known else symbol(name)
    return evaluate(size, lengths)


def range_of(size: Size, shortest: int) -> _Range:
    """Bounds on a size, if no plain symbol is below `shortest`."""
    if isinstance(size, int):
        return size, size
    terms = [
        functools.reduce(
            _times, [(count, count), *[_range_of_factor(x, shortest) for x in factors]]
        )
        for factors, count in size.terms.items()
    ]
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _times(left: _Range, right: _Range) -> _Range:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _range_of_factor(factor: str | Quotient, shortest: int) -> _Range:
    if isinstance(factor, str):
        return factor.ranges[shortest] if isinstance(factor, Derived) else (shortest, math.inf)
    (low, high), divisor = range_of(factor.numerator, shortest), factor.denominator
    if isinstance(divisor, int) and divisor > 0:
        low, high = [end if math.isinf(end) else end // divisor for end in (low, high)]
        return low, high
    is_positive = range_of(divisor, shortest)[0] >= 0
    return (min(low, 0), max(high, 0)) if is_positive else (-math.inf, math.inf)


class Comparisons:
    """Answers as for typical sizes, and adds to `assumed` what must then not be negative."""

    #: The least length of an axis. A program is built again for data that is empty.
    shortest = 1

    def __init__(self, assumed: set[Size]) -> None:
        self.assumed = assumed
        #: For a size without a constant term, the least that it is known to be.
        self._least: dict[Size, int] = {}

    def is_sure(self, size: Size) -> bool:
        """Whether `size >= 0` follows from what is known."""
        if isinstance(size, int):
            return size >= 0
        constant = size.terms.get((), 0)
        known = self._least.get(size - constant, -math.inf) + constant
        return known >= 0 or range_of(size, self.shortest)[0] >= 0

    def learn(self, size: Size) -> None:
        """Note that `size >= 0` whenever the program runs, as for the length of an axis."""
        if not isinstance(size, int) and not self.is_sure(size):
            constant = size.terms.get((), 0)
            self._least[size - constant] = -constant

    def holds(self, size: Size) -> bool:
        """Whether `size >= 0`."""
        if self.is_sure(size) or self.is_sure(-size - 1):
            return self.is_sure(size)
        answer = self._answer(size)
        self.allows(size if answer else -size - 1)
        return answer

    def allows(self, size: Size) -> bool:
        """Whether `size >= 0` may hold, where anything else is an error. It is then assumed."""
        if self.is_sure(size) or self.is_sure(-size - 1):
            return self.is_sure(size)
        self.assumed.add(size)
        self.learn(size)
        return True

    def _answer(self, size: Size) -> bool:
        return _holds_typically(size)

    def equal(self, a: Size, b: Size) -> bool:
        """Whether `a == b`."""
        return self.holds(a - b) and self.holds(b - a)

    def maximum(self, a: Size, b: Size) -> Size:
        """The larger size. If they are typically equal, the guess is `a`."""
        return b if self.is_sure(b - a) or not self.holds(a - b) else a

    def minimum(self, a: Size, b: Size) -> Size:
        """The smaller size. If they are typically equal, the guess is `a`."""
        return b if self.is_sure(a - b) or not self.holds(b - a) else a

    def narrow(self, x: Node, axis: int, start: Size, stop: Size, step: int) -> Node:
        """The elements of `x` along `axis` whose positions are in `range(start, stop, step)`."""
        size = x.shape[axis]
        self.learn(size)
        if step > 0:
            start = self.maximum(start, 0)
            span, start = self.minimum(stop, size) - start, self.minimum(start, size)
        else:
            start = self.minimum(start, size - 1)
            span, start = start - self.maximum(stop, -1), self.maximum(start, 0)
        count = (self.maximum(span, 0) + abs(step) - 1) // abs(step)
        return narrow(x, axis, start if count != 0 else 0, count, step)


def _holds_typically(size: Size) -> bool:
    try:
        size = guessed(size)
        return bool(evaluate(size, dict.fromkeys(symbols_of(size), TYPICAL)) >= 0)
    except ZeroDivisionError:
        return True


class ExactComparisons(Comparisons):
    """One case: the first open comparisons get the `answers`, and the others typical ones.

    Unless it `derives` symbols for them, a maximum and a minimum are open comparisons too.
    """

    def __init__(self, answers: Sequence[bool], shortest: int, derives: bool) -> None:
        super().__init__(set())
        self.shortest, self._answers, self._derives = shortest, answers, derives
        #: The open comparisons in their order, as sizes and whether they are at least 0.
        self.decisions: list[tuple[Size, bool]] = []
        #: The sizes at whose change of sign something else is computed.
        self.thresholds: set[Size] = set()
        #: The slices that lie inside their axes whatever the sizes are.
        self.clamped: set[Op] = set()

    def _answer(self, size: Size) -> bool:
        count = len(self.decisions)
        answer = self._answers[count] if count < len(self._answers) else _holds_typically(size)
        self.decisions.append((size, answer))
        self.thresholds.add(size)
        return answer

    def _is_ordered(self, a: Size, b: Size) -> bool:
        return not self._derives or self.is_sure(a - b) or self.is_sure(b - a)

    def equal(self, a: Size, b: Size) -> bool:
        return self.holds(self.minimum(a - b, b - a))  # one comparison makes fewer cases than two

    def maximum(self, a: Size, b: Size) -> Size:
        if self._is_ordered(a, b):
            return super().maximum(a, b)
        self.thresholds.add(a - b)
        return derived("max", (a, b), a if _holds_typically(a - b) else b)

    def minimum(self, a: Size, b: Size) -> Size:
        if self._is_ordered(a, b):
            return super().minimum(a, b)
        self.thresholds.add(a - b)
        return derived("min", (a, b), a if _holds_typically(b - a) else b)

    def narrow(self, x: Node, axis: int, start: Size, stop: Size, step: int) -> Node:
        part = super().narrow(x, axis, start, stop, step)
        self.clamped.update([] if part is x else [part.op])
        return part


_exact: contextvars.ContextVar[ExactComparisons | None] = contextvars.ContextVar(
    "exact", default=None
)


def exact_comparisons() -> ExactComparisons | None:
    """Those of the case that is being built, or None if guessing will do."""
    return _exact.get()


def require_in_file(bound: Size) -> None:
    """Have an exported file fail unless `bound >= 0`, where an op checks that only for numbers."""
    if case := exact_comparisons():
        case.allows(bound)


def in_each_case(
    build: Callable[[], _Result], shortest: int, derives: bool = True
) -> Iterator[tuple[ExactComparisons, _Result | ValueError]]:
    """What `build` returns or raises for each way to answer it, the typical one first."""
    pending: list[list[bool]] = [[]]
    while pending:
        case = ExactComparisons(given := pending.pop(), shortest, derives)
        token = _exact.set(case)
        try:
            result: _Result | ValueError = build()
        except ValueError as error:
            result = error
        finally:
            _exact.reset(token)
        yield case, result
        answers = [answer for _, answer in case.decisions]
        pending += [[*answers[:k], not answers[k]] for k in range(len(given), len(answers))]


def broadcast_size(sizes: Sequence[Size], common: Size) -> Size:
    """The length that `sizes` broadcast to. It is `common`, unless a symbol turns out to be 1."""
    case = exact_comparisons()
    if case is None or len(set(sizes)) == 1:
        return common
    members = [member for size in sizes for member in _broadcast_from(size)]
    case.thresholds.update(size - 2 for size in members if not isinstance(size, int))
    if isinstance(common, int):
        return common
    guess = next((size for size in sizes if isinstance(guessed(size), int)), common)
    return derived("broadcast", members, common if guessed(guess) == 1 else guess)


def _broadcast_from(size: Size) -> Shape:
    for name in symbols_of(size):
        if isinstance(name, Derived) and name.function == "broadcast" and size == symbol(name):
            return name.operands
    return (size,)


class Stretch(Op):
    """The operand, repeated along each symbolic axis that turns out to have the length 1.

    No backend runs it: they are given a program with numbers in that case.
    """

    shape: Shape

    def infer(self, x: Node) -> TensorType:
        return TensorType(self.shape, x.dtype)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        for axis, size in enumerate(x.shape):
            if size != self.shape[axis]:
                is_one = equal(SizeValue(size)(), 1)
                grad = narrow(select(is_one, reduce_sum(grad, [axis]), grad), axis, 0, size)
        return [grad]


def stretch(x: Node, shape: Shape) -> Node:
    """`x` in a shape whose lengths come from `broadcast_size`."""
    if x.shape == shape or exact_comparisons() is None:
        return assume_shape(x, shape)
    return Stretch(shape)(x)
