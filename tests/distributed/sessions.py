"""Checks of sessions and checkpoints on several ranks, against one process."""

import contextlib
import re

import numpy as np
import pytest

import graphkit as C
from tests.distributed.common import assert_close, assert_same_on_all_ranks, normal, state
from tests.distributed.launching import ROOT
from tests.distributed.training import adam, alone, blockwise, parallel


def _file(folder, rank):
    """Eleven sequences of 1 to 6 steps."""
    rows = iter(normal(0, 66, 3))
    lines = [
        "{} |x {} {} |y {}\n".format(k, *next(rows)) for k in range(11) for _ in range(k % 6 + 1)
    ]
    (path := folder / f"data{rank}.txt").write_text("".join(lines))
    return path


def _session(path, wrap, samples, checkpoint=None, seed=0, drops=False, **options):
    """Trains a recurrent model. Returns its values, and what cross-validation has found."""
    x, y = C.sequence.input_variable(2), C.sequence.input_variable(1)
    with C.default_options(init=C.glorot_uniform(seed=seed)):
        h = C.layers.Recurrence(C.layers.RNNStep(3, activation=C.tanh))(x)
        loss = C.squared_error(C.layers.Dense(1)(C.dropout(h, 0.3, seed=1) if drops else h), y)

    def source(**options):
        streams = C.io.StreamDefs(x=C.io.StreamDef("x", 2), y=C.io.StreamDef("y", 1))
        return C.io.MinibatchSource(C.io.CTFDeserializer(str(path), streams), **options)

    data, found = source(**options), []
    trainer = C.Trainer(None, (loss, loss), wrap(adam(loss.parameters)))
    C.training_session(
        trainer,
        data,
        9,
        {x: data["x"], y: data["y"]},
        max_samples=samples,
        checkpoint_config=C.CheckpointConfig(checkpoint, 30 if checkpoint else None),
        cv_config=C.CrossValidationConfig(source(max_sweeps=1), 30, 7, lambda *x: found.append(x)),
    ).train()
    return state(loss), np.array(found)


def _assert_alike(ours, theirs):
    assert_close(ours[0], theirs[0])
    assert_close(ours[1][-1], theirs[1][-1])
    assert theirs[1][-1, 2] == 36


def check_a_session_reads_what_one_process_would(rank, ranks, folder):
    path = _file(folder, rank)
    for options in ({"max_sweeps": 2}, {"max_sweeps": 2, "truncation_length": 2}):
        theirs = _session(path, alone, None, **options)
        for after in (0, 7):  # 7 is within a group of truncated sequences
            wrap = lambda x, after=after: parallel(x, after)  # noqa: E731
            _assert_alike(_session(path, wrap, None, seed=rank, **options), theirs)


def check_any_number_of_ranks_resumes(rank, ranks, folder):
    path = _file(folder, rank)
    for name, options in [("whole", {}), ("truncated", {"truncation_length": 2})]:
        for samples in (40, 70, 100):  # only stopping at the same points gives the same minibatches
            theirs = _session(path, alone, samples, folder / f"{name}{rank}", **options)
        shared = folder / f"shared-{name}"
        if rank == 0:
            _session(path, alone, 40, shared, **options)
        C.Communicator().barrier()
        _session(path, parallel, 70, shared, seed=rank + 1, **options)
        if rank == 1:
            _assert_alike(_session(path, alone, 100, shared, seed=5, **options), theirs)
        C.Communicator().barrier()


def check_resuming_repeats_an_unbroken_run(rank, ranks, folder):
    """With the state of quantization, block momentum and each rank's dropout."""
    x, rows = C.input_variable(300), normal(rank, 6, 2, 300)
    for wrap in (lambda x: parallel(x, 0, 1), lambda x: blockwise(x, 4 * ranks)):
        losses = [C.reduce_sum(C.tanh(C.dropout(x * C.parameter(300, k), 0.5))) for k in (1, 2)]
        first, second = (C.Trainer(None, y, wrap(adam(y.parameters))) for y in losses)
        for batch in rows[:3]:
            first.train_minibatch(batch)
        first.save_checkpoint(folder / "model", {"rank": rank})
        assert second.restore_from_checkpoint(folder / "model") == {"rank": rank}
        for trainer in (first, second):
            for batch in rows[3:]:
                trainer.train_minibatch(batch)
        assert_close(state(losses[1]), state(losses[0]), 0)
    with pytest.raises(RuntimeError, match="rank 0 is at save_checkpoint"):
        first.train_minibatch(rows[0]) if rank else first.save_checkpoint(folder / "model")


def check_function_train_on_arrays(rank, ranks, _):
    """The last minibatch of a sweep has one sample, which ends the sweep for all."""
    results = []
    for wrap in (parallel, alone):
        x, y = C.input_variable(3), C.input_variable(1)
        loss = C.squared_error(C.layers.Dense(1, init=0.5)(x), y)
        data = normal(0, 13, 3), normal(1, 13, 1)
        history = loss.train(
            data, 4, parameter_learners=[wrap(adam(loss.parameters))], max_epochs=2
        )
        results.append([*state(loss), *[x.loss for x in history.epoch_summaries]])
    assert_close(*results)


def check_sources_that_differ_are_refused(rank, ranks, folder):
    x, w = C.input_variable(1), C.parameter(1)
    with pytest.raises(ValueError, match="the ranks' sources differ"):
        (w * x).train((normal(rank, 9, 1),), parameter_learners=[parallel(C.sgd([w], 1))])
    with pytest.raises(ValueError, match="the ranks' sources differ"):
        _session(_file(folder, rank), parallel, 40, randomization_seed=rank)


def check_the_examples_of_the_manual(rank, ranks, folder):
    """They are fenced as `py`, so that the manual's own tests do not start MPI."""
    page = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    session, own_loop, split = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    names = {}
    with contextlib.chdir(folder):
        exec(session, names)
        assert names["history"].epoch_summaries[-1].samples == 1000
        exec(own_loop, names)
        assert names["trainer"].total_number_of_samples_seen == 1000
        assert_same_on_all_ranks(state(names["scores"]))
        exec(split, names)


def check_one_rank_can_end_a_session(rank, ranks, _):
    x, w = C.input_variable(1), C.parameter(1)
    source = C.io.MinibatchSourceFromData({"x": normal(0, 20, 1)})
    trainer = C.Trainer(None, w * x, blockwise(C.sgd([w], 0.1), 1000))
    stopping = C.CrossValidationConfig(frequency=8, callback=lambda *_: rank != 1)
    C.training_session(trainer, source, 4, {x: source["x"]}, None, 100, None, stopping).train()
    assert trainer.total_number_of_samples_seen == 8
    assert_same_on_all_ranks(w.value)
