"""Two training steps of whole models, on two samples."""

import importlib

import numpy as np
import pytest

import graphkit as C
from tests.cuda.test_plans import BENCHMARKS

MODELS = ["resnet18", "mobilenet", "unet", "recommender", "graph_network", "twin_critics"]
MODELS += ["vision_transformer", "atari"]  # the attention of gpt takes a minute to emulate


@pytest.mark.parametrize("name", MODELS)
def test_the_losses_are_those_of_the_cpu(name, gpu, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "models")
    models, others, toolkits = map(importlib.import_module, ("models", "others", "toolkits"))
    batch, formula, optimiser = (vars(models) | vars(others))[name](np.random.default_rng(0), False)
    batch, losses = [x[:2] for x in batch], {}
    for backend in ("cpu", "cuda"):
        step = toolkits.Graphkit("cpu", set()).trainer(formula, batch, optimiser)
        with C.debugging.use_backend(backend):
            losses[backend] = [step(batch), step(batch)]
    first, second = losses["cpu"]
    assert losses["cuda"][0] == pytest.approx(first, rel=1e-5)
    assert losses["cuda"][0] - losses["cuda"][1] == pytest.approx(first - second, rel=1e-2)
