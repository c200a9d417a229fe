"""Changing a few rows costs those rows, and inputs are overwritten only when that is safe."""

import re
from unittest import mock

import numpy as np
import pytest

import graphkit as C
from graphkit.backends.cpu.backend import CpuBackend
from graphkit.backends.cpu.runtime import planning
from graphkit.compiler.nest import Nest
from tests.compiler.listings import compared, kinds

ROWS = 2**17
LEARNERS = {
    "sgd": lambda x: C.sgd(x, 0.1),
    "momentum": lambda x: C.momentum_sgd(x, 0.1, 0.9),
    "adam": lambda x: C.adam(x, 0.1, 0.9),
    "lazy": lambda x: C.adamw(x, 0.1, lazy=True),
    "decay": lambda x: C.sgd(x, 0.1, l2_regularization_weight=0.01),
}


def passes_over_the_table(steps):
    return [x for x in steps if x.startswith("loops") and re.search(rf"{ROWS}|{ROWS * 8}", x)]


def table_trainer(learner, dtype=np.float32):
    first, second = C.input_variable(3, np.int64), C.input_variable((), np.int64)
    table = C.parameter((ROWS, 8), C.normal(1, seed=1), dtype)
    loss = C.reduce_sum(C.tanh(C.gather(table, first)) * C.gather(table, second))
    return table, C.Trainer(None, loss, learner([table])), first, second


def trained(learner, dtype=np.float32):
    table, trainer, first, second = table_trainer(learner, dtype)
    for last in (5, 9):
        rows = np.array([[1, 1, last], [-1, 0, 1]])
        trainer.train_minibatch({first: rows, second: np.array([1, ROWS - 1])})
    return [table.value]


@pytest.mark.parametrize("name", LEARNERS)
def test_rows_that_repeat_get_the_arithmetic_of_the_whole_table(name):
    passes = passes_over_the_table(compared(lambda: trained(LEARNERS[name]), 1e-6))
    assert not [x for x in passes if "scatter" in x]
    assert bool(passes) == (name not in ("sgd", "lazy"))


def test_a_lazy_learner_leaves_unused_rows_and_their_state(backend):
    w = C.parameter(init=[1, 1])
    learner = C.momentum_sgd([w], 1, 0.5, False, lazy=True)
    for gradient, wanted in [([1, 1], [0, 0]), ([0, 1], [0, -1.5]), ([1, 0], [-1.5, -1.5])]:
        learner.update({w: np.float32(gradient)}, 1)
        assert w.value.tolist() == wanted


def test_a_bad_index_leaves_the_table_whole():
    table, trainer, first, second = table_trainer(LEARNERS["sgd"])
    before = table.value
    with pytest.raises(IndexError):
        trainer.train_minibatch({first: np.array([[1, 2, 3]]), second: np.array([ROWS])})
    np.testing.assert_array_equal(table.value, before)


@pytest.mark.parametrize("shape", [(2048, 1), (2048, 8), (1, 2048, 8)])
def test_a_sparse_gradient_that_is_broadcast_keeps_its_rows(shape):
    def gradient(shape, rows):
        table = C.parameter(shape)
        return C.gradients(C.reduce_sum(C.gather(table, rows, axis=len(shape) - 2)), table)

    x = C.input_variable((2, 2048, 8), dynamic_axes=[])
    total = x + gradient(x.shape, [1, 2]) + gradient(shape, [5, 7])
    wanted = np.zeros(x.shape, "f")
    wanted[:, [1, 2, 5, 7]] = 1
    np.testing.assert_array_equal(total.eval({x: np.zeros(x.shape, "f")}), wanted)


def test_a_loop_writes_and_reads_its_state_in_place(rng):
    start = C.input_variable((ROWS, 8), dynamic_axes=[], needs_gradient=True)
    places = C.constant(np.array([[3], [7], [3], [0]]), dtype=np.int64)

    def step(state, place):
        row = C.tanh(C.gather(state, place + 4)) + C.gather(state, place)
        return C.scatter(state, place, row), row

    _, rows = C.scan(step, start, places)
    loss, feed = C.reduce_sum_square(rows), {start: rng.normal(size=start.shape).astype("f")}
    compared(lambda: [loss.eval(feed), loss.grad(feed)])
    with C.debugging.profile() as report:
        loss.grad(feed)
    bodies = [line for line in report.listing().splitlines() if line.startswith("  | step")]
    assert any("Put" in x for x in bodies) and not [
        x for x in bodies if "loops" in x and re.search(rf"{ROWS}|{ROWS * 8}", x)
    ]


