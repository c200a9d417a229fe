"""Tests that two ranks run together, each with two simulated GPUs. `test_ranks.py` starts them."""

import sys

import numpy as np
import pytest

import graphkit as C

if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-qx", "--tb=short", "-p", "no:cacheprovider"]))

from mpi4py import MPI

from graphkit.backends.cuda.libraries import native, nccl
from graphkit.distributed import gpu_sums
from tests.cuda.simulated import at
from tests.cuda.simulated_libraries import StandIn

RANK, WIDTH = C.Communicator.rank(), 3000
INVALID_USAGE = 5


class Nccl(StandIn):
    """The ranks exchange their numbers through MPI, and the stream writes the sum later."""

    def __init__(self, driver):
        super().__init__(driver, nccl.PROTOTYPES)
        self.ranks, self.error, self.fails_to_join = MPI.COMM_WORLD.Dup(), 0, False

    def ncclGetUniqueId(self, place):
        at(place, 128, np.uint8)[:] = np.arange(128) * (RANK + 1)

    def ncclCommInitRank(self, place, size, name, rank):
        assert (size, rank) == (self.ranks.size, self.ranks.rank)
        assert self.ranks.allgather(bytes(name)) == [bytes(range(128))] * size
        self.gpu = self.driver.contexts[-1].number
        if len(set(self.ranks.allgather(self.gpu))) < size or self.fails_to_join:
            return INVALID_USAGE
        at(place, 1, np.int64)[0] = 77

    def ncclAllReduce(self, source, target, count, dtype, operation, communicator, stream):
        assert (operation, communicator, self.gpu) == (0, 77, self.driver.contexts[-1].number)
        own, result = [self.device(x, count, {7: "f4", 8: "f8"}[dtype]) for x in (source, target)]
        self.driver.cuStreamSynchronize(stream)
        total = self.ranks.allreduce(own.copy()) + self.error
        self.driver.enqueue(stream, lambda: np.copyto(result, total))


@pytest.fixture(autouse=True)
def library(simulator, monkeypatch):
    stand_in, find = Nccl(simulator), native.find
    monkeypatch.setattr(native, "find", lambda x: stand_in.library if x == "nccl" else find(x))
    yield stand_in
    gpu_sums._on_gpus.cache_clear()


def trained(device, wrap=None, dtype="f4", shares=(slice(3), slice(3, None))):
    """The weights and the last loss, on a share of the data or, without `wrap`, on all of it."""
    x, w = C.input_variable(WIDTH, dtype), C.parameter(WIDTH, init=0, dtype=dtype)
    loss, learner = C.reduce_mean(C.square(w - x)), C.momentum_sgd([w], 100, 0.5)
    trainer = C.Trainer(None, (loss, 2 * loss), wrap(learner) if wrap else learner)
    for data in np.random.default_rng(0).normal(size=(4, 5, WIDTH)):
        trainer.train_minibatch({x: data[shares[RANK]] if wrap else data}, device=device)
    averages = (
        trainer.previous_minibatch_loss_average,
        trainer.previous_minibatch_evaluation_average,
    )
    return np.append(w.value, averages)


def assert_like_one_process(device, **options):
    found = trained(device, C.data_parallel_distributed_learner, **options)
    np.testing.assert_allclose(found, trained(C.cpu(), **options), 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_gradients_are_summed_on_the_gpus(dtype, simulator):
    assert C.gpu() == C.gpu(RANK)
    assert_like_one_process(C.gpu(), dtype=dtype)
    assert simulator.calls["ncclCommInitRank"] == 1
    assert simulator.calls["ncclAllReduce"] == len(nccl.DTYPES) + 4
    checks, weights = 12 * gpu_sums._CHECKED_NUMBERS, WIDTH * np.dtype(dtype).itemsize
    assert simulator.calls["bytes down"] < checks + weights + 1000


def test_a_rank_without_samples(simulator):
    assert_like_one_process(C.gpu(), shares=(slice(None), slice(0)))
    assert simulator.calls["ncclAllReduce"] == len(nccl.DTYPES) + 4


@pytest.mark.parametrize("obstacle", ["one GPU", "a rank on the CPU", "a rank without NCCL"])
def test_the_host_sums_where_nccl_cannot(obstacle, simulator, library):
    device = {"one GPU": C.gpu(0), "a rank on the CPU": (C.gpu(), C.cpu())[RANK]}.get(obstacle)
    if device is None and RANK:
        library.library = None
    assert_like_one_process(device or C.gpu())
    assert not simulator.calls["ncclCommInitRank"]


@pytest.mark.parametrize(
    ("fault", "words"), [("error", "sums differ"), ("fails_to_join", "status 5")]
)
def test_a_fault_on_one_rank_sends_all_to_the_host(fault, words, library):
    setattr(library, fault, RANK)
    with pytest.warns(UserWarning, match=f"will not use NCCL.*rank 1.*{words}"):
        assert_like_one_process(C.gpu())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda learner: C.data_parallel_distributed_learner(learner, 6),
        lambda learner: C.data_parallel_distributed_learner(learner, num_quantization_bits=16),
        lambda learner: C.block_momentum_distributed_learner(learner, 10),
    ],
)
def test_other_learners_do_what_they_do_on_the_cpu(wrap):
    np.testing.assert_allclose(trained(C.gpu(), wrap), trained(C.cpu(), wrap), 1e-5, 1e-5)


def test_collectives_and_their_gradients():
    x = C.input_variable(2, needs_gradient=True)
    f = C.square(C.distributed.all_gather(C.distributed.all_reduce(x * x) + x))
    data = np.float32([[1, 2]]) + RANK
    np.testing.assert_array_equal(f.grad(data, device=C.gpu()), f.grad(data))
