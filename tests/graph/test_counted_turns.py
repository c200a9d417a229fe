"""The gradient of a while_loop costs the steps that run."""

import numpy as np
import pytest

import graphkit as C
from graphkit.graph.run import turns
from tests.graph.work import largest_values

DATA = np.array([[1, 2, 3], [30, 1, 1], [200, 1, 1]], np.float32)


def grown(x, w, max_steps, until=100):
    return C.while_loop(
        lambda r: C.reduce_sum(r) < until, lambda r: r * w + C.tanh(r), x, max_steps
    )


def in_scan(x, w, n):
    return C.scan(lambda s, _: (grown(s, w, n) / 7, None), x, length=3)[0]


def in_while_loop(x, w, n):
    def body(state):
        return grown(state[0], w, n) / 7, state[1] + 1

    return C.while_loop(lambda state: state[1] < 3, body, (x, 0), n)[0]


MODELS = {
    "alone": grown,
    "one after another": lambda x, w, n: grown(grown(x, w, n) / 9, w, n),
    "in a scan": in_scan,
    "in a while_loop": in_while_loop,
    "in a branch": lambda x, w, n: C.cond(x[0] < 10, lambda x: grown(x, w, n), C.square, x),
    "second derivative": lambda x, w, n: C.square(C.gradients(C.square(grown(x, w, n)), x)),
    "forward mode": lambda x, w, n: C.jvp(grown(x, w, n), x, x),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_gradient_keeps_the_steps_that_run(model, backend):
    x, w = C.input_variable(3, needs_gradient=True), C.parameter(init=[2, 1.5, 1.25])
    expected = model(x, w, 16).grad({x: DATA}, [x, w])
    with largest_values() as largest:
        found = model(x, w, 10**12).grad({x: DATA}, [x, w])
    assert max(largest) <= 16 * DATA.size
    for variable in (x, w):
        np.testing.assert_allclose(found[variable], expected[variable], rtol=1e-5)


def counting_up(max_steps):
    x, w = C.input_variable((), needs_gradient=True), C.parameter((), init=1)
    return x, w, C.while_loop(lambda r: r < 1000, lambda r: r + w, x, max_steps)


def test_each_call_has_its_own_count(backend):
    x, w, y = counting_up(10**9)
    for steps in (3, 700, 0, 8, 64):
        assert y.grad({x: np.float32([1000 - steps])}, [w]) == steps


def test_a_value_needs_no_count():
    _, _, y = counting_up(10**9)
    with largest_values() as programs:
        assert y.eval([990]) == 1000
    assert len(programs) == 1


def test_too_low_a_count_is_made_up_for(monkeypatch):
    monkeypatch.setattr(turns, "_most_turns", lambda *_: C.ir.literal(1, C.ir.INT64))
    x, w, y = counting_up(10**9)
    assert y.grad({x: [500]}, [w]) == 500


def test_an_unfinished_loop_trains_nothing():
    x, w, y = counting_up(10**5)
    trainer = C.Trainer(None, y, C.sgd([w], 1e-3))
    with pytest.raises(ValueError, match="max_steps=100000,"):
        trainer.train_minibatch({x: [-(10**6)]})
    assert w.value == 1
    trainer.train_minibatch({x: [900]})
    assert w.value == pytest.approx(0.9)


def test_backward_counts_with_the_parameters_of_forward():
    x, w, y = counting_up(10**9)
    state, _ = y.forward({x: [900]}, keep_for_backward=y.outputs)
    w.value = np.float32(50)
    assert y.backward(state, {y.output: [1]}, [w])[w] == 100
