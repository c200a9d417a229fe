"""Internal: all derivatives of a value, as a backward pass that is batched over its elements."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.compiler.sample_flow import SHARED, Dependence, Own, SampleFlow
from graphkit.graph.lower import BATCH
from graphkit.ir import INT64, Node, Size
from graphkit.ir.bodies import downstream
from graphkit.ir.sizes import estimate, symbols_of

#: Backward passes run side by side until their largest value has about this many elements.
_ELEMENTS_AT_ONCE = 2**18


def jacobians(y: Node, wrt: Sequence[Node], apart: int) -> dict[Node, Node]:
    """For each of `wrt`, in the shape `y.shape + x.shape[apart:]`.

    Along the first `apart` axes, an entry of `y` depends on no other entry of `x` than its own.
    So one pass serves them all.
    """
    found = None if apart else _for_each_sample(y, wrt)
    return dict(zip(wrt, found or _for_each_element(y, wrt, apart, 1), strict=True))


def _for_each_element(y: Node, wrt: Sequence[Node], apart: int, copies: Size) -> list[Node]:
    swept, number = y.shape[apart:], ir.hole((), INT64)
    count = ir.product(swept)
    seed = ir.equal(ir.reshape(ir.Iota(count, INT64)(), swept), number) if count != 1 else None
    seeds = None if seed is None else [ir.broadcast(ir.cast(seed, y.dtype), y.shape)]
    rows = ir.gradients([y], wrt, seeds)
    largest = max(estimate(x.size * copies) for x in downstream([number], rows))
    width = max(1, _ELEMENTS_AT_ONCE // max(largest, 1))
    if isinstance(count, int) and count <= width:
        stacks = ir.batched(rows, {number: ir.Iota(count, INT64)()}, count)
    else:
        width = width if isinstance(count, int) else min(width, 16)
        loop = ir.Loop(turns := (count + width - 1) // width)
        numbers = loop.slice(ir.reshape(ir.Iota(turns * width, INT64)(), (turns, width)))
        groups = loop.finish(ir.batched(rows, {number: numbers}, width))[0]
        stacks = [
            ir.narrow(ir.reshape(x, (turns * width, *x.shape[2:])), 0, 0, count) for x in groups
        ]
    return [
        ir.reshape(ir.move_axis(stack, 0, apart), (*y.shape, *x.shape[apart:]))
        for stack, x in zip(stacks, wrt, strict=True)
    ]


def _for_each_sample(y: Node, wrt: Sequence[Node]) -> list[Node] | None:
    """If the samples never meet: the derivatives in a batch of one, batched over the real batch.

    Otherwise each sample needs a backward pass through all of them.
    """
    batch = ir.symbol(BATCH)
    if y.shape[:1] != (batch,):
        return None
    varying = downstream(wrt, [y]) - set(wrt)

    def is_given(x: Node) -> bool:
        """Whether it is used as it is, or cut into its samples."""
        sizes = [size for size in x.shape if BATCH in symbols_of(size)]
        return x not in varying and not x.op.has_parts and sizes in ([], [batch])

    given = [x for x in ir.postorder([y], lambda x: () if is_given(x) else x.inputs) if is_given(x)]
    known: dict[Node, Dependence] = {x: Own() if batch in x.shape else SHARED for x in given}
    if SampleFlow(BATCH, known).of(y) != Own():
        return None
    ones, samples = {x: x for x in given}, {}
    for x in [x for x in given if batch in x.shape]:
        axis = x.shape.index(batch)
        ones[x] = ir.hole(ir.with_axis(x.shape, axis, 1), x.dtype)
        samples[ones[x]] = ir.expand_dims(ir.move_axis(x, axis, 0), axis + 1)
    (one,) = ir.with_sizes([y], ones, {BATCH: 1})
    found = ir.batched(_for_each_element(one, wrt, 0, batch), samples, batch)
    return [ir.reshape(x, (batch, *x.shape[2:])) for x in found]
