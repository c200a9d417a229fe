"""A computation that is lowered once and run many times."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import backends, ir
from graphkit.graph.feeding import SizeReader, fitted, match_keys, settle_from_data
from graphkit.graph.lowering import Lowering
from graphkit.graph.variables import Variable
from graphkit.ir.sizes import estimate, evaluate

#: Builds the output nodes, and records any updates, in a lowering.
Build = Callable[[Lowering], Sequence[ir.Node]]

#: Without inputs, an expression this small is done in NumPy sooner than a kernel is compiled.
_TRIVIAL_ELEMENTS, _TRIVIAL_NODES = 2**12, 64
_MAX_REMEMBERED = 256


class Call(NamedTuple):
    """A plan made ready for data of certain shapes."""

    run: backends.Run
    sample_count: int
    #: Gives the callbacks for `run`, all sharing one dict; None if the program has none.
    callbacks: Callable[[dict[Any, Any]], Sequence[backends.Callback]] | None
    #: The arrays that the program uses in place.
    residents: Sequence[np.ndarray]

    def __call__(self, arrays: Sequence[np.ndarray], memory: Any = None) -> list[np.ndarray]:
        """Run it. User functions leave their state in the dict `memory`, or find it there."""
        if self.callbacks is None:
            return self.run(arrays, ())
        return self.run(arrays, self.callbacks({} if memory is None else memory))


class _Lowered:
    """A plan's program, for symbolic sizes or for given ones."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int] | None) -> None:
        lowering = Lowering(plan.fed, sizes)
        self.program = lowering.program(plan.build(lowering))
        self.assumptions = self.program.assumptions()
        self._residents, self._functions = lowering.residents, lowering.host_functions
        self._sample_count, self._is_detached = lowering.sample_count, plan.is_detached
        self._has_inputs = bool(plan.fed)
        self._loaded: dict[backends.Backend, backends.RunFactory] = {}
        self._writing = threading.RLock()
        if plan.is_detached:
            self.program = self.program._replace(updates=())

    def call(self, sizes: Mapping[str, int]) -> Call:
        backend = backends.chosen or backends.named("reference" if self._is_trivial else "cpu")
        if backend not in self._loaded:
            self._loaded[backend] = backend(
                self.program, [] if self._is_detached else self._residents
            )
        run = self._loaded[backend](sizes)
        if self.program.updates:
            run = functools.partial(_one_at_a_time, self._writing, run)
        callbacks = functools.partial(_bind_all, self._functions) if self._functions else None
        return Call(run, evaluate(self._sample_count, sizes), callbacks, self._residents)

    @functools.cached_property
    def _is_trivial(self) -> bool:
        if self._has_inputs:
            return False
        nodes = ir.toposort(self.program.roots)
        return len(nodes) <= _TRIVIAL_NODES and all(
            estimate(x.size) <= _TRIVIAL_ELEMENTS for x in nodes
        )


def _one_at_a_time(lock: Any, run: backends.Run, *arguments: Any) -> list[np.ndarray]:
    with lock:
        return run(*arguments)


def _bind_all(functions: Sequence[Any], memory: dict[Any, Any]) -> list[backends.Callback]:
    return [functools.partial(function, memory) for function in functions]


class Plan:
    """Takes the user's data for `fed`, and runs what `build` describes.

    `known` are the inputs that the user may name. A plan that `is_detached` writes nothing, and is
    fed its residents too, after the data.
    """

    def __init__(
        self,
        fed: Sequence[Variable],
        known: Sequence[Variable],
        build: Build,
        is_detached: bool = False,
    ) -> None:
        self.fed, self.build, self.is_detached = list(fed), build, is_detached
        self._known = list(known)
        self._read_sizes = SizeReader(fed)
        self._general: _Lowered | None = None
        self._keys: dict[tuple[Any, ...], list[Any]] = {}
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._ready: dict[tuple[Any, ...], tuple[Call, list[Any]]] = {}

    def run(self, arguments: Any) -> list[np.ndarray]:
        """The outputs for the user's data."""
        call, arrays = self.prepare(arguments)
        return call(arrays)

    def prepare(self, arguments: Any) -> tuple[Call, list[np.ndarray]]:
        """Check and convert the data, changing nothing. Data like the last needs neither."""
        signature: Any = [backends.chosen]
        try:
            for key, data in arguments.items():
                signature += key, type(data), data.shape, data.dtype
            signature = tuple(signature)
            call, keys = self._ready[signature]
        except (AttributeError, KeyError, TypeError):
            pass
        else:
            return call, list(map(arguments.__getitem__, keys))
        arguments, keys = self._match(arguments)
        given = [arguments[key] for key in keys]
        if self._general is None:
            for variable, data in zip(self.fed, given, strict=True):
                settle_from_data(variable, data)
        arrays = list(map(fitted, self.fed, given))
        call = self._call_for(arrays)
        if isinstance(signature, tuple) and all(a is b for a, b in zip(arrays, given, strict=True)):
            _remember(self._ready, signature, (call, keys))
        return call, arrays

    def _match(self, arguments: Any) -> tuple[Mapping[Any, Any], list[Any]]:
        if type(arguments) is dict and (keys := self._keys.get(tuple(arguments))) is not None:
            return arguments, keys
        arguments, keys = match_keys(arguments, self.fed, self._known)
        _remember(self._keys, tuple(arguments), keys)
        return arguments, keys

    def _call_for(self, arrays: list[np.ndarray]) -> Call:
        key = (backends.chosen, *[array.shape for array in arrays])
        if (call := self._calls.get(key)) is None:
            sizes = self._read_sizes(arrays)
            lowered = self._general = self._general or _Lowered(self, None)
            if any(evaluate(bound, sizes) < 0 for bound in lowered.assumptions):
                # With numbers for its symbols, each op either copes or explains what is wrong.
                lowered = _Lowered(self, sizes)
            call = lowered.call(sizes)
            _remember(self._calls, key, call)
        return call


class Plans(dict[Any, Plan]):
    """The plans of one owner. A copy starts empty, as plans point at the original's parameters."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()


def _remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value