@pytest.mark.parametrize("seeds", [None, 2])
def test_an_inner_loop_works_on_the_state_of_the_outer_one(seeds):
    def write(table, place):
        return C.scatter(table, place, C.gather(table, place - 1) + 1), None

    def outer(table, places):
        table, _ = C.scan(write, table, places)
        return table, C.gather(table, places)

    def run(start):
        return C.scan(outer, start, [[1, 2], [3, 4]])[1]

    start = C.input_variable((*[seeds] * bool(seeds), ROWS, 8), dynamic_axes=[])
    with C.debugging.profile() as report:
        rows = (C.vmap(run) if seeds else run)(start).eval(np.zeros(start.shape, "f"))
    assert (rows[..., 0] == [[1, 2], [3, 4]]).all()
    bodies = [x.split("step")[1] for x in report.listing().splitlines() if "| step" in x]
    assert not [x for x in bodies if "loops" in x and re.search(rf"{ROWS}|{ROWS * 8}", x)]


def test_a_table_that_is_read_again_is_not_overwritten(rng):
    x = C.input_variable((6, 2), dynamic_axes=[])
    table = C.exp(x)
    first, second = [C.scatter(table, [k], [[9.0, 9.0]]) for k in (1, 2)]
    both, feed = (
        C.combine([first * table, second + first]),
        {x: rng.normal(size=(6, 2)).astype("f")},
    )
    compared(lambda: list(both.eval(feed).values()))


def test_the_gradients_of_a_deep_network_share_their_memory():
    x = C.input_variable(200)
    loss = C.reduce_sum(C.layers.For(range(6), lambda: C.layers.Dense(200, C.tanh))(x))
    trainer = C.Trainer(None, loss, C.sgd(loss.parameters, 0.1))
    with C.debugging.profile() as report:
        trainer.train_minibatch(np.ones((4, 200), "f"))
    steps = [kernel.summary for kernel in sorted(report.kernels, key=lambda x: x.step)]
    products = [k for k, step in enumerate(steps) if step.startswith("matmul [200, batch]")]
    updates = [k for k, step in enumerate(steps) if step.startswith("loops [40000]")]
    assert len(products) == len(updates) == 6
    assert all(update < product for update, product in zip(updates, products[1:], strict=False))


@pytest.mark.parametrize("use", ["fixed", "sliced", "first state", "while_loop", "cond"])
def test_a_loop_reads_a_table_that_was_overwritten_in_place(use, rng):
    x = C.input_variable((4, 3), dynamic_axes=[], needs_gradient=True)
    table = C.scatter(C.scatter(C.tanh(x), [1], x[:1]), [3], x[2:3])
    y = {
        "fixed": lambda: C.scan(lambda h, _: (h / 2 + table, None), x, length=3)[0],
        "sliced": lambda: C.scan(lambda h, row: (h / 2 + row, None), x, table)[0],
        "first state": lambda: C.scan(lambda h, _: (h / 2 + x, None), table, length=3)[0],
        "while_loop": lambda: C.while_loop(
            lambda h: C.reduce_sum(h) < 50, lambda h: h + C.exp(table), x, max_steps=99
        ),
        "cond": lambda: C.cond(C.reduce_sum(x) < 50, lambda h: h * table, C.negate, x),
    }[use]()
    data = rng.normal(size=(4, 3)).astype("f")
    assert "Put" in kinds(compared(lambda: [y.eval(data), y.grad(data)]))


def test_a_while_loop_fills_a_table_where_it_lies():
    def fill(state):
        row, table = state
        return row + 1, C.scatter(table, C.reshape(row, 1), np.ones((1, 8), "f"))

    y = C.while_loop(lambda s: s[0] < 5, fill, (0, C.constant(0, (ROWS, 8))), 99)[1]
    with mock.patch.object(planning, "LoopPlanner", wraps=planning.LoopPlanner) as spy:
        assert y.eval().sum() == 40
    nests = [x for x in spy.call_args.args[0].body.steps if isinstance(x.work, Nest)]
    assert max(buffer.size for step in nests for buffer in step.writes) < ROWS


@pytest.mark.parametrize(
    ("between", "arrays"),
    [(C.tanh, 1), (lambda x: x + C.flip(x, 0), 2), (lambda x: C.tanh(x) * C.reduce_sum(x), 1)],
    ids=["elementwise", "reversed", "read before"],
)
def test_a_result_may_overwrite_what_it_is_made_from(between, arrays, rng):
    x = C.input_variable(40)
    y = between(x @ C.parameter((40, 500), C.normal(0.1))) @ C.parameter((500, 9), C.normal(0.1))
    data = rng.normal(size=(100, 40)).astype("f")
    allocate = mock.patch.object(
        CpuBackend, "allocate", autospec=True, side_effect=CpuBackend.allocate
    )
    with allocate as allocated:
        compared(lambda: [y.eval(data)])
    assert allocated.call_args.args[1] // (100 * 500 * 4) == arrays


def test_a_sum_of_many_arrays_is_made_once_for_all_its_readers(rng):
    h = x = C.input_variable(4096)
    for _ in range(5):
        h = h + (h - C.reduce_mean(h)) @ C.parameter((4096, 8), 0.01) @ C.parameter((8, 4096), 0.01)
    with C.debugging.profile() as report:
        h.eval({x: rng.normal(size=(2, 4096)).astype("f")})
    bodies = report.listing().split("\n\n")
    assert max(len(re.findall(r"= \w+\[.*4096", body)) for body in bodies) <= 3
