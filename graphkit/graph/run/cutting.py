"""Cutting a program where it sums over the samples, so that they can run in groups.

One program runs for each group, and writes nothing. A second takes the sums over all groups, and
computes what follows from them, such as a learner's update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.compiler.sample_flow import MIXED, SHARED, SUMMED, Own, SampleFlow, named_sizes
from graphkit.graph.lower import BATCH, Feed, Lowering, Question
from graphkit.graph.nodes import Variable
from graphkit.ir import INT64, Node, Program, Size
from graphkit.ir.sizes import contiguous_strides, evaluate, symbols_of

#: In a group's program, a symbol with this before its name is that of the whole minibatch.
WHOLE = "whole_"


def varying(*sizes: Size) -> set[str]:
    """The symbols whose values differ between groups."""
    return {name for name in symbols_of(*sizes) if not name.startswith(("free", WHOLE))}


def _of_whole(size: Size) -> Size:
    return evaluate(size, {name: ir.symbol(WHOLE + name) for name in varying(size)})


class GroupLowering(Lowering):
    """For a group of the samples. The last variable that is fed has their places among all."""

    def __init__(self, feed: Feed, is_training: bool) -> None:
        super().__init__(feed, None, is_training)
        self._places = self.tensors[feed.variables[-1]].node
        #: Whether a result may depend on how far the sequences are padded.
        self.sees_padding = False

    def lower_one(self, variable: Variable) -> None:
        """Padding is hidden from ops, until `unpack` makes a static axis of it."""
        super().lower_one(variable)
        self.sees_padding |= bool(varying(*self.tensors[variable].shape))

    def random_uniform(self, stream: Buffer, shape: ir.Shape, dtype: np.dtype) -> Node:
        """The numbers that its elements would get in the whole minibatch."""
        draws = super().random_uniform(stream, shape, dtype)
        if not (names := varying(*shape)):
            return draws
        self.sees_padding |= any(name.startswith("measured") for name in names)
        position = ir.literal(0, INT64)
        for axis, stride in enumerate(contiguous_strides(tuple(map(_of_whole, shape)))):
            along = ir.positions(shape, axis, INT64)
            if shape[axis] == ir.symbol(BATCH):
                along = ir.reshape(self._places, along.shape)
            position = position + along * ir.size_value(stride, INT64)
        counter = ir.reshape(ir.Iota(draws.size, INT64)(), shape)
        return ir.substituted([draws.op.expand(*draws.inputs)], {counter: position})[0]


class Cut(NamedTuple):
    """The two programs. Both end their inputs with the residents."""

    #: It gives the `own` outputs, then `sum_count` arrays to add up, then others to concatenate.
    for_group: Program
    #: The positions of the outputs that have a row for each sample.
    own: list[int]
    sum_count: int
    #: For each array that is concatenated, the symbol for its length.
    listed: list[str]
    #: It takes the sums, what is concatenated, and the `shared` fed arrays. It gives the rest.
    finishing: Program
    shared: list[int]


def _with_whole_counts(program: Program, feed: Feed) -> Program:
    """A mean divides by the samples or steps of the whole minibatch, which are known beforehand."""
    counts = [x for x in ir.toposort(program.roots) if isinstance(x.op, ir.SizeValue)]
    whole = {
        x: ir.SizeValue(_of_whole(x.op.size))() for x in counts if varying(x.op.size) == {BATCH}
    }
    all_lengths = program.inputs[len(feed.types) - len(feed.axes) : len(feed.types)]
    for axis, lengths in enumerate(all_lengths):
        total = ir.SizeValue(ir.symbol(f"{WHOLE}total{axis}"))()
        whole[ir.reduce_sum(lengths, [0])] = ir.reshape(total, (1,))
    return program.with_roots(ir.substituted(program.roots, whole))


def cut(program: Program, questions: Sequence[Question], feed: Feed) -> Cut | None:
    """The two programs, or None unless the samples provably meet in sums alone."""
    batch, flow, fed_count = ir.symbol(BATCH), SampleFlow(BATCH), len(feed.types)
    program = _with_whole_counts(program, feed)
    if MIXED in map(flow.of, program.roots) or not all(
        _holds_per_group(x, flow) for x in questions
    ):
        return None
    own = [k for k, x in enumerate(program.outputs) if flow.of(x) == Own() and x.shape[0] == batch]
    rest = program._replace(outputs=tuple(x for k, x in enumerate(program.outputs) if k not in own))

    def is_on_the_cut(node: Node) -> bool:
        ends_group = any(varying(*x.shape) or isinstance(x.op, ir.Scan) for x in node.inputs)
        return ends_group and flow.of(node) is SUMMED

    after = ir.postorder(rest.roots, lambda x: () if is_on_the_cut(x) else x.inputs)
    if any(varying(*x.shape, *named_sizes(x.op)) for x in after):
        return None
    crossing = list(filter(is_on_the_cut, after))
    # A table's gradient crosses as the rows that it touches, which may be few of many.
    scatters = [x for x in crossing if _adds_to_rows(x)]
    sums = [x for x in crossing if x not in scatters]
    listed = {x: _as_lists(x) for x in scatters}
    shared = [k for k, x in enumerate(program.inputs[:fed_count]) if not varying(*x.shape)]

    inputs: list[Node] = []

    def new_input(shape: ir.Shape, dtype: np.dtype) -> Node:
        inputs.append(ir.Input(len(inputs), shape, dtype)())
        return inputs[-1]

    replaced = {x: new_input(*x.type) for x in sums}
    names: list[str] = []
    for scatter, lists in listed.items():
        names += [f"listed{len(inputs) + k // 2}" for k in range(len(lists))]
        pairs = zip(map(ir.symbol, names[-len(lists) :]), lists, strict=True)
        replaced[scatter] = scatter.op(*[new_input((n, *x.shape[1:]), x.dtype) for n, x in pairs])
    for kept in (*[program.inputs[k] for k in shared], *program.inputs[fed_count:]):
        replaced[kept] = new_input(*kept.type)
    updates = tuple((replaced[target], value) for target, value in rest.updates)
    finishing = Program(tuple(inputs), rest.outputs, updates)
    outputs = [*[program.outputs[k] for k in own], *sums, *[y for x in listed.values() for y in x]]
    return Cut(
        Program(program.inputs, tuple(outputs)),
        own,
        len(sums),
        names,
        finishing.with_roots(ir.substituted(rest.roots, replaced)),
        shared,
    )


def _holds_per_group(question: Question, flow: SampleFlow) -> bool:
    """Counts add up over the groups, and each group measures its own longest length."""
    if question.symbol is None:
        return flow.of(question.value) is SUMMED
    largest = question.value.inputs[0]
    found = flow.of(largest.inputs[0] if isinstance(largest.op, ir.Reduce) else largest)
    return isinstance(found, Own) or found is SHARED


def _adds_to_rows(node: Node) -> bool:
    return isinstance(node.op, ir.ScatterAdd) and node.op.gather == ir.Gather(0, 0)


def _as_lists(scatter: Node) -> list[Node]:
    """Its operands, with one axis for all indices."""
    lists = []
    for indices, updates in zip(scatter.inputs[::2], scatter.inputs[1::2], strict=True):
        lists.append(ir.reshape(indices, (indices.size,)))
        lists.append(ir.reshape(updates, (indices.size, *scatter.shape[1:])))
    return lists
