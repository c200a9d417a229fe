"""Convolution, pooling, normalisation, attention, losses and metrics."""

import numpy as np

import graphkit as C
from tests.fuzz.rules.elementwise import class_weights
from tests.fuzz.rules.table import rule
from tests.fuzz.workbench import BATCH


def image(g, channels=None, rank=None, levels=range(3)):
    rank = rank or g.choose(1, 2, 2, 2, 3)
    longest = {1: 35, 2: 40 if g.mood == "large" else 9, 3: 4}[rank]
    shape = (channels or g.choose(1, 2, 3, 9, 17), *[g.between(1, longest) for _ in range(rank)])
    x = g.pick(levels=levels)
    is_fit = len(x.shape) == rank + 1 and not channels and min(x.shape) > 0
    return x if is_fit else g.fit(x, shape) + g.leaf(shape)


def windows(g, x):
    """The shape, strides and padding of windows that fit in an image."""
    lengths = x.shape[1:]
    shape = tuple(g.between(1, min(n, 4)) for n in lengths)
    return shape, tuple(g.choose(1, 1, 2, 3) for _ in lengths), [g.chance() for _ in lengths]


@rule("convolution", 5)
def convolution(g, op):
    groups = g.choose(1, 1, 1, 2, 3)
    x = image(g, None if groups == 1 else groups * g.between(1, 3))
    shape, strides, padding = windows(g, x)
    fits = zip(shape, x.shape[1:], strict=True)
    dilation = tuple(g.choose(1, 1, 2) if 2 * k - 1 <= n else 1 for k, n in fits)
    filters = g.shaped((groups * g.choose(1, 2, 5, 17), x.shape[0] // groups, *shape), ())
    return op(filters, x, strides, auto_padding=[False, *padding], dilation=dilation, groups=groups)


@rule("convolution_transpose", 2)
def convolution_transpose(g, op):
    x = image(g)
    shape, strides, padding = windows(g, x)
    filters = g.shaped((x.shape[0], g.choose(1, 2, 5), *shape), ())
    return op(filters, x, strides, auto_padding=[False, *padding])


@rule("pooling", 4)
def pooling(g, op):
    x, kind = image(g), g.choose(C.MAX_POOLING, C.AVG_POOLING)
    shape, strides, padding = windows(g, x)
    overhangs = not any(padding) and all(map(int.__ge__, shape, strides)) and g.chance()
    return op(x, kind, shape, strides, [False, *padding], overhangs, g.chance())


@rule("unpooling")
def unpooling(g, op):
    x = image(g)
    shape, strides, padding = windows(g, x)
    settings = shape, strides, [False, *padding]
    return op(C.tanh(C.pooling(x, C.MAX_POOLING, *settings)), x, C.MAX_UNPOOLING, *settings)


@rule("roipooling", 0.7, is_local=False)
def roipooling(g, op):
    x = image(g, g.between(1, 3), 2, levels=[1])
    regions = g.whole_numbers((g.between(1, 3), 4), [BATCH], 0, 10)
    return op(x, regions, C.MAX_POOLING, (g.between(1, 3), g.between(1, 3)), g.choose(1, 0.5))


@rule("crop_manual", 0.4)
def crop_manual(g, op):
    x = image(g, rank=2)
    top, left = [g.between(0, n - 1) for n in x.shape[1:]]
    return op(x, g.beside(x, (x.shape[0], x.shape[1] - top, 1)), left, top)


@rule("crop_automatic crop_automatic_with_ancestors", 0.3, is_local=False)
def crop_automatic(g, op):
    x = g.leaf((2, g.between(3, 8), g.between(3, 8)), [BATCH])
    operands = C.tanh(x), C.pooling(x, C.AVG_POOLING, (3, 3))
    return op(*operands) if op is C.crop_automatic else op(*operands, x, x)


# ---- Normalisation


@rule("batch_normalization", 2, is_local=False)
def batch_normalization(g, op):
    x, is_spatial = g.untied(g.pick(range(1, 4), levels=[1, 2])), g.chance()
    shape = x.shape[:1] if is_spatial else x.shape
    mean, variance, count = [
        C.constant(k, s, g.dtype) for k, s in ((0.2, shape), (2, shape), (3, ()))
    ]
    scale, bias = g.leaf(shape), g.leaf(shape)
    return op(x, scale, bias, mean, variance, is_spatial, g.choose(5, -1), running_count=count)


@rule("group_normalization")
def group_normalization(g, op):
    x = image(g)
    groups = g.choose(None, *[n for n in range(1, 5) if x.shape[0] % n == 0])
    return op(x, g.shaped(x.shape[:1], ()), g.shaped(x.shape[:1], ()), groups)


@rule("local_response_normalization", 0.7)
def response_normalization(g, op):
    return op(image(g, rank=2), g.between(0, 2), 2, 0.6, 0.75)


@rule("mean_variance_normalization")
def mean_variance_normalization(g, op):
    return op(g.untied(image(g)), 1e-3, g.chance(), g.chance())


@rule("layer_normalization rms_normalization", 0.7)
def normalization_along_an_axis(g, op):
    x, axis = g.untied(image(g)), g.choose(0, -1)
    scale = np.linspace(0.5, 2, x.shape[axis])
    return op(x, *[scale] * (2 if op is C.layer_normalization else 1), axis, 1e-3)


@rule("image_scaler", 0.3)
def image_scaler(g, op):
    x = image(g, rank=2)
    return op(x, 1.5, list(range(x.shape[0])))


@rule("scaled_dot_product_attention", 2)
def attention(g, op):
    heads, queries, keys = g.between(1, 3), g.choose(1, 2, 5), g.choose(1, 3, 9, 17)
    query = g.fit(g.pick(), (queries, heads * g.between(1, 5)))
    key, value = g.beside(query, (keys, query.shape[1])), g.beside(query, (keys, heads * 2))
    mask = C.greater(g.beside(query, (queries, keys)), 0) if g.chance() else None
    return op(query, key, value, mask, heads, g.chance(0.3))


# ---- Losses and metrics


@rule("squared_error huber_loss")
def squared_error(g, op):
    x = g.pick()
    return op(x, g.shaped(x.shape, x.dynamic_axes))


@rule("cosine_distance", 0.7)
def cosine(g, op):
    x = g.untied(g.pick([1]))
    return op(x, g.untied(g.shaped(x.shape, x.dynamic_axes)))


@rule("cosine_distance_with_negative_samples", 0.5, is_local=False)
def cosine_with_negatives(g, op):
    x = g.untied(g.pick([1], levels=[1]))
    return op(x, g.leaf(x.shape, [BATCH]), g.between(1, 2), g.between(1, 3))


@rule("binary_cross_entropy fmeasure", 0.5)
def of_probabilities(g, op):
    x = g.pick(range(1, 4))
    return op(C.sigmoid(x), C.sigmoid(g.shaped(x.shape, x.dynamic_axes)))


@rule("weighted_binary_cross_entropy", 0.5, is_local=False)
def weighted_cross_entropy(g, op):
    x = g.pick([1], levels=[1])
    target, weight = [g.whole_numbers(x.shape, [BATCH], low, low + 2) for low in (0, 1)]
    return op(C.sigmoid(g.within_one(x)), target, weight)


@rule("cross_entropy_with_softmax", 2)
@rule("classification_error")
def of_classes(g, op):
    x = g.pick(range(1, 3))
    if len(x.shape) == 1 and x.shape[0] and (axes := g.axes_within(x)):
        return op(x, g.labels(x.shape[0], axes, is_sparse=g.chance()))
    axis = g.axis(x)
    return op(x, C.softmax(g.beside(x, x.shape), axis), axis)


@rule("lambda_rank ndcg_at_1", 0.4, is_local=False, is_smooth=False)
def ranking(g, op):
    gain, group = [g.whole_numbers((1,), [BATCH], 0, high) for high in (4, 2)]
    return op(g.shaped((1,), [BATCH]), gain, group)


@rule("nce_loss", 0.4, is_local=False, is_smooth=False)
def nce_loss(g, op):
    x, classes = g.pick([1], levels=[1]), g.between(4, 12)
    weights, biases = g.leaf((classes, *x.shape)), g.leaf((classes, 1))
    labels = g.labels(classes, [BATCH], is_sparse=g.chance())
    return op(weights, biases, x, labels, class_weights(g, classes), 3, g.chance(), seed=1)


@rule("hierarchical_softmax_layer", 0.3, is_local=False)
def hierarchical_softmax(g, op):
    x, count = g.pick([1], levels=[1]), g.choose(4, 6, 12)
    with C.default_options(dtype=g.dtype):
        y, *_ = op(x, g.whole_numbers((1,), [BATCH], 0, count), count, 2)
    for parameter in y.parameters:
        if parameter not in g.moving:
            parameter.value = np.asarray(g.numbers(parameter.shape), g.dtype)
    return y
