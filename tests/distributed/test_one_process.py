"""What needs no second rank. MPI is started only in other processes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from graphkit.distributed.quantization import decoded, encoded
from tests.distributed.common import assert_close
from tests.distributed.launching import LOOPBACK, launch


def test_graphkit_trains_without_mpi4py():
    script = """
import sys
sys.modules["mpi4py"] = None
import graphkit as C
C.layers.BatchNormalization(sync=True)(C.input_variable(2))
w = C.parameter(1)
with C.debugging.use_backend("reference"):
    (w * C.input_variable(1)).train(([[-6]],), parameter_learners=[C.sgd([w], 1)])
print(w.value[0])
C.Communicator.rank()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "6.0\n"
    assert "ImportError: distributed training needs graphkit's mpi extra" in run.stderr


def test_ranks_that_cannot_reach_each_other_do_not_train_alone():
    environment = os.environ | LOOPBACK | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    command = [sys.executable, "-c", "import graphkit as C; C.Communicator.rank()"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "4 ranks were started, but MPICH cannot work with their launcher" in run.stderr


def test_block_momentum_agrees_with_cntk():
    job = launch(1, "blocks")
    # What CNTK 2.7 gives for the same script. The last value is from after the checkpoint.
    cntk = [-0.3, -0.58265233, -0.88265234, -1.4405301, -1.74053, -2.2744963]
    assert_close(np.array(job.stdout.split(), float), cntk)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_quantization_sends_that_many_bits_and_never_adds_error(bits, rng):
    blocks = np.float32([rng.normal(size=256), rng.standard_cauchy(256), np.full(256, 3)])
    packed = encoded(blocks, bits)
    assert packed.nbytes == 3 * (8 + 256 * bits // 8)
    errors = np.linalg.norm(decoded(packed, bits) - blocks, axis=1) / np.linalg.norm(blocks, axis=1)
    assert errors[0] < 2.5 / 2**bits
    assert errors[1] < 1
    assert errors[2] == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantization_does_not_hide_a_diverged_gradient(bad):
    blocks = np.ones((2, 256), np.float32)
    blocks[0, 5] = bad
    assert np.isfinite(decoded(encoded(blocks, 1), 1)).all(axis=1).tolist() == [False, True]
