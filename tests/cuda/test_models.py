"""Two training steps of whole models, on two samples."""

import importlib

import numpy as np
import pytest

import graphkit as C
from tests.cuda.test_plans import BENCHMARKS

MODELS = ["resnet18", "mobilenet", "gpt", "unet", "recommender", "graph_network", "twin_critics"]


@pytest.mark.parametrize("name", MODELS)
def test_the_losses_are_those_of_the_cpu(name, gpu, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "models")
    models, toolkits = map(importlib.import_module, ("models", "toolkits"))
    batch, formula, optimiser = getattr(models, name)(np.random.default_rng(0), False)
    batch, losses = [x[: 1 if name == "gpt" else 2] for x in batch], {}
    for backend in ("cpu", "cuda"):
        step = toolkits.Graphkit("cpu", set()).trainer(formula, batch, optimiser)
        with C.debugging.use_backend(backend):
            losses[backend] = [step(batch), step(batch)]
    first, second = losses["cpu"]
    assert losses["cuda"][0] == pytest.approx(first, rel=1e-5)
    assert losses["cuda"][0] - losses["cuda"][1] == pytest.approx(first - second, rel=1e-2)
