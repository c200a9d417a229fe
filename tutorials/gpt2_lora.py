"""Load GPT-2's weights by name, check its logits, teach it a text with LoRA, and export it.

The model is DistilGPT2 by Hugging Face (Apache 2.0). The first run downloads its 350 MB from
huggingface.co, unless `--model` names a folder that holds `config.json`, `tokenizer.json` and
`model.safetensors`.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from tqdm import trange

import graphkit as C
from graphkit.layers import Dense, Embedding, MultiHeadAttention

REPOSITORY = "distilbert/distilgpt2"
FILES = "config.json", "tokenizer.json", "model.safetensors"
RANK, STEPS, RATE, ADAPTED = 8, 60, 5e-3, (".Wq", ".Wv")
#: The first `PROMPT` tokens are the cue for the rest.
TEXT = (
    "The best way to train a model is to build its graph once and let graphkit compile each step."
)
PROMPT, TOLERANCE = 8, 1e-3
#: The ends of GPT-2's names, and of the paths in `gpt2`.
RENAMED = {
    "wte.weight": "wte.E",
    "wpe.weight": "wpe.E",
    "attn.c_proj.weight": "attn.Wo",
    "attn.c_proj.bias": "attn.bo",
    "c_fc.weight": "c_fc.W",
    "c_fc.bias": "c_fc.b",
    "c_proj.weight": "c_proj.W",
    "c_proj.bias": "c_proj.b",
}


def gpt2(config: dict[str, Any]) -> C.Function:
    """From tokens to the logits of each next one. The layers have the names that GPT-2's have."""
    width, epsilon = config["n_embd"], config["layer_norm_epsilon"]

    def norm(name: str) -> C.Function:
        # GPT-2 adds epsilon to the variance, and `LayerNormalization` to the deviation.
        weight, bias = C.parameter(width, 1, name="weight"), C.parameter(width, name="bias")

        @C.BlockFunction("Norm", name)
        def normalize(x: Any) -> Any:
            return C.rms_normalization(x - C.reduce_mean(x, axis=-1), weight, -1, epsilon) + bias

        return normalize

    def block(name: str) -> C.Function:
        @C.BlockFunction("Transformer", name)
        def transform(x: Any) -> Any:
            attention = MultiHeadAttention(width, config["n_head"], causal=True, name="attn")
            x = x + attention(norm("ln_1")(x))
            hidden = Dense(4 * width, input_rank=1, name="mlp.c_fc")(norm("ln_2")(x))
            return x + Dense(width, input_rank=1, name="mlp.c_proj")(C.gelu(hidden, "tanh"))

        return transform

    tokens = C.input_variable(C.FreeDimension, name="tokens")
    places = C.cumsum(C.ones_like(tokens), axis=0) - 1
    with C.default_options(init=0):  # the file has the values
        words = Embedding(width, name="wte")(C.one_hot(tokens, config["vocab_size"]))
        x = words + Embedding(width, name="wpe")(C.one_hot(places, config["n_positions"]))
        for k in range(config["n_layer"]):
            x = block(f"h.{k}")(x)
    return C.times(norm("ln_f")(x), C.transpose(words.E, (1, 0)), name="logits")


