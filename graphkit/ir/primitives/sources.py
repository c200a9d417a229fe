"""Nodes without inputs."""

import numpy as np

from graphkit.ir.node import INT64, Node, Op, ShapeError, TensorType
from graphkit.ir.sizes import Shape, Size


class Input(Op):
    """The array in position `slot` of a program's arguments: data, a parameter or a constant."""

    slot: int
    shape: Shape
    dtype: np.dtype

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Literal(Op):
    """A number that is part of an op's formula. It is held as bytes, so -0.0 and NaN compare."""

    data: bytes
    dtype: np.dtype

    @property
    def value(self) -> float:
        """The number."""
        return self.reference().item()

    def __repr__(self) -> str:
        return f"Literal({self.value})"

    def infer(self) -> TensorType:
        if len(self.data) != self.dtype.itemsize:
            raise ShapeError("needs a single number for an option that was given several, or none.")
        return TensorType((), self.dtype)

    def reference(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(())


class SizeValue(Op):
    """A symbolic size as a scalar."""

    size: Size

    def infer(self) -> TensorType:
        return TensorType((), INT64)

    def reference(self) -> np.ndarray:
        return np.array(self.size, INT64)


class Iota(Op):
    """The vector 0, 1, ... of `length` elements."""

    length: Size
    dtype: np.dtype

    def infer(self) -> TensorType:
        return TensorType((self.length,), self.dtype)

    def reference(self) -> np.ndarray:
        return np.arange(self.length, dtype=self.dtype)  # type: ignore[arg-type]


def literal(value: float, dtype: np.dtype) -> Node:
    """The scalar `value`."""
    return Literal(dtype.type(value).tobytes(), dtype)()


def is_literal(node: Node, value: float) -> bool:
    """Whether `node` is the scalar `value`."""
    return isinstance(node.op, Literal) and node.op.value == value
