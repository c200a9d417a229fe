"""The operators that onnxruntime's optimiser makes of several. Each is those several again."""

from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.graph.lower import OPERATIONS
from graphkit.ir import INT32, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, aligned, axis_of, rule
from graphkit.onnx.reading.rules.convolutions import PLACEMENT
from graphkit.onnx.reading.rules.unofficial import simplified_layer_normalization

_gelu = OPERATIONS["Gelu/gelu"].definition
#: The attributes of each activation, in the order of a fused operator's parameters.
_ACTIVATIONS: dict[str, Sequence[str]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def total(first: Node, *others: Node | None) -> Node:
    """The sum of those that are given."""
    first, *terms = aligned(first, *[x for x in others if x is not None])
    return sum(terms, first)


@rule("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _bias_gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    return _gelu(total(x, bias), "tanh" if call.operator == "FastGelu" else "none")


@rule("com.microsoft.QuickGelu")
def _quick_gelu(call: Call, x: Node, *, alpha: float = 1.702) -> Node:
    return x * call.apply("Sigmoid", x * alpha)


def _parameters_of(activation: str) -> Sequence[str]:
    if activation and activation not in _ACTIVATIONS:
        raise Unsupported(f"has the activation {activation!r}")
    return _ACTIVATIONS.get(activation, ())


@rule("com.microsoft.FusedConv", shared=("group", *PLACEMENT))
def _fused_conv(
    call: Call,
    x: Node,
    filters: Node,
    bias: Node | None = None,
    added: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **placement: Any,
) -> Node:
    y = total(call.apply("Conv", x, filters, bias, **placement), added)
    settings: dict[str, Any] = dict(
        zip(_parameters_of(activation), activation_params, strict=False)
    )
    return call.apply(activation, y, **settings) if activation else y


@rule(
    "com.microsoft.FusedGemm",
    shared=(
        "alpha",
        "beta",
        "transA",
        "transB",
        *[f"activation_{x}" for x in ("alpha", "beta", "gamma")],
    ),
)
def _fused_gemm(call: Call, *inputs: Node | None, activation: str = "", **attributes: Any) -> Node:
    own = {name: x for name, x in attributes.items() if not name.startswith("activation_")}
    given = {name: attributes.get(f"activation_{name}") for name in _parameters_of(activation)}
    y, settings = (
        call.apply("Gemm", *inputs, **own),
        {k: x for k, x in given.items() if x is not None},
    )
    return call.apply(activation, y, **settings) if activation else y


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    call: Call,
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, has_rows_first: int, is_transposed: int) -> Node:
        x = ir.move_axis(x, 0, x.rank - 2) if has_rows_first and x.rank > 2 else x
        return ir.transpose_matrix(x) if is_transposed and x.rank > 1 else x

    y = call.apply("MatMul", arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@rule("com.microsoft.BiasSoftmax")
def _bias_softmax(
    call: Call, x: Node, bias: Node, *, axis: int = 1, is_inner_broadcast: int
) -> Node:
    width = ir.product(x.shape[axis_of(axis, x.rank) :])
    own, shared = bias.size // width, x.size // bias.size
    rows = ir.reshape(x, (own, shared, width) if is_inner_broadcast else (shared, own, width))
    bias = ir.reshape(bias, (own, 1, width) if is_inner_broadcast else (own, width))
    return ir.reshape(ir.Softmax((2,))(rows + bias), x.shape)


@rule("com.microsoft.SkipLayerNormalization")
def _skip_layer_normalization(
    call: Call,
    x: Node,
    skip: Node,
    scale: Node,
    offset: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    x = total(x, bias, skip)
    return [*call.results("LayerNormalization", [x, scale, offset], 3, epsilon=epsilon), x]


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_normalization(
    call: Call,
    x: Node,
    skip: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    x = total(x, bias, skip)
    y, factor = simplified_layer_normalization(call, x, scale, epsilon=epsilon)
    return [y, ir.full(factor.shape, 0, x.dtype), factor, x]


@rule("com.microsoft.EmbedLayerNormalization")
def _embed_layer_normalization(
    call: Call,
    ids: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    scale: Node,
    offset: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only says whether the second result is wanted
) -> list[Node]:
    if ids.rank != 2 or (segments is None) != (segment_table is None):
        raise ShapeError("needs a matrix of ids, and both segments and their table or neither.")
    positions = ir.Iota(ids.shape[1], ir.INT64)() if positions is None else positions
    pairs = [(word_table, ids), (position_table, positions), (segment_table, segments)]
    x = total(*[call.apply("Gather", *pair) for pair in pairs if pair[1] is not None])
    flags = ir.full(ids.shape, 0, INT32) if mask is None else ir.cast(ir.equal(mask, 1), INT32)
    lengths = ir.reshape(ir.reduce_sum(flags, [1]), flags.shape[:1])
    return [call.apply("LayerNormalization", x, scale, offset, epsilon=epsilon), lengths, x]
