"""Loop nests: what fusion produces, and what a backend turns into a kernel.

A nest is a box of loops around straight-line code. It fixes no loop order, vector width or
threading. It names buffers and values by position, so equal computations give equal nests.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graphkit.ir import INT64, Shape, Size
from graphkit.ir.sizes import coefficient, constant_term, evaluate, symbol, symbols_of


def loop_name(loop: int) -> str:
    """The symbol that stands for a loop's counter."""
    return f"i{loop}"


class Address(NamedTuple):
    """The element `offset + lookup * stride` of a buffer, where `lookup` is a computed value."""

    buffer: int
    offset: Size
    lookup: int | None = None
    stride: Size = 0

    def step(self, loop: int) -> Size:
        """How far `offset` moves with each turn of a loop."""
        return coefficient(self.offset, loop_name(loop))


class Constant(NamedTuple):
    """A number, as its bytes."""

    data: bytes
    dtype: np.dtype

    @property
    def value(self) -> float:
        """The number."""
        return np.frombuffer(self.data, self.dtype).item()


class Index(NamedTuple):
    """An integer expression of loop counters and sizes."""

    expression: Size

    @property
    def dtype(self) -> np.dtype:
        """Always int64."""
        return INT64


class Load(NamedTuple):
    """An element of a buffer. Where `guard` is false, memory is not touched."""

    address: Address
    guard: int | None
    dtype: np.dtype


class Compute(NamedTuple):
    """An elementwise function of the IR, or "cast", applied to earlier values."""

    function: str
    operands: tuple[int, ...]
    dtype: np.dtype


class Check(NamedTuple):
    """The IR's `ToIndex`: the nest fails if `value` is out of range where `guard` is true.

    A negative bound is that of a `Fail`, for which only 0 is in range.
    """

    value: int
    bound: Size
    guard: int | None
    dtype: np.dtype


Instruction: TypeAlias = Constant | Index | Load | Compute | Check


class Write(NamedTuple):
    """A value put into a buffer of `size` elements, after all loads of the same turn.

    With `combine`, the buffer starts at that function's identity and values are folded into it.
    """

    address: Address
    value: int
    combine: str | None
    size: Size


class Nest(NamedTuple):
    """For every combination of loop counters below `extents`: run `body`, then `writes`."""

    extents: Shape
    body: tuple[Instruction, ...]
    writes: tuple[Write, ...]

    @property
    def can_fail(self) -> bool:
        """Whether it has a `Check`."""
        return any(isinstance(item, Check) for item in self.body)

    def addresses(self) -> list[Address]:
        """Every address loaded or written."""
        loads = [item.address for item in self.body if isinstance(item, Load)]
        return loads + [write.address for write in self.writes]

    def dtypes(self) -> dict[int, np.dtype]:
        """That of each buffer."""
        found = {x.address.buffer: x.dtype for x in self.body if isinstance(x, Load)}
        return found | {x.address.buffer: self.body[x.value].dtype for x in self.writes}

    def expressions(self) -> Iterator[Size]:
        """Every integer expression in the nest."""
        yield from self.extents
        for address in self.addresses():
            yield from (address.offset, address.stride)
        for item in self.body:
            if isinstance(item, (Index, Check)):
                yield item.expression if isinstance(item, Index) else item.bound
        yield from (write.size for write in self.writes)

    def size_symbols(self) -> list[str]:
        """The sizes that are only known when the nest runs."""
        loops = map(loop_name, range(len(self.extents)))
        return sorted(symbols_of(*self.expressions()).difference(loops))

    def dependences(self) -> list[frozenset[int]]:
        """For each instruction, the loops that its value varies with."""
        loops = {loop_name(loop): loop for loop in range(len(self.extents))}
        found: list[frozenset[int]] = []
        for item in self.body:
            counters = symbols_of(_position(item))
            own = frozenset(loops[name] for name in counters if name in loops)
            found.append(own.union(*[found[value] for value in operands_of(item)]))
        return found


def copy_nest(size: Size, dtype: np.dtype) -> Nest:
    """The nest that copies one buffer to another."""
    position = symbol(loop_name(0))
    write = Write(Address(1, position), 0, None, size)
    return Nest((size,), (Load(Address(0, position), None, dtype),), (write,))


def zeros_nest(size: Size, dtype: np.dtype) -> Nest:
    """The nest that clears a buffer."""
    write = Write(Address(0, symbol(loop_name(0))), 0, None, size)
    return Nest((size,), (Constant(bytes(dtype.itemsize), dtype),), (write,))


