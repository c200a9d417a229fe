"""Compiling routines. llvmlite lets one thread work at a time, so each core takes a process."""

import collections
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import llvmlite
from llvmlite import ir as llvm

from graphkit import system
from graphkit.backends.codegen import assembler
from graphkit.backends.codegen.routine import Routine
from graphkit.backends.compiling import undisturbed

#: A bundle of this many lines takes several times as long to compile as a process takes to start.
_BUNDLE_LINES = 5000
#: Writing the text is a quarter of the work, so more processes than this would wait for it.
_MAX_PROCESSES = 6


def compile_routines(
    routines: Sequence[Routine], machine: Sequence[str], cores: int
) -> Iterator[tuple[list[Routine], bytes]]:
    """Bundles of the routines, each with its object code."""
    running: collections.deque[_Job] = collections.deque()
    with ExitStack() as cleanup:
        for bundle, text in _bundles(routines, machine):
            job = _Job(bundle, [text, *machine])
            if cores > 1 and bundle[-1] is not routines[-1]:
                if len(running) >= min(cores, _MAX_PROCESSES):
                    yield running.popleft().finish()
                job.start(cleanup)
                running.append(job)
            else:
                yield job.finish()
        yield from map(_Job.finish, running)


def _bundles(
    routines: Sequence[Routine], machine: Sequence[str]
) -> Iterator[tuple[list[Routine], str]]:
    bundle, module = [], llvm.Module()
    for routine in routines:
        routine.define(module, machine)
        bundle.append(routine)
        lines = sum(len(block.instructions) for x in module.functions for block in x.blocks)
        if lines >= _BUNDLE_LINES or routine is routines[-1]:
            yield bundle, str(module)
            bundle, module = [], llvm.Module()


class _Job:
    """A bundle to compile. Unless another process does that, this one does."""

    def __init__(self, bundle: list[Routine], arguments: list[str]) -> None:
        self._bundle, self._arguments = bundle, arguments
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, cleanup: ExitStack) -> None:
        # A program that embeds Python may name itself as the executable.
        if not Path(sys.executable or "").name.startswith("python"):
            return
        command = [sys.executable, "-P", "-S", assembler.__file__]
        settings = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)}
        with suppress(OSError), tempfile.TemporaryFile("w+") as source:
            json.dump(self._arguments, source)
            source.seek(0)
            process = subprocess.Popen(
                command,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=settings,
                creationflags=system.HELPER_FLAGS,
            )
            self._process = cleanup.enter_context(process)
            cleanup.callback(process.kill)

    def finish(self) -> tuple[list[Routine], bytes]:
        if self._process and (code := self._process.communicate()[0]) and not self._process.wait():
            return self._bundle, code
        with undisturbed():
            return self._bundle, assembler.object_code(*self._arguments)
