"""Native code by content: from memory, else from disk, else from the compiler.

On disk, a bundle is the object code of routines that were compiled together. Each routine has a
small file that names its bundle.
"""

import functools
import hashlib
from collections.abc import Sequence

from llvmlite import binding

from graphkit.backends import compiling
from graphkit.backends.cpu.codegen.code import Routine
from graphkit.backends.cpu.codegen.jit import compile_routines
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.resources import core_share
from graphkit.backends.store import Store

_addresses: dict[str, int] = {}
_engines: dict[str, binding.ExecutionEngine] = {}

#: How many routines this process has had to compile.
compiled_count = 0


def addresses(routines: Sequence[Routine]) -> list[int]:
    """Where each routine's code is."""
    with compiling.lock:
        unknown = {x.name: x for x in routines if x.compiled is None and x.name not in _addresses}
        missing = [routine for name, routine in unknown.items() if not _load_from_disk(name)]
        for bundle, code in compile_routines(missing, host(), core_share()) if missing else ():
            with compiling.undisturbed():
                _keep(bundle, code)
        return [_addresses[x.name] if x.compiled is None else x.compiled.address for x in routines]


def _keep(routines: Sequence[Routine], code: bytes) -> None:
    global compiled_count
    compiled_count += len(routines)
    bundle = hashlib.sha256(code).hexdigest()
    _engines[bundle] = engine = _link(code)
    _addresses.update({x.name: engine.get_function_address(x.name) for x in routines})
    _store().write(bundle, code)
    for routine in routines:
        _store().write(routine.name, bundle.encode())


@functools.cache
def _store() -> Store:
    """The store for this processor and this version of the code generator."""
    return Store(host(), ["llvmlite"])


def _load_from_disk(name: str) -> bool:
    if (bundle := (_store().read(name) or b"").decode()) not in _engines:
        if not (code := bundle and _store().read(bundle)):
            return False
        _engines[bundle] = _link(code)
    if address := _engines[bundle].get_function_address(name):
        _addresses[name] = address
    return bool(address)


def _link(code: bytes) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(host().triple).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    engine.close = lambda: None  # workers may still be in its code when the interpreter exits
    return engine
