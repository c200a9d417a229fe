"""AdamW, clipping by the global norm, and warm-up and cosine schedules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphkit as C

RISE_AND_FALL = C.warmup_schedule(C.cosine_schedule(0.1, 28, final=0.01), 12, start_factor=0.1)


def trained(make_learner):
    """The weights of a linear model after ten minibatches of four samples."""
    weights, bias = C.parameter(init=np.array([1.0, -2, 3])), C.parameter(init=np.array(0.5))
    x = C.input_variable(3, np.float64)
    loss = C.square(C.reduce_sum(x * weights) + bias - 1)
    trainer = C.Trainer(None, loss, make_learner([weights, bias]))
    for step in range(1, 11):
        trainer.train_minibatch({x: np.sin(step * np.arange(1, 13)).reshape(4, 3)})
    return [*weights.value, bias.value]


# The expected weights are those that PyTorch gives for the mean of the same loss.
@pytest.mark.parametrize(
    ("make_learner", "expected"),
    [
        (lambda ps: C.adamw(ps, 0.1), [0.8535550897, -1.3323253817, 2.1863554016, 1.1794018953]),
        (
            lambda ps: C.adamw(ps, 0.1, 0.8, variance_momentum=0.9, epsilon=0.1, weight_decay=0.5),
            [0.4485143156, -0.7542737641, 1.2500251714, 0.8312043063],
        ),
        (
            lambda ps: C.sgd(ps, RISE_AND_FALL),
            [0.5018381859, -0.9691937385, 1.4226649126, 1.2211316585],
        ),
    ],
)
def test_against_pytorch(make_learner, expected, backend):
    assert_allclose(trained(make_learner), expected, atol=1e-9)


@pytest.mark.parametrize("size", [None, C.IGNORE])
def test_the_global_norm_is_that_of_the_mean_gradient(size, backend):
    weights = trained(
        lambda ps: C.sgd(ps, 0.1, minibatch_size=size, gradient_clipping_global_norm=2)
    )
    # PyTorch's clip_grad_norm_ adds 1e-6 to the norm.
    assert_allclose(weights, [0.9115710863, -1.5284653601, 1.9602804139, 0.9798091519], atol=1e-6)


@pytest.mark.parametrize(("scale", "expected"), [(1e30, [-0.6, -0.8]), (0, [0, 0])])
def test_clipping_extreme_gradients(scale, expected):
    first, second = C.parameter(1), C.parameter(1)
    C.sgd([first, second], 1, gradient_clipping_global_norm=1).update(
        {first: np.float32([3 * scale]), second: np.float32([4 * scale])}, 1
    )
    assert_allclose([*first.value, *second.value], expected, rtol=1e-6)


def test_the_shapes_of_the_schedules():
    assert_allclose(
        [RISE_AND_FALL[n] for n in (0, 6, 12, 26, 40, 999)], [0.01, 0.055, 0.1, 0.055, 0.01, 0.01]
    )
    steps = C.warmup_schedule(C.learning_parameter_schedule([4, 2], 8, epoch_size=10), 4, 0.5)
    assert [steps[n] for n in (0, 2, 13, 14)] == [2, 3, 4, 2]
    assert steps.minibatch_size == 8


@pytest.mark.parametrize(
    "make",
    [
        lambda: C.warmup_schedule(0.1, 10, start_factor=0),
        lambda: C.warmup_schedule(RISE_AND_FALL, 10),
        lambda: C.cosine_schedule(0.1, 0),
        lambda: C.adamw(C.parameter(1), 0.1, weight_decay=-1),
        lambda: C.sgd(C.parameter(1), 0.1, gradient_clipping_global_norm=-1),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError):
        make()
