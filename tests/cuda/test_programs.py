"""Batched loops, Python inside loops, long sorts and prepared weights on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from graphkit.backends.cuda import backend
from tests.compiler.test_threads import seeds_that_learn
from tests.programs.test_loop_bodies import Square


def test_loops_in_a_vmap(gpu, rng):
    f = seeds_that_learn(3, 4)
    weights, order = sorted(f.arguments, key=lambda x: -len(x.shape))
    feed = {weights: rng.normal(0, 0.3, weights.shape), order: rng.integers(4, size=(3, 2))}
    wanted = f.eval(feed)
    for output, found in f.eval(feed, device=gpu).items():
        assert_allclose(found, wanted[output], rtol=1e-4)


def test_entries_that_look_up_their_own_tables_share_no_block(gpu, rng):
    def walk(table):
        return C.scan(lambda k, _: (C.gather(table, k), k), 0, length=4)[1]

    tables = C.input_variable((5, 3), dynamic_axes=[])
    f, data = C.vmap(walk)(tables), rng.integers(3, size=(5, 3))
    assert_array_equal(f.eval(data, device=gpu), f.eval(data))
    data[3, 0] = 9
    with pytest.raises(IndexError, match="index 9"):
        f.eval(data, device=gpu)


def test_a_user_function_in_a_loop(gpu):
    x = C.input_variable(2, needs_gradient=True)
    y = C.scan(lambda y, _: (C.user_function(Square(y, [])), None), x, length=2)[0]
    assert y.grad([[1, 2]], device=gpu).tolist() == [[4, 32]]


def test_a_long_row_is_sorted_by_a_network(gpu, rng, monkeypatch):
    monkeypatch.setattr(backend, "_LONGEST_SORTED", 8)
    x, data = C.input_variable(21), rng.choice([np.nan, -np.inf, -1, 0, 2, np.inf], (2, 21))
    f = C.argsort(x, descending=True)
    with C.debugging.profile() as report:
        assert_array_equal(f.eval(data, device=gpu), f.eval(data))
    assert "15 turns" in report.listing()


def test_prepared_weights_follow_a_change(gpu, rng):
    x, w = C.input_variable(130), C.parameter((130, 130), C.normal(1))
    y, data = x @ C.abs(w), rng.random((1, 130), "f")
    for _ in range(2):
        assert_allclose(y.eval(data, device=gpu), data @ abs(w.value), rtol=1e-4)
        w.value = 2 * w.value
