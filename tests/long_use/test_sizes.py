"""Many rounds, deep graphs, and tensors that no machine holds."""

import copy
import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import graphkit as C
from graphkit.compiler.nest import Nest
from graphkit.compiler.schedule import build_schedule
from graphkit.compiler.target import Target


def one_round(number, width):
    x, y = C.input_variable(width), C.input_variable(2)
    layers = [C.layers.Dense(width, activation=C.relu, init=0.1), C.layers.Dense(2)]
    model = C.layers.Sequential(layers)(x).clone("clone", {x: x})
    trainer = C.Trainer(
        model, C.squared_error(model, y), C.momentum_sgd(model.parameters, 0.1, 0.9)
    )
    count = 1 + number % 3
    trainer.train_minibatch({x: np.ones((count, width), "f"), y: np.ones((count, 2), "f")})


def test_a_dropped_model_leaves_nothing_behind():
    def blocks_after(rounds):
        for number in range(rounds):
            one_round(number, 4)
        gc.collect()
        return sys.getallocatedblocks()

    settled = blocks_after(15)
    assert blocks_after(60) - settled < 60 * 5  # one round allocates thousands


def test_dropped_parameters_do_not_wait_for_the_collector():
    before = gc.get_threshold()
    gc.set_threshold(10**9)  # as if many objects were alive, which makes full collections rare
    tracemalloc.start()
    try:
        for _ in range(12):
            C.tanh(C.parameter(2**23))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.set_threshold(*before)
    assert peak < 5 * 2**25


def chain(depth):
    x = y = C.input_variable(2, np.float64, needs_gradient=True)
    for _ in range(depth // 2):
        y = C.negate(y) + x
    return y + x


def test_a_graph_deeper_than_the_stack(backend, tmp_path):
    function, data = chain(2 * sys.getrecursionlimit()), np.array([[1.0, 2.0]])
    np.testing.assert_array_equal(function.eval(data), 2 * data)
    np.testing.assert_array_equal(function.grad(data), [[2, 2]])
    if backend == "reference":
        function.save(tmp_path / "model")
        twin = copy.deepcopy(pickle.loads(pickle.dumps(C.load_model(tmp_path / "model"))))
        np.testing.assert_array_equal(twin.clone("clone").eval(data), 2 * data)


def training_step(depth):
    """The work in Python to get a deep network's step ready, as a count of calls, and its nests."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        x = C.input_variable(2)
        model = C.layers.For(range(depth), lambda: C.layers.Dense(2, activation=C.tanh))(x)
        trainer = C.Trainer(model, C.reduce_sum(model), C.sgd(model.parameters, 0.1))
        with C.debugging.use_backend("reference"):
            trainer.train_minibatch([[1, 2]])
        ((lowered,),) = [plan._general.values() for plan in trainer._step.plans.values()]
        steps = build_schedule(lowered.stages[-1].program, Target()).steps
    finally:
        sys.setprofile(None)
    return calls, {step.work for step in steps if isinstance(step.work, Nest)}


def test_work_grows_as_depth_does_and_kernels_not_at_all():
    (few, small), (many, large) = training_step(40), training_step(160)
    assert many < 4.2 * few
    assert small == large


def outer_product():
    x = C.input_variable((10**6, 32))
    return x, C.times_transpose(x, x, name="pairs")


def test_a_result_that_is_too_large_is_named(backend):
    x, pairs = outer_product()
    line = outer_product.__code__.co_firstlineno + 2
    message = (
        rf"named 'pairs' \(test_sizes.py, line {line}\): .*1000000, 1000000\) takes 4,000.0 GB"
    )
    with pytest.raises(MemoryError, match=message):
        C.reduce_max(C.tanh(pairs)).eval(np.zeros((1, *x.shape), "f"))


def test_a_size_beyond_64_bits_is_named(backend):
    parts = [C.input_variable((10**5,) + (1,) * rank) for rank in range(4)]
    total = C.plus(*parts, name="all")
    with pytest.raises(MemoryError, match="plus"):
        total.eval({x: np.ones((1, *x.shape), "f") for x in parts})


def test_a_function_is_usable_after_too_large_a_batch():
    rows = C.unpack_batch(C.input_variable(1))
    pairs = C.times_transpose(rows, rows)
    with pytest.raises(MemoryError, match="times"):
        pairs.eval(np.ones((10**6, 1), "f"))
    np.testing.assert_array_equal(pairs.eval([[1], [2]]), [[1, 2], [2, 4]])


def test_the_steps_that_a_gradient_keeps(backend):
    x = C.input_variable(10**6, needs_gradient=True)
    grown, _ = C.scan(lambda v, _: (v * v, None), x, length=10**6)
    with pytest.raises(MemoryError, match=r"steps that a loop keeps: .*\(1000000, "):
        grown.grad(np.full((1, 10**6), 2, "f"))


def test_a_parameter_that_is_too_large_is_named():
    with pytest.raises(MemoryError, match=r"the parameter 'W': .*\(1000000, 1000000\)"):
        C.layers.Dense(10**6)(C.input_variable(10**6))
