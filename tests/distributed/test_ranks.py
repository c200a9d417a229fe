"""The checks of `collectives`, `layouts`, `training` and `sessions`, on real ranks."""

import functools
import json

import pytest

from tests.distributed.launching import launch
from tests.distributed.on_ranks import CHECKS

ON_BOTH = ["data_parallel_compiled", "synchronized_batch_normalization_compiled", "a_split_network"]
#: Three ranks tell more mistakes apart, but every rank pays for a slow check.
ON_TWO = [
    "compiled_with_an_empty_batch",
    "refusals",
    "a_split_model_has_one_minibatch_and_one_dropout_mask",
    "a_session_reads_what_one_process_would",
    "any_number_of_ranks_resumes",
]
ON_OPEN_MPI = [
    "communicator",
    "values_and_two_derivatives",
    "scalars_halves_and_files",
    "large_arrays_travel_in_pieces",
    "ranks_that_disagree_get_an_error",
    "any_number_of_ranks_resumes",
]
NAMES = {
    ("mpich", 2): ON_BOTH + ON_TWO,
    ("mpich", 3): [name for name in CHECKS if name not in ON_TWO],
    ("openmpi", 2): ON_OPEN_MPI,
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    @functools.cache
    def run(mpi, ranks):
        folder = tmp_path_factory.mktemp("ranks")
        return folder, launch(ranks, "on_ranks", folder, *NAMES[mpi, ranks], mpi=mpi)

    return run


@pytest.mark.parametrize(("mpi", "ranks", "name"), [(*job, x) for job in NAMES for x in NAMES[job]])
def test_on_every_rank(jobs, mpi, ranks, name):
    folder, job = jobs(mpi, ranks)
    assert job.returncode == 0, job.stdout + job.stderr
    found = [json.loads((folder / f"rank{k}.json").read_text())[name] for k in range(ranks)]
    assert not any(found), "\n".join(f"rank {k}: {text}" for k, text in enumerate(found) if text)
