"""The distributions and seeds of `graphkit.random`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import graphkit as C

COUNT = 40_000
DISTRIBUTIONS = {
    "uniform": ({"low": -1, "high": 3}, stats.uniform(-1, 4)),
    "normal": ({"mean": 2, "scale": 3}, stats.norm(2, 3)),
    "gumbel": ({"loc": 1, "scale": 2}, stats.gumbel_r(1, 2)),
    "bernoulli": ({"mean": 0.2}, stats.bernoulli(0.2)),
}
each_distribution = pytest.mark.parametrize("name", DISTRIBUTIONS)


@each_distribution
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numbers_follow_the_distribution(name, dtype, backend):
    options, exact = DISTRIBUTIONS[name]
    x = C.input_variable(4, dtype)
    plain = getattr(C.random, name)((COUNT // 4, 4), dtype, seed=1, **options)
    like = getattr(C.random, f"{name}_like")(x, seed=2, **options)
    assert (plain.dynamic_axes, like.dynamic_axes) == ((), x.dynamic_axes)
    for drawn in C.combine(plain, like).eval(np.zeros((COUNT // 4, 4))).values():
        assert (drawn.shape, drawn.dtype) == ((COUNT // 4, 4), dtype)
        assert abs(drawn.mean() - exact.mean()) < 4 * exact.std() / COUNT**0.5
        assert_allclose(drawn.std(), exact.std(), rtol=0.02)
        quantiles = exact.ppf([0.01, 0.25, 0.5, 0.75, 0.99])
        assert_allclose([np.mean(drawn <= q) for q in quantiles], exact.cdf(quantiles), atol=0.01)
        assert abs(np.corrcoef(drawn.T) - np.eye(4)).max() < 0.04


@each_distribution
def test_a_seed_gives_the_same_series_on_both_backends(name):
    def series(backend):
        with C.debugging.use_backend(backend):
            function = getattr(C.random, name)(100, np.float64, seed=7)
            return np.array([function.eval(), function.eval()])

    compiled = series("cpu")
    assert not np.array_equal(*compiled)
    assert_array_equal(series("cpu"), compiled)
    assert_allclose(series("reference"), compiled, rtol=1e-12, atol=1e-14)


def test_other_seeds_and_unseeded_nodes_differ(backend):
    nodes = [C.random.uniform(8, **seed) for seed in ({"seed": 1}, {"seed": 2}, {}, {})]
    assert len({drawn.tobytes() for drawn in C.combine(nodes).eval().values()}) == len(nodes)


def test_the_gradient_sees_the_same_draw_as_the_value(backend):
    x = C.input_variable(8, needs_gradient=True)
    noisy = x * C.random.normal_like(x)
    slope, value = noisy.grad(np.ones((2, 8)), outputs=[noisy.output])
    assert_array_equal(slope, value)
    assert len(np.unique(value)) > 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: C.random.uniform(3, low=2, high=1), "low < high"),
        (lambda: C.random.normal(3, scale=-1), "not negative"),
        (lambda: C.random.bernoulli(3, mean=1.5), "from 0 to 1"),
        (lambda: C.random.gumbel((C.FreeDimension, 3)), "fully known shape"),
    ],
)
def test_bad_options_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@each_distribution
def test_tensors_draw_what_numbers_do(name):
    options = DISTRIBUTIONS[name][0]
    tensors = {key: C.constant([value] * 3, dtype=np.float64) for key, value in options.items()}
    with C.debugging.use_backend("reference"):
        plain = getattr(C.random, name)((50, 3), np.float64, seed=4, **options).eval()
        drawn = getattr(C.random, name)((50, 1), seed=4, **tensors).eval()
    assert_array_equal(drawn, plain, strict=True)


def test_tensors_get_reparameterised_gradients(backend):
    mean, scale = C.input_variable(2, needs_gradient=True), C.parameter(2, init=2)
    drawn, data = C.random.normal(mean=mean, scale=scale), np.full((5, 2), 10, "f")
    slopes, value = drawn.grad(data, wrt=[mean, scale], outputs=[drawn.output])
    assert len(np.unique(value)) == 10
    assert_array_equal(slopes[mean], 1)
    assert_allclose(slopes[scale], (value - 10).sum(0) / 2, atol=1e-5)
    assert not C.random.bernoulli_like(mean, mean / 20).grad(data).any()


def test_tensors_out_of_range_give_nan():
    x = C.input_variable(3)
    draws = C.random.bernoulli(mean=x), C.random.normal_like(x, scale=x), C.random.uniform(high=x)
    for drawn in C.combine(draws)([[-1, 0, 1]]):
        assert_array_equal(np.isnan(drawn), [[True, False, False]])


def test_each_turn_and_each_sample_has_a_uniform_permutation(backend):
    _, turns = C.scan(lambda s, _: (s, C.random.permutation(3, seed=1)), C.constant(0), length=600)
    samples = C.random.permutation(C.input_variable((2, 3)), axis=1, seed=2)
    shuffled = samples.eval(np.tile(np.arange(3), (600, 2, 1)))
    assert_array_equal(shuffled[:, 0], shuffled[:, 1])
    assert turns.dtype == np.int64 and not np.array_equal(turns.eval(), turns.eval())
    for orders in (turns.eval(), shuffled[:, 0]):
        assert_array_equal(np.sort(orders), [[0, 1, 2]] * 600)
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.001
