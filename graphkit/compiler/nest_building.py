"""Writing out a group of sinks as a loop nest.

It asks for one element of a node at a time. A view passes the question on with another index,
an elementwise op asks its operands, and a stored node answers with a load.
"""

import functools
from typing import NamedTuple

from graphkit import ir
from graphkit.compiler.access import merges_axes
from graphkit.compiler.fusion import Sink
from graphkit.compiler.nest import (
    Address,
    Check,
    Compute,
    Constant,
    Index,
    Instruction,
    Load,
    Nest,
    Write,
    collapse_loops,
    loop_name,
    order_loops,
)
from graphkit.compiler.strides import Strides
from graphkit.ir import BOOL, Node, Shape, Size
from graphkit.ir.sizes import coefficient, dot, symbols_of

_LOOKUP = "lookup"


class _Inside(NamedTuple):
    """The condition 0 <= position < length: an element is not on padding."""

    position: Size
    length: Size
    #: Whether both fit into 32 bits, of which a vector holds twice as many.
    is_narrow: bool


class _Element(NamedTuple):
    """One element of a node, which is wanted only where all of `conditions` hold."""

    node: Node
    at: Shape
    conditions: tuple[_Inside, ...] = ()


def build_nest(sinks: list[Sink], strides: Strides) -> tuple[Nest, list[Node], list[Node]]:
    """The nest, the buffers it reads and those it writes. It numbers them in that order."""
    builder = _Builder(sinks, strides)
    values = [[builder.value(element) for element in _wanted(sink)] for sink in sinks]
    reads, written = list(builder.reads), list(dict.fromkeys(sink.node for sink in sinks))
    writes = [
        write
        for sink, sources in zip(sinks, values, strict=True)
        for write in _writes(
            sink, sources, len(reads) + written.index(sink.node), strides.of(sink.node)
        )
    ]
    nest = Nest(sinks[0].space, tuple(builder.body), tuple(writes))
    return _tidied(nest), reads, written


@functools.lru_cache(maxsize=1024)
def _tidied(nest: Nest) -> Nest:
    return collapse_loops(order_loops(nest))


def _loop_index(shape: Shape) -> Shape:
    """The index at which the loops visit an array that fills their space."""
    counters = (ir.symbol(loop_name(loop)) for loop in range(len(shape)))
    return tuple(0 if size == 1 else next(counters) for size in shape)


def _wanted(sink: Sink) -> list[_Element]:
    if not isinstance(sink.node.op, ir.ScatterAdd):
        return [_Element(source, _loop_index(source.shape)) for source in sink.sources]
    elements = []
    for indices, updates in zip(sink.sources[::2], sink.sources[1::2], strict=True):
        index = _loop_index(updates.shape)
        in_indices, _ = sink.node.op.gather.split_index(index, indices)
        elements += [_Element(indices, in_indices), _Element(updates, index)]
    return elements


def _writes(sink: Sink, values: list[int], buffer: int, strides: Shape) -> list[Write]:
    node, op = sink.node, sink.node.op
    if isinstance(op, ir.ScatterAdd):
        writes = []
        for pair in range(0, len(values), 2):
            indices, updates = sink.sources[pair : pair + 2]
            _, in_table = op.gather.split_index(_loop_index(updates.shape), indices)
            address = Address(buffer, dot(in_table, strides), values[pair], strides[op.gather.axis])
            writes.append(Write(address, values[pair + 1], "add", node.size))
        return writes
    index, combine = _loop_index(sink.sources[0].shape), None
    if isinstance(op, ir.Reduce):
        index, combine = ir.broadcast_index(index, node.shape), op.combine
    elif isinstance(op, ir.Concatenate):
        index = ir.with_axis(index, op.axis, index[op.axis] + op.starts(*node.inputs)[sink.part])
    return [Write(Address(buffer, dot(index, strides)), values[0], combine, node.size)]


