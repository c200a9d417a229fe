"""Whether the samples of a loop are independent, so that each thread can run it for its own."""

from graphkit import ir
from graphkit.compiler.access import PRODUCTS
from graphkit.ir import Node, Program
from graphkit.ir.sizes import coefficient, symbol, symbols_of

#: These mix the entries of an axis only if they change or remove it, or if it is their `axis`.
_KNOWN = (ir.Elementwise, ir.Cast, ir.View, ir.Concatenate, ir.Reduce, *PRODUCTS)


def sample_symbol(body: Program) -> str | None:
    """The size that counts the samples, if a simplified body can run on any share of them.

    Each of its inputs and results is then sample after sample in memory, or else is the same for
    all samples and only read.
    """
    results = [*body.outputs, *[target for target, _ in body.updates]]
    order = ir.toposort([*body.roots, *results])
    for name in sorted(symbols_of(*results[0].shape) if results else ()):
        axes = {node: _sample_axis(node, name) for node in order}
        if all(axes[x] is not None for x in results) and all(
            _keeps_samples_apart(node, name, axes) for node in order
        ):
            return name
    return None


def _sample_axis(node: Node, name: str) -> int | None:
    """The first axis that is longer than 1, if it alone grows with the samples."""
    axis = next((k for k, size in enumerate(node.shape) if size != 1), None)
    if axis is None:
        return None
    each = coefficient(node.shape[axis], name)
    is_multiple = each != 0 and node.shape[axis] == each * symbol(name)
    return axis if is_multiple and name not in symbols_of(each, *node.shape[axis + 1 :]) else None


def _keeps_samples_apart(node: Node, name: str, axes: dict[Node, int | None]) -> bool:
    op, own = node.op, axes[node]
    # A failed check would leave some shares further on than others.
    if not isinstance(op, (*_KNOWN, ir.Input, ir.Literal, ir.Iota, ir.SizeValue)):
        return False
    if name in symbols_of(*[getattr(op, field, 0) for field in ("start", "before", "size")]):
        return False
    if own is None:
        return name not in symbols_of(*node.shape) and all(axes[x] is None for x in node.inputs)
    if isinstance(op, (ir.Slice, ir.Pad, ir.Windows, ir.Concatenate)):
        return op.axis > own and all(axes[x] == own for x in node.inputs)
    if isinstance(op, ir.AssumeShape):  # it may give another size the samples' name
        return axes[node.inputs[0]] == own
    return not isinstance(op, ir.Iota)
