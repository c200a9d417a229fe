"""Naming the tensor that there is no memory for. A backend knows only its shape."""

from collections.abc import Mapping

from graphkit import ir
from graphkit.backends.allocation import TooLarge
from graphkit.graph.nodes import Variable, subject_of
from graphkit.ir.sizes import estimate, evaluate


def explained(
    error: MemoryError, shapes: Mapping[Variable, ir.Shape], sizes: Mapping[str, int]
) -> MemoryError:
    """The error in the user's terms, given each variable's shape in the order of lowering."""
    failed = getattr(error, "shape", None), getattr(error, "dtype", None)  # NumPy's has these too
    if failed[0] is None or failed[1] is None or not shapes:
        return error
    known = {x: tuple(estimate(evaluate(n, sizes)) for n in shape) for x, shape in shapes.items()}
    counts = {variable: estimate(ir.product(shape)) for variable, shape in known.items()}
    # Ops that hand the size on are not to blame, so the first that has it is.
    if alike := [x for x, count in counts.items() if count == ir.product(failed[0])]:
        return MemoryError(TooLarge(known[alike[0]], failed[1]).about(subject_of(alike[0])))
    largest = max(counts, key=counts.__getitem__)
    return MemoryError(
        TooLarge(failed[0], failed[1]).about("a value inside an op, or the steps that a loop keeps")
        + f" The largest in the graph is {subject_of(largest)}, of shape {known[largest]}."
    )
