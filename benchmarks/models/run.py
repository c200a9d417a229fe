"""Train whole models side by side, and print graphkit's speed-up over the fastest peer.

Run it with the Python that has graphkit. A step takes a batch and returns the loss. A time counts
only if the first loss, and its fall over three steps, agree with the first toolkit's. On a GPU the
batch is already on the device for every toolkit. Columns: median step, time from import to the
first step with empty kernel caches, peak memory of the process, first loss and its fall.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from toolkits import TOOLKITS, Batch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for the benchmarks' common modules
import memory

Figures = dict[str, Any]
# The relative differences from the first toolkit within which a time counts.
TOLERANCES = {"loss": 0.01, "fall": 0.1}


def on_device(name: str, batch: Batch) -> Batch:
    """The batch on the GPU. graphkit reads PyTorch's tensors where they are."""
    if name == "jax":
        return importlib.import_module("jax").device_put(batch)
    return [importlib.import_module("torch").as_tensor(x, device="cuda") for x in batch]


def work(module: str, model: str, toolkit: str, device: str, seconds: str) -> None:
    """One process: take the first steps, say so, wait to be alone, and time."""
    name, *variant = toolkit.split("-")
    describe = getattr(importlib.import_module(module), model)
    batch, formula, optimiser = describe(np.random.default_rng(0), device == "cuda")
    start = time.perf_counter()
    step = TOOLKITS[name](device, set(variant)).trainer(formula, batch, optimiser)
    losses, first = [step(batch)], time.perf_counter() - start
    batch = on_device(name, batch) if device == "cuda" else batch
    losses += [step(batch) for _ in range(3)]
    print("ready", flush=True)
    input()
    times: list[float] = []
    deadline = time.perf_counter() + float(seconds)
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - start)
    costs = {"ms": 1e3 * statistics.median(times), "first": first, "mb": memory.peak_mb()}
    print(json.dumps({**costs, "loss": losses[0], "fall": losses[0] - losses[-1]}))


class Worker:
    """A process that does `work` for one model and one toolkit."""

    def __init__(self, model: str, toolkit: str, options: argparse.Namespace) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`figures` closes it)
        caches = [] if options.warm else ["GRAPHKIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"]
        environment = os.environ | dict.fromkeys(caches, self.folder.name)
        python = sys.executable if toolkit.startswith("graphkit") else options.peer_python
        settings = options.module, model, toolkit, options.device, str(options.seconds)
        self.process = subprocess.Popen(
            ["timeout", str(options.limit), python, __file__, "--work", *settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
            env=environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )

    def wait(self) -> Self:
        """Wait until it has taken its first steps, or has failed."""
        for line in self.process.stdout:
            if line == "ready\n":
                break
        return self

    def figures(self) -> Figures:
        """Let it time its steps, and return its figures or its error."""
        with self.folder, self.errors:
            output, _ = self.process.communicate("\n")
            if self.process.returncode == 0:
                return json.loads(output.splitlines()[-1])
            self.errors.seek(0)
            lines = self.errors.read().strip().splitlines() or [f"exit {self.process.returncode}"]
            return {"error": lines[-1][:140]}


def agrees(row: Figures, want: Figures) -> bool:
    """Whether two toolkits trained the same model."""
    return "error" not in want and all(
        abs(row[key] / want[key] - 1) < most for key, most in TOLERANCES.items()
    )


def report(model: str, rows: dict[str, Figures]) -> float:
    """Print one model's rows; return graphkit's speed-up, or 0 where it has none to show."""
    want, valid = next(iter(rows.values())), {}
    for toolkit, row in rows.items():
        if "error" in row:
            figures = f" FAILED: {row['error']}"
        else:
            figures = "{ms:10.3f} ms{first:8.1f} s{mb:7.0f} MB{loss:10.4f}{fall:10.5f}".format(
                **row
            )
            if agrees(row, want):
                valid[toolkit] = row["ms"]
            else:
                figures += "  DISAGREES"
        print(f"{model:14} {toolkit:20}{figures}", flush=True)
    ours = valid.pop("graphkit", None)
    if not (ours and valid):
        return 0
    best = min(valid, key=valid.__getitem__)
    print(f"{model:15} graphkit is {valid[best] / ours:.2f}x as fast as {best}", flush=True)
    return valid[best] / ours


def compare(models: list[str], options: argparse.Namespace) -> list[float]:
    """Time some models, one process at a time, and return graphkit's speed-ups."""
    started = {}
    if options.together:
        started = {(m, t): Worker(m, t, options) for m in models for t in options.toolkits}
        for worker in started.values():
            worker.wait()

    def figures(model: str, toolkit: str) -> Figures:
        return (started.get((model, toolkit)) or Worker(model, toolkit, options).wait()).figures()

    return [report(m, {t: figures(m, t) for t in options.toolkits}) for m in models]


def main() -> None:
    """Compare the models named on the command line, or all of the module's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument(
        "--toolkits",
        nargs="+",
        default=["torch", "torch-compile", "jax", "graphkit"],
        help="a name, then its variants: see toolkits.py",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--module", default="models", help="where the models are, such as others")
    parser.add_argument("--peer-python", default=sys.executable, help="has PyTorch and JAX")
    parser.add_argument("--seconds", type=float, default=2, help="how long each is timed")
    parser.add_argument("--limit", type=int, default=900, help="seconds for one process")
    parser.add_argument("--warm", action="store_true", help="keep the kernel caches")
    parser.add_argument(
        "--together",
        type=int,
        default=0,
        metavar="N",
        help="compile N models at once, on a machine with many cores; timing is still alone",
    )
    options = parser.parse_args()
    names = options.models or [m.__name__ for m in importlib.import_module(options.module).MODELS]
    speedups, count = [], options.together or 1
    for first in range(0, len(names), count):
        speedups += compare(names[first : first + count], options)
    mean = statistics.geometric_mean(speedups) if all(speedups) else 0
    print(f"{mean:.2f} is the geometric mean, and {min(speedups):.2f} the least")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(*sys.argv[2:])
    else:
        main()
