"""The kernel for `TopIndices`: a heap of the best positions so far, with the worst at its root."""

from collections.abc import Iterator, Mapping

import numpy as np

from graphkit.backends.codegen.numbers import Number, Operand, Pointer
from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch, chunk_count, share_of
from graphkit.ir import INT64, Node, product
from graphkit.ir.sizes import evaluate


class Top(Kernel):
    """The positions of the largest elements of each row, largest first."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self._dtype = dtype

    def launch(self, source: Node, result: Node, sizes: Mapping[str, int]) -> Launch:
        """Chunks are ranges of rows."""
        shape = product(source.shape[:-1]), source.shape[-1], result.shape[-1]
        rows, length, count = [evaluate(size, sizes) for size in shape]
        cycles = 4 * rows * (length + count * length.bit_length())
        chunks = chunk_count(cycles, rows)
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
