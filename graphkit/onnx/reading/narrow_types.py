"""The element types that graphkit holds in a wider dtype, and rounding to them."""

import math
from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.ir import FLOAT32, FLOAT64, INT64, Node
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import require_whole


class SmallInteger(NamedTuple):
    """An integer of fewer than 8 bits."""

    lowest: int
    highest: int

    @property
    def wide(self) -> np.dtype:
        """The dtype that holds it."""
        return np.dtype(np.int8 if self.lowest else np.uint8)

    def narrowed(self, x: Node) -> Node:
        """Integers lose their upper bits. ONNX leaves open what a float out of range becomes."""
        if ir.is_float(x.dtype):
            x = ir.select((x > self.lowest - 1) & (x < self.highest + 1), x, 0)
        mask = ir.literal(self.highest - self.lowest, INT64)
        return ir.cast(((ir.cast(x, INT64) - self.lowest) & mask) + self.lowest, self.wide)


class SmallFloat(NamedTuple):
    """A float of at most 8 bits."""

    fraction_bits: int
    least_exponent: int
    highest: float
    #: What a larger number becomes unless it saturates.
    overflow: float

    @property
    def wide(self) -> np.dtype:
        """The dtype that holds it."""
        return FLOAT32

    def power_below(self, size: Node) -> Node:
        """The largest of the type's powers of 2 that is at most `size`, or else the least."""
        power = ir.literal(2.0**self.least_exponent, size.dtype)
        exponents = int(math.log2(self.highest)) - self.least_exponent
        for bit in reversed(range(exponents.bit_length())):
            larger = power * 2.0 ** (1 << bit)
            power = ir.select(size >= larger, larger, power)
        return power

    def limited(self, size: Node, saturates: bool) -> Node:
        """A rounded magnitude, with what the type has for those that are too large."""
        return ir.select(size > self.highest, self.highest if saturates else self.overflow, size)


#: It has only the positive powers of 2.
POWERS_OF_TWO = SmallFloat(0, -127, 2.0**127, math.nan)
_BY_NAME: dict[str, SmallInteger | SmallFloat] = {
    "INT4": SmallInteger(-8, 7),
    "UINT4": SmallInteger(0, 15),
    "INT2": SmallInteger(-2, 1),
    "UINT2": SmallInteger(0, 3),
    "FLOAT8E4M3FN": SmallFloat(3, -6, 448, math.nan),
    "FLOAT8E4M3FNUZ": SmallFloat(3, -7, 240, math.nan),
    "FLOAT8E5M2": SmallFloat(2, -14, 57344, math.inf),
    "FLOAT8E5M2FNUZ": SmallFloat(2, -15, 57344, math.nan),
    "FLOAT4E2M1": SmallFloat(1, 0, 6, 6),
    "FLOAT8E8M0": POWERS_OF_TWO,
}
NARROW_TYPES = {protos.TensorProto.DataType.Value(name): x for name, x in _BY_NAME.items()}


def power_of_two(x: Node, round_mode: str, saturates: bool) -> Node:
    """`x` in the type `POWERS_OF_TWO`."""
    size, least = ir.absolute(ir.cast(x, FLOAT64)), 2.0**POWERS_OF_TWO.least_exponent
    below = POWERS_OF_TWO.power_below(size)
    goes_up = {"up": size > below, "nearest": size >= below * 1.5, "down": size >= below * 2}
    rounded = ir.select(goes_up[round_mode], below * 2, below)
    rounded = ir.select(size > POWERS_OF_TWO.highest, math.inf, rounded)
    is_nan = ir.is_nan(size) if saturates else ~(size >= least)
    return ir.cast(ir.select(is_nan, math.nan, POWERS_OF_TWO.limited(rounded, saturates)), FLOAT32)


def widened(tensor: protos.TensorProto) -> np.ndarray:
    """The elements of a tensor of such a type."""
    import onnx.numpy_helper  # slow, and few models need it

    require_whole(tensor)
    return onnx.numpy_helper.to_array(tensor).astype(NARROW_TYPES[tensor.data_type].wide)
