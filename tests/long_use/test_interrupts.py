"""Ctrl-C, and being killed."""

import itertools
import signal
import time

import numpy as np
import pytest

import graphkit as C
from tests.long_use.jobs import output_of, start


def press_ctrl_c_after(seconds):
    """They count processor time, so a busy machine changes nothing."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


@pytest.fixture
def ctrl_c_after():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGVTALRM)}
    yield press_ctrl_c_after
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def counted_up_to(limit):
    def count(start):
        return C.while_loop(lambda n: C.less(n, limit), lambda n: n + 1, start, max_steps=10**9)

    return C.scan(lambda total, _: (total + count(limit * 0), None), limit * 0, length=3)[0]


def test_a_loop_that_pauses_loses_no_turn():
    limit = C.input_variable((), np.float64)
    assert counted_up_to(limit).eval([1_000_003]) == 3_000_009


def test_a_long_loop_stops_promptly_and_training_goes_on(ctrl_c_after):
    limit, weight = C.input_variable((), np.float64), C.parameter((), dtype=np.float64)
    loss = weight * C.stop_gradient(counted_up_to(limit))
    trainer = C.Trainer(None, loss, C.sgd([weight], 1.0))
    trainer.train_minibatch([1])
    began = time.process_time()
    ctrl_c_after(0.1)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_minibatch([3e8])
    assert time.process_time() - began < 3  # the whole loop takes over ten times as long
    assert (weight.value, trainer.total_number_of_samples_seen) == (-3, 1)
    trainer.train_minibatch([2])
    assert weight.value == -9


def test_a_timed_step_makes_all_its_updates_or_none(ctrl_c_after, monkeypatch):
    x = C.input_variable(200)
    loss = C.reduce_sum(C.layers.For(range(3), lambda: C.layers.Dense(200, C.tanh))(x))
    trainer = C.Trainer(None, loss, learner := C.sgd(loss.parameters, 0.001))
    ctrl_c_after(0)
    with C.debugging.profile() as report:
        trainer.train_minibatch(np.ones((4, 200), "f"))
        outcomes = set()
        for last in range(len(report.kernels)):

            def press(schedule, step, seconds, partners, last=last):
                if step == last:
                    signal.raise_signal(signal.SIGINT)

            monkeypatch.setattr(report, "_record", press)
            before = {p: p.value for p in loss.parameters}
            seen = learner.total_number_of_samples_seen()
            with pytest.raises(KeyboardInterrupt):
                trainer.train_minibatch(np.ones((4, 200), "f"))
            outcomes.add(changed := sum((p.value != old).any() for p, old in before.items()))
            assert learner.total_number_of_samples_seen() == seen + 4 * bool(changed)
    assert outcomes == {0, len(loss.parameters)}


def interrupt_the_first_call():
    function = C.input_variable(2) + 1
    for count in itertools.count():
        try:
            press_ctrl_c_after(0.004 * 1.3**count)
            result = function.eval([[1, 2]])
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except KeyboardInterrupt:
            continue
        return print(count > 0, result)


def test_the_compiler_survives(tmp_path):
    process = start(interrupt_the_first_call, GRAPHKIT_CACHE_DIR=str(tmp_path))
    assert output_of(process).strip() == "True [[2. 3.]]"


def trainer_of_two_parameters():
    first, second = C.parameter(300_000), C.parameter(300_000)
    return C.Trainer(first + second, C.reduce_sum(first + second), C.sgd([first, second], 1.0))


def save_for_ever(folder):
    trainer = trainer_of_two_parameters()
    for number in itertools.count(1):
        for parameter in trainer.model.parameters:
            parameter.value = number
        trainer.model.save(f"{folder}/model")
        trainer.save_checkpoint(f"{folder}/run", number)
        print(number, flush=True)


@pytest.mark.parametrize("name", ["model", "run.ckp"])
def test_kill_during_a_save_leaves_whole_files(name, tmp_path):
    with start(save_for_ever, str(tmp_path)) as process:
        try:
            assert process.stdout.readline() == "1\n"
            while not list(tmp_path.glob(f".graphkit-*/{name}")):
                assert process.poll() is None
        finally:
            process.kill()
    trainer = trainer_of_two_parameters()
    number = trainer.restore_from_checkpoint(tmp_path / "run")
    assert all((x.value == number).all() for x in trainer.model.parameters)
    for saved in ("model", "run"):
        (value,) = np.unique([x.value for x in C.load_model(tmp_path / saved).parameters])
        assert value >= 1
