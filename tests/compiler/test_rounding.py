"""Conversions to and from bfloat16, and rounding to it and to TF32."""

import numpy as np
import pytest

from graphkit import backends, ir


def computed(build, *arrays):
    inputs = tuple(ir.Input(k, x.shape, x.dtype)() for k, x in enumerate(arrays))
    program = ir.Program(inputs, tuple(build(*inputs)))
    return backends.in_force().load(program, []).for_sizes({})(arrays, ())


def assert_same(found, wanted):
    """Also in the signs of zeros."""
    assert found.dtype == wanted.dtype
    with np.errstate(invalid="ignore"):
        found, wanted = found.astype("d"), wanted.astype("d")
    np.testing.assert_array_equal(found, wanted)
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


def nearest(x, digits):
    """By arithmetic and not by bits, with float32's range."""
    with np.errstate(all="ignore"):
        x = x.astype("d")
        unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - digits)
        return (np.rint(x / unit) * unit).astype("f")


def around_every_tie():
    upper = np.arange(2**16, dtype="u4")[:, None] << 16
    lower = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF]
    return (upper | np.array(lower, "u4")).ravel().view("f")


@pytest.mark.parametrize(("format", "digits"), [("tf32", 11), ("bfloat16", 8)])
def test_rounded_gives_the_nearest_even_number(format, digits, backend):
    x = around_every_tie()
    (found,) = computed(lambda x: [ir.Rounded(format)(x)], x)
    assert_same(found, nearest(x, digits))


def test_float32_to_bfloat16(backend):
    x = around_every_tie()
    (found,) = computed(lambda x: [ir.cast(x, ir.BFLOAT16)], x)
    assert_same(found, nearest(x, 8).astype(ir.BFLOAT16))


@pytest.mark.parametrize("dtype", [ir.FLOAT16, ir.FLOAT32, ir.FLOAT64], ids=str)
def test_every_bfloat16_to_another_float(dtype, backend):
    bits = np.arange(2**16, dtype="u2")
    (found,) = computed(lambda x: [ir.cast(x, dtype)], bits.view(ir.BFLOAT16))
    with np.errstate(all="ignore"):
        assert_same(found, (bits.astype("u4") << 16).view("f").astype(dtype))


TIE = 1 + 2**-8
WIDE = {
    "float64": (
        [TIE, TIE + 2**-40, TIE - 2**-40, -TIE - 2**-40, 1e300, -1e-300, np.nan, -np.inf],
        [1, 1 + 2**-7, 1, -1 - 2**-7, np.inf, -0.0, np.nan, -np.inf],
    ),
    "int32": ([257, 259, 2**30 + 2**22 + 1, -(2**31)], [256, 260, 2**30 + 2**23, -(2**31)]),
    "int64": (
        [2**60 + 2**52, 2**60 + 2**52 + 1, -(2**60) - 2**52 - 1, 1 - 2**60 - 2**52, -3],
        [2**60, 2**60 + 2**53, -(2**60) - 2**53, -(2**60), -3],
    ),
    "uint64": ([2**64 - 1, 2**63 + 2**55 + 1, 3], [2.0**64, 2.0**63 + 2.0**56, 3]),
    "float16": ([TIE, 65504, np.nan], [1, 65536, np.nan]),
    "bool": ([True, False], [1, 0]),
}


@pytest.mark.parametrize("dtype", WIDE)
def test_other_dtypes_are_rounded_only_once(dtype, backend):
    given, wanted = WIDE[dtype]
    (found,) = computed(lambda x: [ir.cast(x, ir.BFLOAT16)], np.array(given, dtype))
    assert_same(found, np.array(wanted, "f").astype(ir.BFLOAT16))


def test_arithmetic_on_bfloat16_itself(backend, rng):
    x, y = rng.normal(0, 50, (2, 37)).astype(ir.BFLOAT16)

    def build(x, y):
        return [x + y, x * y, -x, ir.absolute(x), ir.maximum(x, 0.3), x < y, ir.cast(x, ir.INT32)]

    wanted = [x + y, x * y, -x, abs(x), np.maximum(x, x.dtype.type(0.3)), x < y, x.astype("i")]
    for pair in zip(computed(build, x, y), wanted, strict=True):
        assert_same(*pair)
