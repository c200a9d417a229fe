"""Predict a whole distribution with a mixture density network, where one x has several answers.

The task, to invert x = y + 0.3 sin(2 pi y), is from "Mixture Density Networks" by C. Bishop (1994).
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

COMPONENTS, HIDDEN, MINIBATCH, RATE = 8, 32, 256, 0.005
#: By how much the mixture's log-likelihood must beat that of a single Gaussian, in nats.
GOAL = 0.3


def examples(count: int, rng: np.random.Generator) -> np.ndarray:
    """A column of x, and one of y."""
    y = rng.random((count, 1))
    x = y + 0.3 * np.sin(2 * np.pi * y) + rng.normal(0, 0.03, y.shape)
    return np.array([x, y], np.float32)


class Mixture:
    """A network from x to the weights, means and deviations of some Gaussians over y."""

    def __init__(self, components: int) -> None:
        self.x, self.y = C.input_variable(1), C.input_variable(1)
        hidden = 4 * self.x - 2
        for _ in range(2):
            hidden = C.layers.Dense(HIDDEN, activation=C.tanh)(hidden)
        logits, mean, log_deviation = [C.layers.Dense(components)(hidden) for _ in range(3)]

        # In logarithms throughout, so that a far point does not underflow to a density of 0.
        distance = (self.y - mean) * C.exp(-log_deviation)
        log_gaussian = -0.5 * C.square(distance) - log_deviation - 0.5 * np.log(2 * np.pi)
        self.log_density = C.reduce_log_sum_exp(C.log_softmax(logits) + log_gaussian)

        draws = C.random.normal_like(mean) * C.exp(log_deviation) + mean
        self.sample = C.gather(draws, C.random.categorical(logits))

    def fit(self, steps: int, rng: np.random.Generator) -> None:
        """Maximise the likelihood of fresh examples."""
        rate = C.cosine_schedule(RATE, steps * MINIBATCH, final=RATE / 100)
        parameters = self.log_density.parameters
        learner = C.adam(
            parameters, rate, 0.9, variance_momentum=0.99, minibatch_size=C.learners.IGNORE
        )
        trainer = C.Trainer(self.log_density, -self.log_density, learner)
        for _ in trange(steps, desc="minibatches"):
            x, y = examples(MINIBATCH, rng)
            trainer.train_minibatch({self.x: x, self.y: y})

    def score(self, x: np.ndarray, y: np.ndarray) -> float:
        """The mean log-likelihood."""
        return float(self.log_density.eval({self.x: x, self.y: y}).mean())


def plot(x: np.ndarray, answers: dict[str, np.ndarray], path: Path) -> None:
    """Save a panel for each set of answers to `x`."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (title, y) in zip(figure.subplots(1, len(answers)), answers.items(), strict=True):
        axes.scatter(x, y, s=3, alpha=0.4)
        axes.set(title=title, xlabel="x", ylabel="y", ylim=(-0.2, 1.2))
    figure.savefig(path, dpi=120)


def main() -> None:
    """Fit a mixture and a single Gaussian, and compare them on unseen examples."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--seed", type=int, default=0, help="seed of the examples")
    parser.add_argument("--short", action="store_true", help="fewer minibatches")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path, rng = options.output / "mixture_density.png", np.random.default_rng(options.seed)

    mixture, single = Mixture(COMPONENTS), Mixture(1)
    for model in (mixture, single):
        model.fit(2000 if options.short else 5000, rng)
    x, y = examples(4000, rng)
    drawn = {"drawn from the mixture": mixture, "drawn from one Gaussian": single}
    plot(x, {"data": y} | {title: model.sample.eval(x) for title, model in drawn.items()}, path)

    score, baseline = mixture.score(x, y), single.score(x, y)
    print(f"mixture:  {score:.3f} nats of log-likelihood, with {COMPONENTS} Gaussians")
    print(f"baseline: {baseline:.3f} with one; picture in {path}")
    if not score - baseline >= GOAL:
        sys.exit(f"the mixture did not beat one Gaussian by {GOAL}.")


if __name__ == "__main__":
    main()
