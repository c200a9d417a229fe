"""Choosing what runs the graphs."""

from contextlib import AbstractContextManager

from graphkit import backends
from graphkit.backends.codegen.library import Library
from graphkit.debugging.instruments import switched
from graphkit.debugging.non_finite import NanLowering, NonFiniteLowering


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within a `with` block, run every graph on "cpu" or "cuda" kernels, or the "reference".

    It holds for all threads. `GRAPHKIT_BACKEND` makes the same choice for a whole process.
    """
    return switched(backend=backends.named(name))


def stop_at_nan(infinity: bool = True) -> AbstractContextManager[None]:
    """Within a `with` block, the first op to produce NaN or infinity raises FloatingPointError.

    The error names the op and the line that made it, and nothing has been updated. Derivatives
    and learners are watched too. With `infinity=False`, only NaN counts. Graphs run on the
    "reference" backend meanwhile, in all threads.

    >>> x = C.input_variable(2, name="x")
    >>> with C.debugging.stop_at_nan():
    ...     C.argmax(C.pow(x, 200)).eval([[1.0, 2.0]])
    Traceback (most recent call last):
    FloatingPointError: pow (...) produced infinity in 1 of 2 elements...
    """
    return switched(lowering=NonFiniteLowering if infinity else NanLowering)


def compiled_kernel_count() -> int:
    """How many kernels this process has compiled. Those found in the cache do not count."""
    return Library.compiled_count
