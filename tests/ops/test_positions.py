"""What the table's rows cannot show of scatters, gathers and running sums."""

import numpy as np
import pytest

import graphkit as C


def test_scatter_copies_exactly_and_the_overwritten_get_no_gradient(backend):
    target, updates = [C.input_variable(4, needs_gradient=True) for _ in range(2)]
    feed = {
        target: np.float32([[np.nan, -0.0, 1, np.inf]]),
        updates: np.float32([[np.nan, -0.0, 5, -np.inf]]),
    }
    written = C.scatter(target, [0, -4, 3, -1], updates)
    slopes, value = written.grad(feed, outputs=[written])
    assert value.tobytes() == np.float32([-0.0, -0.0, 1, -np.inf]).tobytes()
    assert slopes[target].tolist() == [[0, 1, 1, 0]]
    assert slopes[updates].tolist() == [[0, 1, 0, 1]]
    assert C.scatter(np.ones(2), np.zeros(0), 5).eval().tolist() == [1, 1]


OPS = {
    "scatter": lambda x, i: C.scatter(x, i, C.reshape(i, (2, 1))),
    "scatter_add": lambda x, i: C.scatter_add(x, i, x[:, :2], axis=1),
    "gather_elements": lambda x, i: C.gather_elements(x, C.reshape(i, (2, 1)), axis=1),
    "gather_nd": C.gather_nd,
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("ranks", [(2, 2), (1, 2), (2, 1), (0, 2), (2, 0)])
def test_each_step_is_like_a_sample(name, ranks, backend, rng):
    axes, lengths = (C.Axis.default_batch_axis(), C.Axis.default_dynamic_axis()), (3, 1)
    arrays = rng.normal(size=(2, 3, 3, 3)), rng.integers(-3, 3, (2, 3, 2)).astype(float)
    feed, steps = {}, []
    for array, rank in zip(arrays, ranks, strict=True):
        own = array[(slice(None),) * rank + (0,) * (2 - rank)]
        variable = C.input_variable(array.shape[2:], np.float64, dynamic_axes=axes[:rank])
        feed[variable] = [own[k, :n] for k, n in enumerate(lengths)] if rank == 2 else own
        steps.append([own[(k, t)[:rank]] for k, n in enumerate(lengths) for t in range(n)])
    samples = {C.input_variable(x[0].shape, np.float64): np.array(x) for x in steps}
    with C.debugging.use_backend("reference"):
        expected = OPS[name](*samples).eval(samples)
    np.testing.assert_array_equal(np.concatenate(OPS[name](*feed).eval(feed)), expected)


@pytest.mark.parametrize("name", OPS)
def test_an_index_out_of_range(name, backend):
    with pytest.raises(IndexError, match="index 3 is out of range"):
        OPS[name](C.constant(np.ones((3, 3))), C.constant([0, 3])).eval()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: C.scatter(x, [0], np.ones((2, 3))), r"broadcast to \(1, 3\)"),
        (lambda x: C.gather_elements(x, [0]), "as many axes"),
        (lambda x: C.gather_elements(x, np.zeros((1, 4))), "no longer"),
        (lambda x: C.gather_nd(x, [0, 0, 0]), "from 1 to 2"),
        (lambda x: C.cumsum(x, C.Axis.default_dynamic_axis()), "cannot work along"),
        (lambda x: C.arange(0, 1, 0), "steps of 0"),
        (lambda x: C.linspace(0, x), "plain, finite numbers"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build(C.input_variable((2, 3)))


def test_cumsum_along_a_sequence_and_inside_a_loop(backend):
    x = C.sequence.input_variable(2, needs_gradient=True)
    data = [np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[7, 8]])]
    later = C.cumsum(x, x.dynamic_axes[1], exclusive=True, reverse=True)
    assert [y.tolist() for y in later.eval(data)] == [[[8, 10], [5, 6], [0, 0]], [[0, 0]]]
    assert [y[:, 0].tolist() for y in later.grad({x: data})] == [[0, 1, 2], [0]]
    looped = C.layers.Recurrence(lambda state, step: C.cumsum(state + step))(x)
    assert looped.eval(data)[0].tolist() == [[1, 3], [4, 11], [9, 26]]


def test_a_long_float32_cumsum_keeps_its_small_terms(backend):
    assert C.cumsum(np.float32([2**24, *[1] * 100])).eval()[-1] == 2**24 + 100
