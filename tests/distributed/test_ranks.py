"""The checks of `collectives`, `layouts`, `training` and `sessions`, on real ranks."""

import functools
import json

import pytest

from tests.distributed.launching import launch
from tests.distributed.on_ranks import CHECKS

#: Three ranks tell more mistakes apart, so two repeat only the comparisons with one process.
NAMES = {
    3: list(CHECKS),
    2: [
        "data_parallel_compiled",
        "synchronized_batch_normalization_compiled",
        "a_split_network",
        "function_train_on_arrays",
    ],
}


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
