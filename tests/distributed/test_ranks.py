"""The checks of `collectives`, `layouts`, `training` and `sessions`, on two and three ranks."""

import json

import pytest

from tests.distributed.launching import launch
from tests.distributed.on_ranks import CHECKS


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = launch(request.param, "on_ranks", folder)
    assert job.returncode == 0, job.stdout + job.stderr
    return [json.loads((folder / f"rank{k}.json").read_text()) for k in range(request.param)]


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name):
    failures = [f"rank {k}: {found[name]}" for k, found in enumerate(outcomes) if found[name]]
    assert not failures, "\n".join(failures)
