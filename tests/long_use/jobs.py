"""A small training job, and a way to run a function of these tests in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphkit as C

L = C.layers


class Job:
    """It has what a model can keep state in: a loop, dropout, statistics, momenta and noise."""

    def __init__(self):
        self.x, self.y = C.sequence.input_variable(3), C.input_variable(2)
        layers = [L.Fold(L.RNNStep(4)), L.BatchNormalization(), L.Dropout(0.25), L.Dense(2)]
        self.model = L.Sequential(layers)(self.x)
        loss = C.squared_error(self.model, self.y)
        learner = C.adam(self.model.parameters, 0.1, 0.9, gaussian_noise_injection_std_dev=0.01)
        self.trainer = C.Trainer(self.model, (loss, loss), learner)

    def feed(self, seed=0):
        rng = np.random.default_rng(seed)
        steps = [rng.normal(size=(n, 3)).astype("f") for n in (4, 2, 3)]
        return {self.x: steps, self.y: rng.normal(size=(3, 2)).astype("f")}

    def train(self, steps=3):
        for seed in range(steps):
            self.trainer.train_minibatch(self.feed(seed))
        return self.values()

    def values(self):
        return b"".join(x.value.tobytes() for x in (*self.model.parameters, *self.model.constants))


def start(function, *arguments, **settings):
    """A new Python that calls `function` with these literals. `settings` join its environ."""
    code = f"from {function.__module__} import *; {function.__name__}(*{arguments!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GRAPHKIT_BACKEND": "cpu"} | settings,
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        printed = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return printed
