"""Inference beside onnxruntime: the time of a call, of the first call, and the peak memory.

Each runtime has a process of its own for each case, and graphkit's starts with an empty cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import memory
import numpy as np
import onnx_models
import timing
from onnx_models import GPT_HEAD_WIDTH, GPT_HEADS, GPT_LAYERS, Feed

#: For each case: its file, its batches, the length or side of an input, and how far the results
#: may differ. Rounding to 8 bits magnifies the slightest difference.
CASES = {
    "resnet18": ("resnet-torchscript", (1, 16), 224, 1e-4),
    "minilm": ("minilm", (1, 16), 64, 1e-4),
    "vit": ("vit-torchscript", (1, 16), 224, 1e-4),
    "lstm": ("lstm-torchscript", (1, 16), 64, 1e-4),
    "distilgpt2": ("distilgpt2", (1,), 16, 1e-4),
    "minilm-8-bit": ("minilm-8-bit", (1, 16), 64, 0.15),
}
NEW_TOKENS = 48
HEADER = "model        batch       ms onnxruntime speed-up first s peak MB onnxruntime difference"
Model = Callable[[Feed], list[np.ndarray]]


def load_onnxruntime(path: str) -> Model:
    """With its default optimisations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def load_graphkit(path: str) -> Model:
    """As a user would."""
    import graphkit as C

    model = C.load_model(path)
    return lambda feed: list(model.forward(feed)[1].values())


def generate(model: Model, length: int, count: int) -> np.ndarray:
    """The last logits, after a prompt and `count` likeliest tokens."""
    ids = np.arange(1000, 1000 + length)[None]
    past = [np.zeros((1, GPT_HEADS, 0, GPT_HEAD_WIDTH), np.float32)] * (2 * GPT_LAYERS)
    for _ in range(count + 1):
        logits, *past = model({"ids": ids} | {f"past{k}": x for k, x in enumerate(past)})
        ids = logits[:, -1:].argmax(-1)
    return logits


def measure(runtime: str, case: str, batch: str, path: str, seconds: str, saved: str) -> None:
    """Save the result, the median seconds, those up to the first result, and the peak MB."""
    __import__(runtime)
    name, _, length, _ = CASES[case]
    feed, began = onnx_models.sample(name, int(batch), length), time.perf_counter()
    model = globals()[f"load_{runtime}"](path)

    def call(count: int = NEW_TOKENS) -> Any:
        return generate(model, length, count) if case == "distilgpt2" else model(feed)[0]

    call(0)
    first, result = time.perf_counter() - began, call()
    np.savez(saved, result, timing.median_seconds(call, float(seconds)), first, memory.peak_mb())


def in_new_process(runtime: str, case: str, batch: int, path: Path, seconds: float) -> list[Any]:
    """What `measure` saves."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "figures.npz")
        command = [
            sys.executable,
            __file__,
            "--measure",
            runtime,
            case,
            batch,
            path,
            seconds,
            saved,
        ]
        subprocess.run(
            [*map(str, command)], check=True, env=os.environ | {"GRAPHKIT_CACHE_DIR": folder}
        )
        with np.load(saved) as figures:
            return list(figures.values())


def compare(case: str, batch: int, path: Path, seconds: float) -> None:
    """Print one row."""
    (wanted, theirs, _, their_mb), (found, ours, first, our_mb) = [
        in_new_process(runtime, case, batch, path, seconds)
        for runtime in ("onnxruntime", "graphkit")
    ]
    difference = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    print(
        f"{case:12}{batch:6}{1e3 * ours:9.2f}{1e3 * theirs:12.2f}{theirs / ours:8.2f}x{first:8.1f}"
        f"{our_mb:8.0f}{their_mb:12.0f}{difference:11.0e}",
        flush=True,
    )
    if not difference <= CASES[case][-1]:
        sys.exit("the results differ.")


def main() -> None:
    """Compare the chosen cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of {', '.join(CASES)}")
    parser.add_argument("--peer-python", default=sys.executable, help="has torch")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each for")
    parser.add_argument("--folder", type=Path, help="keeps PyTorch's files for the next run")
    parser.add_argument("--measure", nargs=6, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    print(HEADER)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for case in options.cases:
            name, batches, *_ = CASES[case]
            path = onnx_models.model_file(name, folder, options.peer_python)
            for batch in batches:
                compare(case, batch, path, options.seconds)


if __name__ == "__main__":
    main()
