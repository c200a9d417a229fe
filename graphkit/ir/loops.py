"""Loops: a body that runs once for each step, and hands its state to the next.

A `Scan` has no fixed list of results. `Stacked` can ask for any node of its body, so the backward
loop reads what it needs from the forward one, and whatever nobody asks for is never kept.
"""

from collections.abc import Container, Sequence

from graphkit.ir.autodiff import gradients
from graphkit.ir.bodies import close, downstream, hole
from graphkit.ir.convolution import Convolution
from graphkit.ir.floats import is_float
from graphkit.ir.node import BOOL, Node, Op, ShapeError, TensorType, postorder, toposort
from graphkit.ir.primitives.elementwise import Elementwise
from graphkit.ir.primitives.external import Collective, Part
from graphkit.ir.primitives.indexing import Gather
from graphkit.ir.primitives.reductions import MatMul, Reduce, matmul, transpose_matrix
from graphkit.ir.primitives.sources import Input
from graphkit.ir.primitives.views import Broadcast, Reshape, Transpose, View, full, reshape
from graphkit.ir.sizes import Size, estimate


class Scan(Op):
    """`length` turns of a body, from the last step to the first if it `is_reversed`.

    The operands are the first value of each state, then `sliced` arrays with an entry for each
    step along their first axis, then values that stay the same. In the body, `Input` k stands for
    operand k, and `updates` are the next states. The node's own value is only a token.

    If it `can_stop`, its first state is an int64 that the steps stay below. A forward loop may
    lower it to the number of steps made so far. In steps that do not run, what is stacked is 0.
    """

    length: Size
    is_reversed: bool
    updates: tuple[Node, ...]
    sliced: int
    can_stop: bool
    has_parts = True

    def __repr__(self) -> str:
        return f"Scan({self.length})"

    def infer(self, *operands: Node) -> TensorType:
        return TensorType((), BOOL)

    def body_inputs(self, operands: Sequence[Node]) -> list[Node]:
        """What stands for each operand in the body."""
        sliced = range(len(self.updates), len(self.updates) + self.sliced)
        return [Input(k, x.shape[k in sliced :], x.dtype)() for k, x in enumerate(operands)]

    def vjp(self, grads: dict[Op, Node], out: Node, *operands: Node) -> Sequence[Node | None]:
        return _Backward(out, grads).gradients()


class Stacked(Part):
    """The value that a node of a loop's body has in each step."""

    value: Node

    def infer(self, scan: Node) -> TensorType:
        return TensorType((scan.op.length, *self.value.shape), self.value.dtype)


class Final(Part):
    """A state after the last turn."""

    state: int

    def infer(self, scan: Node) -> TensorType:
        return scan.inputs[self.state].type


