"""graphkit's operation for each of CNTK's.

A reader takes a node's attributes, and returns a function of its operands and a `name`. It builds
nothing, so a whole file can be checked first. Attributes that early releases lack have defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from graphkit import losses, metrics, ops, random
from graphkit.axis import Axis
from graphkit.cntk_files import windows
from graphkit.cntk_files.decoding import DTYPES
from graphkit.cntk_files.model import Attributes, Builder, Node, Unsupported
from graphkit.graph.function import Function
from graphkit.ops import sequence

Reader: TypeAlias = Callable[[Attributes], Builder]

#: Each layer is built, so a number in a small file could otherwise take any time.
_MAX_RNN_LAYERS = 100


def builder_for(node: Node) -> Builder:
    """The function that builds a node, other than a block. It may raise `Unsupported`."""
    if node.op in _WITHOUT_ATTRIBUTES:
        return _WITHOUT_ATTRIBUTES[node.op]
    if node.op in _READERS:
        return _READERS[node.op](node.attributes)
    if node.op == "UserFunction":
        raise Unsupported(f"the user function {node.attributes.get('op_name', node.name)!r}")
    raise Unsupported(node.op)


def _swapped(op: Builder) -> Builder:
    """CNTK's arrays are column-major, so it stores the operands of a product the other way."""
    return lambda right, left, **options: op(left, right, **options)


def _total(op: Builder) -> Builder:
    """The criteria of converted version 1 models give one sum for the whole batch."""
    return lambda *operands, name: ops.reduce_sum(op(*operands), Axis.all_axes(), name=name)


def _cross_entropy(scores: Any, target: Any) -> Function:
    """Unlike Python's `cross_entropy_with_softmax`, it scales with the sum of the target."""
    return -ops.log_softmax(scores, Axis.all_static_axes()) * target


def _logistic(output: Any, target: Any, weight: Any = 1, *, name: str) -> Function:
    return losses.weighted_binary_cross_entropy(output, target, weight, name)


_WITHOUT_ATTRIBUTES: dict[str, Builder] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Assign": ops.assign,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "Clip": ops.clip,
    "Combine": ops.combine,
    "Cos": ops.cos,
    "CosDistance": losses.cosine_distance,
    "Cosh": ops.cosh,
    "CrossEntropyWithSoftmax": _total(_cross_entropy),
    "ELU": ops.elu,
    "ElementTimes": ops.element_times,
    "Equal": ops.equal,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Gather": _swapped(ops.gather),
    "Greater": ops.greater,
    "GreaterEqual": ops.greater_equal,
    "Hardmax": ops.hardmax,
    "LabelsToGraph": ops.labels_to_graph,
    "LambdaRank": losses.lambda_rank,
    "Less": ops.less,
    "LessEqual": ops.less_equal,
    "Log": ops.log,
    "LogPlus": ops.log_add_exp,
    "LogSoftmax": partial(ops.log_softmax, axis=Axis.all_static_axes()),
    "Logistic": _logistic,
    "Minus": ops.minus,
    "NDCG": metrics.ndcg_at_1,
    "Negate": ops.negate,
    "NoOp": ops.alias,
    "NotEqual": ops.not_equal,
    "Pass": ops.alias,
    "Plus": ops.plus,
    "Pow": ops.pow,
    "ReLU": ops.relu,
    "Reciprocal": ops.reciprocal,
    "ReconcileDynamicAxis": ops.reconcile_dynamic_axes,
    "Select": ops.element_select,
    "SequenceScatter": sequence.scatter,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softmax": ops.softmax,
    "Sqrt": ops.sqrt,
    "SquaredError": _total(losses.squared_error),
    "StableSigmoid": ops.sigmoid,
    "StopGradient": ops.stop_gradient,
    "StraightThrough": ops.straight_through_impl,
    "SumAll": partial(ops.reduce_sum, axis=Axis.all_axes()),
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "ToBatch": ops.to_batch,
    "ToSequenceLike": ops.to_sequence_like,
    "UnpackBatch": ops.unpack_batch,
    "Where": sequence.where,
}


def _renaming(op: Builder, **keys: str) -> Reader:
    """For an op that takes CNTK's attributes as they are. `keys` has CNTK's name for each."""
    return lambda stored: partial(op, **{own: stored[key] for own, key in keys.items()})


def _seeded(op: Builder, **keys: str) -> Reader:
    return lambda stored: partial(_renaming(op, **keys)(stored), seed=stored["rngSeed"] % 2**64)


def _chosen(table: dict[Any, Any], key: Any, what: str) -> Any:
    if key not in table:
        raise Unsupported(f"{what} {key!r}")
    return table[key]


