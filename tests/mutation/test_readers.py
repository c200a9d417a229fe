"""A short seeded run for each reader, and proof that the campaign notices each kind of fault."""

import os
import signal

import numpy as np
import pytest

import graphkit as C
from graphkit import ir
from tests.mutation.campaign import MAX_BYTES, campaign
from tests.mutation.readers import READERS, Reader

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

FILES = {
    "ctf": 400,
    "cbf": 400,
    "model": 300,
    "checkpoint": 50,
    "cntk": 150,
    "cntk1": 300,
    "onnx": 300,
}


@pytest.fixture(autouse=True)
def _without_compiling():
    with C.debugging.use_backend("reference"):
        yield


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    counts, faults = campaign(READERS[name], range(FILES[name]), tmp_path)
    assert faults == {}
    assert min(counts["read"], counts["refused"]) > FILES[name] / 20


def spin():
    while True:
        pass


def misstate_a_shape():
    ir.Transpose.reference = lambda self, x: x  # in the child only
    C.transpose(C.input_variable((2, 3)), (1, 0)).eval(np.ones((1, 2, 3), "f"))


FAULTS = {
    f"crash with {-signal.SIGKILL}": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": spin,
    "ValueError at": lambda: np.ones(2) + np.ones(3),
    "MemoryError at": lambda: np.empty(2 * MAX_BYTES, np.uint8),
    "AssertionError at": misstate_a_shape,
}


@pytest.mark.parametrize("expected", FAULTS)
def test_a_fault_is_noticed_and_the_run_goes_on(expected, tmp_path):
    def use(path):
        if path.read_bytes() != b"a sound file":
            FAULTS[expected]()

    reader = Reader(lambda *_: [b"a sound file"], lambda data, rng: b"damaged", use)
    counts, faults = campaign(reader, range(2), tmp_path, max_seconds=0.5)
    assert counts == {"fault": 2}
    assert all(fault.startswith(expected) for fault in faults.values())
    assert (tmp_path / "0.ckp").read_bytes() == b"damaged"
