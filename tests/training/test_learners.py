"""Each learner against its textbook formula, in float64, on gradients that are given directly."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

RATE, B, B2 = 0.1, 0.8, 0.9
COUNTS = (3, 5, 2, 4, 1)


# Each formula takes the state, the gradient, the rate, the step number and the sample count, and
# returns what to subtract from the parameter.
def sgd(s, g, r, t, n):
    return r * g


def momentum(s, g, r, t, n, decay=lambda n: B, unit_gain=True, nesterov=False):
    b = decay(n)
    push = (1 - b if unit_gain else 1) * r * g
    s["m"] = b * s["m"] + push
    return b * s["m"] + push if nesterov else s["m"]


def adagrad(s, g, r, t, n, averaged=True):
    s["v"] += g**2
    a = (s["v"] + 1e-16) ** -0.5
    return r * g * a / (a.mean() if averaged else 1)


def rmsprop(s, g, r, t, n, averaged=True):
    if t == 1:
        s["v"], s["size"] = g**2, 0.02
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    grown, shrunk = np.minimum(s["size"] * 1.5, 0.025), np.maximum(s["size"] * 0.7, 0.008)
    s["size"], s["g"] = np.where(g * s["g"] > 0, grown, shrunk), g
    a = s["size"] / np.sqrt(s["v"] + 1e-6)
    return r * g * a / (a.mean() if averaged else 1)


def fsadagrad(s, g, r, t, n, first_momentum_step=1):
    s["c"] = B2 * s["c"] + (1 - B2) * n
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    scaled = g * np.minimum(10, np.sqrt(s["c"] / s["v"]))
    if t < first_momentum_step:
        return r * scaled
    s["m"] = B * s["m"] + (1 - B) * scaled
    return r * s["m"]


def adam(s, g, r, t, n):
    s["m"] = B * s["m"] + (1 - B) * g
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    return r * s["m"] * np.sqrt(1 - B2**t) / (1 - B**t) / (np.sqrt(s["v"]) + 0.01)


def adamax(s, g, r, t, n):
    s["m"] = B * s["m"] + (1 - B) * g
    s["v"] = np.maximum(B2 * s["v"], abs(g))
    return r * s["m"] / (1 - B**t) / (s["v"] + 1e-8)


def adadelta(s, g, r, t, n):
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    x = g * np.sqrt((s["d"] + 0.01) / (s["v"] + 0.01))
    s["d"] = B2 * s["d"] + (1 - B2) * x**2
    return r * x


RMSPROP = partial(C.rmsprop, gamma=B2, inc=1.5, dec=0.7, max=0.025, min=0.008)
LEARNERS = {
    "sgd": (C.sgd, sgd),
    "momentum": (partial(C.momentum_sgd, momentum=B), momentum),
    "momentum-full-gain": (
        partial(C.momentum_sgd, momentum=B, unit_gain=False),
        partial(momentum, unit_gain=False),
    ),
    "momentum-per-4-samples": (
        partial(C.momentum_sgd, momentum=C.momentum_schedule(B, minibatch_size=4)),
        partial(momentum, decay=lambda n: B ** (n / 4)),
    ),
    "momentum-time-constant": (
        partial(C.momentum_sgd, momentum=C.momentum_as_time_constant_schedule(10)),
        partial(momentum, decay=lambda n: np.exp(-n / 10)),
    ),
    "nesterov": (partial(C.nesterov, momentum=B), partial(momentum, nesterov=True)),
    "adagrad": (C.adagrad, adagrad),
    "adagrad-unscaled": (
        partial(C.adagrad, need_ave_multiplier=False),
        partial(adagrad, averaged=False),
    ),
    "rmsprop": (RMSPROP, rmsprop),
    "rmsprop-unscaled": (
        partial(RMSPROP, need_ave_multiplier=False),
        partial(rmsprop, averaged=False),
    ),
    "fsadagrad": (partial(C.fsadagrad, momentum=B, variance_momentum=B2), fsadagrad),
    "fsadagrad-late-momentum": (
        partial(C.fsadagrad, momentum=[0, B], variance_momentum=B2, epoch_size=8),
        partial(fsadagrad, first_momentum_step=3),
    ),
    "adam": (partial(C.adam, momentum=B, variance_momentum=B2, epsilon=0.01), adam),
    "adamax": (partial(C.adam, momentum=B, variance_momentum=B2, adamax=True), adamax),
    "adadelta": (partial(C.adadelta, rho=B2, epsilon=0.01), adadelta),
}


def assert_follows(name, rng, mean=False, l1=0.0, l2=0.0, clip=np.inf, truncate=True):
    make, formula = LEARNERS[name]
    w, state = rng.normal(size=(4, 5)), defaultdict(float)
    w[0] *= 1e-3  # small enough for L1 to stop at zero
    parameter = C.parameter(init=w)
    learner = make(
        [parameter],
        RATE,
        minibatch_size=C.IGNORE if mean else None,
        l1_regularization_weight=l1,
        l2_regularization_weight=l2,
        gradient_clipping_threshold_per_sample=clip,
        gradient_clipping_with_truncation=truncate,
    )
    for t, n in enumerate(COUNTS, 1):
        summed = rng.normal(size=w.shape)
        assert learner.update({parameter: summed}, n)
        g, k = (summed / n, 1) if mean else (summed, n)
        if truncate:
            g = np.clip(g, -clip * k, clip * k)
        else:
            g = g * min(1, clip * k / np.linalg.norm(g))
        w = w - formula(state, g + l2 * k * w, RATE / k, t, n)
        w = np.sign(w) * np.maximum(abs(w) - RATE * l1, 0)
        assert_allclose(parameter.value, w, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("name", LEARNERS)
def test_update_follows_formula(name, backend, rng):
    assert_follows(name, rng)


OPTIONS = {
    "l1": {"l1": 0.3},
    "l2": {"l2": 0.2},
    "clip-elements": {"clip": 0.2},
    "clip-norm": {"clip": 1.2, "truncate": False},
    "all": {"l1": 0.3, "l2": 0.2, "clip": 1.2, "truncate": False},
}


@pytest.mark.parametrize("mean", [False, True], ids=["summed", "mean"])
@pytest.mark.parametrize("option", OPTIONS)
def test_options_apply_in_order(option, mean, backend, rng):
    # The options wrap every rule alike, so one rule is enough to try their kernels.
    for name in LEARNERS if backend == "reference" else ["adam"]:
        assert_follows(name, rng, mean, **OPTIONS[option])


@pytest.mark.parametrize("name", ["momentum", "rmsprop", "fsadagrad", "adam"])
def test_reset_smoothed_gradients_starts_afresh(name, backend, rng):
    parameter, gradient = C.parameter((4, 5), dtype=np.float64), rng.normal(size=(4, 5))
    learner = LEARNERS[name][0]([parameter], RATE)
    learner.update({parameter: gradient}, 3)
    first_step, parameter.value = parameter.value, 0
    learner.reset_smoothed_gradients()
    learner.update({parameter: gradient}, 3)
    assert_array_equal(parameter.value, first_step)
    assert learner.total_number_of_samples_seen() == 6
    assert learner.total_number_of_minibatches_seen() == 2


def test_noise_is_fresh_and_has_the_given_spread(backend):
    parameter = C.parameter(20_000)
    learner = C.sgd([parameter], RATE, gaussian_noise_injection_std_dev=0.5)
    for steps in (1, 2):
        learner.update({parameter: np.zeros(20_000)}, 4)
        assert parameter.value.std() == pytest.approx(0.5 * steps**0.5, rel=0.03)


REFUSED = {
    "at least one parameter": lambda p: C.sgd([], RATE),
    "takes parameters": lambda p: C.sgd([C.constant(1)], RATE),
    "must not repeat": lambda p: C.sgd([p, p], RATE),
    "l2_regularization_weight": lambda p: C.sgd([p], RATE, l2_regularization_weight=-1),
    "momenta from 0 to below 1": lambda p: C.adam([p], RATE, 1.0),
    "no gradient": lambda p: C.sgd([p], RATE).update({}, 1),
    "at least one sample": lambda p: C.sgd([p], RATE).update({p: [1, 1]}, 0),
    r"has shape \(3,\)": lambda p: C.sgd([p], RATE).update({p: [1, 1, 1]}, 1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_explained(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message](C.parameter(2))
