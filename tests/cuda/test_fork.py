"""CUDA does not survive a fork, and a child is told so."""

import multiprocessing

import pytest

import graphkit as C
from tests.cuda.test_training import Job

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(work):
    """What it returns or raises there."""
    receiver, sender = multiprocessing.Pipe()

    def report():
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    child = multiprocessing.get_context("fork").Process(target=report, daemon=True)
    child.start()
    assert receiver.poll(60)
    child.join()
    return receiver.recv()


def test_a_child_cannot_use_the_gpu(gpu):
    job = Job().train(gpu)
    error = in_child(lambda: job.train(gpu))
    assert isinstance(error, RuntimeError) and 'get_context("spawn")' in str(error)
    error = in_child(lambda: C.gpu(0))
    assert isinstance(error, ValueError) and "after a fork" in str(error)
    assert in_child(C.all_devices) == (C.cpu(),)
    job.train(gpu)


def test_a_child_has_only_the_values_that_were_read_before(gpu):
    w = C.parameter(100, init=1)
    C.Trainer(None, C.reduce_sum(w), C.sgd([w], 0.25)).train_minibatch({}, device=gpu)
    for read in (lambda: w.value, (w + 1).eval):
        assert "newest values on GPU 0" in str(in_child(read))
    assert w.value[0] == 0.75
    assert in_child(lambda: w.value[0]) == 0.75
