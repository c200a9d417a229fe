"""Products and transposes of matrices that are in the cache, as parts of a larger kernel."""

from collections.abc import Callable
from typing import NamedTuple

from graphkit.backends.codegen.numbers import Number, Operand, Pointer, transposed
from graphkit.backends.cpu.codegen.code import Code


class Matrix(NamedTuple):
    """The first element, and the steps to the next row and the next column."""

    start: Pointer
    row: Number | int
    column: Number | int = 1

    def at(self, row: Number | int, column: Number | int = 0) -> Pointer:
        """The address of an element."""
        return self.start + row * self.row + column * self.column

    @property
    def T(self) -> "Matrix":
        """The transpose."""
        return Matrix(self.start, self.column, self.row)


def multiply(
    code: Code,
    left: Matrix,
    right: Matrix,
    shape: tuple[Operand, Operand, Operand],
    take: Callable[[Number, Number, Number], None],
) -> None:
    """Give `take` the row, the column and the value of each vector of the product.

    `shape` is the rows, the depth and the columns. The right rows are contiguous. Unless the
    columns are a Python number, they are rounded up to pairs of vectors.
    """
    lanes, (rows, depth, columns) = code.machine.lanes(left.start.dtype), shape
    height, rest = code.machine.vector_registers // 8 * 3, 0
    if isinstance(columns, int):
        columns, rest = columns - columns % (2 * lanes), columns % (2 * lanes)

    def panel(column: Number, widths: list[int]) -> None:
        with code.loop(0, rows, height) as top:
            # Rows past the end repeat the last one, and are not taken.
            starts = [left.at((top + n).at_most(rows - 1)) for n in range(height)]
            zeros = [code.number(0, left.start.dtype, width) for width in widths]
            totals = [[code.variable(zero) for zero in zeros] for _ in starts]
            with code.loop(0, depth, is_hot=True) as k:
                vectors = [right.at(k, column + n * lanes).load(x) for n, x in enumerate(widths)]
                for start, row_totals in zip(starts, totals, strict=True):
                    factor = (start + k * left.column).load()
                    for vector, total in zip(vectors, row_totals, strict=True):
                        total.set(vector.intrinsic("fmuladd", factor, total.get()))
            for row, row_totals in enumerate(totals):
                with code.when(top + row < rows):
                    for n, total in enumerate(row_totals):
                        take(top + row, column + n * lanes, total.get())

    with code.loop(0, columns, 2 * lanes) as column:
        panel(column, [lanes, lanes])
    if rest:
        panel(code.number(columns), [lanes, rest - lanes] if rest > lanes else [rest])


def copy_transposed(code: Code, source: Matrix, target: Matrix, rows: Number, columns: int) -> None:
    """The target gets whole pairs of vectors each way. The last row fills those that are left."""
    lanes = code.machine.lanes(source.start.dtype)
    with (
        code.loop(0, rows + (-rows & 2 * lanes - 1), lanes) as i,
        code.loop(0, columns, lanes) as j,
    ):
        mask = code.ramp(lanes) < columns - j if columns % lanes else None
        block = [source.at((i + n).at_most(rows - 1), j).load(lanes, mask) for n in range(lanes)]
        for n, values in enumerate(transposed(block)):
            target.at(j + n, i).store(values)


def copy_back(code: Code, source: Matrix, target: Matrix, rows: Number, columns: int) -> None:
    """The reverse of that."""
    lanes = code.machine.lanes(source.start.dtype)
    with code.loop(0, rows, lanes) as i, code.loop(0, columns, lanes) as j:
        mask = code.ramp(lanes) < columns - j if columns % lanes else None
        block = [source.at(j + n, i).load(lanes) for n in range(lanes)]
        for n, values in enumerate(transposed(block)):
            with code.when(i + n < rows):
                target.at(i + n, j).store(values, mask)
