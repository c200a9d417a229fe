"""When a schedule moves on, and how many samples its value refers to."""

import math

import numpy as np
import pytest

import graphkit as C

schedule = C.learning_parameter_schedule
PER_SAMPLE = C.learning_parameter_schedule_per_sample(1)
PER_MINIBATCH = C.learning_rate_schedule(1, C.UnitType.minibatch)


def step_size(learner, is_sweep_end=False):
    """How far 10 samples, each of gradient 1, move the learner's parameter."""
    (parameter,) = learner.parameters
    parameter.value = 0
    learner.update({parameter: np.full(1, 10)}, 10, is_sweep_end)
    return pytest.approx(-parameter.value[0])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (schedule(3), {0: 3, 10**9: 3}),
        (schedule([3, 2, 1], epoch_size=10), {9: 3, 10: 2, 20: 1, 10**9: 1}),
        (schedule([(2, 3), (0, 1)], epoch_size=10), {19: 3, 20: 1}),
        (schedule([3, 2]), {0: 3, 1: 2}),
        (schedule([3, 2], epoch_size=C.io.FULL_DATA_SWEEP), {0: 3, 1: 2}),
        (C.momentum_as_time_constant_schedule([0, 20], 5), {4: 0, 5: math.exp(-1 / 20)}),
    ],
)
def test_value_after_a_count(values, expected):
    assert {count: values[count] for count in expected} == expected


@pytest.mark.parametrize(
    ("rate", "options", "expected"),
    [
        (1, {}, 1),
        (1, {"minibatch_size": 4}, 2.5),
        (1, {"minibatch_size": C.IGNORE}, 1),
        (schedule(1), {"minibatch_size": 4}, 2.5),
        (schedule(1, 2), {}, 5),
        (schedule(1, 2), {"minibatch_size": 4}, 5),
        (schedule(1, 2), {"use_mean_gradient": True}, 5),
        (schedule(1, C.IGNORE), {"minibatch_size": 4}, 1),
        (PER_SAMPLE, {}, 10),
        (PER_SAMPLE, {"use_mean_gradient": True}, 1),
        (PER_SAMPLE, {"minibatch_size": C.IGNORE}, 10),
        (C.learning_rate_schedule(1, C.UnitType.sample), {}, 10),
        (PER_MINIBATCH, {"minibatch_size": 4}, 1),
    ],
)
def test_unit_of_the_rate(rate, options, expected, backend):
    assert step_size(C.sgd([C.parameter(1)], rate, **options)) == expected


def test_minibatch_size_overrules_use_mean_gradient():
    with pytest.warns(UserWarning, match="overrules"):
        learner = C.sgd([C.parameter(1)], 1, use_mean_gradient=True, minibatch_size=4)
    assert step_size(learner) == 2.5


def test_a_learner_leaves_the_schedule_unchanged_for_others():
    shared = schedule(1)
    C.sgd([C.parameter(1)], shared, minibatch_size=4)
    assert step_size(C.sgd([C.parameter(1)], shared)) == 1
    shared.minibatch_size = 5
    assert step_size(C.sgd([C.parameter(1)], shared)) == 2


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (PER_SAMPLE, 2, 20),
        (schedule(1, 2), schedule(2), 10),
        (1, schedule(2), 2),
        (PER_SAMPLE, PER_MINIBATCH, 1),
        (1, schedule(1, 5), 2),
    ],
)
def test_a_new_rate_keeps_the_old_unit_unless_it_has_its_own(old, new, expected):
    learner = C.sgd([C.parameter(1)], old)
    learner.reset_learning_rate(new)
    assert step_size(learner) == expected


def test_a_new_schedule_counts_from_the_reset():
    learner = C.sgd([C.parameter(1)], [7, 8], epoch_size=10)
    assert [step_size(learner) for _ in range(3)] == [7, 8, 8]
    learner.reset_learning_rate(schedule([1, 2, 3], epoch_size=15))
    assert [step_size(learner) for _ in range(4)] == [1, 1, 2, 3]


def test_without_an_epoch_size_a_list_follows_the_sweeps():
    learner = C.sgd([C.parameter(1)], [1, 2, 3])
    assert [step_size(learner, end) for end in (False, True, True, False)] == [1, 1, 2, 3]
    assert learner.total_number_of_sweeps_seen() == 2


@pytest.mark.parametrize("values", [[], "0.1", None, math.nan, [(-1, 0.1), 0.2], [(0.1, 0.2)]])
def test_a_malformed_schedule_is_refused(values):
    with pytest.raises(ValueError, match="a schedule is a number"):
        schedule(values)
