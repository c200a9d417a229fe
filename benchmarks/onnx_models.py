"""ONNX files for the benchmarks: downloaded, or exported from PyTorch in the peer's Python."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
DOWNLOADS = {"minilm": "onnx/model.onnx", "minilm-8-bit": "onnx/model_quantized.onnx"}
#: The layers, heads and the width of a head in distilgpt2.
GPT_LAYERS, GPT_HEADS, GPT_HEAD_WIDTH = 6, 12, 64


def sample(name: str, batch: int, length: int) -> Feed:
    """Random inputs for a model."""
    rng = np.random.default_rng(batch)
    if name in DOWNLOADS:
        tokens = rng.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
        return {"input_ids": tokens, "attention_mask": 1 * mask, "token_type_ids": 0 * tokens}
    shapes = {"policy": (17,), "resnet": (3, length, length + 2), "vit": (3, 224, 224)}
    shape = shapes.get(name.split("-")[0], (length, 128))
    return {"x": rng.standard_normal((batch, *shape), np.float32)}


def export_from_pytorch(name: str, path: Path) -> None:
    """Save a model with free sizes."""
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
        def __init__(self, width: int = 128, heads: int = 4) -> None:
            super().__init__()
            self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.join, self.shape = nn.Linear(width, width), (3, heads, width // heads)
            self.mix = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )

        def forward(self, x: Any) -> Any:
            heads = self.split(x).view(x.size(0), x.size(1), *self.shape).permute(2, 0, 3, 1, 4)
            seen = nn.functional.scaled_dot_product_attention(*heads.unbind(0))
            x = x + self.join(seen.transpose(1, 2).flatten(2))
            return x + self.mix(x)

    class VisionTransformer(nn.Module):
        """ViT-S/16."""

        def __init__(self) -> None:
            super().__init__()
            self.patches, self.head = nn.Conv2d(3, 384, 16, 16), nn.Linear(384, 1000)
            self.token = nn.Parameter(torch.randn(1, 1, 384))
            self.places, self.norm = nn.Parameter(torch.randn(197, 384)), nn.LayerNorm(384)
            self.blocks = nn.Sequential(*[Attending(384, 6) for _ in range(12)])

        def forward(self, x: Any) -> Any:
            x = self.patches(x).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(x.size(0), -1, -1), x], 1) + self.places
            return self.head(self.norm(self.blocks(x))[:, 0])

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
    makers = {
        "policy": policy,
        "resnet": resnet,
        "lstm": Tagger,
        "encoder": encoder,
        "vit": VisionTransformer,
    }
    model = makers[kind]().eval()
    free = {"policy": {}, "vit": {}, "resnet": {2: "height", 3: "width"}}.get(kind, {1: "length"})
    free = {0: "batch", **free}
    if exporter == "dynamo":
        options: dict[str, Any] = {
            "dynamic_shapes": (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
        }
    else:
        options = {"dynamo": False, "dynamic_axes": {"x": free}}
    example = torch.from_numpy(sample(name, 2, 70)["x"])
    torch.onnx.export(model, (example,), path, input_names=["x"], **options)


def export_distilgpt2(weights: Path, path: Path) -> None:
    """Save the model, from new tokens and a key/value cache to logits and the next cache."""
    import torch
    from torch.nn import functional

    class Gpt(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            with np.load(weights) as arrays:
                for name, array in arrays.items():
                    self.register_buffer(name.replace(".", "_"), torch.from_numpy(array))

        def pair(self, name: str) -> list[Any]:
            return [getattr(self, f"{name}_{part}") for part in ("weight", "bias")]

        def dense(self, name: str, x: Any) -> Any:
            weight, bias = self.pair(name)
            return torch.addmm(bias, x.view(-1, x.size(-1)), weight).view(*x.shape[:-1], -1)

        def norm(self, name: str, x: Any) -> Any:
            return functional.layer_norm(x, (GPT_HEADS * GPT_HEAD_WIDTH,), *self.pair(name))

        def forward(self, ids: Any, *past: Any) -> Any:
            total = past[0].size(2) + ids.size(1)
            places, present = torch.arange(past[0].size(2), total), []
            x, is_seen = (
                self.wte_weight[ids] + self.wpe_weight[places],
                torch.arange(total) <= places[:, None],
            )
            for k in range(GPT_LAYERS):
                parts = self.dense(f"h_{k}_attn_c_attn", self.norm(f"h_{k}_ln_1", x)).split(768, 2)
                shape = ids.size(0), ids.size(1), GPT_HEADS, GPT_HEAD_WIDTH
                queries, *new = [part.view(shape).transpose(1, 2) for part in parts]
                present += [torch.cat([past[2 * k + n], new[n]], 2) for n in range(2)]
                scores = queries @ present[-2].transpose(2, 3) / GPT_HEAD_WIDTH**0.5
                mixed = torch.where(is_seen, scores, torch.finfo().min).softmax(-1) @ present[-1]
                x = x + self.dense(f"h_{k}_attn_c_proj", mixed.transpose(1, 2).flatten(2))
                hidden = self.dense(f"h_{k}_mlp_c_fc", self.norm(f"h_{k}_ln_2", x))
                x = x + self.dense(f"h_{k}_mlp_c_proj", functional.gelu(hidden, approximate="tanh"))
            return self.norm("ln_f", x) @ self.wte_weight.T, *present

    past = {f"past{k}": torch.zeros(2, GPT_HEADS, 3, GPT_HEAD_WIDTH) for k in range(2 * GPT_LAYERS)}
    free = {"ids": {0: "batch", 1: "new"}} | {name: {0: "batch", 2: "past"} for name in past}
    example = torch.zeros(2, 5, dtype=torch.int64), *past.values()
    torch.onnx.export(Gpt(), example, path, input_names=[*free], dynamic_axes=free, dynamo=False)


def model_file(name: str, folder: Path, peer_python: str) -> Path:
    """Download a model, or export it unless `folder` has it."""
    from huggingface_hub import hf_hub_download

    if name in DOWNLOADS:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", DOWNLOADS[name]))
    if not (path := folder / f"{name}.onnx").exists():
        if name == "distilgpt2":
            from safetensors.numpy import load_file

            arrays = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
            np.savez(
                path.with_suffix(".npz"),
                **{k.removeprefix("transformer."): x for k, x in arrays.items()},
            )
        done = subprocess.run([peer_python, __file__, name, path], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"PyTorch could not export {name}:\n{done.stderr}")
    return path


if __name__ == "__main__":
    wanted, target = sys.argv[1], Path(sys.argv[2])
    if wanted == "distilgpt2":
        export_distilgpt2(target.with_suffix(".npz"), target)
    else:
        export_from_pytorch(wanted, target)
