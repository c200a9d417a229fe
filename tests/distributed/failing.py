"""A session in which rank 1 may fail: failing FOLDER HOW. It prints when it does, or the result."""

import os
import signal
import sys
import time
from pathlib import Path

import graphkit as C
from tests.distributed.common import normal


def fail(how):
    print("failing at", time.time(), flush=True)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exits":
        sys.exit(0)
    raise OSError("the disk is on fire")


def train(folder, wrap, how=None):
    class Failing(C.logging.ProgressWriter):
        def on_training_update_end(self):
            if how and self.total_training_updates() == 3 and C.Communicator.rank() == 1:
                fail(how)

    x = C.input_variable(3)
    loss = C.squared_error(C.layers.Dense(1, init=0.5)(x), 1)
    trainer = C.Trainer(None, loss, wrap(C.adam(loss.parameters, 0.1, 0.9)), Failing())
    source = C.io.MinibatchSourceFromData({"x": normal(0, 50, 3)})
    saving = C.CheckpointConfig(Path(folder, "model"), 10)
    with C.debugging.use_backend("reference"):
        C.training_session(trainer, source, 5, {x: source["x"]}, None, 100, saving).train()
    return loss


if __name__ == "__main__":
    folder, how = sys.argv[1:]
    if how == "early" and os.environ["PMI_RANK"] == "1":
        fail(how)
    train(folder, C.data_parallel_distributed_learner, None if how == "never" else how)
    C.Communicator.finalize()
