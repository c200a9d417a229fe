import numpy as np
import pytest

import graphkit as C
from graphkit.layers import BatchNormalization, GroupNormalization, InstanceNormalization

ROWS = np.array([[1, 2], [3, 7], [8, 3]], np.float32)


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def trained(y, feed):
    """The value of `y` in training mode."""
    return y.grad(feed, wrt=y.parameters, outputs=[y.output])[1]


def assert_statistics(y, mean, variance, count):
    np.testing.assert_allclose(y.aggregate_mean.value, mean, rtol=1e-5)
    np.testing.assert_allclose(y.aggregate_variance.value, variance, rtol=1e-5)
    assert y.aggregate_count.value == count


def slopes(function, x):
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + h) - function(x - h) for h in nudges], x.shape) / 2e-6


@pytest.mark.parametrize(("map_rank", "axes"), [(None, 0), (1, (0, 2))])
def test_batch_gradient_goes_through_the_statistics(backend, rng, map_rank, axes):
    data, weights = rng.normal(size=(3, 2, 4)), rng.normal(size=(2, 4))
    with C.default_options(dtype=np.float64):
        x = C.input_variable((2, 4), needs_gradient=True)
        y = BatchNormalization(map_rank, init_scale=1.5)(x)
    found = C.sin(y + weights).grad({x: data}, wrt=[x, y.scale, y.bias])

    def loss(data):
        return np.sin(1.5 * standardized(data, axes) + weights).sum()

    standard = standardized(data, axes)
    outer = np.cos(1.5 * standard + weights)
    np.testing.assert_allclose(found[x], slopes(loss, data), atol=1e-7)
    np.testing.assert_allclose(found[y.scale], (outer * standard).sum(axes).ravel())
    np.testing.assert_allclose(found[y.bias], outer.sum(axes).ravel())


def test_ragged_sequences_are_normalized_as_their_steps_are(backend, rng):
    steps = rng.normal(size=(6, 2, 3)).astype(np.float32)
    results = []
    for declare, data in [
        (C.input_variable, steps),
        (C.sequence.input_variable, np.split(steps, [1, 4])),
    ]:
        x = declare((2, 3), needs_gradient=True)
        y = BatchNormalization(map_rank=1)(x)
        gradients, value = C.sin(y + 1).grad({x: data}, wrt=[x, y.scale], outputs=[y.output])
        assert_statistics(y, steps.mean((0, 2)), steps.var((0, 2), ddof=1), 6)
        results.append(
            [np.vstack(part).ravel() for part in (value, gradients[x], gradients[y.scale])]
        )
    for dense, ragged in zip(*results, strict=True):
        np.testing.assert_allclose(ragged, dense, atol=1e-5)


def test_a_batch_of_one_leaves_the_variance_alone(backend):
    x = C.input_variable(2)
    y = BatchNormalization(normalization_time_constant=-1)(x)
    trained(y, {x: ROWS})
    np.testing.assert_array_equal(trained(y, {x: [[8, 0]]}), [[0, 0]])
    assert_statistics(y, [5, 3], [13, 7], 4)


def test_a_layer_applied_twice_updates_twice(backend):
    x, layer = C.input_variable(2), BatchNormalization(normalization_time_constant=-1)
    trained(layer(x) + layer(3 * x), {x: ROWS})
    assert_statistics(layer, [8, 8], [65, 35], 6)


def test_evaluation_uses_the_running_statistics_and_keeps_them(backend):
    x = C.input_variable(2)
    y = BatchNormalization(epsilon=3)(x)
    trained(y, {x: ROWS})
    np.testing.assert_allclose(y.eval({x: [[8, 4]]}), [[1, 0]], atol=1e-6)
    assert_statistics(y, [4, 4], [13, 7], 3)


@pytest.mark.parametrize(("blend", "own", "count"), [(9, 0.25, 6), (np.inf, 0, 3)])
def test_blending_mixes_in_the_running_statistics(backend, blend, own, count):
    x = C.input_variable(2)
    y = BatchNormalization(None, 1, np.inf, blend, epsilon=0)(x)
    np.testing.assert_allclose(trained(y, {x: ROWS}), standardized(ROWS, 0, 0), rtol=1e-5)
    data = 2 * ROWS + 1
    mean = own * data.mean(0) + (1 - own) * 4
    spread = own / data.std(0) + (1 - own) / np.sqrt([13, 7])
    np.testing.assert_allclose(trained(y, {x: data}), (data - mean) * spread, rtol=1e-5)
    assert_statistics(y, [4, 4], [13, 7], count)


def test_a_large_mean_does_not_spoil_the_variance(backend):
    x = C.input_variable(2)
    y = BatchNormalization()(x)
    np.testing.assert_allclose(trained(y, {x: ROWS + 1e5}), standardized(ROWS, 0), rtol=1e-5)


def test_a_float16_model_keeps_its_statistics_in_float32(backend):
    with C.default_options(dtype=np.float16):
        x = C.input_variable(2)
        y = BatchNormalization()(x)
    assert trained(y, {x: 100 * ROWS.astype(np.float16)}).dtype == np.float16
    assert_statistics(y, [400, 400], [130000, 70000], 3)


def test_images_of_any_size_have_statistics_for_each_channel(backend, rng):
    x = C.input_variable((2, C.FreeDimension))
    data = rng.normal(size=(3, 2, 5)).astype(np.float32)
    batch, instance = BatchNormalization(map_rank=1)(x), InstanceNormalization()(x)
    np.testing.assert_allclose(trained(batch, {x: data}), standardized(data, (0, 2)), atol=1e-5)
    np.testing.assert_allclose(instance.eval({x: data}), standardized(data, 2), atol=1e-5)


def test_group_normalization_has_a_scale_and_bias_for_each_channel(backend, rng):
    x, data = C.input_variable((4, 3)), rng.normal(size=(2, 4, 3)).astype(np.float32)
    y = GroupNormalization(2, initial_scale=2, initial_bias=-1, epsilon=0.5)(x)
    assert y.scale.shape == y.bias.shape == (4,)
    expected = 2 * standardized(data.reshape(2, 2, 6), 2, 0.5).reshape(data.shape) - 1
    np.testing.assert_allclose(y.eval({x: data}), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GroupNormalization(3), "into 3 equal groups"),
        (lambda: BatchNormalization(map_rank=2), "map_rank of None or 1"),
        (lambda: BatchNormalization(blend_time_constant=-1), "not negative"),
        (lambda: BatchNormalization(map_rank=1, init_scale=np.ones(3)), "to have 4 elements"),
    ],
)
def test_bad_options_are_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()(C.input_variable((4, 3)))