def by_path(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """GPT-2's arrays under the paths in `gpt2`."""
    weights = {}
    for name, array in arrays.items():
        layer, _, role = name.partition("c_attn.")
        if role:  # one array holds the query's, the key's and the value's
            for part, values in zip("qkv", np.split(array, 3, axis=-1), strict=True):
                weights[layer + {"weight": "W", "bias": "b"}[role] + part] = values
        else:
            end = next((x for x in RENAMED if name.endswith(x)), "")
            weights[name.removesuffix(end) + RENAMED.get(end, "")] = array
    return weights


def in_numpy(arrays: dict[str, np.ndarray], config: dict[str, Any], tokens: np.ndarray) -> Any:
    """The same logits for one text, from the file's own arrays and without graphkit."""

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        deviation = np.sqrt(x.var(1, keepdims=True) + config["layer_norm_epsilon"])
        x = (x - x.mean(1, keepdims=True)) / deviation
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    count = len(tokens)
    x = arrays["wte.weight"][tokens].astype(np.float64) + arrays["wpe.weight"][:count]
    for h in [f"h.{k}" for k in range(config["n_layer"])]:
        stacked = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        query, key, value = stacked.reshape(count, 3, config["n_head"], -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(count), query @ key.mT / np.sqrt(key.shape[-1]), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ value
        x = x + linear(mixed.transpose(1, 0, 2).reshape(count, -1), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        u = u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2
        x = x + linear(u, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ arrays["wte.weight"].T


def tune(model: C.Function, tokens: np.ndarray, path: Path) -> list[float]:
    """Learn a change of low rank to some matrices, save it, and add it in. Gives the losses."""
    adapted, factors = {}, []
    for name, weight in C.named_weights(model).items():
        if name.endswith(ADAPTED):
            rows, columns = weight.shape
            down = C.parameter((rows, RANK), C.normal(rows**-0.5), name=f"{name}.down")
            up = C.parameter((RANK, columns), 0, name=f"{name}.up")
            adapted[weight] = weight + down @ up
            factors += [down, up]
    logits = C.apply(model, adapted)
    following = C.one_hot(C.constant(tokens[1:], dtype=np.float32), model.shape[-1])
    loss = -C.reduce_sum(C.log_softmax(logits, axis=-1) * following) / (len(tokens) - 1)
    trainer, losses = C.Trainer(logits, loss, C.adamw(factors, RATE, weight_decay=0)), []
    for _ in trange(STEPS, desc=f"{sum(x.value.size for x in factors):,} numbers"):
        trainer.train_minibatch(tokens[None, :-1].astype(np.float32))
        losses.append(trainer.previous_minibatch_loss_average)

    C.save_weights(logits, path, only=["*.down", "*.up"])
    for weight, merged in zip(adapted, C.nested.evaluate(list(adapted.values())), strict=True):
        weight.value = merged
    return losses


def continued(logits_of: Callable[[np.ndarray], np.ndarray], tokens: np.ndarray) -> list[int]:
    """The prompt, and then the likeliest token each time, up to the length of the text."""
    written = tokens[:PROMPT].tolist()
    while len(written) < len(tokens):
        written.append(int(logits_of(np.float32([written]))[0, -1].argmax()))
    return written


def plot(own: np.ndarray, wanted: np.ndarray, losses: list[float], path: Path) -> None:
    """Save the last token's logits against NumPy's, and the learning curve."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set(title="Pretrained logits", xlabel="in NumPy", ylabel="in graphkit")
    left.plot(wanted[-1], own[-1], ".")
    right.set(title="LoRA", xlabel="step", ylabel="nats for each token")
    right.plot(losses)
    figure.savefig(path, dpi=150)


def main() -> None:
    """Load, compare, tune, export, and let onnxruntime write."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    parser.add_argument("--model", type=Path, help="folder of another GPT-2")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    stem = options.output / "gpt2_lora"

    settings, vocabulary, weights = [
        options.model / name if options.model else Path(hf_hub_download(REPOSITORY, name))
        for name in FILES
    ]
    config = json.loads(settings.read_text(encoding="utf-8"))
    tokenizer = Tokenizer.from_file(str(vocabulary)).compile()
    tokens = np.array(tokenizer.encode(TEXT).ids)

    model = gpt2(config)
    arrays = {k.removeprefix("transformer."): x for k, x in C.read_weights(weights).items()}
    C.load_weights(model, by_path(arrays), skip="*.attn.bias")  # those are the causal masks
    (own,), wanted = model.eval(np.float32([tokens])), in_numpy(arrays, config, tokens)
    difference, before = np.abs(own - wanted).max(), continued(model.eval, tokens)

    losses = tune(model, tokens, stem.with_suffix(".safetensors"))
    plot(own, wanted, losses, stem.with_suffix(".png"))
    model.save(stem.with_suffix(".onnx"))
    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"))
    after = continued(lambda rows: session.run(["logits"], {"tokens": rows})[0], tokens)

    print(f"logits: {difference:.6f} at most from NumPy's, which reach {np.abs(wanted).max():.0f}")
    print(f"loss:   {losses[-1]:.3f} nats for each token, from {losses[0]:.3f}; files in {stem}.*")
    print(f"before, in graphkit:   {tokenizer.decode(before)!r}")
    print(f"after, in onnxruntime: {tokenizer.decode(after)!r}")
    if not (difference <= TOLERANCE and after == tokens.tolist()):
        sys.exit(f"the logits differ by over {TOLERANCE}, or the export does not recite the text.")


if __name__ == "__main__":
    main()
