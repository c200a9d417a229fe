"""How far rounding alone can move a result.

Two right programs differ where they round differently, and no fixed tolerance covers that: a
difference may cancel, or a comparison may tip. So the reference is run again with each rounded
value moved by a few units in its last place. An element may differ by a small multiple of what that
does.
"""

import math
from unittest import mock

import numpy as np

from graphkit import ir
from graphkit.backends import reference

_ULPS, _MARGIN, _MAX_RUNS = 4, 8, 48
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "sqrt"}
_FUNCTIONS = {"exp", "expm1", "log", "log1p", "power", "sin", "cos", "tan", "tanh", "sinh", "cosh"}
_FUNCTIONS |= {"asin", "acos", "atan", "asinh", "atanh"}
_SUMS = (ir.Reduce, ir.MatMul, ir.TensorProduct, ir.ScatterAdd)


def shaken(seed, least=0.0):
    """A context in which the reference rounds at random.

    A number below `least` gets the error of `least`, for functions with only absolute accuracy.
    """
    rng, exact = np.random.default_rng(seed), reference._apply

    def moved(x, ulps=_ULPS, is_whole_exact=True):
        if x.dtype.kind != "f":
            return x
        limits = np.finfo(x.dtype)
        scale = np.maximum(np.abs(x), max(least, limits.tiny / limits.eps))
        result = (x + scale * (ulps * limits.eps * rng.uniform(-1, 1, x.shape))).astype(x.dtype)
        # Counts and indices are computed in floats, exactly.
        is_exact = (x == np.floor(x)) & (np.abs(x) < 1 / limits.eps) & is_whole_exact
        return np.where(is_exact | ~np.isfinite(x), x, result)

    def apply(op, node, operands, *others, **options):
        name = op.name if isinstance(op, ir.Elementwise) else getattr(op, "combine", "add")
        is_sum = isinstance(op, _SUMS) and name in ("add", "multiply")
        if not isinstance(op, (ir.Elementwise, *_SUMS)) or node.dtype.kind != "f":
            return exact(op, node, operands, *others, **options)
        with np.errstate(all="ignore"):
            y = exact(op, node, [*map(moved, operands)] if is_sum else operands, *others, **options)
            if is_sum:
                is_product = isinstance(op, (ir.MatMul, ir.TensorProduct))
                terms = operands[1].shape[-2] if is_product else operands[-1].size / max(y.size, 1)
                y = moved(y, _ULPS + math.sqrt(terms))
            elif name in _ARITHMETIC or name in _FUNCTIONS:
                y = moved(y, is_whole_exact=name in _ARITHMETIC)
            if is_sum or name in ("add", "maximum", "minimum"):  # the sign of their 0 is open
                y = np.where((y == 0) & (rng.random(y.shape) < 0.5), -y, y)
        return y

    return mock.patch.object(reference, "_apply", apply)


def distance(first, second):
    """For each element: 0 if both are NaN or the same infinity, and infinite if only one is."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, apart)


class ValuesDiffer(AssertionError):
    """Results of the right shapes and dtypes have wrong elements."""


def assert_within_rounding(what, found, expected, compute, least=0.0, slack=None):
    """`compute()` gives the arrays `expected` on the reference. `slack` is allowed on top."""
    types = [[(x.shape, x.dtype) for x in arrays] for arrays in (found, expected)]
    wrong_types = f"{what}: results of {types[0]} in place of {types[1]}"
    assert [x.dtype for x in found] == [x.dtype for x in expected], wrong_types
    misshapen = {k for k, x in enumerate(found) if x.shape != expected[k].shape}
    errors = {
        k: distance(x, expected[k]) - (slack[k] if slack else 0)
        for k, x in enumerate(found)
        if k not in misshapen
    }
    spreads = {k: np.zeros(expected[k].shape) for k in errors}
    for seed in range(_MAX_RUNS + 1):
        wrong = {k: x for k in errors if (x := errors[k] > _MARGIN * spreads[k]).any()}
        if not (wrong or misshapen):
            return
        with shaken(seed, least):
            again = compute()
        for k, x in enumerate(again):
            if x.shape != expected[k].shape:  # rounding decides the length of this sequence
                misshapen.discard(k)
                errors.pop(k, None)
            elif k in errors:
                spreads[k] = np.maximum(spreads[k], distance(x, expected[k]))
    assert not misshapen, wrong_types
    for k, where in wrong.items():
        raise ValuesDiffer(
            f"{what}: {where.sum()} of {where.size} elements of result {k} differ, the first at "
            f"{np.argwhere(where)[0]}: {found[k][where][:4]} in place of "
            f"{expected[k][where][:4]}, which rounding moves by {spreads[k][where][:4]}"
        )