class Loop:
    """Builds a `Scan`. The body may use any node from outside, and that is computed only once.

    loop = Loop(length)
    total = loop.state(zero)
    loop.update(total, total + loop.slice(values))
    (totals_so_far,), finals = loop.finish([total])
    """

    def __init__(self, length: Size, is_reversed: bool = False, stop: Node | None = None) -> None:
        self.length, self.is_reversed, self._can_stop = length, is_reversed, stop is not None
        self._first: dict[Node, Node] = {}
        self._next: dict[Node, Node] = {}
        self._slices: dict[Node, Node] = {}
        self._kept: dict[Node, Node] = {}
        if stop is not None:
            #: The state that the steps stay below. Unless it is updated, it stays as it is.
            self.stop = self.state(stop)
            self.update(self.stop, self.stop)

    def state(self, first: Node) -> Node:
        """A new state, as the body sees it."""
        self._first[state := hole(*first.type)] = first
        return state

    def kept_inside(self, value: Node) -> Node:
        """A value from outside, such that what is computed from it runs only if a turn does."""
        if value not in self._kept:
            self._kept[value] = hole(*value.type)
        return self._kept[value]

    def slice(self, steps: Node) -> Node:
        """The entry of `steps` for the current step."""
        if isinstance(steps.op, Broadcast):
            (x,) = steps.inputs
            if x.rank < steps.rank or x.shape[0] == 1:
                return Broadcast(steps.shape[1:])(reshape(x, x.shape[x.rank == steps.rank :]))
        if steps not in self._slices:
            self._slices[steps] = hole(steps.shape[1:], steps.dtype)
        return self._slices[steps]

    def update(self, state: Node, value: Node) -> None:
        """Say what a state is in the next turn."""
        assert value.type == state.type, f"{state} cannot become {value}"
        self._next[state] = value

    def finish(self, values: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
        """Each of `values` for all steps, and each state after the last turn."""
        roots = [*[self._next[state] for state in self._first], *values]
        used = set(toposort(roots))
        slices, kept = [
            {x: outer for outer, x in side.items() if x in used}
            for side in (self._slices, self._kept)
        ]
        operands = self._first | slices | kept
        closed, outside = close(list(operands), roots)
        if any(isinstance(node.op, Collective) for node in toposort(closed)):
            raise ShapeError("cannot call other ranks from inside a loop.")
        updates, inner = tuple(closed[: len(self._first)]), closed[len(self._first) :]
        op = Scan(self.length, self.is_reversed, updates, len(slices), self._can_stop)
        scan = op(*operands.values(), *outside)
        finals = {state: Final(number)(scan) for number, state in enumerate(self._first)}

        def stacked(outer: Node, closed: Node) -> Node:
            source = outer.inputs[0] if isinstance(outer.op, Reshape) else outer
            if source in slices and not self._can_stop:  # it has been stacked already
                return reshape(slices[source], (self.length, *outer.shape))
            return Stacked(closed)(scan)

        return [stacked(*pair) for pair in zip(values, inner, strict=True)], finals


class _Backward:
    """The loop that runs the other way, with the gradients of the states as its own states."""

    def __init__(self, scan: Node, grads: dict[Op, Node]) -> None:
        self._scan, self._grads = scan, grads
        stop = Final(0)(scan) if scan.op.can_stop else None
        self._loop = Loop(scan.op.length, not scan.op.is_reversed, stop)
        self._inputs = scan.op.body_inputs(scan.inputs)
        self._states = len(scan.op.updates)
        self._constants = self._states + scan.op.sliced

    def gradients(self) -> list[Node | None]:
        scan, loop, inputs = self._scan, self._loop, self._inputs
        smooth = [k for k, node in enumerate(inputs) if is_float(node.dtype)]
        seeds: list[tuple[Node, Node]] = []
        states: dict[int, Node] = {}
        for k in smooth:
            if k < self._states:
                zero = full(inputs[k].shape, 0, inputs[k].dtype)
                states[k] = loop.state(self._grads.get(Final(k), zero))
                seeds.append((scan.op.updates[k], states[k]))
        for part, grad in self._grads.items():
            if isinstance(part, Stacked):
                seeds.append((part.value, loop.slice(grad)))

        # The body's inputs share their slots with those outside, so the seeds go in as new holes.
        holes = {hole(*seed.type): seed for _, seed in seeds}
        outputs = [output for output, _ in seeds]
        found = gradients(outputs, [inputs[k] for k in smooth], list(holes))
        per_step = dict(zip(smooth, self._moved_outside(found, outputs, holes), strict=True))
        for k, state in states.items():
            loop.update(state, per_step[k])

        # What a constant's gradient has of matrix products is one large product after the loop.
        products: dict[int, list[Node]] = {}
        for k in [k for k in smooth if k >= self._constants]:
            terms = _terms(per_step[k])
            products[k] = [x for x in terms if _is_small_product(x)]
            if others := [term for term in terms if term not in products[k]]:
                states[k] = loop.state(full(inputs[k].shape, 0, inputs[k].dtype))
                loop.update(states[k], sum(others, states[k]))
        factors = [x for terms in products.values() for term in terms for x in _factors(term)]
        kept = [*[per_step[k] for k in smooth if self._states <= k < self._constants], *factors]
        stacks, finals = loop.finish(kept)
        stacked = dict(zip(kept, stacks, strict=True))

        result: list[Node | None] = [None] * len(inputs)
        for k in smooth:
            parts = [finals[states[k]]] if k in states else []
            for term in products.get(k, ()):
                left, right = [_rows(stacked[factor]) for factor in _factors(term)]
                parts.append(matmul(transpose_matrix(left), right))
            result[k] = sum(parts[1:], parts[0]) if parts else stacked[per_step[k]]
        return result

    def _moved_outside(
        self, nodes: list[Node], outputs: list[Node], holes: dict[Node, Node]
    ) -> list[Node]:
        """`nodes` with the forward body's values read from the forward loop."""
        scan, loop = self._scan, self._loop
        varying = downstream(self._inputs[: self._constants], outputs)
        saved = {node for node in varying if not _is_recomputed(node, varying)}
        moved = dict(holes)
        for node in postorder(nodes, lambda node: () if node in saved else node.inputs):
            if isinstance(node.op, Input) and node.op.slot >= self._states:
                operand = scan.inputs[node.op.slot]
                if node.op.slot < self._constants:
                    moved[node] = loop.slice(operand)
                else:
                    moved[node] = loop.kept_inside(operand) if scan.op.can_stop else operand
            elif node in saved:
                moved[node] = loop.slice(Stacked(node)(scan))
            elif node not in moved:
                moved[node] = node.op(*[moved[operand] for operand in node.inputs])
        return [moved[node] for node in nodes]


def _is_recomputed(node: Node, varying: Container[Node]) -> bool:
    """Whether the backward loop computes a forward value again, which saves storing every step."""
    if isinstance(node.op, Gather):  # or the whole of a table that is a state would be kept
        return estimate(node.size) >= estimate(node.inputs[0].size) or node.inputs[0] not in varying
    return not isinstance(node.op, (Input, MatMul, Reduce, Convolution, Part))


def _is_small_product(term: Node) -> bool:
    """Not one over all the steps of an inner loop: keeping those would undo a checkpoint."""
    if not (isinstance(term.op, MatMul) and term.rank == 2):
        return False
    under_views = postorder(
        term.inputs, lambda node: node.inputs if isinstance(node.op, View) else ()
    )
    return not any(isinstance(node.op, Stacked) for node in under_views)


def _terms(node: Node) -> list[Node]:
    """What `node` is the sum of."""
    terms, pending = [], [node]
    while pending:
        node = pending.pop()
        if node.op == Elementwise("add") and all(x.shape == node.shape for x in node.inputs):
            pending += node.inputs
        else:
            terms.append(node)
    return terms


def _factors(term: Node) -> tuple[Node, Node]:
    """a and b, where `term` is the product of a, transposed, and b."""
    left, right = term.inputs
    return left.inputs[0] if isinstance(left.op, Transpose) else transpose_matrix(left), right


def _rows(stacked: Node) -> Node:
    return reshape(stacked, (stacked.shape[0] * stacked.shape[1], stacked.shape[2]))
