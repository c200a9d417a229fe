"""Einsum, as a chain of matrix products."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.lower import Tensor, common_size, share_dynamic_axes
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.ir.sizes import estimate

__all__ = ["einsum"]

#: The next pair to multiply is sought among this many operands.
_MAX_CANDIDATES = 16
#: A letter; for an axis within "...", its negative position there; or a dynamic axis's position.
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


def contracted(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Internal: `einsum`. Each dynamic axis is one more label, which the result keeps."""
    inputs, output = _parse(equation.replace(" ", ""), [x.rank for x in operands])
    axes, lengths = share_dynamic_axes(*operands)
    nodes = [ir.assume_shape(x.node, (*lengths[: len(x.axes)], *x.shape)) for x in operands]
    inputs = [[*range(len(x.axes)), *labels] for x, labels in zip(operands, inputs, strict=True)]
    output = [*range(len(axes)), *output]
    sizes = _sizes(nodes, inputs)
    terms = [_plain_term(x, labels, sizes) for x, labels in zip(nodes, inputs, strict=True)]
    while len(terms) > 1:
        pairs = itertools.combinations(range(min(len(terms), _MAX_CANDIDATES)), 2)
        first, second = pair = min(pairs, key=lambda pair: _cost(terms, pair, output, sizes))
        terms[first] = _product(terms[first], terms[second], _needed(terms, pair, output), sizes)
        del terms[second]
    total = terms[0].summed_to(output)
    flat = total.grouped(*[[label] for label in output if label in total.labels])
    return Tensor(ir.reshape(flat, tuple(sizes[label] for label in output)), axes)


@operation("Einsum/einsum", takes=Takes.NUMBERS)
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return contracted(equation, operands)


def einsum(equation: str, *operands: Any, name: str = "") -> Function:
    """A sum of products, as in NumPy. The equation has a letter for each static axis.

    Operands are multiplied in pairs, as matrices, in an order that keeps the work small.

    >>> C.einsum("ij,j->i", [[1, 2], [3, 4]], [1, 10]).eval()
    array([21., 43.], dtype=float32)
    """
    if not (isinstance(equation, str) and operands):
        raise TypeError('einsum takes an equation and then operands, as in ("ij,jk->ik", a, b).')
    return _einsum(*operands, equation=equation, name=name)


def _sizes(nodes: list[Node], inputs: list[list[_Label]]) -> dict[_Label, Size]:
    sizes: dict[_Label, Size] = {label: 1 for labels in inputs for label in labels}
    for x, labels in zip(nodes, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1:
                both = [size] if sizes[label] == 1 else [sizes[label], size]
                if (common := common_size(both)) is None:
                    shown = label if isinstance(label, str) else "..."
                    raise ShapeError(f"needs the lengths {both} of {shown!r} to be equal.")
                sizes[label] = ir.broadcast_size(both, common)
    return sizes


def _needed(terms: list[_Term], pair: tuple[int, int], output: list[_Label]) -> set[_Label]:
    """The labels that outlive the product of a pair."""
    return {*output, *[x for k, term in enumerate(terms) if k not in pair for x in term.labels]}


def _cost(
    terms: list[_Term], pair: tuple[int, int], output: list[_Label], sizes: dict[_Label, Size]
) -> tuple[bool, int, int]:
    """Pairs that sum over nothing come last. Then the smallest result wins, then the least work."""
    a, b = [set(terms[k].labels) for k in pair]
    kept = (a | b) & _needed(terms, pair, output)
    result, work = [estimate(ir.product(sizes[x] for x in labels)) for labels in (kept, a | b)]
    return kept == a | b and kept not in (a, b), result, work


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
        raise ShapeError(
            f"has the equation {equation!r}, which does not fit the ranks {ranks}.\n"
            "Give a letter for each static axis, and after -> only such letters, each once."
        )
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
        x = ir.Gather(len(labels), 0)(
            square, ir.Iota(size, INT64)() * ir.size_value(size + 1, INT64)
        )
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
    if not (depth and ir.is_float(left.dtype)):
        product = ir.reduce_sum(ir.expand_dims(left, 3) * ir.expand_dims(right, 1), [2])
    elif stack:
        product = ir.matmul(left, right)
    else:
        product = ir.matmul(*[ir.reshape(x, x.shape[1:]) for x in (left, right)])
    labels = stack + rows + columns
    return _Term(ir.reshape(product, tuple(sizes[label] for label in labels)), labels)
