"""Ranks that each have a GPU."""

import pytest

import graphkit as C
from tests.cuda.test_training import Job, assert_trained_for
from tests.distributed.launching import launch


def test_two_ranks():
    job = launch(2, "tests.cuda.on_ranks", seconds=120)
    assert job.returncode == 0 and job.stdout.count(" passed") == 2, job.stdout + job.stderr


@pytest.mark.parametrize("name", ["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"])
def test_the_ranks_of_a_machine_take_its_gpus_in_turn(name, simulator, monkeypatch):
    assert C.gpu() == C.gpu(0)
    for rank, number in enumerate([0, 1, 0, 1]):
        monkeypatch.setenv(name, str(rank))
        assert C.gpu() == C.gpu(number)
    with C.debugging.use_backend("cuda"):
        assert (C.input_variable(1) + 1).eval([[1]], as_numpy=False).device == C.gpu(1)


def test_a_job_of_one_rank_keeps_its_gradients_on_the_gpu(simulator, gpu):
    job = Job()
    learner = C.data_parallel_distributed_learner(*job.trainer.parameter_learners)
    job.trainer = C.Trainer(job.model, job.trainer.loss_function, learner)
    job.train(gpu)
    simulator.calls.clear()
    job.train(gpu, gpu)
    assert simulator.calls["bytes down"] < 100
    assert_trained_for(job, 3)