_REDUCTIONS = {
    "Sum": ops.reduce_sum,
    "LogSum": ops.reduce_log_sum_exp,
    "Mean": ops.reduce_mean,
    "Max": ops.reduce_max,
    "Min": ops.reduce_min,
    "Prod": ops.reduce_prod,
    "Argmax": ops.argmax,
    "Argmin": ops.argmin,
}


def _reduction(stored: Attributes) -> Builder:
    op = _chosen(_REDUCTIONS, stored["reductionOpName"], "the reduction")
    axes = stored["axisVec"] if "axisVec" in stored else [stored["axis"]]
    keeps = stored.get("reductionKeepDimensions", True)
    if op not in (ops.argmax, ops.argmin):
        return partial(op, axis=axes, keepdims=keeps)
    if keeps or not (static := [axis for axis in axes if isinstance(axis, int)]):
        return partial(op, axis=axes)
    return lambda x, name: ops.squeeze(op(x, axes), static, name)


def _reshape(stored: Attributes) -> Builder:
    def place_after(axis: Any) -> Any:
        if axis == Axis.new_leading_axis():
            return 0
        return Axis.new_leading_axis() if axis == -1 else axis + 1  # for `reshape`, the very end

    begin = place_after(stored.get("endAxis", Axis.new_leading_axis()))
    end = place_after(stored.get("beginAxis", -1))
    return partial(ops.reshape, shape=stored["newShape"], begin_axis=begin, end_axis=end)


def _transpose(stored: Attributes) -> Builder:
    if "axisVec" in stored:
        return partial(ops.transpose, perm=stored["axisVec"][::-1])
    return partial(ops.swapaxes, axis1=stored["axis1"], axis2=stored["axis2"])


def _slice(stored: Attributes) -> Builder:
    suffix = "Vec" if "axisVec" in stored else ""
    axis, begin, end = [stored[key + suffix] for key in ("axis", "beginIndex", "endIndex")]
    strides = stored.get("sliceStrides" + suffix)
    return partial(ops.slice, axis=axis, begin_index=begin, end_index=end, strides=strides)


def _pad(stored: Attributes) -> Builder:
    pattern = list(zip(stored["paddingHead"], stored["paddingFoot"], strict=True))[::-1]
    mode, value = stored["paddingMode"], stored["paddingConstantValue"]
    return partial(ops.pad, pattern=pattern, mode=mode, constant_value=value)


def _transpose_times(stored: Attributes) -> Builder:
    if stored["outputRank"] != 1:
        raise Unsupported("TransposeTimes with an output rank other than 1")
    return _swapped(ops.times_transpose)


def _batch_normalization(stored: Attributes) -> Builder:
    for key in ("normalizationTimeConstant", "blendTimeConstant"):  # only training looks at them
        if not isinstance(stored.get(key, 0), (int, float)):
            raise ValueError(f"its {key} is not a number")
    normalize = _renaming(
        ops.batch_normalization,
        spatial="spatial",
        normalization_time_constant="normalizationTimeConstant",
        blend_time_constant="blendTimeConstant",
        epsilon="epsilon",
    )(stored)
    return lambda x, scale, bias, mean, variance, count=None, *, name: normalize(
        x, scale, bias, mean, variance, running_count=count, name=name
    )


def _crop(stored: Attributes) -> Builder:
    if "offset" in stored:
        offset_x, offset_y = stored["offset"]
        return partial(ops.crop_manual, offset_x=offset_x, offset_y=offset_y)
    return lambda *operands, name: (
        ops.crop_automatic if len(operands) == 2 else ops.crop_automatic_with_ancestors
    )(*operands, name=name)


def _sequence_slice(bounds: Attributes) -> Builder:
    begin, end = bounds.get("begin", 0), bounds.get("end", 0)
    if (begin, end) in [(0, 1), (-1, 0)]:
        return sequence.last if begin else sequence.first
    return partial(sequence.slice, begin_index=begin, end_index=end)


def _sequence_gather(stored: Attributes) -> Builder:
    if stored["scaling"] == (0, 1):  # one step remains, and CNTK drops its axis
        return lambda x, condition, name: sequence.first(sequence.gather(x, condition), name)
    return partial(sequence.gather, new_sequence_axis_typeinfo=stored["scaling"])


def _rnn_stack(stored: Attributes) -> Builder:
    if stored["numLayers"] > _MAX_RNN_LAYERS:
        raise Unsupported(f"OptimizedRNNStack with more than {_MAX_RNN_LAYERS} layers")
    return _renaming(
        ops.optimized_rnnstack,
        hidden_size="hiddenSize",
        num_layers="numLayers",
        bidirectional="bidirectional",
        recurrent_op="recurrentOp",
    )(stored)


