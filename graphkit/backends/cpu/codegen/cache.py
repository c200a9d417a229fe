"""Loading routines into this process."""

import functools
import struct
from collections.abc import Callable, Sequence

from llvmlite import binding

from graphkit import system
from graphkit.backends.codegen.library import Library
from graphkit.backends.cpu.codegen.code import HostRoutine
from graphkit.backends.cpu.codegen.halves import CONVERSIONS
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
    file = binding.ObjectFileRef.from_data(code)
    for name in _called_by(file):
        _provide(name)
    engine.add_object_file(file)
    engine.finalize_object()
    engine.close = lambda: None  # workers may still be in its code when the interpreter exits
    return engine.get_function_address


def _called_by(file: binding.ObjectFileRef) -> list[str]:
    """The functions that an ELF file needs from outside. llvmlite writes ELF on Windows too."""
    tables = {x.name(): x.data() for x in file.sections() if x.name() in (b".symtab", b".strtab")}
    symbols, names = tables.get(b".symtab", b""), tables.get(b".strtab", b"")
    # Of each symbol: where its name starts, and which section defines it.
    starts = [x for x, section in struct.iter_unpack("I2xH16x", symbols) if x and not section]
    return [names[start : names.index(0, start)].decode() for start in starts]


def _provide(name: str) -> None:
    """Make sure that LLVM finds a function. Otherwise the code would call address 0."""
    if address := system.c_function(name):
        binding.add_symbol(name, address)
    elif not binding.address_of_symbol(name):
        if name not in CONVERSIONS:
            raise RuntimeError(f"a kernel needs the function {name}, which this system lacks.")
        binding.add_symbol(name, *addresses([CONVERSIONS[name]]))
