"""Internal: normalisation layers and dropout as ONNX's operators for them."""

from graphkit import ir
from graphkit.ir import FLOAT32, Node, Op, TensorType
from graphkit.ir.rewrite import Rules
from graphkit.onnx.training import IdleDropout, RunningNormalization
from graphkit.onnx.writing.builder import Builder
from graphkit.onnx.writing.operators import keep, write
from graphkit.onnx.writing.patterns import matches
from graphkit.ops import composites

#: Applied first, while the formulas are as the ops wrote them.
RECOGNISE = Rules()

_STANDARDISED = (
    composites.GuardedDivide,
    "centred",
    ("add", ("divide", "length", "root"), "epsilon"),
)


class _LayerNormalization(Op):
    """`(x - mean) / (deviation + epsilon)`, over the axes from `first` on."""

    first: int
    epsilon: float

    def infer(self, x: Node) -> TensorType:
        return x.type


@RECOGNISE.on(composites.GuardedDivide)
def _find_layer_normalization(node: Node) -> Node | None:
    for found in matches(_STANDARDISED, node):
        centred, length, epsilon = found["centred"], found["length"], found["epsilon"]
        if not (isinstance(length.op, composites.Norm) and isinstance(epsilon.op, ir.Literal)):
            continue
        axes, x = length.op.axes, (centred.inputs or [centred])[0]
        count = ir.product(centred.shape[axis] for axis in axes)
        if (
            axes == tuple(range(node.rank - len(axes), node.rank))
            and (x.type, x.dtype) == (node.type, FLOAT32)
            and isinstance(count, int)
            and count > 1
            and centred is x - ir.reduce_mean(x, axes) is length.inputs[0]
            and found["root"] is ir.sqrt(ir.literal(count, x.dtype))
        ):
            return _LayerNormalization(axes[0], epsilon.op.value)(x)
    return None


@write.register
def _layer_normalization(op: _LayerNormalization, graph: Builder, node: Node) -> str:
    # ONNX adds epsilon to the variance, and CNTK to the deviation d. So ONNX gets next to none,
    # and its result is scaled by d / (d + epsilon).
    ones = graph.op("Expand", graph.constant(1, FLOAT32), graph.sizes(node.shape[op.first :]))
    standard, _, inverse = graph.op_with_outputs(
        "LayerNormalization", 3, *node.inputs, ones, axis=op.first, epsilon=1e-30
    )
    excess = graph.op("Mul", inverse, graph.constant(op.epsilon, FLOAT32))
    return graph.op("Div", standard, graph.op("Add", excess, graph.constant(1, FLOAT32)))


keep(RunningNormalization, IdleDropout)(lambda node: True)


@write.register
def _batch_normalization(op: RunningNormalization, graph: Builder, node: Node) -> str:
    settings = {"epsilon": op.epsilon, "momentum": op.momentum, "doc_string": op.note}
    return graph.op("BatchNormalization", *node.inputs, **settings)


@write.register
def _dropout(op: IdleDropout, graph: Builder, node: Node) -> str:
    return graph.op("Dropout", *node.inputs)
