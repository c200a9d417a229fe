"""Native code by content: from memory, else from disk, else from the compiler.

On disk, a bundle is the object code of routines that were compiled together. It is named by its
checksum, because loading a damaged one would crash. Each routine has a small file that names its
bundle. Anything missing or damaged is simply compiled again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import llvmlite
from llvmlite import binding

from graphkit.backends.cpu.code import Routine
from graphkit.backends.cpu.machine import host

_addresses: dict[str, int] = {}
_engines: dict[str, binding.ExecutionEngine] = {}
_lock = threading.RLock()
# A fork waits for a compilation in another thread, whose locks the child could never release.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

#: How many routines this process has had to compile.
compiled_count = 0


def addresses(routines: Sequence[Routine]) -> list[int]:
    """Where each routine's code is."""
    global compiled_count
    with _lock:
        unknown = {x.name: x for x in routines if x.compiled is None and x.name not in _addresses}
        missing = [routine for name, routine in unknown.items() if not _load_from_disk(name)]
        if missing:
            from graphkit.backends.cpu.jit import compile_routines

            code = compile_routines(missing, host())
            compiled_count += len(missing)
            bundle = hashlib.sha256(code).hexdigest()
            _engines[bundle] = engine = _link(code)
            _addresses.update({x.name: engine.get_function_address(x.name) for x in missing})
            with contextlib.suppress(OSError):  # without a place to write, only time is lost
                _write(bundle, code)
                for routine in missing:
                    _write(routine.name, bundle.encode())
        return [_addresses[x.name] if x.compiled is None else x.compiled.address for x in routines]


@functools.cache
def _folder() -> Path:
    """A folder for this processor and this version of the code generator."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    identity = hashlib.sha256(repr((host(), llvmlite.__version__)).encode())
    for source in sources:
        identity.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("GRAPHKIT_CACHE_DIR") or Path(home, "graphkit")
    return Path(root, identity.hexdigest()[:16]).absolute()


def _load_from_disk(name: str) -> bool:
    try:
        bundle = (_folder() / name).read_text("ascii")
        if bundle not in _engines:
            code = (_folder() / bundle).read_bytes()
            if hashlib.sha256(code).hexdigest() != bundle:
                return False
            _engines[bundle] = _link(code)
    except (OSError, ValueError):
        return False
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


def _write(name: str, content: bytes) -> None:
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as file:
        file.write(content)
    os.replace(file.name, _folder() / name)
