"""From a convolution or attention to a call of cuDNN, or else to the steps of its plain formula."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.libraries import dnn_attention
from graphkit.backends.cuda.libraries.dnn import DIRECTIONS, Convolve, Problem
from graphkit.backends.cuda.planning.products import TERMS_PER_ELEMENT
from graphkit.backends.schedules import schedule_for
from graphkit.compiler.attention import Attend
from graphkit.compiler.channels_last import ChannelsLast
from graphkit.compiler.memory import Temporary
from graphkit.compiler.narrow_attention import NarrowAttend
from graphkit.compiler.steps import Step
from graphkit.compiler.target import Target
from graphkit.ir import Node, Window
from graphkit.ir.sizes import evaluate

IN_LIBRARIES = ChannelsLast, NarrowAttend
#: For each op, cuDNN's name, and where the images, the filters and the maps are among its buffers.
_ROLES = {
    ir.Convolution: ("Forward", (0, 1, 2)),
    ir.TransposedConvolution: ("BackwardData", (2, 1, 0)),
    ir.FilterGradient: ("BackwardFilter", (0, 2, 1)),
}
#: The heads are a side of cuDNN's grid. It builds a graph for more, which fails only when it runs.
_MAX_HEADS = 2**16 - 1


def library_call(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> Convolve | dnn_attention.Attend | None:
    """That for one of `IN_LIBRARIES`, if cuDNN is there and takes it."""
    call = _convolution if isinstance(node.op, ChannelsLast) else _attention
    return call(node, buffers, sizes, chip)


def _attention(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> dnn_attention.Attend | None:
    (*stack, queries, width), keys = node.inputs[0].shape, node.inputs[1].shape[-2]
    counts = [evaluate(size, sizes) for size in (ir.product(stack), queries, keys, width)]
    problem = dnn_attention.Problem._make([*counts, node.op.is_causal, node.op.is_back])
    if "cuDNN's attention" not in chip.libraries or problem.layers > _MAX_HEADS:
        return None
    if (graph := chip.method_for(problem)) is None:
        return None
    everything = [*buffers, Temporary(graph.get_workspace_size())]
    work = math.prod(counts) // TERMS_PER_ELEMENT
    return dnn_attention.Attend(graph, everything, everything[len(node.inputs) :], work)


def _convolution(
    node: Node, buffers: Sequence[Node], sizes: Mapping[str, int], chip: Chip
) -> Convolve | None:
    op, nodes = node.op.convolution, (*node.inputs, node)
    (direction, places), forward = _ROLES[type(op)], getattr(op, "forward", op)
    if "cuDNN" not in chip.libraries or node.dtype != ir.FLOAT32 or len(forward.windows) > 3:
        return None
    shapes = [[evaluate(size, sizes) for size in nodes[k].shape] for k in places]
    windows = [x._make(evaluate(size, sizes) for size in x) for x in forward.windows]
    if len(windows) == 1:
        shapes, windows = [[x[0], 1, *x[1:]] for x in shapes], [Window(1, 1, 1), *windows]
    if max(map(math.prod, shapes)) >= 2**31 or not all(map(_is_even, windows, shapes[0][1:])):
        return None
    _, strides, _, gaps, padding, _ = zip(*windows, strict=True)
    form = tuple(map(tuple, shapes)), padding, strides, gaps, forward.groups
    if (method := chip.method_for(Problem(direction, *form, node.op.is_rounded))) is None:
        return None
    first, second, result = [buffers[places[k]] for k in DIRECTIONS[direction][0]]
    work = math.prod(shapes[2]) * math.prod(shapes[1][1:]) // TERMS_PER_ELEMENT
    return Convolve(method, [first, second, Temporary(method.workspace_bytes), result], work)


def _is_even(window: Any, length: int) -> bool:
    """Whether it has the places that as much padding after as before would give."""
    places, stride, taps, gap, before, _ = window
    room = length + 2 * before - (taps - 1) * gap - 1
    return before >= 0 and room >= 0 and places == room // stride + 1


def plain_steps(node: Node, buffers: Sequence[Node]) -> list[Step]:
    """The steps of graphkit's own kernels, with new buffers for what lies between them."""
    schedule = schedule_for(
        _formula(node.op, *[x.type for x in node.inputs]), Target(whole=(Attend,))
    )
    names = dict(zip([*schedule.inputs, *[x for x, _ in schedule.outputs]], buffers, strict=True))

    def renamed(inner: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(names.setdefault(x, Node(x.op, (), *x.type)) for x in inner)

    return [Step(work, renamed(reads), renamed(writes)) for work, reads, writes in schedule.steps]


@functools.lru_cache(maxsize=256)
def _formula(op: ChannelsLast | NarrowAttend, *types: ir.TensorType) -> ir.Program:
    inputs = tuple(ir.Input(slot, *kind)() for slot, kind in enumerate(types))
    return ir.Program(inputs, (*op.plain(*inputs),))
