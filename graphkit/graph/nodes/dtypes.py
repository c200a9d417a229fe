"""How the operands of an operation agree on a dtype.

Floats decide, and must all have one dtype. Constants follow the others, and integers and truth
values follow floats. With no float among them, they are promoted as in NumPy.
"""

import enum
from collections.abc import Sequence

import numpy as np

from graphkit.graph.nodes.variables import Variable
from graphkit.ir import BOOL, FLOAT32, INT64, ShapeError, is_float, is_half


class Takes(enum.Enum):
    """What an operation does with operands that are integers or truth values."""

    #: Converts them to floats, as `exp` does.
    FLOATS = enum.auto()
    #: Refuses them, because they are most likely ids, or have no gradient.
    ONLY_FLOATS = enum.auto()
    #: Computes on integers, as `+` does. Truth values count as 0 and 1.
    NUMBERS = enum.auto()
    #: The same, and the result is a truth value, as that of `<` is.
    COMPARABLES = enum.auto()
    #: Like NUMBERS, in 64 bits, so that a long sum does not overflow.
    WIDE_NUMBERS = enum.auto()
    #: Works on their bits, as `&` does. Floats count as truth values, so no integer joins them.
    BITS = enum.auto()
    #: Moves or compares them as they are, as `reshape` does.
    ANYTHING = enum.auto()
    #: Leaves each its own dtype, as a loop does with its states. So it does with results.
    A_MIX = enum.auto()

    def dtype_for(self, operands: Sequence[Variable]) -> np.dtype | None:
        """The dtype that the operation works in, or None if it is not known yet."""
        if self is Takes.ONLY_FLOATS:
            for x in map(Variable.resolved, operands):
                if not x.is_from_constants and (dtype := x.known.dtype) and not is_float(dtype):
                    raise ShapeError(
                        f"works on floats, not on {dtype}.\nConvert the operand with C.cast. To "
                        "look up ids in a table, use C.gather, or C.one_hot before a layer."
                    )
        dtype = agreed_dtype(operands, are_promoted=self is not Takes.A_MIX)
        are_floats = dtype is not None and is_float(dtype)
        if self is Takes.BITS and are_floats and any(map(_has_integers, operands)):
            raise ShapeError(
                "cannot combine the bits of a float with an integer's.\n"
                "Declare or convert the float with dtype=np.int64."
            )
        if dtype is None or are_floats or self in (Takes.ANYTHING, Takes.BITS):
            return dtype
        if self in (Takes.NUMBERS, Takes.COMPARABLES):
            return INT64 if dtype == BOOL else dtype
        if self is Takes.WIDE_NUMBERS:
            return dtype if dtype.itemsize == INT64.itemsize else INT64
        return FLOAT32


def _has_integers(operand: Variable) -> bool:
    written = operand.resolved().integers
    return np.dtype(operand.dtype if written is None else written.dtype).kind in "iu"


def agreed_dtype(operands: Sequence[Variable], are_promoted: bool = True) -> np.dtype | None:
    """The dtype that holds the values of all operands, or None if it is not known yet."""
    resolved = [operand.resolved() for operand in operands]
    for operand in resolved:
        operand.known_now()
    varying = {x.known.dtype for x in resolved if not x.is_from_constants}
    floats = {dtype for dtype in varying if dtype is not None and is_float(dtype)}
    if len(floats) > 1:
        raise ShapeError("needs operands of one dtype.\nConvert one with C.cast.")
    if floats or None in varying or not resolved:
        return floats.pop() if floats else None
    integers = [x.integers for x in resolved if x.integers is not None]
    others = [x.known.dtype or FLOAT32 for x in resolved if x.integers is None]
    if are_promoted and others and all(not is_float(dtype) for dtype in others):
        common = promoted(*others)
        return promoted(common, *[x.dtype for x in integers if not _fit(x, common)])
    typed = [x for x in resolved if not x.awaits_dtype] or resolved
    dtypes = [dtype for x in typed if (dtype := x.known.dtype)]
    if floats := {dtype for dtype in dtypes if is_float(dtype)}:
        return np.result_type(*floats)
    return promoted(*dtypes) if are_promoted and len(dtypes) == len(resolved) else FLOAT32


def _fit(integers: np.ndarray, dtype: np.dtype) -> bool:
    return dtype != BOOL and bool((integers.astype(dtype) == integers).all())


def promoted(*dtypes: np.dtype) -> np.dtype:
    """The dtype for values of all these. Any float among them decides, however narrow."""
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    if is_float(dtype := np.result_type(*floats or dtypes)) and not floats:
        raise ShapeError("cannot mix uint64 with signed integers.\nConvert one with C.cast.")
    return dtype


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the arithmetic: float16 and bfloat16 are only ways to store values."""
    return FLOAT32 if is_half(dtype) else dtype
