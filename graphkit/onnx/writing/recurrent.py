"""Internal: a loop that is a plain LSTM or GRU as that operator, which runtimes do much faster."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.ir import INT32, INT64, Node
from graphkit.onnx.writing.builder import Builder
from graphkit.onnx.writing.patterns import Found, bare, matches
from graphkit.ops.composites import Sigmoid

_ADVANCE = ("select", ("less", "now", "end"), "new", "old")
_PROJECTION = (ir.Reshape, (ir.MatMul, (ir.Reshape, "x"), "W"))
_LSTM_H = ("multiply", (Sigmoid, "emit"), ("tanh", "new_c"))
_LSTM_C = (
    "add",
    ("multiply", (Sigmoid, "forget"), "c"),
    ("multiply", (Sigmoid, "admit"), ("tanh", "candidate")),
)
_FROM_H = (ir.MatMul, "h", "R")
_UPDATE = (Sigmoid, ("add", "x_update", "h_update"))
_RESET = (Sigmoid, ("add", "x_reset", "h_reset"))
_CANDIDATE = ("tanh", ("add", "x_candidate", (ir.MatMul, ("multiply", "h", _RESET), "R_candidate")))
_GRU = ("add", ("multiply", ("subtract", "one", _UPDATE), _CANDIDATE), ("multiply", _UPDATE, "h"))


class _Cell(NamedTuple):
    """An operator's inputs, as nodes outside the loop. The weights have a column for each gate."""

    operator: str
    x: Node
    for_x: Node
    for_h: Node
    bias: Node
    states: list[Node]
    new_h: Node


class _Reader:
    """Relates the nodes of a loop's body to those outside."""

    def __init__(self, graph: Builder, scan: Node) -> None:
        self._graph, self._scan = graph, scan
        self._sliced = range(len(scan.op.updates), len(scan.op.updates) + scan.op.sliced)

    def outside(self, node: Node, is_sliced: bool = False) -> Node | None:
        op = bare(node).op
        is_operand = isinstance(op, ir.Input) and op.slot >= self._sliced.start
        return (
            self._scan.inputs[op.slot]
            if is_operand and (op.slot in self._sliced) == is_sliced
            else None
        )

    def steps(self, node: Node) -> Node | None:
        """The (batch, steps, width) array whose current step `node` is."""
        source = self.outside(node, is_sliced=True)
        return (
            source.inputs[0]
            if source is not None and source.op == ir.Transpose((1, 0, 2))
            else None
        )

    def lstm(self, h: Found, c: Found) -> Iterator[_Cell]:
        for emitted in matches(
            _LSTM_H, h["new"], {"new_c": c["new"], "c": c["old"], "h": h["old"]}
        ):
            for found in matches(_LSTM_C, c["new"], emitted):
                gates = [bare(found[name]) for name in ("admit", "emit", "forget", "candidate")]
                if (stacked := _sliced_from(gates)) is None:
                    continue
                for recurrent in (_FROM_H, ("add", _FROM_H, "h_bias")):
                    for terms in matches(("add", "from_x", recurrent), stacked, found):
                        biases = [self.outside(terms["h_bias"])] if "h_bias" in terms else []
                        for_h = _columns(self.outside(terms["R"]), gates)
                        yield from _cell(
                            "LSTM", self.steps(terms["from_x"]), gates, for_h, biases, [h, c]
                        )

    def gru(self, h: Found) -> Iterator[_Cell]:
        for found in matches(_GRU, h["new"], {"h": h["old"]}):
            from_h = [bare(found[name]) for name in ("h_update", "h_reset")]
            steps = [self.steps(found[f"x_{name}"]) for name in ("update", "reset", "candidate")]
            gates, stacked = [x for x in steps if x is not None], _sliced_from(from_h)
            one, last = self.outside(found["one"]), self.outside(found["R_candidate"])
            if stacked is None or last is None or len(gates) < 3 or not self._is_one(one):
                continue
            for terms in matches(_FROM_H, stacked, found):
                if (for_h := _columns(self.outside(terms["R"]), from_h)) is not None:
                    yield from _cell(
                        "GRU", _sliced_from(gates), gates, ir.concatenate([for_h, last], 1), [], [h]
                    )

    def _is_one(self, node: Node | None) -> bool:
        return node is not None and np.array_equal(self._graph.fixed_value(node), 1)  # type: ignore[arg-type]


def _sliced_from(gates: Sequence[Node]) -> Node | None:
    """What all gates are ranges of the last axis of."""
    is_range = [
        isinstance(x.op, ir.Slice) and (x.op.axis, x.op.step) == (x.rank - 1, 1) for x in gates
    ]
    sources = {gate.inputs[0] for gate in gates} if all(is_range) else set()
    return sources.pop() if len(sources) == 1 else None


