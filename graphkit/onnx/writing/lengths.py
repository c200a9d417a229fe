"""Internal: symbolic sizes as arithmetic on int64 vectors of one element."""

import functools
import math
from collections.abc import Callable, Iterable

from graphkit.ir import Size
from graphkit.ir.comparisons import Derived, derived, range_of
from graphkit.ir.sizes import Quotient


class Lengths:
    """Writes each size once, with a builder's `op` and `constant`."""

    def __init__(self, op: Callable[..., str], constant: Callable[[list[int]], str]) -> None:
        self._op, self._constant = op, constant
        #: What writes each plain symbol.
        self.symbols: dict[str, Callable[[], str]] = {}
        self._written: dict[Size | Quotient | str, str] = {}

    def vector(self, size: Size | Quotient | str) -> str:
        """The value that holds a size, or a factor of one."""
        if size not in self._written:
            self._written[size] = self._write(size)
        return self._written[size]

    def _write(self, size: Size | Quotient | str) -> str:
        if isinstance(size, int):
            return self._constant([size])
        if isinstance(size, Quotient):
            return self._floor(*size)
        if isinstance(size, Derived):
            return self._fold(size.function, map(self.vector, size.operands))
        if isinstance(size, str):
            return self.symbols[size]()
        terms = [
            [*factors] if count == 1 and factors else [*factors, count]
            for factors, count in size.terms.items()
        ]
        return self._fold("add", [self._fold("mul", map(self.vector, term)) for term in terms])

    def _fold(self, function: str, values: Iterable[str]) -> str:
        def combine(left: str, right: str) -> str:
            if function == "broadcast":
                return self._op("Where", self._op("Equal", left, self.vector(1)), right, left)
            return self._op(function.capitalize(), left, right)

        return functools.reduce(combine, values)

    def _floor(self, numerator: Size, divisor: Size) -> str:
        """ONNX's `Div` rounds towards 0, so it is given no negative number, and no divisor of 0."""
        if not isinstance(divisor, int):  # a count of elements over a product of lengths
            return self._divide(numerator, derived("max", (divisor, 1), divisor))
        if (least := range_of(numerator, 0)[0]) >= 0:
            return self._divide(numerator, divisor)
        if math.isfinite(least):
            shift = int(least) // divisor
            quotient = self._divide(numerator - shift * divisor, divisor)
            return self._op("Add", quotient, self.vector(shift))
        above, below = [derived("max", (side, 0), side) for side in (numerator, -numerator)]
        quotients = self._divide(above, divisor), self._divide(below + divisor - 1, divisor)
        return self._op("Sub", *quotients)

    def _divide(self, numerator: Size, divisor: Size) -> str:
        return self._op("Div", self.vector(numerator), self.vector(divisor))
