"""Ops whose positions come from data: gather, scatter and sorting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.ir.floats import is_float
from graphkit.ir.node import FLOAT64, INT32, INT64, Node, Op, ShapeError, TensorType
from graphkit.ir.primitives.elementwise import equal, select
from graphkit.ir.primitives.sources import literal
from graphkit.ir.primitives.views import move_axis
from graphkit.ir.sizes import Shape, Size


def index_error(index: float, bound: int) -> IndexError:
    """The error for an index outside an axis of length `bound`."""
    return IndexError(
        f"index {index:.15g} is out of range for an axis of length {bound}: "
        f"valid indices run from {-bound} to {bound - 1}."
    )


def _require_equal(first: Shape, second: Shape) -> None:
    """Kernels do not check the axes that indices and tables share, so this does."""
    if first != second:
        raise ShapeError(f"needs the lengths {first} and {second} to be equal.")


class ToIndex(Op):
    """Numbers as positions on an axis of length `bound`.

    Floats are truncated, and negative ones count from the end. Any other, NaN included, is an
    IndexError. Every index from data goes through it.
    """

    bound: Size

    def infer(self, x: Node) -> TensorType:
        narrow = isinstance(self.bound, int) and self.bound < 2**31
        return TensorType(x.shape, INT32 if narrow else INT64)

    def reference(self, x: np.ndarray) -> np.ndarray:
        assert isinstance(self.bound, int)
        whole = np.trunc(x.astype(np.float64))
        valid = (whole >= -self.bound) & (whole < self.bound)
        if not valid.all():
            raise index_error(x[~valid][0], self.bound)
        return np.where(whole < 0, whole + self.bound, whole).astype(np.int64)


#: What a run can fail of, besides an index.
UNFINISHED, NUMBA_FAILED, DOES_NOT_FIT = 1, 2, 3


def failure(problem: int, number: float) -> ValueError:
    """The error for one of those."""
    if problem == UNFINISHED:
        return ValueError(f"while_loop has reached max_steps={number:.0f}, and has not finished.")
    if problem == DOES_NOT_FIT:
        return ValueError(
            f"a number that is converted to a {number:.0f}-bit integer is NaN or out of its range."
        )
    return ValueError(
        "the function of a numba_op raised an exception, or returned a value in place of writing "
        'it to its output. Run it with C.debugging.use_backend("reference") to see which.'
    )


class Fail(ToIndex):
    """0 for 0, and any other number fails the run. The bound is minus the problem."""

    bound: int

    def reference(self, x: np.ndarray) -> np.ndarray:
        if x.any():
            raise failure(-self.bound, x.max())
        return x


def failing_if(is_wrong: Node, problem: int, number: int, value: Node) -> Node:
    """`value`, or if any of it `is_wrong`, an error that names a positive number."""
    checked = Fail(-problem)(select(is_wrong, literal(number, FLOAT64), 0))
    return select(equal(checked, 0), value, 0)


class Gather(Op):
    """The table's `axis` replaced by the axes of the indices, which must be in range.

    The first `shared` axes of the table and the indices go together: each position on them looks
    up its own indices in its own table.
    """

    axis: int
    shared: int

    def infer(self, table: Node, indices: Node) -> TensorType:
        _require_equal(table.shape[: self.shared], indices.shape[: self.shared])
        return TensorType(self.result_shape(table.shape, indices.shape), table.dtype)

    def result_shape(self, table: Shape, indices: Shape) -> Shape:
        """The shape gathered from a table with indices of these shapes."""
        return (*table[: self.axis], *indices[self.shared :], *table[self.axis + 1 :])

    def split_index(self, index: Shape, indices: Node) -> tuple[Shape, Shape]:
        """For a result element: its place in the indices, and in the table with 0 on the axis."""
        stop = self.axis + indices.rank - self.shared
        in_indices = index[: self.shared] + index[self.axis : stop]
        return in_indices, (*index[: self.axis], 0, *index[stop:])

    def numpy_index(self, shape: Sequence[int], indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """The NumPy index that picks the result out of a table of `shape`."""
        own = indices.shape[self.shared :]
        leading = np.indices((*shape[: self.axis], *[1] * len(own)), sparse=True)[: self.axis]
        between = (1,) * (self.axis - self.shared)
        return (*leading, indices.reshape(indices.shape[: self.shared] + between + own))

    def reference(self, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return table[self.numpy_index(table.shape, indices)]

    def vjp(self, grad: Node, out: Node, table: Node, indices: Node) -> Sequence[Node | None]:
        return [ScatterAdd(self, table.shape)(indices, grad), None]


class ScatterAdd(Op):
    """The transpose of `gather`: zeros of `shape`, plus updates at their indices.

    The inputs are one or more pairs: indices, then updates. Repeated indices add up.
    """

    gather: Gather
    shape: Shape

    def infer(self, *pairs: Node) -> TensorType:
        for indices, updates in zip(pairs[::2], pairs[1::2], strict=True):
            _require_equal(self.shape[: self.gather.shared], indices.shape[: self.gather.shared])
            _require_equal(self.gather.result_shape(self.shape, indices.shape), updates.shape)
        return TensorType(self.shape, pairs[1].dtype)

    def reference(self, *pairs: np.ndarray) -> np.ndarray:
        shape: Any = self.shape
        wide = FLOAT64 if is_float(pairs[1].dtype) else pairs[1].dtype  # loses no small update
        total = np.zeros(shape, wide)
        for indices, updates in zip(pairs[::2], pairs[1::2], strict=True):
            np.add.at(total, self.gather.numpy_index(shape, indices), updates.astype(wide))
        return total.astype(pairs[1].dtype)

    def vjp(self, grad: Node, out: Node, *pairs: Node) -> Sequence[Node | None]:
        return [part for indices in pairs[::2] for part in (None, self.gather(grad, indices))]


class TopIndices(Op):
    """The positions of the `count` largest elements along the last axis, largest first.

    Equal elements keep their order, and NaN counts as the largest.
    """

    count: Size

    def infer(self, x: Node) -> TensorType:
        return TensorType((*x.shape[:-1], self.count), INT64)

    def assumptions(self, x: Node) -> Sequence[Size]:
        return [x.shape[-1] - self.count]

    def reference(self, x: np.ndarray) -> np.ndarray:
        ascending = np.argsort(x[..., ::-1], kind="stable")
        return (x.shape[-1] - 1 - ascending)[..., ::-1][..., : self.count]


def take_along_axis(table: Node, indices: Node, axis: int) -> Node:
    """For each line of `table` along `axis`, its elements at the same line of `indices`."""
    last = table.rank - 1
    taken = Gather(last, last)(move_axis(table, axis, last), move_axis(indices, axis, last))
    return move_axis(taken, last, axis)
