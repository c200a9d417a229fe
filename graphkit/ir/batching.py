"""Batching: from a graph for one entry to a graph for many, which has no more nodes.

A value that differs between the entries is *mapped*. It gets a new first axis, and so its rank
tells it from a value that they share. Each primitive has a rule that does its work for all entries
at once. Whatever is computed from shared values alone stays as it is, and is computed once.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.ir.attention import Attention, AttentionGradient
from graphkit.ir.bodies import downstream, hole
from graphkit.ir.convolution import Convolution, FilterGradient, TransposedConvolution
from graphkit.ir.loops import Final, Loop, Scan, Stacked
from graphkit.ir.node import INT64, Composite, Node, Op, ShapeError, TensorType, toposort
from graphkit.ir.overwriting import Put, Unset
from graphkit.ir.primitives.elementwise import Cast, Elementwise, minimum, select, size_value
from graphkit.ir.primitives.external import Collective, NativeCall, RandomUniform, Watch
from graphkit.ir.primitives.indexing import Gather, ScatterAdd, ToIndex, TopIndices
from graphkit.ir.primitives.reductions import (
    MatMul,
    Reduce,
    TensorProduct,
    matmul,
    reduce,
    sum_to,
    transpose_matrix,
)
from graphkit.ir.primitives.sources import Iota, literal
from graphkit.ir.primitives.views import (
    AssumeShape,
    Broadcast,
    Concatenate,
    Distinct,
    Pad,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    move_axis,
    reshape,
)
from graphkit.ir.primitives.windows import Windows
from graphkit.ir.program import parts_by_owner
from graphkit.ir.running_totals import RunningSum
from graphkit.ir.sizes import Shape, Size, estimate

#: Where each entry stops a loop on its own, entries of this many elements take it one by one.
_LARGE_ENTRY = 2**10


def batched(roots: Sequence[Node], given: Mapping[Node, Node], count: Size) -> list[Node]:
    """`roots` for `count` entries, along a new first axis.

    `given` has new values for some nodes: with that axis, or without it if the entries share one.
    """
    new = _rebuilt(roots, given, count)
    return [_repeated(new[root], root, count) for root in roots]


def _rebuilt(roots: Sequence[Node], given: Mapping[Node, Node], count: Size) -> dict[Node, Node]:
    order = toposort(roots)
    new, parts = dict(given), parts_by_owner(order)
    mapped = {old for old, x in given.items() if x.rank > old.rank}
    for node in order:
        if node in new:
            continue
        if mapped.isdisjoint(node.inputs):
            new[node] = node.op(*[new[x] for x in node.inputs])
        elif not node.op.has_parts:
            new[node] = _batch(node.op, node, count, *[new[x] for x in node.inputs])
            mapped.add(node)
        else:
            results = _with_parts(node, parts[node], count, new, mapped)
            new.update(zip(parts[node], results, strict=True))
            mapped.update([node, *[x for x in parts[node] if new[x].rank > x.rank]])
    return new


def _repeated(x: Node, old: Node, count: Size) -> Node:
    """The new value of `old`, with a copy for each entry if they share it."""
    if isinstance(x.op, Unset):
        return Unset((count, *old.shape))()
    return x if x.rank > old.rank else broadcast(x, (count, *x.shape))


def _all_repeated(node: Node, count: Size, operands: Sequence[Node]) -> list[Node]:
    return [_repeated(x, old, count) for x, old in zip(operands, node.inputs, strict=True)]


def _aligned(x: Node, old: Node, rank: int) -> Node:
    """The new value of `old`, such that it broadcasts against entries of that rank."""
    ones = (1,) * (rank - old.rank)
    return reshape(x, (x.shape[0], *ones, *old.shape)) if x.rank > old.rank else x


def _merged(x: Node, axis: int) -> Node:
    """`x`, with the entries one after another along what was its `axis`."""
    x = move_axis(x, 0, axis)
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _parted(x: Node, axis: int, count: Size, shape: Shape) -> Node:
    """The reverse of `_merged`, for entries of that shape."""
    return move_axis(reshape(x, (*shape[:axis], count, *shape[axis:])), axis, 0)


# ---- The rules. Each gets the op, its old node, the count of entries and the new operands.


@functools.singledispatch
def _batch(op: Op, node: Node, count: Size, *operands: Node) -> Node:
    raise NotImplementedError(f"{op!r} has no rule for batching")


@_batch.register
def _elementwise(
    op: Elementwise | Cast | ToIndex | Distinct, node: Node, count: Size, *operands: Node
) -> Node:
    return op(*[_aligned(x, old, node.rank) for x, old in zip(operands, node.inputs, strict=True)])


@_batch.register
def _from_the_end(op: TopIndices | Watch, node: Node, count: Size, *operands: Node) -> Node:
    return op(*_all_repeated(node, count, operands))


@_batch.register
def _along_an_axis(
    op: Slice | Pad | Windows | Concatenate | RunningSum, node: Node, count: Size, *operands: Node
) -> Node:
    return op.replacing(axis=op.axis + 1)(*_all_repeated(node, count, operands))


@_batch.register
def _reduce(op: Reduce, node: Node, count: Size, x: Node) -> Node:
    return Reduce(op.combine, tuple(axis + 1 for axis in op.axes))(x)


@_batch.register
def _transpose(op: Transpose, node: Node, count: Size, x: Node) -> Node:
    return Transpose((0, *[axis + 1 for axis in op.order]))(x)


@_batch.register
def _reshape(op: Reshape | AssumeShape, node: Node, count: Size, x: Node) -> Node:
    return type(op)((count, *op.shape))(x)


@_batch.register
def _broadcast(op: Broadcast, node: Node, count: Size, x: Node) -> Node:
    return broadcast(_aligned(x, node.inputs[0], node.rank), (count, *op.shape))


@_batch.register
def _matmul(op: MatMul, node: Node, count: Size, left: Node, right: Node) -> Node:
    """With a shared factor, the entries are more rows of one large product."""
    rows, (*stack, m, n) = node.rank - 2, node.shape
    if left.rank == right.rank:
        return matmul(left, right)
    if left.rank > right.rank:
        return _parted(matmul(_merged(left, rows), right), rows, count, node.shape)
    product = matmul(_merged(transpose_matrix(right), rows), transpose_matrix(left))
    return transpose_matrix(_parted(product, rows, count, (*stack, n, m)))


@_batch.register
def _tensor_product(op: TensorProduct, node: Node, count: Size, left: Node, right: Node) -> Node:
    if right.rank == node.rank:
        return _parted(op(move_axis(left, 0, 1), right), 1, count, node.shape)
    left = _repeated(left, node.inputs[0], count)
    return _parted(op(_merged(left, 0), _merged(right, 0)), 0, count, node.shape)


def _for_each_entry(gather: Gather) -> Gather:
    return Gather(gather.axis + 1, gather.shared + 1)


@_batch.register
def _gather(op: Gather, node: Node, count: Size, table: Node, indices: Node) -> Node:
    if table.rank == node.inputs[0].rank:
        return move_axis(op(table, move_axis(indices, 0, op.shared)), op.axis, 0)
    return _for_each_entry(op)(table, _repeated(indices, node.inputs[1], count))


@_batch.register
def _scatter_add(op: ScatterAdd, node: Node, count: Size, *pairs: Node) -> Node:
    scatter = ScatterAdd(_for_each_entry(op.gather), (count, *op.shape))
    return scatter(*_all_repeated(node, count, pairs))


@_batch.register
def _put(op: Put, node: Node, count: Size, *operands: Node) -> Node:
    return Put(_for_each_entry(op.gather))(*_all_repeated(node, count, operands))


@_batch.register
def _random(op: RandomUniform, node: Node, count: Size, *operands: Node) -> Node:
    seeds, draws = operands
    return RandomUniform((count, *op.shape), op.dtype)(seeds, draws)


@_batch.register
def _attention(op: Attention | AttentionGradient, node: Node, count: Size, *operands: Node) -> Node:
    first_mask = 3 + isinstance(op, AttentionGradient)
    masks = [_aligned(x, old, node.rank) for x, old in zip(operands, node.inputs, strict=True)]
    return op(*_all_repeated(node, count, operands)[:first_mask], *masks[first_mask:])


@_batch.register
def _convolution(
    op: Convolution | TransposedConvolution | FilterGradient, node: Node, count: Size, *pair: Node
) -> Node:
    """With shared filters the entries are more images. With filters in groups, more groups."""
    forward = op if isinstance(op, Convolution) else op.forward
    is_for_filters = isinstance(op, FilterGradient)
    if pair[1].rank == node.rank and not is_for_filters:
        return _parted(op(_merged(pair[0], 0), pair[1]), 0, count, node.shape)
    if forward.groups == 1 or not isinstance(count, int):
        return _composite(op, node, count, *pair)
    wider: Op = forward.replacing(groups=forward.groups * count)
    wider = wider if op is forward else op.replacing(forward=wider)
    first, second = _all_repeated(node, count, pair)
    result = wider(_merged(first, 1), _merged(second, int(is_for_filters)))
    return _parted(result, int(not is_for_filters), count, node.shape)


@_batch.register
def _composite(op: Composite, node: Node, count: Size, *operands: Node) -> Node:
    are_mapped = tuple(x.rank > old.rank for x, old in zip(operands, node.inputs, strict=True))
    return Mapped(op, are_mapped, (count, *node.shape), node.dtype)(*operands)


class Mapped(Composite):
    """Any other composite for each entry. Its definition is batched, and so is its derivative."""

    op: Composite
    are_mapped: tuple[bool, ...]
    shape: Shape
    dtype: np.dtype

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def expand(self, *operands: Node) -> Node:
        given = self._stand_ins(operands)
        return batched([self.op.expand(*[x for x, _ in given])], dict(given), self.shape[0])[0]

    def vjp(self, grad: Node, out: Node, *operands: Node) -> Sequence[Node | None]:
        given = [
            *[(hole(x.shape[1:], x.dtype), x) for x in (grad, out)],
            *self._stand_ins(operands),
        ]
        parts = self.op.vjp(*[x for x, _ in given])
        found = {k: sum_to(x, given[2 + k][0].shape) for k, x in enumerate(parts) if x is not None}
        each = batched(list(found.values()), dict(given), self.shape[0])
        return [*map(dict(zip(found, each, strict=True)).get, range(len(operands)))]

    def _stand_ins(self, operands: Sequence[Node]) -> list[tuple[Node, Node]]:
        return [
            (hole(x.shape[is_mapped:], x.dtype) if x.inputs or x.rank else x, x)
            for x, is_mapped in zip(operands, self.are_mapped, strict=True)
        ]


# ---- Ops with several results


def _with_parts(
    node: Node, parts: Sequence[Node], count: Size, new: Mapping[Node, Node], mapped: set[Node]
) -> list[Node]:
    op = node.op
    if isinstance(op, Collective):
        raise ShapeError("cannot call other ranks for each entry.")
    if isinstance(op, NativeCall):
        return _native_call(node, parts, count, [new[x] for x in node.inputs])
    if isinstance(op, Scan) and not (op.can_stop and _has_large_entries_that_stop(node, mapped)):
        return _Scans(node, count, [new[x] for x in node.inputs]).results(parts)
    loop = Loop(count)

    def entry_of(x: Node) -> Node:
        if x.op.has_parts:  # the call whose gradient this is, which is looked up and not run again
            return x.op(*map(entry_of, x.inputs))
        return loop.slice(new[x]) if x in mapped else new[x]

    return loop.finish([part.op(entry_of(node)) for part in parts])[0]


def _native_call(
    node: Node, parts: Sequence[Node], count: Size, operands: Sequence[Node]
) -> list[Node]:
    """The entries are more samples."""
    op, inputs, leading = node.op, [], []
    samples = op.results[0].shape[: op.dynamic]
    for x, old, own in zip(operands, node.inputs, op.leading, strict=True):
        is_shared = x.rank == old.rank and not own
        whole = (*samples, *old.shape[own:])
        inputs.append(x if is_shared else broadcast(_aligned(x, old, len(whole)), (count, *whole)))
        leading.append(0 if is_shared else op.dynamic + 1)
    results = tuple(x._replace(shape=(count, *x.shape)) for x in op.results)
    call = NativeCall(op.function, op.dynamic + 1, tuple(leading), results)(*inputs)
    return [part.op(call) for part in parts]


def _mapped_inputs(scan: Node, are_mapped: Sequence[bool]) -> set[Node]:
    """Those of a loop's body. A state is mapped if its next value is, or if the stop is."""
    op, inputs = scan.op, scan.op.body_inputs(scan.inputs)
    found = {x for x, is_mapped in zip(inputs, are_mapped, strict=True) if is_mapped}
    while True:
        varying = downstream(list(found), op.updates)
        stops_apart = op.can_stop and inputs[0] in found
        more = {x for x, y in zip(inputs, op.updates, strict=False) if y in varying or stops_apart}
        if more <= found:
            return found
        found |= more


