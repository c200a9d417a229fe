"""Compiling routines to object code with numba. It is imported only when the cache misses."""

from collections.abc import Sequence
from typing import Any

import numba
from numba.extending import intrinsic

from graphkit.backends.cpu.codegen.code import Code, Routine
from graphkit.backends.cpu.codegen.machine import Machine


def can_be_kept() -> bool:
    """With `NUMBA_OPT=0` code is slow, and calls numba's runtime, which another process lacks."""
    return numba.config.OPT != 0


def compile_routines(routines: Sequence[Routine], machine: Machine) -> bytes:
    """One object file that exports every routine. Together they compile faster than apart."""

    def write_routines(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for routine in routines:
            routine.write(Code(builder.module, routine.name, routine.arity, machine))
        return context.get_dummy_value()

    @intrinsic
    def define_routines(typing_context: Any) -> Any:
        return numba.void(), write_routines

    def bundle() -> None:
        define_routines()

    # numba has no public way to the object code; setup.cfg bounds its version for this call.
    return numba.cfunc(numba.void())(bundle)._library._get_compiled_object()
