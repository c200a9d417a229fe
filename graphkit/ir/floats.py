"""Which dtypes are floats, and the formats that have fewer digits than float32.

NumPy has no bfloat16. That of `ml_dtypes` has the kind "V", so `dtype.kind` does not tell whether a
dtype is a float. That package is slow to import, so only `bfloat16()` does.
"""

import functools

import numpy as np

#: For each format with float32's range, how many of float32's last bits it lacks.
DROPPED_BITS = {"tf32": 13, "bfloat16": 16}


@functools.cache
def bfloat16() -> np.dtype:
    """The dtype that is the upper half of a float32."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether `dtype` is that one."""
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is one of NumPy's floats, or bfloat16."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_half(dtype: np.dtype) -> bool:
    """Whether `dtype` is float16 or bfloat16, which store values that are computed in float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def round_off(x: np.ndarray, dropped: int) -> np.ndarray:
    """The nearest float32 whose last `dropped` bits are 0. A tie goes to the even one."""
    bits = np.asarray(x).view(np.uint32).astype(np.uint64)
    bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped
    return np.where(np.isnan(x), np.float32(np.nan), bits.astype(np.uint32).view(np.float32))