def _classification_error(stored: Attributes) -> Builder:
    (top,) = stored["counts"] or [1]
    if top > 1:
        return partial(metrics.classification_error, topN=top)
    return _total(lambda scores, target: ops.not_equal(ops.argmax(scores), ops.argmax(target)))


def _negative_samples(stored: Attributes) -> Builder:
    shift, count = stored["counts"]
    op = losses.cosine_distance_with_negative_samples
    return partial(op, shift=shift, num_negative_samples=count)


_DISTRIBUTIONS = {
    "uniform": (random.uniform, random.uniform_like),
    "normal": (random.normal, random.normal_like),
    "gumbel": (random.gumbel, random.gumbel_like),
    "bernoulli": (random.bernoulli, random.bernoulli_like),
}


def _random(stored: Attributes) -> Builder:
    draw, draw_like = _chosen(_DISTRIBUTIONS, stored["randomDistributionType"], "the distribution")
    arguments, seed = stored["randomDistributionArgs"], stored["rngSeed"] % 2**64
    if "newShape" not in stored:
        return lambda x, name: draw_like(x, *arguments, seed=seed, name=name)
    return partial(draw, stored["newShape"], _dtype(stored), *arguments, seed=seed)


def _dtype(stored: Attributes) -> Any:
    return _chosen(DTYPES, stored["newDataType"], "the data type number")


_SAMPLING = {"num_samples": "numSamples", "allow_duplicates": "allowDuplicates"}

_READERS: dict[str, Reader] = {
    "BatchNormalization": _batch_normalization,
    "Cast": lambda stored: partial(ops.cast, dtype=_dtype(stored)),
    "ClassificationError": _classification_error,
    "ConstantOp": lambda stored: _chosen(
        {0: ops.zeros_like, 1: ops.ones_like}, stored["fillValue"], "ConstantOp with the value"
    ),
    "Convolution": windows.convolution,
    "CosDistanceWithNegativeSamples": _negative_samples,
    "Crop": _crop,
    "Dropout": _seeded(ops.dropout, dropout_rate="dropoutRate"),
    "EditDistanceError": _renaming(
        metrics.edit_distance_error,
        subPen="SubstitutionPenalty",
        delPen="DeletionPenalty",
        insPen="InsertionPenalty",
        squashInputs="SquashInputs",
        tokensToIgnore="TokensToIgnore",
    ),
    "EyeLikeOp": _renaming(ops.eye_like, sparse_output="OutputSparse"),
    "ForwardBackward": _renaming(
        ops.forward_backward, blankTokenId="BlankTokenId", delayConstraint="DelayConstraint"
    ),
    "FutureValue": _renaming(sequence.future_value, time_step="offset"),
    "OneHot": _renaming(
        ops.one_hot, num_classes="numClass", sparse_output="oneHotOutputSparse", axis="onehotAxis"
    ),
    "OptimizedRNNStack": _rnn_stack,
    "Pad": _pad,
    "PastValue": _renaming(sequence.past_value, time_step="offset"),
    "Pooling": windows.pooling,
    "ROIPooling": _renaming(
        ops.roipooling,
        pooling_type="poolingType",
        roi_output_shape="roiOutputShape",
        spatial_scale="spatialScale",
    ),
    "RandomDistribution": _random,
    "RandomSample": _seeded(ops.random_sample, **_SAMPLING),
    "RandomSampleInclusionFrequency": _seeded(ops.random_sample_inclusion_frequency, **_SAMPLING),
    "ReduceElements": _reduction,
    "Reshape": _reshape,
    "SequenceGather": _sequence_gather,
    "SequenceSlice": _sequence_slice,
    "Slice": _slice,
    "Splice": _renaming(ops.splice, axis="axis"),
    "Squeeze": lambda stored: partial(ops.squeeze, axes=stored.get("axisVec")),
    "Times": lambda stored: partial(
        _swapped(ops.times),
        output_rank=stored["outputRank"],
        infer_input_rank_to_map=stored.get("inferInputRankToMap", -1),
    ),
    "ToSequence": _renaming(ops.to_sequence, sequence_axis_name_prefix="sequenceAxis"),
    "TopK": _renaming(ops.top_k, k="numItems", axis="axis"),
    "TransposeAxes": _transpose,
    "TransposeTimes": _transpose_times,
    "UnpackSequence": _renaming(
        sequence.unpack,
        padding_value="sequenceUnpackPaddingValue",
        no_mask_output="sequenceUnpackSuppressMaskOutput",
    ),
    "Unpooling": windows.unpooling,
}
