"""Which sequences of a ragged minibatch run together."""

from collections.abc import Sequence

import numpy as np

from graphkit import ir
from graphkit.graph.lower import BATCH
from graphkit.graph.run.feeding import Minibatch
from graphkit.ir import Node, Program, Size
from graphkit.ir.program import body_of, parts_by_owner
from graphkit.ir.rewrite import EXPAND_COMPOSITES
from graphkit.ir.sizes import coefficient, evaluate, symbols_of

#: Groups are considered once padding multiplies the steps by this much, and adds this many.
_LEAST_GROWTH, _LEAST_PADDING = 2.5, 256
#: Work is counted in the multiplications of a matrix product. These things cost as much as so many.
_ELEMENT, _TURN, _CALL = 8, 3_000, 12_000_000
#: The estimate is rough, and groups use threads less well, so they must promise much less work.
_MOST_SHARE = 0.6
#: Sequences whose lengths are within this factor are not worth telling apart.
_SIMILAR = 1.4


def is_very_ragged(minibatch: Minibatch) -> bool:
    """Whether padding would be most of the steps on some axis."""
    for lengths, longest in minibatch.lengths.values():
        padded = len(lengths) * longest
        if padded > _LEAST_PADDING:
            real = int(lengths.sum())
            if padded >= max(_LEAST_GROWTH * real, real + _LEAST_PADDING):
                return True
    return False


class Grouping:
    """Chooses groups by an estimate of the work that a group's program does."""

    def __init__(self, program: Program) -> None:
        work = _work(program.roots) + _ELEMENT * sum(x.size for x in program.outputs)
        self._per_sample = coefficient(work, BATCH)
        self._per_group = work - self._per_sample * ir.symbol(BATCH) + _CALL
        self._symbols = symbols_of(work)

    def groups(self, lengths: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The samples of each, for the lengths on each axis. None if they would save too little."""
        longest = np.max(lengths, axis=0)
        order = np.argsort(longest, kind="stable")
        classes = np.log(longest[order]) // np.log(_SIMILAR)
        ends = np.append(np.flatnonzero(np.diff(classes)) + 1, len(order))
        sizes = dict.fromkeys(self._symbols, np.ones(len(ends)))
        sizes |= {x: longest[order][ends - 1] * 1.0 for x in sizes if x.startswith("measured")}
        for axis, own in enumerate(lengths):
            sizes[f"steps{axis}"] = np.maximum.accumulate(own[order])[ends - 1] * 1.0
        per_group, per_sample = [
            np.broadcast_to(evaluate(x, sizes), ends.shape).tolist()
            for x in (self._per_group, self._per_sample)
        ]
        # For the samples up to each end: the least work, and where its groups are cut.
        best: list[tuple[float, list[int]]] = [(0, [0])]
        for end, fixed, each in zip(ends.tolist(), per_group, per_sample, strict=True):
            best.append(
                min((w + fixed + each * (end - cuts[-1]), [*cuts, end]) for w, cuts in best)
            )
        work, cuts = best[-1]
        if work + _CALL > _MOST_SHARE * (per_group[-1] + per_sample[-1] * len(order)):
            return None
        return np.split(order, cuts[1:-1])


def _work(roots: Sequence[Node]) -> Size:
    order = ir.toposort(EXPAND_COMPOSITES.apply(roots))
    parts = parts_by_owner(order)
    total: Size = 0
    for node in order:
        if isinstance(node.op, ir.Scan):
            total += node.op.length * (_TURN + _work(body_of(node, parts[node]).roots))
        elif isinstance(node.op, (ir.MatMul, ir.TensorProduct)):
            total += node.size * node.inputs[1].shape[-2] + 4 * sum(x.size for x in node.inputs)
        elif isinstance(node.op, ir.Input):  # of a parameter, only what is used costs anything
            total += _ELEMENT * node.size if BATCH in symbols_of(*node.shape) else 0
        elif not isinstance(node.op, ir.View):
            total += _ELEMENT * node.size
    return total
