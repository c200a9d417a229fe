"""Remembering schedules: all in memory, and on disk those that take long to build."""

import functools
import hashlib
import io
import pickle
from typing import Any

from graphkit import ir
from graphkit.backends.store import Store
from graphkit.compiler.schedule import build_schedule
from graphkit.compiler.steps import Schedule, Whole
from graphkit.compiler.target import Target
from graphkit.ir import Node, Program

MAX_PROGRAMS = 128
#: A program with fewer nodes than this is scheduled in a few hundredths of a second.
_MIN_NODES = 1000


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def schedule_for(program: Program, target: Target) -> Schedule:
    """The compiler's schedule. One from disk has buffers with a shape and a dtype, but no op."""
    if (name := _name(program, target)) is None:
        return build_schedule(program, target)
    store = Store("schedules", ["numpy"])
    if stored := store.read(name):
        return pickle.loads(stored)
    schedule = build_schedule(program, target)
    _WithoutGraph(file := io.BytesIO()).dump(schedule)
    store.write(name, file.getvalue())
    return schedule


def _name(program: Program, target: Target) -> str | None:
    """A digest of every op and operand, unless the program is small or has a user's own code."""
    nodes = program.nodes()
    if len(nodes) < _MIN_NODES or any(isinstance(x.op, ir.NativeCall) for x in nodes):
        return None
    if not all(kind.__module__.startswith("graphkit.") for kind in {type(x.op) for x in nodes}):
        return None
    numbers, ops = {x: k for k, x in enumerate(nodes)}, dict[ir.Op, int]()
    links = [(ops.setdefault(x.op, len(ops)), *[numbers[y] for y in x.inputs]) for x in nodes]
    file = io.BytesIO(repr(links).encode())
    file.seek(0, io.SEEK_END)
    try:
        _ByNumber(file, numbers).dump((list(ops), program, target))
    except (pickle.PicklingError, AttributeError, KeyError, TypeError):
        return None
    return hashlib.sha256(file.getvalue()).hexdigest()


class _ByNumber(pickle.Pickler):
    """Writes a node as its number."""

    def __init__(self, file: io.BytesIO, numbers: dict[Node, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def reducer_override(self, item: Any) -> Any:
        return (int, (self._numbers[item],)) if isinstance(item, Node) else NotImplemented


class _WithoutGraph(pickle.Pickler):
    """Writes a buffer without all that it is computed from."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Whole):
            return _whole, (item.node.op, item.node.inputs, *item.node.type)
        return (Node, (None, (), *item.type)) if isinstance(item, Node) else NotImplemented


def _whole(*fields: Any) -> Whole:
    return Whole(Node(*fields))
