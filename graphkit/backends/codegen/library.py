"""Native code by content: from memory, else from disk, else from the compiler.

On disk, a bundle is the code of routines that were compiled together. Each routine has a small file
that names its bundle.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from graphkit.backends import compiling
from graphkit.backends.codegen.jit import compile_routines
from graphkit.backends.codegen.routine import Routine
from graphkit.backends.resources import core_share
from graphkit.backends.store import Store


class Library:
    """The routines for one machine. `load` takes a bundle, and gives what finds a name in it."""

    #: How many routines this process has had to compile.
    compiled_count = 0

    def __init__(self, machine: Sequence[str], load: Callable[[bytes], Callable[[str], Any]]):
        self._machine, self._load, self._store = machine, load, Store(machine, ["llvmlite"])
        self._bundles: dict[str, Callable[[str], Any]] = {}
        #: For the name of each routine that has been provided, what starts it.
        self.entries: dict[str, Any] = {}

    def provide(self, routines: Sequence[Routine]) -> None:
        """Make sure that they are among the entries."""
        with compiling.lock:
            unknown = {x.name: x for x in routines if x.name not in self.entries}
            if missing := [x for name, x in unknown.items() if not self._load_from_disk(name)]:
                for bundle, code in compile_routines(missing, self._machine, core_share()):
                    with compiling.undisturbed():
                        self._keep(bundle, code)

    def _keep(self, routines: Sequence[Routine], code: bytes) -> None:
        Library.compiled_count += len(routines)
        bundle = hashlib.sha256(code).hexdigest()
        self._bundles[bundle] = find = self._load(code)
        self.entries.update({x.name: find(x.name) for x in routines})
        self._store.write(bundle, code)
        for routine in routines:
            self._store.write(routine.name, bundle.encode())

    def _load_from_disk(self, name: str) -> bool:
        if (bundle := (self._store.read(name) or b"").decode()) not in self._bundles:
            if not (code := bundle and self._store.read(bundle)):
                return False
            self._bundles[bundle] = self._load(code)
        self.entries[name] = self._bundles[bundle](name)
        return True
