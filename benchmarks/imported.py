"""Import other toolkits' ONNX models, and compare them with onnxruntime's results and speed.

Columns: the time of a call at the last of three sizes, onnxruntime's time over graphkit's, the
seconds from loading to the first result, and the programs compiled for the three sizes (one, if the
sizes stayed free). Then the largest differences from onnxruntime: of the imported model, and of its
export after a gradient step.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import timing

TOLERANCE = 1e-4
#: (batch, length), where the length is that of a sequence or of an image's side.
SIZES = [(1, 33), (3, 47), (16, 64)]
FROM_PYTORCH = ["policy", "resnet", "lstm", "encoder"]
EXPORTERS = ["torchscript", "dynamo"]
NAMES = [f"{model}-{exporter}" for model in FROM_PYTORCH for exporter in EXPORTERS] + ["minilm"]

Feed = dict[str, np.ndarray]


def sample(name: str, batch: int, length: int) -> Feed:
    """Random inputs for a model."""
    rng = np.random.default_rng(batch)
    if name == "minilm":
        tokens = rng.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
        return {"input_ids": tokens, "attention_mask": 1 * mask, "token_type_ids": 0 * tokens}
    shapes = {"policy": (17,), "resnet": (3, length, length + 2)}
    shape = shapes.get(name.split("-")[0], (length, 128))
    return {"x": rng.standard_normal((batch, *shape), np.float32)}


def export_from_pytorch(name: str, path: Path) -> None:
    """Save a model with free sizes. This runs in the peer's Python."""
    import torch
    from torch import nn

    def normalized(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Residual(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first = normalized(inputs, outputs, 3, stride)
            self.second = normalized(outputs, outputs, 3, 1)
            self.shortcut = nn.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True)
            self.head = nn.Linear(256, 10)

        def forward(self, x: Any) -> Any:
            return self.head(self.lstm(x)[0])

    class Attending(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.split = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 3 * 128))
            self.join = nn.Linear(128, 128)
            self.mix = nn.Sequential(
                nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)
            )

        def forward(self, x: Any) -> Any:
            heads = self.split(x).view(x.size(0), x.size(1), 3, 4, 32).permute(2, 0, 3, 1, 4)
            seen = nn.functional.scaled_dot_product_attention(*heads.unbind(0))
            x = x + self.join(seen.transpose(1, 2).flatten(2))
            return x + self.mix(x)

    def policy() -> nn.Module:
        hidden = [nn.Linear(17, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()]
        return nn.Sequential(*hidden, nn.Linear(256, 6), nn.Softmax(1))

    def resnet() -> nn.Module:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = [normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100)]
        return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)

    def encoder() -> nn.Module:
        if exporter == "torchscript":  # tracing PyTorch's own layer would fix the length
            return nn.Sequential(Attending(), Attending())
        layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
        return nn.Sequential(nn.TransformerEncoder(layer, 2))

    torch.manual_seed(0)
    kind, exporter = name.split("-")
    model = {"policy": policy, "resnet": resnet, "lstm": Tagger, "encoder": encoder}[kind]().eval()
    free = {"policy": {}, "resnet": {2: "height", 3: "width"}}.get(kind, {1: "length"})
    free = {0: "batch", **free}
    if exporter == "dynamo":
        options: dict[str, Any] = {
            "dynamic_shapes": (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
        }
    else:
        options = {"dynamo": False, "dynamic_axes": {"x": free}}
    example = torch.from_numpy(sample(name, 2, 70)["x"])
    torch.onnx.export(model, (example,), path, input_names=["x"], **options)


def model_file(name: str, options: argparse.Namespace) -> Path:
    """Download or export a model."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = options.folder / f"{name}.onnx"
    if not path.exists():
        command = [options.peer_python, __file__, name, "--export", path]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"PyTorch could not export {name}:\n{done.stderr}")
    return path


def difference(model: Any, path: Path, feeds: list[Feed]) -> float:
    """The largest difference between graphkit's results and onnxruntime's for a file."""
    session = onnxruntime.InferenceSession(path)
    pairs = [(model.eval(feed), session.run(None, feed)[0]) for feed in feeds]
    return np.max([np.abs(a - b).max() if a.shape == b.shape else np.inf for a, b in pairs])


def compare(name: str, options: argparse.Namespace) -> bool:
    """Print a model's row, and return whether all is well."""
    import graphkit as C
    from graphkit.graph.run.plan import Plan

    path, feeds = model_file(name, options), [sample(name, *sizes) for sizes in SIZES]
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
    parser.add_argument("--export", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no model {unknown.pop()}")
    onnxruntime.set_default_logger_severity(3)  # PyTorch declares some free lengths as fixed
    if options.export:
        return export_from_pytorch(options.names[0], options.export)
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        results = [compare(name, options) for name in options.names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