def operands_of(item: Instruction) -> list[int]:
    """The earlier values that an instruction uses."""
    if isinstance(item, Compute):
        return list(item.operands)
    if isinstance(item, (Load, Check)):
        value = item.address.lookup if isinstance(item, Load) else item.value
        return [operand for operand in (value, item.guard) if operand is not None]
    return []


def order_loops(nest: Nest) -> Nest:
    """Move last the loop along which most addresses are consecutive, so that more loops merge."""
    loops, addresses = list(range(len(nest.extents))), nest.addresses()
    if len(loops) < 3:
        return nest
    best = max(reversed(loops), key=lambda loop: sum(x.step(loop) == 1 for x in addresses))
    loops.append(loops.pop(best))
    renamed = {loop_name(old): symbol(loop_name(new)) for new, old in enumerate(loops)}
    extents = tuple(nest.extents[loop] for loop in loops)
    return _map_positions(nest, lambda size: evaluate(size, renamed))._replace(extents=extents)


def collapse_loops(nest: Nest) -> Nest:
    """Merge neighbouring loops that walk through everything as one longer loop would."""
    expressions = set(nest.expressions())
    extents: list[Size] = []
    renamed: dict[str, Size] = {}
    for loop, extent in enumerate(nest.extents):
        outer, inner = loop_name(loop - 1), loop_name(loop)
        if loop and all(
            coefficient(e, outer) == coefficient(e, inner) * extent for e in expressions
        ):
            renamed[outer] = 0
            extents[-1] *= extent
        else:
            extents.append(extent)
        renamed[inner] = symbol(loop_name(len(extents) - 1))
    if len(extents) == len(nest.extents):
        return nest
    return _map_positions(nest, lambda size: evaluate(size, renamed))._replace(extents=(*extents,))


def without_starts(nest: Nest) -> tuple[Nest, dict[int, int]]:
    """The nest for buffers that begin some bytes further on, and those bytes for each buffer.

    Nests that work on different slices of a buffer are then equal, and share a kernel.
    """
    starts = {x.address.buffer: 0 for x in nest.writes if x.combine}
    for address in nest.addresses():
        starts.setdefault(address.buffer, constant_term(address.offset))
    moved = _map_addresses(nest, lambda x: x._replace(offset=x.offset - starts[x.buffer]))
    dtypes = nest.dtypes()
    return moved, {k: start * dtypes[k].itemsize for k, start in starts.items() if start}


def as_rows(nest: Nest, rows: Size, columns: Size) -> Nest:
    """A nest with a single loop, as one with two."""
    position = {loop_name(0): symbol(loop_name(0)) * columns + symbol(loop_name(1))}
    return _map_positions(nest, lambda size: evaluate(size, position))._replace(
        extents=(rows, columns)
    )


def renumbered(nest: Nest, numbers: Sequence[int] | Mapping[int, int]) -> Nest:
    """The nest with another number for each buffer."""
    return _map_addresses(nest, lambda x: x._replace(buffer=numbers[x.buffer]))


def with_only(nest: Nest, writes: Sequence[Write]) -> tuple[Nest, list[int]]:
    """What these writes and the checks need of a nest, and the old numbers of its buffers."""
    needed = {x for write in writes for x in (write.value, write.address.lookup)}
    for number, item in reversed(list(enumerate(nest.body))):
        if number in needed or isinstance(item, Check):
            needed.update([number, *operands_of(item)])
    nothing = Constant(bytes(INT64.itemsize), INT64)
    body = tuple(item if number in needed else nothing for number, item in enumerate(nest.body))
    used = sorted((part := Nest(nest.extents, body, tuple(writes))).dtypes())
    return renumbered(part, {old: new for new, old in enumerate(used)}), used


def _position(item: Instruction) -> Size:
    if isinstance(item, Load):
        return item.address.offset
    return item.expression if isinstance(item, Index) else 0


def _map_addresses(nest: Nest, change: Callable[[Address], Address]) -> Nest:
    body = [x._replace(address=change(x.address)) if isinstance(x, Load) else x for x in nest.body]
    writes = [write._replace(address=change(write.address)) for write in nest.writes]
    return Nest(nest.extents, tuple(body), tuple(writes))


def _map_positions(nest: Nest, change: Callable[[Size], Size]) -> Nest:
    body = [Index(change(x.expression)) if isinstance(x, Index) else x for x in nest.body]
    return _map_addresses(
        nest._replace(body=(*body,)), lambda x: x._replace(offset=change(x.offset))
    )
