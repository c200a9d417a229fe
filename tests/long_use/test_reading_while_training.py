"""Whatever copies values during another thread's training gets those of one step."""

import contextlib
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkit as C
from graphkit.graph.data import pausing

PATIENCE = 60


class Descent(C.UserLearner):
    def update(self, gradients, count, sweep_end):
        for parameter, gradient in gradients.items():
            parameter.value -= gradient
        return True


class Run:
    """After n steps, every element of both parameters is -n."""

    def __init__(self, learner=C.sgd, writers=None, parameters=None):
        self.x, self.learner = C.input_variable(1), learner
        self.parameters = a, b = parameters or [C.parameter(300_000), C.parameter(300_000)]
        self.loss = (C.reduce_sum(a) + C.reduce_sum(b)) * self.x
        self.trainer = C.Trainer(None, self.loss, learner([a, b], 1.0), writers)

    def step(self):
        self.trainer.train_minibatch({self.x: np.ones((1, 1), np.float32)})

    @contextlib.contextmanager
    def training(self):
        """Gives a function that waits for one more step."""

        def train():
            while not done.is_set():
                self.step()
                stepped.set()

        def wait_for_step():
            stepped.clear()
            assert stepped.wait(PATIENCE)

        done, stepped = threading.Event(), threading.Event()
        (thread := threading.Thread(target=train, daemon=True)).start()
        try:
            yield wait_for_step
        finally:
            done.set()
            thread.join(PATIENCE)
        assert not thread.is_alive()


def values(function):
    return [x.value for x in (*function.parameters, *function.constants)]


def with_count(trainer):
    return [*values(trainer.loss_function), np.array(-trainer.total_number_of_samples_seen)]


def saved(run, path, **options):
    run.loss.save(path, **options)
    return [x.value for x in C.load_model(path).parameters]


def checkpointed(run, path):
    run.trainer.save_checkpoint(path)
    other = Run(run.learner)
    other.trainer.restore_from_checkpoint(path)
    return with_count(other.trainer)


COPIES = {
    "save": saved,
    "export": lambda run, path: saved(run, path, format=C.ModelFormat.ONNX, verify=True),
    "checkpoint": checkpointed,
    "clone": lambda run, _: values(run.loss.clone("clone")),
    "freeze": lambda run, _: values(run.loss.clone("freeze")),
    "deepcopy": lambda run, _: with_count(copy.deepcopy(run.trainer)),
    "pickle": lambda run, _: with_count(pickle.loads(pickle.dumps((run.loss, run.trainer)))[1]),
    "list": lambda run, _: [x.value for x in pickle.loads(pickle.dumps(run.parameters))],
    "value": lambda run, _: [run.parameters[0].value],
}


@pytest.mark.parametrize("learner", [C.sgd, Descent])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_of_one_step(how, learner, tmp_path):
    run, steps = Run(learner), set()
    with run.training() as wait_for_step:
        for _ in range(40 if how == "value" else 5):
            wait_for_step()
            found = np.concatenate([x.ravel() for x in COPIES[how](run, tmp_path / "m")])
            assert np.ptp(found) == 0
            steps.add(found[0])
    assert len(steps) > 1


def test_a_kept_pickler_or_a_failed_copy_does_not_stop_training():
    run, pickler = Run(), pickle.Pickler(io.BytesIO())
    with run.training() as wait_for_step:
        pickler.dump(run.loss)
        wait_for_step()
        with pytest.raises(TypeError) as kept:
            copy.deepcopy([run.loss, threading.Lock()])
        wait_for_step()
        wait_for_step()
    assert kept.traceback
    assert not pausing.pauses


def test_a_busy_reader_does_not_stop_training():
    run = Run()
    with run.training() as wait_for_step:
        wait_for_step()
        assert len({run.parameters[0].value[0] for _ in range(300)}) > 2


def test_a_step_may_wait_for_threads_that_read(tmp_path):
    class Pooled(Descent):
        def update(self, gradients, *rest):
            return pool.submit(super().update, gradients, *rest).result(PATIENCE)

    class Saver(C.logging.ProgressWriter):
        def on_write_training_update(self, *_):
            pool.submit(run.loss.save, tmp_path / "m").result(PATIENCE)

    with ThreadPoolExecutor() as pool:
        (run := Run(Pooled, Saver(1))).step()
    assert C.load_model(tmp_path / "m").parameters[0].value[0] == -1


def test_two_steps_may_copy_each_others_values():
    class Copying(Descent):
        def update(self, *arguments):
            both_inside.wait(PATIENCE)
            clones.append(first.loss.clone("freeze"))
            return True

    both_inside, clones, first = threading.Barrier(2), [], Run(Copying)
    runs = first, Run(Copying, parameters=first.parameters)
    threads = [threading.Thread(target=run.step, daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert len(clones) == 2


def test_a_step_without_readers_does_no_more_work(monkeypatch):
    (run := Run()).step()
    pickle.dumps(run.trainer)
    monkeypatch.delattr(pausing.StepLock, "give_way")
    monkeypatch.delattr(pausing.Pause, "__enter__")
    run.step()
    assert run.trainer.total_number_of_samples_seen == 2
