"""A failure on one rank ends the job, and the last checkpoint resumes."""

import re
import time

import pytest

import graphkit as C
from tests.distributed.common import assert_close
from tests.distributed.failing import train
from tests.distributed.launching import launch

CAUSES = {
    "early": r"rank 1 raised OSError\('the disk is on fire'\)",
    "raises": r"rank 1 raised OSError\('the disk is on fire'\)",
    "exits": "rank 1 is at the end of its work",
    "killed": r"signal 9|EXIT CODE: 9",
}


def fail(folder, how):
    job = launch(2, "failing", folder, how, seconds=60)
    assert job.returncode != 0
    assert re.search(CAUSES[how], job.stdout + job.stderr), job.stdout + job.stderr
    assert time.time() - float(re.search(r"failing at (\S+)", job.stdout)[1]) < 10


@pytest.mark.parametrize("how", ["early", "exits"])
def test_the_job_ends_with_the_cause(tmp_path, how):
    fail(tmp_path, how)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_rank_that_exits_before_using_mpi_ends_the_job(mpi):
    job = launch(2, "starting", "exits", seconds=40, mpi=mpi)
    assert job.returncode != 0
    # Open MPI's launcher notices by itself if the other rank has started by then.
    assert re.search("has exited before its first use of MPI|exiting improperly", job.stderr)


def test_a_rank_that_never_starts_is_waited_for_up_to_the_limit():
    job = launch(2, "starting", "hangs", seconds=40, GRAPHKIT_START_SECONDS="1")
    assert job.returncode != 0
    assert "rank 0 waits to start, but not all ranks have come within 1 s" in job.stderr


def test_a_late_rank_is_waited_for():
    job = launch(2, "starting", "is late", seconds=60)
    assert (job.returncode, job.stderr) == (0, "")


def test_three_ranks_finish_what_two_began(tmp_path):
    for how, saved in [("raises", 10), ("killed", 20)]:
        fail(tmp_path, how)
        model = C.load_model(tmp_path / "model")
        trainer = C.Trainer(None, model, C.adam(model.parameters, 0.1, 0.9))
        assert trainer.restore_from_checkpoint(tmp_path / "model")["source"]["cursor"] == saved
    job = launch(3, "failing", tmp_path, "never")
    assert job.returncode == 0, job.stderr
    unbroken = train(tmp_path / "alone", lambda learner: learner)
    resumed = C.load_model(tmp_path / "model")
    for ours, theirs in zip(resumed.parameters, unbroken.parameters, strict=True):
        assert_close(ours.value, theirs.value)