class _Builder:
    """Collects instructions, each only once."""

    def __init__(self, sinks: list[Sink], strides: Strides) -> None:
        self.body: dict[Instruction, int] = {}
        self.reads: dict[Node, int] = {}
        self._strides = strides
        self._computed_here = {sink.node for sink in sinks if sink.is_pointwise}
        self._counters = {loop_name(loop) for loop in range(len(sinks[0].space))}
        self._values: dict[_Element, int] = {}
        self._operands: dict[_Element, list[_Element]] = {}

    def value(self, wanted: _Element) -> int:
        """The position of the instruction that gives an element."""
        for element in ir.postorder([wanted], self._pending_operands):
            if element not in self._values:
                operands = [self._values[operand] for operand in self._operands[element]]
                self._values[element] = self._emit(element, operands)
        return self._values[wanted]

    def _pending_operands(self, element: _Element) -> list[_Element]:
        if element in self._values:
            return []
        self._operands[element] = self._operands_of(element)
        return self._operands[element]

    def _is_loaded(self, node: Node) -> bool:
        return node in self._strides.stored and node not in self._computed_here

    def _operands_of(self, element: _Element) -> list[_Element]:
        node, index, conditions = element
        op = node.op
        if self._is_loaded(node) or merges_axes(node):
            return []
        if isinstance(op, ir.Gather):
            indices = node.inputs[1]
            return [_Element(indices, op.split_index(index, indices)[0], conditions)]
        if isinstance(op, ir.View):
            (x,) = node.inputs
            if isinstance(op, ir.Pad):
                conditions = (*conditions, _inside(element))
            return [_Element(x, op.source_index(index, x), conditions)]
        return [_Element(x, ir.broadcast_index(index, x.shape), conditions) for x in node.inputs]

    def _emit(self, element: _Element, operands: list[int]) -> int:
        node, index, conditions = element
        op = node.op
        if self._is_loaded(node):
            return self._load(node, dot(index, self._strides.of(node)), conditions)
        if merges_axes(node):
            offset = dot(index, self._strides.of_reshaped(node))
            return self._load(node.inputs[0], offset, conditions)
        if isinstance(op, ir.Gather):
            return self._gather(element, operands[0])
        if isinstance(op, ir.Pad):
            zero = self._add(Constant(bytes(node.dtype.itemsize), node.dtype))
            inside = self._condition(_inside(element))
            return self._add(Compute("select", (inside, operands[0], zero), node.dtype))
        if isinstance(op, ir.View):
            return operands[0]
        if isinstance(op, ir.Literal):
            return self._add(Constant(op.data, node.dtype))
        if isinstance(op, (ir.Iota, ir.SizeValue)):
            position = self._add(Index(index[0] if isinstance(op, ir.Iota) else op.size))
            return self._add(Compute("cast", (position,), node.dtype))
        if isinstance(op, ir.ToIndex):
            return self._add(Check(operands[0], op.bound, self._guard(conditions), node.dtype))
        function = "cast" if isinstance(op, ir.Cast) else op.name
        return self._add(Compute(function, tuple(operands), node.dtype))

    def _add(self, instruction: Instruction) -> int:
        return self.body.setdefault(instruction, len(self.body))

    def _buffer(self, node: Node) -> int:
        return self.reads.setdefault(node, len(self.reads))

    def _load(self, buffer: Node, offset: Size, conditions: tuple[_Inside, ...]) -> int:
        # A condition on loops that the address does not move with cannot put it out of range.
        still = self._counters - symbols_of(offset)
        relevant = [
            condition
            for condition in conditions
            if not (loops := symbols_of(condition.position) & self._counters) or not loops <= still
        ]
        guard = self._guard(tuple(relevant))
        return self._add(Load(Address(self._buffer(buffer), offset), guard, buffer.dtype))

    def _gather(self, element: _Element, lookup: int) -> int:
        node, index, conditions = element
        table, indices = node.inputs
        in_table = node.op.split_index(index, indices)[1]
        in_table = ir.with_axis(in_table, node.op.axis, ir.symbol(_LOOKUP))
        buffer, offset = self._strides.locate(table, in_table)
        stride = coefficient(offset, _LOOKUP)
        address = Address(
            self._buffer(buffer), offset - stride * ir.symbol(_LOOKUP), lookup, stride
        )
        return self._add(Load(address, self._guard(conditions), node.dtype))

    def _guard(self, conditions: tuple[_Inside, ...]) -> int | None:
        guard = None
        for value in map(self._condition, conditions):
            guard = value if guard is None else self._add(Compute("and", (guard, value), BOOL))
        return guard

    def _condition(self, inside: _Inside) -> int:
        numbers = [self._add(Index(size)) for size in (0, inside.position, inside.length)]
        if inside.is_narrow:
            numbers = [self._add(Compute("cast", (x,), ir.INT32)) for x in numbers]
        zero, position, length = numbers
        above = self._add(Compute("less_equal", (zero, position), BOOL))
        below = self._add(Compute("less", (position, length), BOOL))
        return self._add(Compute("and", (above, below), BOOL))


def _inside(padded: _Element) -> _Inside:
    op, (x,) = padded.node.op, padded.node.inputs
    sizes = op.before, x.shape[op.axis], padded.node.shape[op.axis]
    is_narrow = all(isinstance(size, int) and abs(size) < 2**30 for size in sizes)
    return _Inside(padded.at[op.axis] - op.before, x.shape[op.axis], is_narrow)
