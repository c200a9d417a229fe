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
NAMES = {2: ON_BOTH + ON_TWO, 3: [name for name in CHECKS if name not in ON_TWO]}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    @functools.cache
    def run(ranks):
        folder = tmp_path_factory.mktemp("ranks")
        return folder, launch(ranks, "on_ranks", folder, *NAMES[ranks])

    return run


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in (2, 3) for name in NAMES[n]])
def test_on_every_rank(jobs, ranks, name):
    folder, job = jobs(ranks)
    assert job.returncode == 0, job.stdout + job.stderr
    found = [json.loads((folder / f"rank{k}.json").read_text())[name] for k in range(ranks)]
    assert not any(found), "\n".join(f"rank {k}: {text}" for k, text in enumerate(found) if text)
