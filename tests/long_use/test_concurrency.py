"""Threads, forked and spawned workers, and processes that share a cache."""

import hashlib
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkit as C
from graphkit import ir
from tests.long_use.jobs import Job, output_of, start

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def hasty_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def together(task, count=4):
    barrier = threading.Barrier(count)

    def run(_):
        barrier.wait()
        return task()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.usefixtures("hasty_threads")
def test_threads_that_build_the_same_node_get_one():
    first, *others = together(lambda: [ir.Iota(n, ir.INT32)() for n in range(20_000)])
    assert all(nodes == first for nodes in others)


@pytest.mark.usefixtures("hasty_threads")
def test_threads_race_to_the_first_call(backend):
    job = Job()
    data = {job.x: job.feed()[job.x]}
    results = together(lambda: job.model.eval(data))
    np.testing.assert_array_equal(
        results, [job.model.clone("share", {job.x: job.x}).eval(data)] * 4
    )


def trained_with_a_new_kernel(job):
    assert C.softplus(C.input_variable(17)).eval(np.zeros(17, "f")) == pytest.approx(np.log(2))
    return job.train()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_trains_as_its_parent_would(method):
    job = Job()
    job.train()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(trained_with_a_new_kernel, [job]).get(300) == job.train()


def test_a_fork_while_another_thread_is_inside_a_training_step():
    job, is_inside, may_go_on = Job(), threading.Event(), threading.Event()
    job.train()

    class Slow(dict):
        def items(self):
            is_inside.set()
            may_go_on.wait()
            return super().items()

    thread = threading.Thread(target=job.trainer.train_minibatch, args=[Slow(job.feed())])
    thread.start()
    assert is_inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=job.train)
    child.start()
    may_go_on.set()
    thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def print_a_run():
    print(hashlib.sha256(Job().train(10)).hexdigest(), C.debugging.compiled_kernel_count())


def test_a_run_repeats_bit_for_bit_while_processes_fill_one_cache(tmp_path):
    def launch(seed):
        settings = {"PYTHONHASHSEED": str(seed), "GRAPHKIT_NUM_THREADS": str(seed)}
        return start(print_a_run, GRAPHKIT_CACHE_DIR=str(tmp_path), **settings)

    cold = [output_of(process).split() for process in [launch(1), launch(2)]]
    digest, compiled = output_of(launch(3)).split()
    assert [digest] * 2 == [run[0] for run in cold]
    assert int(compiled) == 0 < sum(int(run[1]) for run in cold)


def print_free_lengths(data):
    function, x = pickle.loads(data)
    assert function.output.known.shape == (ir.symbol(str(x.known.shape[0])),)
    assert ir.symbol(str(x.known.shape[0])) in {*function.output.known.shape}
    assert C.input_variable(1).serial > x.serial
    with C.debugging.use_backend("reference"):
        print((function + x).eval(np.ones((1, 3), "f")))


def test_a_pickle_keeps_its_meaning_in_another_process():
    x = C.input_variable(C.FreeDimension)
    printed = output_of(start(print_free_lengths, pickle.dumps((x * 2, x))))
    assert printed.strip() == "[[3. 3. 3.]]"
