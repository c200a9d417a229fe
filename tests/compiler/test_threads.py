"""Work that is divided among threads gives the bits that one thread gives."""

import threading
import time

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cpu.runtime import loops
from graphkit.backends.cpu.runtime.trial import Trial
from tests.compiler.listings import compared

L = C.layers


@pytest.fixture(autouse=True)
def compiled_with_any_threads():
    before = C.get_num_threads()
    with C.debugging.use_backend("cpu"):
        yield
    C.set_num_threads(before)


def assert_alike_on_all_counts(compute):
    with C.debugging.use_backend("reference"):
        wanted = compute()
    C.set_num_threads(1)
    alone = compute()
    for got, want in zip(alone, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * np.abs(want).max())
    for count in (2, 3, 7):
        C.set_num_threads(count)
        for got, want in zip(compute(), alone, strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.fixture
def shares(monkeypatch):
    """The number of shares of each loop that has been split by its samples."""
    counts, split = [], loops.side_by_side

    def counting(parts, cycles):
        counts.append(len(parts))
        return split(parts, cycles)

    monkeypatch.setattr(loops, "side_by_side", counting)
    return counts


@pytest.mark.parametrize(
    ("go_backwards", "guard", "batch", "wanted"),
    [(False, "0", 29, {2, 3, 7}), (True, "1", 29, {2, 3, 7}), (False, "0", 17, {2, 3, 4})],
)
def test_a_recurrence_is_split_by_its_samples(
    go_backwards, guard, batch, wanted, shares, rng, monkeypatch
):
    monkeypatch.setenv("GRAPHKIT_GUARD", guard)
    x = C.sequence.input_variable(9)
    loss = C.reduce_sum(L.Fold(L.LSTM(40), go_backwards=go_backwards)(x))
    data = [rng.normal(size=(n, 9)).astype("f") for n in rng.integers(1, 30, batch)]
    assert_alike_on_all_counts(
        lambda: [loss.eval(data), *loss.grad({x: data}, loss.parameters).values()]
    )
    assert wanted <= set(shares)


@pytest.mark.parametrize("guard", ["0", "1"])
def test_the_two_directions_of_one_sequence_run_at_once(guard, shares, rng, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_GUARD", guard)
    x = C.sequence.input_variable(9)
    y = C.splice(*[L.Recurrence(L.LSTM(40), go_backwards=flag)(x) for flag in (False, True)])
    loss, data = C.sequence.reduce_sum(C.reduce_sum(y * y)), [rng.normal(size=(70, 9)).astype("f")]

    def run():
        return [*y.eval(data), *loss.grad({x: data}, loss.parameters).values()]

    assert_alike_on_all_counts(run)
    assert set(shares) == {2}
    assert any("beside" in step for step in compared(run))


@pytest.mark.parametrize(("length", "wanted"), [(10**5, [2]), (6 * 10**7, [])])
def test_long_loops_of_tiny_kernels_stay_where_ctrl_c_reaches_them(length, wanted, shares):
    x = C.input_variable((), dynamic_axes=[])
    first, second = [
        C.scan(lambda s, _, k=k: (s / 2 + k, None), x, length=length)[0] for k in (1, 2)
    ]
    assert (first + second).eval({x: np.float32(0)}) == 6
    assert shares == wanted


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_an_index_error_names_the_first_bad_index_though_others_were_looked_up(threads):
    C.set_num_threads(threads)
    x, data = C.input_variable(4), np.ones((20000, 4), "f")
    found = C.gather(np.arange(500, 510, dtype="f"), x @ C.parameter(init=np.eye(4, 64, dtype="f")))
    data[15000, 2] = 77
    with pytest.raises(IndexError, match="index 77 "):
        (found @ C.parameter((64, 8))).eval(data)


def seeds_that_learn(count, width):
    """Loops in a loop, with a counter and a result that all seeds have in common."""

    def run(w, order):
        def inner(now, row):
            (w, turn), x = now, C.gather(now[0], row)
            return (w + C.tanh(w @ w + x) / (turn + 9), turn + 1), C.reduce_sum(w)

        def outer(now, _):
            now, totals = C.scan(inner, now, order)
            return now, (totals, 2 * now[1])

        return C.scan(outer, (w, 0), length=3)

    shapes = (count, width, width), (count, 2)
    return C.combine(
        C.nested.leaves(C.vmap(run)(*[C.input_variable(x, dynamic_axes=[]) for x in shapes]))
    )


@pytest.mark.parametrize(("count", "width", "wanted"), [(15, 16, {2, 3, 7}), (9, 200, {9})])
def test_the_loops_of_a_vmap_are_split_by_its_entries(
    count, width, wanted, shares, rng, monkeypatch
):
    monkeypatch.setenv("GRAPHKIT_GUARD", "1")
    f = seeds_that_learn(count, width)
    weights, order = sorted(f.arguments, key=lambda x: -len(x.shape))
    feed = {
        weights: rng.normal(0, 0.02, weights.shape),
        order: rng.integers(width, size=(count, 2)),
    }
    assert_alike_on_all_counts(lambda: list(f.eval(feed).values()))
    assert set(shares) == wanted
    feed[order][-2, 1] = 777
    with pytest.raises(IndexError, match="index 777"):
        f.eval(feed)


def test_a_loop_that_mixes_its_samples_stays_whole(shares, rng):
    x = C.input_variable(500)
    final, _ = C.scan(
        lambda v, _: (C.tanh(v - C.reduce_mean(v, C.Axis.default_batch_axis())), None), x, length=9
    )
    data = rng.normal(size=(16, 500)).astype("f")
    assert_alike_on_all_counts(lambda: [final.eval(data)])
    assert not shares


@pytest.mark.parametrize(("rows", "depth", "columns"), [(9, 20_011, 33), (130, 700, 129)])
def test_a_product_is_split_along_any_axis(rows, depth, columns, rng):
    x = C.input_variable(depth)
    y = C.times(x, C.parameter(init=rng.normal(size=(depth, columns)).astype("f")))
    data = rng.normal(size=(rows, depth)).astype("f")
    assert_alike_on_all_counts(lambda: [y.eval(data)])


def test_workers_come_and_go_with_the_count():
    y, data = C.tanh(C.input_variable(1000)), np.ones((1000, 1000), "f")

    def workers():
        y.eval(data)
        return sum(thread.name.startswith("graphkit-") for thread in threading.enumerate())

    for count in (5, 2, 4):
        C.cntk_py.set_max_num_cpu_threads(count)
        assert C.get_num_threads() == count
        deadline = time.monotonic() + 30
        while workers() != count - 1:
            assert time.monotonic() < deadline


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to 1024"):
        C.set_num_threads(count)


def test_a_program_of_small_kernels_follows_the_quicker_way():
    trial = Trial()
    for threads_help in (False, True, False):
        ways = []
        for _ in range(1000):
            ways.append(trial.uses_threads)
            trial.record(1 if trial.uses_threads == threads_help else 2)
        assert ways[200:].count(threads_help) > 0.95 * 800


def test_its_results_are_the_same_both_ways(rng):
    x, data = C.input_variable(64), rng.normal(size=(256, 64)).astype("f")
    total = C.reduce_sum(C.layers.Dense(64, C.tanh)(x), axis=C.Axis.all_axes())
    assert len({total.eval(data).item() for _ in range(12)}) == 1
