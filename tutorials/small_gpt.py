"""Train a small GPT on the text of Python's own help, and sample from it with a key/value cache."""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import graphkit as C
from graphkit.layers import Dense, Embedding, LayerNormalization, MultiHeadAttention, Sequential

CONTEXT, MINIBATCH, HEADS = 96, 16, 4
PROMPT = "The value of the "


def corpus() -> tuple[np.ndarray, np.ndarray]:
    """The alphabet, and the text as positions in it. No paragraph comes twice."""
    paragraphs = [" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")]
    prose = [x for x in dict.fromkeys(paragraphs) if x.isascii() and re.match("[A-Z].{80}", x)]
    return np.unique(
        list(" ".join(np.random.default_rng(0).permutation(prose))), return_inverse=True
    )


class Gpt:
    """A transformer that predicts each next letter."""

    def __init__(self, letters: int, width: int, depth: int) -> None:
        def norm() -> C.Function:
            return LayerNormalization(axis=-1)

        self.letters, self.width = letters, width
        with C.default_options(init=C.normal(0.05)):
            self.embedding, self.places = Embedding(width), Embedding(width)
            self.head = Sequential([norm(), Dense(letters, input_rank=1)])
            self.blocks = [
                (
                    norm(),
                    MultiHeadAttention(width, HEADS, causal=True),
                    Sequential(
                        [norm(), Dense(4 * width, C.gelu, input_rank=1), Dense(width, input_rank=1)]
                    ),
                )
                for _ in range(depth)
            ]

    def __call__(self, ids: Any, positions: Any, caches: Any = None) -> C.Function:
        """The logits. With a cache for each block, also the next caches."""
        x = self.embedding(C.one_hot(ids, self.letters)) + self.places(
            C.one_hot(positions, CONTEXT)
        )
        later = []
        for k, (norm, attention, feed_forward) in enumerate(self.blocks):
            mixed, *cache = attention(norm(x), cache=caches and caches[k]).outputs
            x = x + mixed
            x = x + feed_forward(x)
            later += cache
        return C.combine(self.head(x), *later)


def train(gpt: Gpt, text: np.ndarray, held_out: np.ndarray, steps: int) -> tuple[np.ndarray, float]:
    """The loss of every step, and that on the held-out text. The whole run is one call."""
    windows = C.input_variable((MINIBATCH, CONTEXT + 1), dynamic_axes=[])
    logs = C.log_softmax(gpt(windows[:, :-1], np.arange(CONTEXT)), axis=-1)
    loss = -C.reduce_sum(logs * C.one_hot(windows[:, 1:], gpt.letters)) / (MINIBATCH * CONTEXT)
    rate = C.warmup_schedule(C.cosine_schedule(5e-3, steps), steps // 20)
    learner = C.adamw(loss.parameters, rate, weight_decay=0.1, gradient_clipping_global_norm=1)

    def random_windows(letters: np.ndarray) -> C.Function:
        starts = C.floor(C.random.uniform((MINIBATCH, 1)) * (len(letters) - CONTEXT))
        return C.gather(letters, starts + np.arange(CONTEXT + 1))

    def step(now: Any, _: None) -> Any:
        weights, state = now
        value = C.apply(loss, weights, random_windows(text))
        return learner.step(weights, C.gradients(value, weights), state), value

    (weights, _), losses = C.scan(step, (loss.parameters, learner.initial_state()), length=steps)
    weights, losses = C.nested.evaluate((weights, losses))
    for parameter, value in zip(loss.parameters, weights, strict=True):
        parameter.value = value
    test = loss(random_windows(held_out))
    return losses, float(np.mean([test.eval() for _ in range(20)]))


def sample(gpt: Gpt, prompt: list[int], rng: np.random.Generator) -> tuple[list[int], float]:
    """Fill the context after a prompt. Also gives how far the cache has moved the logits."""
    ids, positions = [C.input_variable(C.FreeDimension, dynamic_axes=[]) for _ in range(2)]
    shape = C.FreeDimension, 2 * gpt.width
    caches = [C.input_variable(shape, dynamic_axes=[]) for _ in gpt.blocks]
    model, letters = gpt(ids, positions, caches), list(prompt)
    kept = empty = [np.zeros((0, shape[1]), np.float32)] * len(caches)

    def run(start: int, kept: list[np.ndarray]) -> list[np.ndarray]:
        fed = {ids: letters[start:], positions: np.arange(start, len(letters))}
        found = model.eval(fed | dict(zip(caches, kept, strict=True)))
        return [found[output] for output in model.outputs]

    while len(letters) < CONTEXT:  # after the prompt, each call sees one new letter
        logits, *kept = run(len(kept[0]), kept)
        letters.append(np.argmax(logits[-1] / 0.7 + rng.gumbel(size=gpt.letters)))
    return letters, np.abs(run(0, empty)[0][-2] - logits[-1]).max()


def pair_loss(text: np.ndarray, held_out: np.ndarray, letters: int) -> float:
    """That of a model which knows only how often each letter follows each other."""
    counts = np.full((letters, letters), 0.1)
    np.add.at(counts, (text[:-1], text[1:]), 1)
    return -np.log(counts / counts.sum(1, keepdims=True))[held_out[:-1], held_out[1:]].mean()


def plot(losses: np.ndarray, levels: dict[str, float], path: Path) -> None:
    """Save the learning curve."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title="A small GPT", xlabel="step", ylabel="nats for each letter")
    axes.plot(losses, linewidth=0.7, label="training")
    for number, (label, level) in enumerate(levels.items(), 1):
        axes.axhline(level, color=f"C{number}", linestyle="--", label=label)
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    """Train, plot and sample."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--short", action="store_true", help="a smaller model, for a lower goal")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    width, depth, steps, goal = (48, 1, 400, 0.9) if options.short else (96, 3, 2500, 0.55)

    (alphabet, letters), path = corpus(), options.output / "small_gpt.png"
    text, held_out = np.split(letters, [len(letters) * 9 // 10])
    gpt, baseline = Gpt(len(alphabet), width, depth), pair_loss(text, held_out, len(alphabet))
    losses, loss = train(gpt, text, held_out, steps)
    plot(losses, {"held-out text, at the end": loss, "pairs of letters": baseline}, path)
    prompt = list(np.searchsorted(alphabet, list(PROMPT)))
    sampled, difference = sample(gpt, prompt, np.random.default_rng(0))

    print(f"gpt:   {loss:.2f} nats for each letter of held-out text; curve in {path}")
    print(f"pairs: {baseline:.2f} for a table of the letter that follows each letter")
    print(f"cache: {difference:.6f} between the logits with and without it")
    print("".join(alphabet[sampled]))
    if not (loss < goal * baseline and difference < 1e-3):
        sys.exit(f"the loss is over {goal:.0%} of the table's, or the cache changes the logits.")


if __name__ == "__main__":
    main()
