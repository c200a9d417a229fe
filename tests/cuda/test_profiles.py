"""The debugging tools on a GPU. In the simulator, every kernel takes a millisecond."""

import re

import numpy as np
import pytest

import graphkit as C
from tests.cuda.test_training import Job, assert_trained_for, convnet, lstm, mlp


@pytest.mark.parametrize("build", [mlp, convnet, lstm])
def test_a_profile_changes_no_result(build, gpu):
    with C.debugging.profile() as report:
        job = Job(build).train(gpu, gpu, gpu)
    assert_trained_for(job, 3, build)
    assert {x.calls for x in report.kernels} == {0, 3}
    assert sum(x.seconds for x in report.kernels) > 0


@pytest.mark.parametrize("build", [mlp, convnet, lstm])
def test_every_launch_is_timed_once_and_every_step_is_named(build, simulator, gpu):
    job, before = Job(build), simulator.clock
    with C.debugging.profile() as report:
        job.train(gpu, gpu, gpu)
    assert simulator.calls["cuGraphLaunch"] == 2
    assert sum(x.seconds for x in report.kernels) == pytest.approx(
        (simulator.clock - before) / 1000
    )
    partners = " ".join(re.findall(r"\(with steps? (.*)\)", str(report)))
    named = {x.step for x in report.kernels if x.calls} | set(
        map(int, re.findall(r"\d+", partners))
    )
    assert named == {x.step for x in report.kernels}


def test_a_sum_in_two_launches_is_one_row(simulator, gpu):
    x = C.input_variable(200_000)
    with C.debugging.profile() as report:
        C.reduce_sum(x).eval(np.ones((1, 200_000), "f"), device=gpu)
    assert simulator.calls["cuLaunchKernel"] == 2
    assert [(x.calls, x.seconds) for x in report.kernels] == [(1, 0.002)]


def test_each_call_is_timed_on_its_own_device(simulator, gpu):
    f, data = C.input_variable(3) * 2, np.ones((1, 3), "f")
    with C.debugging.profile() as report:
        for device in (C.cpu(), gpu, None, gpu):
            f.eval(data, device=device)
    assert [x.calls for x in report.kernels] in ([2, 2], [4])
    assert simulator.calls["cuEventElapsedTime"] == 2


def test_checked_mode_runs_on_the_gpu_and_undoes_an_update(simulator, gpu):
    job = Job().train(gpu)
    simulator.calls.clear()
    C.debugging.set_checked_mode(True)
    try:
        with pytest.raises(RuntimeError, match="found NaN"):
            job.trainer.train_minibatch(job.feed | {job.x: np.full((2, 9), np.nan)}, device=gpu)
    finally:
        C.debugging.set_checked_mode(False)
    assert simulator.calls["cuLaunchKernel"]
    assert_trained_for(job.train(gpu), 2)
