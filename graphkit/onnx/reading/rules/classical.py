"""The numeric operators of `ai.onnx.ml`, which scikit-learn's pipelines are written in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, rule
from graphkit.onnx.reading.rules.indexing import with_shape
from graphkit.onnx.reading.rules.normalization import p_norm
from graphkit.ops import composites


def _per_feature(call: Call, values: Sequence[float], x: Node) -> tuple[Node, Node]:
    """One number for all features, or one for each, and `x` with that many."""
    if len(values) == 1:
        return ir.literal(values[0], x.dtype), x
    return call.constant(values, x.dtype), with_shape(x, (*x.shape[:-1], len(values)))


@rule("ai.onnx.ml.Scaler")
def _scaler(
    call: Call, x: Node, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)
) -> Node:
    mean, x = _per_feature(call, offset, x if ir.is_float(x.dtype) else ir.cast(x, FLOAT32))
    factor, x = _per_feature(call, scale, x)
    return ir.cast((x - mean) * factor, FLOAT32)


@rule("ai.onnx.ml.Normalizer")
def _normalizer(call: Call, x: Node, *, norm: str = "MAX") -> Node:
    x, last = ir.cast(x, FLOAT32), (x.rank - 1,)
    size = (
        ir.reduce("maximum", x, last)
        if norm == "MAX"
        else p_norm(x, last, {"L1": 1, "L2": 2}[norm])
    )
    return x / ir.select(ir.equal(size, 0), 1, size)


@rule("ai.onnx.ml.Binarizer")
def _binarizer(call: Call, x: Node, *, threshold: float = 0.0) -> Node:
    return ir.cast((x if ir.is_float(x.dtype) else ir.cast(x, ir.FLOAT64)) > threshold, x.dtype)


def _matches(x: Node, value: Node) -> Node:
    """Like equality, but a NaN matches a NaN."""
    return ir.equal(x, value) | (ir.not_equal(x, x) & ir.not_equal(value, value))


@rule("ai.onnx.ml.Imputer")
def _imputer(
    call: Call,
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    fill, x = _per_feature(call, imputed_value_floats or imputed_value_int64s, x)
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    return ir.select(_matches(x, ir.literal(missing, x.dtype)), fill, x)


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def _extractor(call: Call, x: Node, indices: Node) -> Node:
    x = ir.expand_dims(x, 0) if x.rank == 1 else x
    return call.apply("Gather", x, ir.reshape(indices, (indices.size,)), axis=-1)


def _as_rows(x: Node) -> Node:
    rows = (1, x.size) if x.rank < 2 else (x.shape[0], ir.product(x.shape[1:]))
    return ir.reshape(ir.cast(x, FLOAT32), rows)


@rule("ai.onnx.ml.FeatureVectorizer")
def _vectorizer(call: Call, *inputs: Node, inputdimensions: Sequence[int]) -> Node:
    parts = []
    for x, width in zip(map(_as_rows, inputs), inputdimensions, strict=True):
        kept = call.compare.minimum(x.shape[1], width)
        parts.append(ir.pad(ir.narrow(x, 1, 0, kept), 1, 0, width - kept))
    return call.apply("Concat", *parts, axis=1)


@rule("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(call: Call, x: Node, *, cats_int64s: Sequence[int], zeros: int = 1) -> Node:
    is_hot = ir.equal(ir.expand_dims(ir.cast(x, INT64), x.rank), call.constant(cats_int64s, INT64))
    if not zeros:
        found = ir.reduce_sum(ir.cast(is_hot, INT64), [x.rank]) > 0
        found = found if call.scope.is_wanted is None else found | ~call.scope.is_wanted
        call.scope.lowering.require(found, "an ONNX OneHotEncoder got an unknown category.")
    return ir.cast(is_hot, FLOAT32)


_LABEL_FORMS = [
    f"{side}_{form}" for side in ("keys", "values") for form in ("floats", "int64s", "tensor")
]


def _labels(forms: dict[str, Any], side: str) -> np.ndarray:
    ((name, found),) = [(name, x) for name, x in forms.items() if name.startswith(side)]
    return np.asarray(found, FLOAT32 if name.endswith("floats") else None)


@rule("ai.onnx.ml.LabelEncoder", shared=_LABEL_FORMS)
def _label_encoder(
    call: Call,
    x: Node,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: np.ndarray | None = None,
    default_string: str = "",  # only for values that are strings, which are refused
    **forms: Any,
) -> Node:
    keys, values = _labels(forms, "keys"), _labels(forms, "values")
    if keys.shape != values.shape or keys.ndim != 1 or not keys.size:
        raise ShapeError("needs a value for each key.")
    default = default_float if ir.is_float(values.dtype) else default_int64
    table = np.insert(values, 0, default if default_tensor is None else default_tensor.item())
    is_key = _matches(ir.expand_dims(x, x.rank), call.constant(keys, x.dtype))
    last = ir.reduce("maximum", ir.select(is_key, ir.Iota(keys.size, INT64)() + 1, 0), [x.rank])
    return ir.Gather(0, 0)(call.constant(table), ir.reshape(last, x.shape))


def _linear(
    call: Call, x: Node, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Node:
    weights = call.constant(np.reshape(coefficients, (count, -1)).T, FLOAT32)
    y = call.apply("MatMul", _as_rows(x), weights)
    return y + call.constant(np.reshape(intercepts, count), FLOAT32) if intercepts else y


def _transformed(scores: Node, post_transform: str) -> Node:
    if post_transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise Unsupported(f"has the post_transform {post_transform!r}")
    if post_transform != "NONE" and scores.shape[1] == 1:  # runtimes disagree on what it means
        raise Unsupported(f"has the post_transform {post_transform!r} for a single score")
    if post_transform == "SOFTMAX":
        return ir.Softmax((1,))(scores)
    return scores if post_transform == "NONE" else composites.Sigmoid()(scores)


@rule("ai.onnx.ml.LinearRegressor")
def _linear_regressor(
    call: Call,
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Node:
    return _transformed(_linear(call, x, coefficients, intercepts, targets), post_transform)


@rule("ai.onnx.ml.LinearClassifier")
def _linear_classifier(
    call: Call,
    x: Node,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    multi_class: int = 0,  # says how it was fitted; the post_transform has what follows from that
) -> list[Node]:
    count = len(intercepts or classlabels_ints)
    if len(classlabels_ints) != max(count, 2):
        raise ShapeError(f"has {len(classlabels_ints)} labels for {count} scores.")
    raw = _linear(call, x, coefficients, intercepts, count)
    scores = _transformed(raw, post_transform)
    if count == 1:
        best, scores = ir.cast(raw > 0, INT64), ir.concatenate([1 - scores, scores], 1)
    else:
        best = composites.first_extreme("maximum", ir.select(ir.is_nan(raw), -math.inf, raw), 1)
    labels = call.constant(classlabels_ints, INT64)
    return [ir.Gather(0, 0)(labels, ir.reshape(best, raw.shape[:1])), scores]


@rule("ai.onnx.ml.ZipMap")
def _zip_map(
    call: Call,
    x: Node,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Node:
    """graphkit has no maps. The result stays a matrix, with a column for each label in turn."""
    x = ir.expand_dims(x, 0) if x.rank == 1 else x
    return with_shape(x, (x.shape[0], len(classlabels_int64s or classlabels_strings)))
