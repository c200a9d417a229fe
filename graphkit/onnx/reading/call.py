"""What a rule is, and what it can ask for."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower import MAX_RANK, Lowering, common_size
from graphkit.ir import Node, ShapeError, Size
from graphkit.ir.comparisons import Comparisons
from graphkit.onnx.reading.graphs import node_of
from graphkit.onnx.reading.known import Known
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import Unsupported as Unsupported
from graphkit.onnx.reading.tensors import dtype_of as dtype_of
from graphkit.onnx.reading.values import Value


class NotKnown(Unsupported):
    """A shape depends on the data."""


class Rule(NamedTuple):
    """The meaning of an operator."""

    function: Callable[..., Value | Sequence[Value]]
    attributes: frozenset[str]
    sees_halves: bool
    sees_all: bool


#: When dropout and batch normalisation act as in training: see `graphkit.onnx.with_mode`.
MODES = ("follow", "frozen", "file")
#: An operator from another domain has that and a dot before its name.
RULES: dict[str, Rule] = {}
#: What takes the place of a rule if a narrow type is involved.
NARROW_RULES: dict[str, Callable[..., Value]] = {}
#: The opset in which a rule applies other operators.
_PLAIN_OPSET = 21
#: No memory holds so much, and adding to it does not overflow.
_MAX_MEASURED = 2**62
_Function = TypeVar("_Function", bound=Callable[..., Any])


def rule(
    *operators: str, sees_halves: bool = False, sees_all: bool = False, shared: Iterable[str] = ()
) -> Callable[[_Function], _Function]:
    """Register `function(call, *inputs, **attributes)`. An absent input is None.

    The attributes are its keyword-only parameters, and those `shared` by its family, which it
    takes as `**keywords`. A file that has any other is refused.
    Unless it `sees_halves`, it gets float16 and bfloat16 inputs as float32, and its results are
    rounded back. Unless it `sees_all` kinds of `Value`, its inputs are tensors.
    An operator without a rule is run through the definition that ONNX gives for it, if any.
    """

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = frozenset(x.name for x in parameters if x.kind == x.KEYWORD_ONLY)
        RULES.update(
            dict.fromkeys(
                operators, Rule(function, attributes.union(shared), sees_halves, sees_all)
            )
        )
        return function

    return register


def narrow_rule(*operators: str) -> Callable[[_Function], _Function]:
    """Register a function for `NARROW_RULES`."""

    def register(function: _Function) -> _Function:
        NARROW_RULES.update(dict.fromkeys(operators, function))
        return function

    return register


class Scope(Protocol):
    """The part of the interpreter that rules use."""

    lowering: Lowering
    known: Known
    #: Whether the nodes being built are wanted: not in an untaken branch, or after a loop's end.
    is_wanted: Node | None
    #: One of `MODES`.
    mode: str
    #: The arrays of the operands that are constants of the graph.
    stored: dict[Node, Buffer]
    #: What batch normalisation has learnt that no such constant holds.
    statistics: dict[str, Buffer]
    #: Whether a length that is not known may be measured before the program runs.
    may_measure: bool

    def only_if(self, condition: Node) -> AbstractContextManager[None]: ...

    def is_fixed(self, root: Node) -> bool: ...

    def run_if(self, condition: Node, graph: protos.GraphProto) -> list[Any]: ...

    def constant(self, array: np.ndarray) -> Node: ...

    def run(self, graph: protos.GraphProto, inputs: Sequence[Value]) -> list[Any]: ...

    def apply(self, node: protos.NodeProto, inputs: list[Any], opset: int) -> Sequence[Any]: ...

    def random_uniform(self, shape: ir.Shape, dtype: np.dtype, seed: float | None) -> Node: ...


class Call(NamedTuple):
    """One use of an operator, in the version that the model's opset has."""

    operator: str
    opset: int
    output_count: int
    scope: Scope
    node: protos.NodeProto

    def constant(self, value: Any, dtype: np.dtype | None = None) -> Node:
        """An array as a node."""
        return self.scope.constant(np.asarray(value, dtype))

    def results(
        self, operator: str, inputs: Sequence[Node | None], count: int, /, **attributes: Any
    ) -> list[Node]:
        """The first results of another operator."""
        node = node_of(
            operator,
            [f"x{k}" for k in range(len(inputs))],
            [f"y{k}" for k in range(count)],
            **attributes,
        )
        return list(self.scope.apply(node, list(inputs), _PLAIN_OPSET)[:count])

    def apply(self, operator: str, /, *inputs: Node | None, **attributes: Any) -> Node:
        """The first result of another operator."""
        return self.results(operator, inputs, 1, **attributes)[0]

    def measured(self, count: Node) -> Size:
        """An integer from the data as a size, or 0 if it is negative.

        A program of its own works it out first, so it cannot be inside a loop or a branch.
        """
        scope = self.scope
        if not scope.may_measure or scope.is_wanted is not None or scope.lowering.step is not None:
            raise NotKnown("has a shape that depends on the values of its data")
        count = ir.minimum(ir.cast(count, ir.INT64), _MAX_MEASURED)
        return scope.lowering.longest(count + 1) - 1  # a measured size is at least 1

    def lengths(self, operand: Node | Sequence[int]) -> list[Size]:
        """Like `sizes`, for what cannot be negative. Those that the data decides are measured."""
        if not isinstance(operand, Node) or self.scope.known.value(operand) is not None:
            return self.sizes(operand)
        if isinstance(operand.op, ir.Concatenate) and operand.rank == 1:
            return [size for part in operand.inputs for size in self.lengths(part)]
        (count,) = self.numbers([operand.size])
        if count > MAX_RANK:
            raise ShapeError(f"is given {count} lengths, and a tensor has at most {MAX_RANK}.")
        flat = ir.reshape(operand, (count,))
        found = [self.measured(ir.narrow(flat, 0, k, 1)) for k in range(count)]
        self.scope.lowering.require(flat >= 0, f"an ONNX {self.operator} got a negative length.")
        return found

    def sizes(self, operand: Node | Sequence[Size]) -> list[Size]:
        """The integers, perhaps symbolic, in an input that decides a shape, or in an attribute."""
        if not isinstance(operand, Node):
            return list(operand)
        if (value := self.scope.known.value(operand)) is None:
            raise NotKnown("has a shape that depends on the values of its data")
        return value.ravel().tolist()

    def numbers(self, operand: Node | Sequence[Any]) -> list[Any]:
        """Like `sizes`, for what must not be symbolic, such as axes, and may be floats."""
        values = self.sizes(operand)
        if not all(isinstance(value, (int, float)) for value in values):
            raise NotKnown("needs a fixed number where the model has a free length")
        return values

    def positions(self, indices: Node, bound: Size) -> Node:
        """Indices from the data as checked positions. Negative ones count from the end."""
        is_wanted = self.scope.is_wanted
        return ir.ToIndex(bound)(indices if is_wanted is None else ir.select(is_wanted, indices, 0))

    @property
    def compare(self) -> Comparisons:
        """What orders sizes, symbolic ones too."""
        return self.scope.known.comparisons

    def allows(self, size: Size, bound: Size) -> bool:
        """False if `size >= bound` never holds. If symbols leave it open, it is checked later."""
        return self.compare.allows(size - bound)


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end."""
    if not -rank <= axis < rank:
        raise ShapeError(f"has no axis {axis} among {rank}.")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    """Distinct axes that may count from the end, in the order given."""
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"repeats an axis in {list(axes)}.")
    return found


def same_size(*sizes: Size) -> Size:
    """The size that all must be. Restate the operands' shapes with `ir.assume_shape`."""
    if (size := common_size(sizes)) is None:
        raise ShapeError(f"needs the lengths {list(sizes)} to be equal.")
    return size


def aligned(*nodes: Node) -> list[Node]:
    """The nodes, with the symbolic sizes that meet in broadcasting restated as equal."""
    common = {
        axis: ir.broadcast_size(sizes, same_size(*sizes))
        for axis in range(-max(x.rank for x in nodes), 0)
        if (sizes := [x.shape[axis] for x in nodes if x.rank >= -axis and x.shape[axis] != 1])
    }
    shapes = [[1 if n == 1 else common[k] for k, n in enumerate(x.shape, -x.rank)] for x in nodes]
    return [ir.stretch(x, tuple(shape)) for x, shape in zip(nodes, shapes, strict=True)]
