"""Integer expressions over symbols: the sizes of axes, and the offsets that kernels compute.

A `Size` is a plain `int` wherever its value is known, so most code never meets the symbolic kind.
Symbolic sizes are polynomials in a normal form, which makes `==` decide whether two are provably
equal.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

#: A large program asks for the same few sums and products a million times.
_remembered = functools.lru_cache(maxsize=2**13, typed=True)


class Quotient(NamedTuple):
    """A floor division that does not cancel. A polynomial treats it as one more symbol."""

    numerator: Size
    denominator: Size

    def __str__(self) -> str:
        return f"(({self.numerator}) // ({self.denominator}))"


_Monomial: TypeAlias = tuple[str | Quotient, ...]


class Polynomial:
    """A sum of integer multiples of products of symbols. Build one with `symbol` and operators."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Polynomial, (self.terms,)  # names hash differently in another process

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)

    def __repr__(self) -> str:
        parts = [
            "*".join(map(str, factors if count == 1 and factors else (count, *factors)))
            for factors, count in _sorted_terms(self)
        ]
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]


@_remembered
def symbol(name: str) -> Polynomial:
    """An unknown integer. Names are chosen by graphkit, never taken from the user."""
    return Polynomial({(name,): 1})


def product(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`: for a shape, its number of elements."""
    known = 1
    rest: Size | None = None
    for size in sizes:
        if isinstance(size, int):
            known *= size
        else:
            rest = size if rest is None else rest * size
    return known if rest is None else rest * known


@_remembered
def contiguous_strides(shape: Shape) -> Shape:
    """How many elements apart neighbours are along each axis of a row-major array."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@_remembered
def dot(index: Shape, strides: Shape) -> Size:
    """The offset of the element at `index`."""
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """Substitute `values` for symbols, leaving the others.

    Values need only `+`, `*` and `//`, so this also emits code that computes a size.
    """
    if isinstance(size, int):
        return size
    total: Any = None
    for factors, count in _sorted_terms(size):
        term = None if count == 1 and factors else count
        for factor in factors:
            if isinstance(factor, Quotient):
                value = evaluate(factor.numerator, values) // evaluate(factor.denominator, values)
            else:
                value = values[factor] if factor in values else symbol(factor)
            term = value if term is None else term * value
        total = term if total is None else total + term
    return total


def symbols_of(*sizes: Size) -> set[str]:
    """The names of the symbols that occur in `sizes`."""
    found: set[str] = set()
    for size in sizes:
        for factors in _terms(size):
            for factor in factors:
                found |= symbols_of(*factor) if isinstance(factor, Quotient) else {factor}
    return found


@_remembered
def coefficient(size: Size, name: str) -> Size:
    """By how much `size`, which is linear in the symbol `name`, grows with each step of it."""
    return _collect(
        (tuple(factor for factor in factors if factor != name), count)
        for factors, count in _terms(size).items()
        if name in factors
    )


def divides(factor: int, size: Size) -> bool:
    """Whether `size` is a multiple of `factor`, whatever its symbols are."""
    return all(count % factor == 0 for count in _terms(size).values())


def constant_term(size: Size) -> int:
    """The part of `size` that has no symbol."""
    return _terms(size).get((), 0)


@_remembered
def estimate(size: Size, typical: int = 128) -> int:
    """A typical value, for heuristics that must decide before the symbols are known."""
    if isinstance(size, int):
        return size
    return max(1, evaluate(size, dict.fromkeys(symbols_of(size), typical)))


def _terms(size: Size) -> dict[_Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    return {(): size} if size else {}


@_remembered
def _sorted_terms(size: Polynomial) -> list[tuple[_Monomial, int]]:
    return sorted(size.terms.items(), key=lambda term: (not term[0], [*map(str, term[0])]))


@_remembered
def _sum(left: Polynomial, right: Size) -> Size:
    return _collect([*left.terms.items(), *_terms(right).items()])


@_remembered
def _product(left: Polynomial, right: Size) -> Size:
    return _collect(
        (tuple(sorted(first + second, key=str)), a * b)
        for first, a in left.terms.items()
        for second, b in _terms(right).items()
    )


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: dict[_Monomial, int] = {}
    for factors, count in terms:
        totals[factors] = totals.get(factors, 0) + count
    totals = {factors: count for factors, count in totals.items() if count}
    return Polynomial(totals) if any(totals) else totals.get((), 0)


def _divide(numerator: Size, denominator: Size) -> Size:
    if numerator == denominator:
        return 1
    if len(_terms(denominator)) == 1:
        ((divisor, scale),) = _terms(denominator).items()
        terms = _terms(numerator).items()
        if all(count % scale == 0 and _contains(factors, divisor) for factors, count in terms):
            return _collect((_without(factors, divisor), n // scale) for factors, n in terms)
    return Polynomial({(Quotient(numerator, denominator),): 1})


def _contains(factors: _Monomial, part: _Monomial) -> bool:
    return all(factors.count(factor) >= part.count(factor) for factor in part)


def _without(factors: _Monomial, part: _Monomial) -> _Monomial:
    rest = list(factors)
    for factor in part:
        rest.remove(factor)
    return tuple(rest)
