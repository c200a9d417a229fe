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
