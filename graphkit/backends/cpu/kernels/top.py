"""The kernels for `TopIndices`: a heap for a few of a row's positions, and a sort for many."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from graphkit.backends.codegen.numbers import Number, Operand, Pointer
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, share_of
from graphkit.compiler.memory import Temporary
from graphkit.ir import FLOAT32, FLOAT64, INT32, INT64, Node, product
from graphkit.ir.sizes import evaluate

#: The values of a byte, by which `_RadixSort` orders keys in each pass.
_DIGITS = 256


class Top(Kernel):
    """The positions of the largest elements of each row, largest first.

    A heap has the best positions so far, with the worst at its root.
    """

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self._dtype = dtype

    def launch(self, source: Node, result: Node, sizes: Mapping[str, int]) -> Launch:
        """Chunks are ranges of rows."""
        shape = product(source.shape[:-1]), source.shape[-1], result.shape[-1]
        rows, length, count = [evaluate(size, sizes) for size in shape]
        by_heap = 4 * length + 16 * count * length.bit_length()
        by_radix = self._dtype.itemsize * (8 * length + 3 * _DIGITS)
        cycles = rows * min(by_heap, by_radix)
        chunks = chunk_count(cycles, rows)
        if by_radix < by_heap:
            room = Temporary(chunks * 4 * length * INT64.itemsize)
            arguments = [source, result, room, rows, length, count, chunks]
            return Launch(_radix_sort(self._dtype), arguments, chunks, cycles)
        return Launch(self, [source, result, rows, length, count, chunks], chunks, cycles)

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        source, result = next(words).pointer(self._dtype), next(words).pointer(INT64)
        rows, length, count, chunks = [next(words) for _ in range(4)]
        with code.loop(*share_of(chunk, chunks, rows)) as row:
            keys, heap = source + row * length, result + row * count
            with code.loop(0, count) as filled:
                position = count - 1 - filled
                _sift_down(code, keys, heap, position, position, count)
            with (
                code.loop(count, length) as position,
                code.when(_is_worse(keys, heap.load(), position)),
            ):
                _sift_down(code, keys, heap, 0, position, count)
            with code.loop(1, count) as taken:
                last = heap + (count - taken)
                displaced = last.load()
                last.store(heap.load())
                _sift_down(code, keys, heap, 0, displaced, count - taken)


def _is_worse(keys: Pointer, first: Number, second: Number) -> Number:
    a, b = (keys + first).load(), (keys + second).load()
    a_is_nan, b_is_nan = a.differs_from(a), b.differs_from(b)
    is_tie = a.equals(b) | (a_is_nan & b_is_nan)
    return is_tie.select(first > second, (a < b) | b_is_nan)


def _sift_down(
    code: Code, keys: Pointer, heap: Pointer, start: Operand, position: Number, size: Number
) -> None:
    """Put `position` into the heap at `start`, or as far below it as it belongs."""
    hole = code.variable(start)
    with code.repeat() as only_while:
        left = hole.get() * 2 + 1
        only_while(left < size)
        right = (left + 1).at_most(size - 1)
        child = _is_worse(keys, (heap + right).load(), (heap + left).load()).select(right, left)
        only_while(_is_worse(keys, (heap + child).load(), position))
        (heap + hole.get()).store((heap + child).load())
        hole.set(child)
    (heap + hole.get()).store(position)


class _RadixSort(Kernel):
    """The same positions, by a stable pass for each byte of the keys, from the lowest up.

    Each chunk has room for two copies of a row, as pairs of a key and its position.
    """

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self._dtype = dtype

    def write_chunk(
        self, code: Code, words: Iterator[Number], chunk: Number, scratch: Number
    ) -> None:
        source, result, room = [next(words).pointer(x) for x in (self._dtype, INT64, INT64)]
        rows, length, count, chunks = [next(words) for _ in range(4)]
        room, bits = room + chunk * length * 4, 8 * max(self._dtype.itemsize, FLOAT32.itemsize)
        with code.loop(*share_of(chunk, chunks, rows)) as row:
            first = _falling_key((source + row * length).load())
            varying, filled = code.variable(0), code.variable(0)
            with code.loop(0, length) as position:
                key = _falling_key((source + (row * length + position)).load())
                (room + position * 2).store(key)
                (room + (position * 2 + 1)).store(position)
                varying.set(varying.get() | (key ^ first))
            with (
                code.loop(0, bits, 8) as shift,
                code.when(_digit(varying.get(), shift).differs_from(0)),
            ):
                other = length * 2 - filled.get()
                _distribute(code, room + filled.get(), room + other, length, shift, scratch)
                filled.set(other)
            with code.loop(0, count) as place:
                position = (room + (filled.get() + place * 2 + 1)).load()
                (result + (row * count + place)).store(position)


_radix_sort = functools.cache(_RadixSort)


def _falling_key(x: Number) -> Number:
    """Bits that, read as an unsigned number as wide as `x` or as float32, fall as `x` rises."""
    is_wide = x.dtype.itemsize == INT64.itemsize
    integer, sign = (INT64, -(2**63)) if is_wide else (INT32, -(2**31))
    if not x.is_float:
        return ~(x.to(integer) ^ (sign if x.dtype.kind == "i" else 0)).to(INT64)
    x = x.to(FLOAT64 if is_wide else FLOAT32)
    bits = x.equals(0).select(0, x.bits_as(integer))  # -0.0 ties with 0.0
    return x.differs_from(x).select(0, (bits < 0).select(bits, ~(bits ^ sign))).to(INT64)


def _digit(key: Number, shift: Number) -> Number:
    return (key >> shift) & (_DIGITS - 1)


def _distribute(
    code: Code, old: Pointer, new: Pointer, length: Number, shift: Number, scratch: Number
) -> None:
    """Copy pairs in the order of one byte of their keys."""
    starts = scratch.pointer(INT64)
    with code.loop(0, _DIGITS) as digit:
        (starts + digit).store(0)
    with code.loop(0, length * 2, 2) as pair:
        tally = starts + _digit((old + pair).load(), shift)
        tally.store(tally.load() + 2)
    total = code.variable(0)
    with code.loop(0, _DIGITS) as digit:
        size = (starts + digit).load()
        (starts + digit).store(total.get())
        total.set(total.get() + size)
    with code.loop(0, length * 2, 2) as pair:
        start = starts + _digit((old + pair).load(), shift)
        place = start.load()
        start.store(place + 2)
        (new + place).store((old + pair).load(2))