def _columns(weights: Node | None, gates: Sequence[Node]) -> Node | None:
    """The weights' last axis in the order of the gates."""
    if weights is None or weights.shape[-1:] != gates[0].inputs[0].shape[-1:]:
        return None
    last = weights.rank - 1
    return ir.concatenate([ir.narrow(weights, last, x.op.start, x.op.length) for x in gates], last)


def _cell(
    operator: str,
    from_x: Node | None,
    gates: Sequence[Node],
    for_h: Node | None,
    biases: list[Node | None],
    states: list[Found],
) -> Iterator[_Cell]:
    if from_x is None or for_h is None:
        return
    for found in matches(("add", _PROJECTION, "b"), from_x):
        x, for_x, hidden = found["x"], _columns(found["W"], gates), for_h.shape[0]
        terms = [_columns(bias, gates) for bias in (found["b"], *biases)]
        flat = [
            ir.reshape(t, t.shape[-1:]) for t in terms if t is not None and t.size == t.shape[-1]
        ]
        is_plain = x.shape[:-1] == from_x.shape[:-1] and all(
            gate.shape[-1] == hidden for gate in gates
        )
        if for_x is not None and is_plain and len(flat) == len(terms):
            olds = [bare(state["old"]) for state in states]
            yield _Cell(operator, x, for_x, for_h, sum(flat[1:], flat[0]), olds, states[0]["new"])


def _after_a_nan(cell: _Cell, firsts: Sequence[Node], is_reversed: bool) -> Node:
    """Which steps a NaN has reached. onnxruntime's cells would turn it into a number."""
    batch, length, _ = cell.x.shape
    total = ir.reduce_sum(ir.absolute(cell.x), [2])
    for first in firsts:
        total = total + ir.reshape(ir.reduce_sum(ir.absolute(first), [2]), (batch, 1, 1))
    for weights in (cell.for_x, cell.for_h, cell.bias):
        total = total + ir.reduce_sum(ir.absolute(weights), range(weights.rank))
    turn = ir.positions(total.shape, 1, INT64) * (-1 if is_reversed else 1)
    never = ir.size_value(length, INT64)
    return turn >= ir.reduce("minimum", ir.select(ir.equal(total, total), never, turn), [1])


def write_cell(
    graph: Builder, scan: Node, parts: list[Node], write: Callable[[Builder, list[Node]], list[str]]
) -> bool:
    """Write the loop as one operator, if it is such a cell and only its h is asked for."""
    op, reader = scan.op, _Reader(graph, scan)
    states = [
        found
        for update, state in zip(op.updates, op.body_inputs(scan.inputs), strict=False)
        for found in matches(_ADVANCE, update, {"old": state})
    ]
    if len(states) != len(op.updates) or len({(x["now"], x["end"]) for x in states}) != 1:
        return False
    end, counter = (
        reader.outside(states[0]["end"]),
        reader.outside(states[0]["now"], is_sliced=True),
    )
    candidates = [*reader.gru(*states)] if len(states) == 1 else []
    if len(states) == 2:
        candidates = [*reader.lstm(*states), *reader.lstm(*states[::-1])]
    if end is None or counter is not ir.Iota(op.length, INT64)() or not candidates:
        return False
    cell = candidates[0]
    is_only_h = all(
        isinstance(x.op, ir.Stacked) and bare(x.op.value) is bare(cell.new_h) for x in parts
    )
    if not is_only_h or cell.x.dtype != ir.FLOAT32:  # onnxruntime has no other
        return False

    batch, hidden = cell.x.shape[0], cell.for_h.shape[0]
    lengths = ir.reshape(end if op.is_reversed else end + 1, (batch,))
    inputs = [
        ir.move_axis(cell.x, 1, 0),
        *[ir.expand_dims(ir.transpose_matrix(weights), 0) for weights in (cell.for_x, cell.for_h)],
        ir.expand_dims(ir.pad(cell.bias, 0, 0, cell.bias.size), 0),
        ir.cast(lengths, INT32),
        *[ir.reshape(scan.inputs[state.op.slot], (1, batch, hidden)) for state in cell.states],
    ]
    direction = "reverse" if op.is_reversed else "forward"
    value = graph.op(cell.operator, *write(graph, inputs), hidden_size=hidden, direction=direction)
    result = graph.source(value, (op.length, 1, batch, hidden), cell.x.dtype)
    # The operator pads with zeros, and what follows expects the last step repeated.
    positions = ir.minimum(ir.Iota(op.length, INT64)(), ir.expand_dims(lengths - 1, 1))
    steps = ir.move_axis(ir.reshape(result, (op.length, batch, hidden)), 0, 1)
    is_lost = _after_a_nan(cell, inputs[5:], op.is_reversed)
    steps = ir.move_axis(ir.select(is_lost, np.nan, ir.Gather(1, 1)(steps, positions)), 0, 1)
    graph.values.update(
        zip(parts, write(graph, [ir.reshape(steps, x.shape) for x in parts]), strict=True)
    )
    return True
