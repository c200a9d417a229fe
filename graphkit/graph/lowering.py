"""From the user's graph to an IR program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import FreeDimension
from graphkit.graph.apply import sources_of
from graphkit.graph.operands import working_dtype
from graphkit.graph.tensor import BATCH, Tensor
from graphkit.graph.variables import Stored, Variable
from graphkit.ir import Node, Program, Size

#: A Python function that a program calls. Its first argument is a dict that lasts for one run.
HostFunction = Callable[..., Sequence[np.ndarray]]


def needed_inputs(variables: Iterable[Variable]) -> list[Variable]:
    """The inputs that must be fed to compute `variables`."""
    leaves = [x for x in ir.postorder(variables, sources_of) if not (x._owner or x._binding)]
    if gaps := [leaf for leaf in leaves if leaf.is_placeholder]:
        raise ValueError(
            f"the function still has placeholders: {gaps}. Apply it to input variables first, or "
            "declare them with update_signature."
        )
    return [leaf for leaf in leaves if leaf.is_input]


def symbolic_shapes(fed: Sequence[Variable]) -> list[ir.Shape]:
    """The shape of each input's data. Symbols are named by position, so like graphs match."""
    return [
        (
            *[ir.symbol(BATCH) for _ in variable.dynamic_axes],
            *[
                ir.symbol(f"free{slot}_{axis}") if length == FreeDimension else length
                for axis, length in enumerate(variable.shape)
            ],
        )
        for slot, variable in enumerate(fed)
    ]


class Lowering:
    """Collects the inputs, updates and host functions of one program while its nodes are built.

    With `sizes`, the program is built for those lengths in place of symbols.
    """

    def __init__(self, fed: Sequence[Variable], sizes: Mapping[str, int] | None = None) -> None:
        self.tensors: dict[Variable, Tensor] = {}
        #: The arrays that the program uses in place. Their slots follow those of the fed inputs.
        self.residents: list[np.ndarray] = []
        self.host_functions: list[HostFunction] = []
        self._inputs: list[Node] = []
        self._by_array: dict[int, Node] = {}
        self._updates: dict[Node, Node] = {}
        #: The number of samples in a minibatch.
        self.sample_count: Size = 1
        for variable, shape in zip(fed, symbolic_shapes(fed), strict=True):
            shape = tuple(ir.sizes.evaluate(length, sizes or {}) for length in shape)
            node = self._new_input(shape, np.dtype(variable.dtype))
            self.tensors[variable] = Tensor(_for_arithmetic(node), variable.dynamic_axes)
            if variable.has_batch_axis():
                self.sample_count = shape[0]

    def tensor(self, variable: Variable) -> Tensor:
        """The value of a variable, lowering whatever it needs."""

        def pending(item: Variable) -> Sequence[Variable]:
            return () if item in self.tensors else sources_of(item)

        variable._known()  # the first data may have settled lengths that parameters wait for
        for item in ir.postorder([variable], pending):
            if item in self.tensors:
                continue
            if item._owner is not None:
                item._owner.lower(self, item)
            elif item._binding is not None:
                self.tensors[item] = self.tensors[item._binding]
            else:
                assert isinstance(item, Stored)
                self.tensors[item] = Tensor(self.read(item._storage()))
        return self.tensors[variable]

    def result(self, variable: Variable, node: Node | None = None) -> Node:
        """The variable's value, or a node such as its gradient, in the variable's dtype."""
        node = self.tensor(variable).node if node is None else node
        return ir.cast(node, np.dtype(variable.dtype))

    def read(self, array: np.ndarray) -> Node:
        """The value that a resident array has when a run starts."""
        if id(array) not in self._by_array:
            self._by_array[id(array)] = self._new_input(array.shape, array.dtype)
            self.residents.append(array)
        return _for_arithmetic(self._by_array[id(array)])

    def latest(self, array: np.ndarray) -> Node:
        """The value that a resident array would have after the writes recorded so far."""
        first = self.read(array)
        return _for_arithmetic(self._updates.get(self._by_array[id(array)], first))

    def write(self, array: np.ndarray, value: Node) -> None:
        """Have the run end by overwriting a resident array."""
        self.read(array)
        target = self._by_array[id(array)]
        self._updates[target] = ir.broadcast(ir.cast(value, target.dtype), target.shape)

    def random_uniform(self, stream: np.ndarray, shape: ir.Shape, dtype: np.dtype) -> Node:
        """Fresh numbers in (0, 1) on every run. `stream` comes from `new_random_stream`."""
        state = self.latest(stream)
        seed, draws = [ir.reshape(ir.narrow(state, 0, position, 1), ()) for position in (0, 1)]
        self.write(stream, state + ir.Iota(2, ir.INT64)())
        return ir.RandomUniform(shape, dtype)(seed, draws)

    def add_host_functions(self, *functions: HostFunction) -> int:
        """The position of the first of them among the program's callbacks."""
        self.host_functions += functions
        return len(self.host_functions) - len(functions)

    def program(self, outputs: Sequence[Node]) -> Program:
        """The finished program."""
        return Program(tuple(self._inputs), tuple(outputs), tuple(self._updates.items()))

    def _new_input(self, shape: Any, dtype: np.dtype) -> Node:
        self._inputs.append(ir.Input(len(self._inputs), shape, dtype)())
        return self._inputs[-1]


def _for_arithmetic(node: Node) -> Node:
    return ir.cast(node, working_dtype(node.dtype))


def new_random_stream(seed: int) -> np.ndarray:
    """A seed, and the count of the draws made with it."""
    return np.array([seed, 0], np.uint64).view(np.int64)
