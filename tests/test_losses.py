import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import graphkit as C


def inputs_for(arrays, **options):
    return [C.input_variable(np.shape(a)[1:], np.float64, **options) for a in arrays]


def assert_gradients_match_differences(loss, feed, wrt):
    gradients = loss.grad(feed, wrt) if len(wrt) > 1 else {wrt[0]: loss.grad(feed, wrt)}
    for variable in wrt:
        array = feed[variable]
        slopes = np.empty_like(array)
        for index in np.ndindex(array.shape):
            step = np.zeros_like(array)
            step[index] = 1e-6
            up, down = [loss.eval({**feed, variable: array + s}).sum() for s in (step, -step)]
            slopes[index] = (up - down) / 2e-6
        assert_allclose(gradients[variable], slopes, rtol=1e-5, atol=1e-7)


def cross_entropy(z, y, axis, keepdims=True):
    return logsumexp(z, axis, keepdims=keepdims) - (z * y).sum(axis, keepdims=keepdims)


def cosine(x, y):
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    return (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)


def f_loss(output, target, beta, axis, keepdims=False):
    hits = (output * target).sum(axis, keepdims=keepdims)
    precision, recall = [hits / x.sum(axis, keepdims=keepdims) for x in (output, target)]
    return 1 - (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


# Each row: the operands' shapes with the batch axis, the loss, and its formula.
CASES = {
    "squared error broadcasts": (
        [(2, 2, 3), (2, 3)],
        C.squared_error,
        lambda x, y: ((x - y[:, None]) ** 2).sum((1, 2)),
    ),
    "cross entropy of rows": (
        [(2, 2, 3), (2, 2, 3)],
        C.cross_entropy_with_softmax,
        lambda z, y: cross_entropy(z, y, 2),
    ),
    "cross entropy with a target that is a row": (
        [(2, 3), (2, 1, 3)],
        C.cross_entropy_with_softmax,
        lambda z, y: cross_entropy(z, y[:, 0], 1),
    ),
    "cross entropy of columns": (
        [(2, 2, 3), (2, 2, 3)],
        lambda z, y: C.cross_entropy_with_softmax(z, y, axis=0),
        lambda z, y: cross_entropy(z, y, 1),
    ),
    "cross entropy of the sample": (
        [(2, 2, 3), (2, 2, 3)],
        lambda z, y: C.cross_entropy_with_softmax(z, y, axis=None),
        lambda z, y: cross_entropy(z, y, (1, 2), keepdims=False),
    ),
    "cross entropy over the batch": (
        [(2, 3), (2, 3)],
        lambda z, y: C.cross_entropy_with_softmax(z, y, axis=C.Axis.default_batch_axis()),
        lambda z, y: cross_entropy(z, y, 0, keepdims=False),
    ),
    "binary cross entropy": (
        [(2, 3), (2, 1)],
        C.binary_cross_entropy,
        lambda p, t: -t * np.log(p + 1e-6) - (1 - t) * np.log(1 - p + 1e-6),
    ),
    "weighted binary cross entropy": (
        [(3, 2), (3, 2), (3, 1)],
        C.weighted_binary_cross_entropy,
        lambda p, t, w: -(w * np.log(t * p + (1 - t) * (1 - p))).sum(),
    ),
    "cosine of a column and a vector": ([(2, 3, 1), (2, 3)], C.cosine_distance, cosine),
    "negative samples wrap around twice": (
        [(3, 2, 2), (3, 2, 2)],
        lambda x, y: C.cosine_distance_with_negative_samples(x, y, 2, 5),
        lambda x, y: np.stack([cosine(x, np.roll(y, -k, 0)) for k in (0, 2, 3, 4, 5, 6)], 1),
    ),
    "fmeasure": ([(2, 2, 2), (2, 2, 2)], C.fmeasure, lambda o, t: f_loss(o, t, 1, (1, 2))),
    "fmeasure of each channel": (
        [(1, 2, 2, 2), (1, 2, 2, 2)],
        lambda o, t: C.fmeasure(o, t, beta=2),
        lambda o, t: f_loss(o, t, 2, (2, 3), keepdims=True),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradients(case, backend, rng):
    shapes, build, formula = CASES[case]
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in shapes]
    inputs = inputs_for(arrays, needs_gradient=True)
    loss, feed = build(*inputs), dict(zip(inputs, arrays, strict=True))
    assert_allclose(loss.eval(feed), formula(*arrays), rtol=1e-10, strict=True)
    assert_gradients_match_differences(loss, feed, inputs)


def test_a_large_weight_on_a_saturated_sigmoid_keeps_its_gradient(backend):
    x = C.input_variable(1, needs_gradient=True)
    loss = C.weighted_binary_cross_entropy(C.sigmoid(x), 0, 1000)
    assert loss.grad({x: np.float32([[50]])}) == 1000


@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_binary_cross_entropy_of_a_sigmoid_has_a_gradient_at_any_logit(backend, target):
    x, logits = C.input_variable(1, needs_gradient=True), np.float32([-200, -20, -9, 2, 9, 20, 200])
    loss = C.binary_cross_entropy(C.reshape(C.sigmoid(x), ()), target)
    exact = np.logaddexp(0, logits) - target * logits
    assert_allclose(loss.eval(logits[:, None]), exact, atol=4e-3, rtol=1e-5)
    wanted = np.exp(-np.logaddexp(0, -logits)) - target
    assert_allclose(loss.grad(logits[:, None])[:, 0], wanted, atol=1e-5)


def test_binary_cross_entropy_of_an_infinite_logit_that_is_right_is_finite(backend):
    x = C.input_variable(2)
    loss = C.binary_cross_entropy(C.sigmoid(x), [0, 1])
    assert_allclose(loss.eval([[-np.inf, np.inf]]), 0, atol=1e-5)


def test_a_masked_class_does_not_count_in_cross_entropy(backend):
    x, label = C.input_variable(3, needs_gradient=True), C.input_variable(3)
    feed = {x: [[0, -np.inf, 0]] * 2, label: [[1, 0, 0], [0, 1, 0]]}
    loss = C.cross_entropy_with_softmax(x, label)
    assert_allclose(loss.eval(feed), [[np.log(2)], [np.inf]], rtol=1e-6)
    assert_allclose(loss.grad(feed), [[-0.5, 0, 0.5], [0.5, -1, 0.5]])


@pytest.mark.parametrize("op", [C.reduce_log_sum_exp, C.softmax, C.log_softmax])
def test_a_row_that_is_all_masked_and_unused_spoils_no_gradient(backend, op):
    w, mask = C.parameter(init=[1, 2]), C.input_variable((2, 2))
    used = op(w + mask, axis=1)[0, 0]
    alone = op(w + C.input_variable(2), axis=0)[0]
    found = used.grad([[[0, 0], [-np.inf, -np.inf]]], wrt=[w])
    assert_allclose(found, alone.grad([[0, 0]], wrt=[w]), rtol=1e-6)


# Each row: scores, gains, groups, and the value and gradient that CNTK gives.
RANKINGS = {
    "two queries": (
        [[1, 2, 0.5, 0.1, 0.9], [7, 3, 1, 3, 0], [0, 0, 0, 1, 1]],
        131.5605,
        [-0.146478, 0.09548, 0.050998, -0.254649, 0.254649],
    ),
    "a group's number comes back": (
        [[1, 2, 0.1, 0.9, 0, 3], [7, 3, 3, 1, 5, 1], [0, 0, 1, 1, 0, 0]],
        126.29496,
        [-0.121362, 0.121362, -0.140267, 0.140267, -0.24974, 0.24974],
    ),
    "a query without gain": (
        [[1, 2, 0.5, 0.7], [7, 3, 0, 0], [0, 0, 1, 1]],
        233.20174,
        [-0.121362, 0.121362, 0, 0],
    ),
    "equal scores": ([[1, 1, 1], [7, 3, 1], [0, 0, 0]], 95.8182, [-0.187576, -0.011414, 0.19899]),
}


@pytest.mark.parametrize("case", RANKINGS)
@pytest.mark.parametrize("step", [1, -1], ids=["falling gains", "rising gains"])
def test_lambda_rank(case, step, backend):
    columns, value, gradient = RANKINGS[case]
    inputs = [C.input_variable(1, needs_gradient=k == 0) for k in range(3)]
    feed = dict(zip(inputs, np.float32(columns)[:, ::step, None], strict=True))
    half = C.lambda_rank(*inputs) / 2
    assert_allclose(2 * half.eval(feed), value, rtol=1e-5)
    assert_allclose(2 * half.grad(feed).ravel(), gradient[::step], atol=2e-6)


def test_lambda_rank_pulls_only_on_pairs_with_different_gains(backend):
    inputs = [C.input_variable(1, needs_gradient=k == 0) for k in range(3)]
    feed = dict(zip(inputs, np.float32([[1, 2, 3], [3, 3, 1], [0, 0, 0]])[..., None], strict=True))
    discount = 1 / np.log2([2, 3, 4])
    pulls = 2 * (discount[0] - discount[[2, 1]]) / (1 + np.exp([-2, -1])) / (discount @ [3, 3, 1])
    assert_allclose(C.lambda_rank(*inputs).grad(feed).ravel(), [*-pulls, pulls.sum()], rtol=1e-5)


# Noise for which every draw is the same: its weights, and how often each class is drawn.
@pytest.mark.parametrize(
    ("noise", "counts", "allow_duplicates"),
    [([0, 0, 5, 0], [0, 0, 3, 0], True), ([1, 0, 3, 2], [1, 0, 1, 1], False)],
)
def test_nce_loss(noise, counts, allow_duplicates, backend, rng):
    weights, biases, x = [rng.normal(size=shape) for shape in [(4, 3), (4, 1), (2, 3)]]
    fixed = [
        C.input_variable(a.shape, np.float64, needs_gradient=True, dynamic_axes=[])
        for a in (weights, biases)
    ]
    varying, labels = [*fixed, *inputs_for([x], needs_gradient=True)], np.eye(4)[[2, 2]]
    loss = C.nce_loss(*varying, *inputs_for([labels]), noise, 3, allow_duplicates)
    feed = dict(zip(loss.arguments, [weights, biases, x, labels], strict=True))
    logits = x @ weights.T + biases.T - np.log(np.maximum(counts, 1))
    expected = np.logaddexp(0, -logits[:, 2]) + np.logaddexp(0, logits) @ counts
    assert_allclose(loss.eval(feed), expected, rtol=1e-10, strict=True)
    assert_gradients_match_differences(loss, feed, varying)


def test_nce_loss_learns_the_log_probabilities(backend):
    x, labels = C.input_variable(1), C.input_variable(4)
    weights, biases = C.parameter((4, C.InferredDimension), 0), C.parameter((4, 1), 0)
    loss = C.nce_loss(weights, biases, x, labels, [4, 3, 2, 1], num_samples=50, seed=1)
    trainer = C.Trainer(loss, (loss, None), [C.sgd([biases], 0.1)])
    one_hot = np.repeat(np.eye(4, dtype=np.float32), [1, 2, 3, 4], axis=0)
    for _ in range(600):
        trainer.train_minibatch({x: np.zeros((10, 1), np.float32), labels: one_hot})
    assert_allclose(np.exp(biases.value.ravel()), [0.1, 0.2, 0.3, 0.4], rtol=0.15)


def test_hierarchical_softmax_layer(backend, rng):
    x, label = C.input_variable(2, np.float64, needs_gradient=True), C.input_variable(1, np.float64)
    of_label, of_classes, of_all = C.hierarchical_softmax_layer(x, label, 10)
    names = [f"hsoftmax_{name}" for name in ("b2s", "w2s", "b1", "w1")]
    assert [p.name for p in of_label.parameters] == names
    b2s, w2s, b1, w1 = [p.value for p in of_label.parameters]
    data, labels = rng.normal(size=(5, 2)), np.array([0, 5, 9, -1, 12])
    classes = softmax(data @ w1 + b1, 1)
    joint = classes[..., None] * softmax(np.einsum("bf,cfk->bck", data, w2s) + b2s, 2)
    own = [joint[0, 0, 0], joint[1, 1, 2], joint[2, 3, 0], 0, 0]
    feed = {x: data, label: np.float64(labels[:, None])}
    assert_allclose(of_label.eval(feed), np.reshape(own, (5, 1, 1)), strict=True)
    assert_allclose(of_classes.eval({x: data}), classes, strict=True)
    assert_allclose(C.splice(*of_all).eval({x: data}), joint.reshape(5, 12), strict=True)
    assert_gradients_match_differences(of_label, feed, [x])


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (C.cross_entropy_with_softmax, [5, 1], "one_hot"),
        (C.cross_entropy_with_softmax, [5, ()], "one_hot"),
        (C.cross_entropy_with_softmax, [(5, 1), 5], "for each of the 1 scores"),
        (C.fmeasure, [(3, 1), 3], "same number of axes"),
        (C.lambda_rank, [2, 2, 2], "one number in each sample"),
        (lambda x, y: C.cosine_distance_with_negative_samples(x, y, -1, 2), [2, 2], "negative"),
        (lambda x, y: C.nce_loss(np.ones((3, 2)), [0, 0], x, y, [1, 1]), [3, 2], r"\(2, features"),
        (lambda x, y: C.hierarchical_softmax_layer(x, y, 4), [(2, 2), 1], "a vector"),
    ],
)
def test_refusals(build, shapes, message):
    with pytest.raises(ValueError, match=message):
        build(*[C.input_variable(shape) for shape in shapes])
