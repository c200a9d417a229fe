"""Loading routines into this process."""

import functools
from collections.abc import Callable, Sequence

from llvmlite import binding

from graphkit.backends.codegen.library import Library
from graphkit.backends.cpu.codegen.code import HostRoutine
from graphkit.backends.cpu.codegen.machine import host


def addresses(routines: Sequence[HostRoutine]) -> list[int]:
    """Where each routine's code is."""
    (library := _library()).provide([x for x in routines if x.compiled is None])
    return [x.compiled.address if x.compiled else library.entries[x.name] for x in routines]


@functools.cache
def _library() -> Library:
    return Library(host(), link)


def link(code: bytes) -> Callable[[str], int]:
    """Load object code. It gives the function from a name to its address."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(host().triple).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    engine.close = lambda: None  # workers may still be in its code when the interpreter exits
    return engine.get_function_address