def _has_large_entries_that_stop(scan: Node, mapped: set[Node]) -> bool:
    """Side by side, they would all be copied in each turn."""
    inputs = _mapped_inputs(scan, [x in mapped for x in scan.inputs])
    stops_apart = scan.op.body_inputs(scan.inputs)[0] in inputs
    return stops_apart and sum(estimate(x.size) for x in inputs) >= _LARGE_ENTRY


class _Scans:
    """One loop for all entries. If they stop on their own, it runs until the last has."""

    def __init__(self, scan: Node, count: Size, operands: Sequence[Node]) -> None:
        self._op, self._count, op = scan.op, count, scan.op
        self._inputs = inputs = op.body_inputs(scan.inputs)
        pairs = zip(operands, scan.inputs, strict=True)
        self._mapped = _mapped_inputs(scan, [x.rank > old.rank for x, old in pairs])
        self._stops_apart = op.can_stop and inputs[0] in self._mapped
        stop = _largest(operands[0]) if op.can_stop else None
        self._loop = loop = Loop(op.length, op.is_reversed, stop)
        #: What each input of the old body is in the new one.
        self._given: dict[Node, Node] = {}
        for slot, (inner, x) in enumerate(zip(inputs, operands, strict=True)):
            is_mapped = inner in self._mapped
            if slot == 0 and op.can_stop and not is_mapped:
                x = loop.stop
            elif slot < len(op.updates):
                x = loop.state(_repeated(x, inner, count) if is_mapped else x)
            elif slot < len(op.updates) + op.sliced:
                x = loop.slice(move_axis(x, 0, int(is_mapped)))
            elif op.can_stop or is_mapped:  # a view of it outside might not have the entries first
                x = loop.kept_inside(x)
            self._given[inner] = x
        if self._stops_apart:
            last = minimum(stop, size_value(op.length, INT64)) - 1
            now = loop.state(last if op.is_reversed else literal(0, INT64))
            loop.update(now, now + (-1 if op.is_reversed else 1))
            self._is_active = now < self._given[inputs[0]]

    def results(self, parts: Sequence[Node]) -> list[Node]:
        op, loop, count, given = self._op, self._loop, self._count, self._given
        values = [part.op.value for part in parts if isinstance(part.op, Stacked)]
        seen = {x: self._of_active(given[x]) for x in self._mapped} if self._stops_apart else {}
        new = _rebuilt([*op.updates, *values], given | seen, count)
        for inner, update in zip(self._inputs, op.updates, strict=False):
            value = _repeated(new[update], update, count) if inner in self._mapped else new[update]
            loop.update(given[inner], value := self._if_active(value, update, given[inner]))
            if self._stops_apart and inner is self._inputs[0] and not op.is_reversed:
                loop.update(loop.stop, _largest(value))
        stacks, finals = loop.finish([self._if_active(new[x], x, 0) for x in values])
        stacked = dict(zip(values, stacks, strict=True))

        def result(part: Any) -> Node:
            if isinstance(part, Final):
                return finals[given[self._inputs[part.state]]]
            stack = stacked[part.value]
            return move_axis(stack, 0, int(stack.rank > part.value.rank + 1))

        return [result(part.op) for part in parts]

    def _of_active(self, x: Node) -> Node:
        """An entry that has stopped copies one that has not, so it meets no NaN or bad index."""
        own = Iota(self._count, INT64)()
        return Gather(0, 0)(
            x, select(self._is_active, own, _largest(select(self._is_active, own, 0)))
        )

    def _if_active(self, x: Node, old: Node, otherwise: Node | float) -> Node:
        if not self._stops_apart:
            return x
        flags = reshape(self._is_active, (self._count, *[1] * old.rank))
        return select(flags, x, otherwise)


def _largest(x: Node) -> Node:
    return reshape(reduce("maximum", x, range(x.rank)), ())
