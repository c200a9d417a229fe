"""Import other toolkits' ONNX models, and compare them with onnxruntime's results and speed.

Columns: the time of a call at the last of three sizes, onnxruntime's time over graphkit's, the
seconds from loading to the first result, and the programs compiled for the three sizes (one, if the
sizes stayed free). Then the largest differences from onnxruntime: of the imported model, and of its
export after a gradient step.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import timing
from onnx_models import Feed, model_file, sample

TOLERANCE = 1e-4
#: (batch, length), where the length is that of a sequence or of an image's side.
SIZES = [(1, 33), (3, 47), (16, 64)]
FROM_PYTORCH = ["policy", "resnet", "lstm", "encoder"]
EXPORTERS = ["torchscript", "dynamo"]
NAMES = [f"{model}-{exporter}" for model in FROM_PYTORCH for exporter in EXPORTERS] + ["minilm"]


def difference(model: Any, path: Path, feeds: list[Feed]) -> float:
    """The largest difference between graphkit's results and onnxruntime's for a file."""
    session = onnxruntime.InferenceSession(path)
    pairs = [(model.eval(feed), session.run(None, feed)[0]) for feed in feeds]
    return np.max([np.abs(a - b).max() if a.shape == b.shape else np.inf for a, b in pairs])


def compare(name: str, options: argparse.Namespace) -> bool:
    """Print a model's row, and return whether all is well."""
    import graphkit as C
    from graphkit.graph.run.plan import Plan

    path, feeds = (
        model_file(name, options.folder, options.peer_python),
        [sample(name, *sizes) for sizes in SIZES],
    )
    with mock.patch.object(Plan, "_lower", autospec=True, side_effect=Plan._lower) as lower:
        start = time.perf_counter()
        model = C.Function.load(path, format=C.ModelFormat.ONNX)
        model.eval(feeds[0])
        first, imported = time.perf_counter() - start, difference(model, path, feeds)
    own = timing.median_seconds(lambda: model.eval(feeds[-1]), options.seconds)
    session = onnxruntime.InferenceSession(path)
    peer = timing.median_seconds(lambda: session.run(None, feeds[-1]), options.seconds)

    loss = C.reduce_mean(C.square(model - 1), axis=C.Axis.all_static_axes())
    before = loss.eval(feeds[1]).mean()
    learner = C.sgd(model.parameters, C.learning_parameter_schedule(1e-3))
    C.Trainer(model, loss, learner).train_minibatch(feeds[1])
    has_learnt = loss.eval(feeds[1]).mean() < before
    model.save(trained := options.folder / "trained.onnx", format=C.ModelFormat.ONNX)
    exported = difference(model, trained, feeds)

    checks = {
        "results differ": imported <= TOLERANCE and exported <= TOLERANCE,
        "the sizes are not free": lower.call_count == 1,
        "the loss did not fall": has_learnt,
    }
    faults = [fault for fault, holds in checks.items() if not holds]
    print(
        f"{name:20}{1e3 * own:10.3f} ms{peer / own:7.2f}x{first:7.1f} s{lower.call_count:3}"
        f"{imported:8.0e}{exported:8.0e}{' FAILED: ' * bool(faults)}{', '.join(faults)}",
        flush=True,
    )
    return not faults


def main() -> None:
    """Compare the chosen models, and fail if any does."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and onnxscript")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each for")
    parser.add_argument("--folder", type=Path, help="keeps PyTorch's files for the next run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no model {unknown.pop()}")
    onnxruntime.set_default_logger_severity(3)  # PyTorch declares some free lengths as fixed
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        results = [compare(name, options) for name in options.names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
