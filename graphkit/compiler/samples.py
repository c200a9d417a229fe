"""Whether the samples of a loop are independent, so that each thread can run it for its own."""

from graphkit import ir
from graphkit.compiler.sample_flow import SHARED, Own, SampleFlow
from graphkit.ir import Node, Program
from graphkit.ir.sizes import symbols_of


def sample_symbol(body: Program) -> str | None:
    """The size that counts the samples, if a body can run on any share of them.

    That is the batch, or the entries of a `vmap`. Each of the body's inputs and results is then
    sample after sample in memory, or else is the same for all samples.
    """
    results = [*body.outputs, *[target for target, _ in body.updates]]
    names = symbols_of(*[_first_length(x) for x in results])
    if names and any(isinstance(x.op, ir.HostCall) for x in body.nodes()):
        return None
    return next((name for name in sorted(names) if _keeps_samples_apart(body, name)), None)


def _first_length(node: Node) -> ir.Size:
    return next((size for size in node.shape if size != 1), 1)


def _keeps_samples_apart(body: Program, name: str) -> bool:
    flow = SampleFlow(name)
    targets = [target for target, _ in body.updates]
    inputs = [x for x in ir.toposort(body.roots) if isinstance(x.op, ir.Input)]
    return all(flow.of(x) == flow.of(value) for x, value in body.updates) and all(
        flow.of(x) == (Own() if name in symbols_of(_first_length(x)) else SHARED)
        for x in (*inputs, *targets, *body.outputs)
    )
