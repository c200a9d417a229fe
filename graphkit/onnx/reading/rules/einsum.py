"""Einsum, as a chain of matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, rule, same_size
from graphkit.onnx.reading.rules.arithmetic import matrix_product
from graphkit.onnx.reading.rules.indexing import length_of

#: A letter, or for an axis within "...", its negative position there.
_Label = str | int
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    """A value with a label for each axis."""

    node: Node
    labels: list[_Label]

    def grouped(self, *groups: Sequence[_Label]) -> Node:
        """The value with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = tuple(ir.product(self.node.shape[axis] for axis in group) for group in axes)
        return ir.reshape(ir.transpose(self.node, [k for group in axes for k in group]), shape)

    def summed_to(self, needed: Collection[_Label]) -> _Term:
        """The sum over all other labels."""
        kept = [axis for axis, label in enumerate(self.labels) if label in needed]
        total = ir.reduce_sum(self.node, set(range(self.node.rank)) - set(kept))
        shape = tuple(total.shape[axis] for axis in kept)
        return _Term(ir.reshape(total, shape), [self.labels[axis] for axis in kept])


@rule("Einsum")
def _einsum(call: Call, *operands: Node, equation: str) -> Node:
    if len({x.dtype for x in operands}) > 1:
        raise ShapeError("needs operands of one dtype.")
    inputs, output = _parse(equation.replace(" ", ""), [x.rank for x in operands])
    sizes: dict[_Label, Size] = {label: 1 for labels in inputs for label in labels}
    for x, labels in zip(operands, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1:
                both = [size] if sizes[label] == 1 else [sizes[label], size]
                sizes[label] = ir.broadcast_size(both, same_size(*both))
    terms = [_plain_term(x, labels, sizes) for x, labels in zip(operands, inputs, strict=True)]
    total = terms.pop(0)
    while terms:
        factor = terms.pop(0)
        total = _product(
            total, factor, {*output, *[x for term in terms for x in term.labels]}, sizes
        )
    total = total.summed_to(output)
    flat = total.grouped(*[[label] for label in output if label in total.labels])
    return ir.reshape(flat, tuple(sizes[label] for label in output))


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[_Label]], list[_Label]]:
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, x) for x in (*terms, right)):
        raise ShapeError(f"cannot read {equation!r} as an equation for {len(ranks)} operands.")
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = [_labels(term, count) for term, count in zip(terms, hidden, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    output, known = _labels(right, max(hidden)), {label for labels in inputs for label in labels}
    if [*map(len, inputs)] != ranks or len(known.intersection(output)) < len(output):
        raise ShapeError(f"has the equation {equation!r}, which does not fit the ranks {ranks}.")
    return inputs, output


def _labels(term: str, hidden: int) -> list[_Label]:
    before, dots, after = term.partition("...")
    return [*before, *range(-hidden if dots else 0, 0), *after]


def _plain_term(x: Node, labels: list[_Label], sizes: dict[_Label, Size]) -> _Term:
    """Without axes of length 1, which broadcast, and with the diagonal for a repeated label."""
    shape = [1 if n == 1 else sizes[label] for label, n in zip(labels, x.shape, strict=True)]
    labels = [label for label, n in zip(labels, shape, strict=True) if n != 1]
    x = ir.reshape(ir.stretch(x, tuple(shape)), tuple(sizes[label] for label in labels))
    while repeated := [label for label in labels if labels.count(label) > 1]:
        label, size = repeated[0], sizes[repeated[0]]
        for _ in range(2):
            x = ir.move_axis(x, labels.index(label), x.rank - 1)
            labels.remove(label)
        square = ir.reshape(x, (*x.shape[:-2], size * size))
        x = ir.Gather(len(labels), 0)(square, ir.Iota(size, INT64)() * length_of(size + 1))
        labels.append(label)
    return _Term(x, labels)


def _product(a: _Term, b: _Term, needed: set[_Label], sizes: dict[_Label, Size]) -> _Term:
    """The product, summed over the labels that are not needed afterwards."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    stack = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.grouped(stack, rows, depth), b.grouped(stack, depth, columns)
    product, labels = matrix_product(left, right) if depth else left * right, stack + rows + columns
    return _Term(ir.reshape(product, tuple(sizes[label] for label in labels)), labels)
