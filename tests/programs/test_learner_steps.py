"""A learner's `step` in a loop does what its `update` does."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphkit as C

F64 = np.float64
COUNTS, SWEEP_ENDS = [3, 5, 2, 4, 1, 6], [0, 1, 0, 0, 1, 0]
MOMENTUM = C.momentum_schedule([0.5, 0.9], epoch_size=7, minibatch_size=2)
EXTRAS = {
    "l1_regularization_weight": 0.01,
    "l2_regularization_weight": 0.1,
    "gradient_clipping_threshold_per_sample": 0.3,
    "gradient_clipping_global_norm": 0.6,
}
LEARNERS = {
    "sgd by sweeps": partial(C.sgd, lr=[0.3, (2, 0.1), 0.2], **EXTRAS),
    "down to 0": partial(C.sgd, lr=C.learning_parameter_schedule([0.1, 0], 1, 9), lazy=True),
    "momentum": partial(C.momentum_sgd, lr=C.cosine_schedule(0.1, 12, 0.01), momentum=MOMENTUM),
    "nesterov": partial(
        C.nesterov, lr=0.1, momentum=0.8, gradient_clipping_with_truncation=False, **EXTRAS
    ),
    "adagrad": partial(C.adagrad, lr=C.warmup_schedule(C.cosine_schedule(0.1, 8, 0.02), 9)),
    "fsadagrad": partial(C.fsadagrad, lr=0.1, momentum=MOMENTUM),
    "adam": partial(C.adam, lr=np.linspace(0.1, 0.01, 300), momentum=MOMENTUM, epoch_size=1),
    "adamax": partial(C.adam, lr=0.1, momentum=0.9, adamax=True),
    "adamw": partial(C.adamw, lr=0.1, weight_decay=0.1),
    "rmsprop": partial(C.rmsprop, lr=0.1, gamma=0.9, inc=1.5, dec=0.7, max=0.03, min=0.008),
    "adadelta": C.adadelta,
}


def trained(learner, gradients, **options):
    def step(now, given):
        return learner.step(now[0], given[0], now[1], *given[1:], **options), None

    first = learner.parameters, learner.initial_state()
    return C.scan(step, first, (gradients, COUNTS, SWEEP_ENDS))[0]


def updated(learner, gradients):
    for k, (count, ends_sweep) in enumerate(zip(COUNTS, SWEEP_ENDS, strict=True)):
        now = {p: x[k] for p, x in zip(learner.parameters, gradients, strict=True)}
        learner.update(now, count, bool(ends_sweep))
    return [p.value for p in learner.parameters]


def problem(rng, dtype=F64):
    shapes = (2, 3), ()
    parameters = [C.parameter(init=rng.normal(size=x), dtype=dtype) for x in shapes]
    return parameters, [rng.normal(size=(len(COUNTS), *x)).astype(dtype) for x in shapes]


@pytest.mark.parametrize("name", LEARNERS)
def test_a_loop_of_steps_is_a_run_of_updates(name, rng, backend):
    parameters, gradients = problem(rng)
    learner = LEARNERS[name](parameters)
    found, state = C.nested.evaluate(trained(learner, gradients))
    with C.debugging.use_backend("reference"):
        wanted = updated(learner, gradients)
    for got, want in zip(found, wanted, strict=True):
        assert_allclose(got, want, rtol=1e-12)
    saved = learner.create_checkpoint()
    assert (state.samples, state.updates, state.sweeps) == saved["progress"]
    for got, want in zip(state.arrays, saved["arrays"], strict=False):
        assert_allclose(got, want, rtol=1e-12)


@pytest.mark.parametrize("name", ["adam", "fsadagrad"])
@pytest.mark.parametrize("format", [C.ModelFormat.CNTKv2, C.ModelFormat.ONNX])
def test_a_run_saves_and_exports(name, format, rng, tmp_path):
    parameters, gradients = problem(rng, np.float32)
    learner = LEARNERS[name](parameters)
    trained(learner, gradients)[0][0].save(tmp_path / "run", format=format)
    with C.debugging.use_backend("reference"):
        found = C.load_model(tmp_path / "run", format=format).eval()
        assert_allclose(found, updated(learner, gradients)[0], rtol=1e-5)


def test_each_seed_may_have_its_own_rate(rng, backend):
    parameters, gradients = problem(rng)
    learner, rates = C.adamw(parameters, 1), np.array([0, 0.01, 0.3])
    found = C.vmap(lambda rate: trained(learner, gradients, learning_rate=rate)[0][0])(rates).eval()
    for got, rate in zip(found, rates, strict=True):
        twin = C.adamw([C.parameter(init=x.value, dtype=F64) for x in parameters], rate)
        assert_allclose(got, updated(twin, gradients)[0], rtol=1e-12)


def test_noise_is_fresh_in_each_step():
    w = C.parameter(2000)
    learner = C.sgd([w], 1, gaussian_noise_injection_std_dev=0.5)
    ((moved,), _) = trained(learner, [np.zeros((6, 2000), "f")])
    assert_allclose(moved.eval().std(), 0.5 * 6**0.5, rtol=0.1)


def test_a_run_has_a_gradient_for_its_rate(backend):
    w, rate = C.parameter(init=2), C.input_variable((), dynamic_axes=[])
    learner = C.sgd([w], 1)

    def step(now, _):
        return learner.step(
            now[0], C.gradients(now[0] ** 2, now[0]), now[1], learning_rate=rate
        ), None

    (final, _), _ = C.scan(step, (w, learner.initial_state()), length=3)
    assert_allclose(C.gradients(final, rate).eval(0.1), -12 * 0.8**2, rtol=1e-6)


W = C.parameter(2)
ADAM = C.adamw([W], 0.1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ADAM.step(W, W, None), "initial_state"),
        (lambda: ADAM.step(W, W, C.sgd([W], 1).initial_state()), "not that of this learner"),
        (lambda: ADAM.step(W, W[0], ADAM.initial_state()), "in each parameter's shape"),
        (lambda: ADAM.step(W, (W, W), ADAM.initial_state()), "gradients has a tuple of 2"),
        (lambda: ADAM.step(W, C.input_variable(2), ADAM.initial_state()), "without a batch axis"),
        (lambda: ADAM.step(W, W, ADAM.initial_state(), 0), "at least one sample"),
        (lambda: ADAM.initial_state(C.layers.Dense(2).parameters), "Apply its layer"),
        (lambda: C.adam([W], 0.1, [0.9, 1]).initial_state(), "momenta from 0 to below 1"),
        (lambda: C.universal(lambda p, g: C.assign(*p, *g), [W]).initial_state(), "has no step"),
    ],
)
def test_a_slip_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


@pytest.mark.parametrize("make", [C.adam, C.fsadagrad])
@pytest.mark.parametrize("slopes", [[1, 0], [0, 0]])
def test_a_step_has_a_derivative_where_a_gradient_is_0(make, slopes):
    w, rate = C.parameter(init=F64([1, 2]), dtype=F64), C.parameter((), 0.1, F64)
    clipping = {"gradient_clipping_threshold_per_sample": 9, "gradient_clipping_global_norm": 9}
    learner = make([w], 0.1, 0.9, gradient_clipping_with_truncation=False, **clipping)
    now, state = w, learner.initial_state()
    for _ in range(2):
        now, state = learner.step(now, now * F64(slopes), state, learning_rate=rate)
    C.debugging.check_gradients(C.square(now), {}, [w, rate])
