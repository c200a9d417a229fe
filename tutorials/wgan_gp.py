"""Train a Wasserstein GAN with a gradient penalty on a ring of eight Gaussians.

The critic's loss holds the critic's own gradient, so training it takes a second derivative. The
method is from "Improved Training of Wasserstein GANs" by I. Gulrajani and others (2017).
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

MODES, RADIUS, SPREAD = 8, 2, 0.1
ANGLES = 2 * np.pi * np.arange(MODES) / MODES
CENTRES = RADIUS * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)
NOISE, HIDDEN, MINIBATCH = 4, 64, 128
CRITIC_STEPS, PENALTY, RATE = 5, 0.1, 2e-3


def mixture(count: int, rng: np.random.Generator) -> np.ndarray:
    """Real samples."""
    return rng.normal(rng.choice(CENTRES, count), SPREAD).astype(np.float32)


def network(outputs: int) -> C.Function:
    """Three hidden layers and a linear output."""
    hidden = [C.layers.Dense(HIDDEN, activation=C.relu) for _ in range(3)]
    return C.layers.Sequential([*hidden, C.layers.Dense(outputs)])


def trainer(loss: C.Function, player: C.Function, updates: int) -> C.Trainer:
    """Trains only the parameters of `player`. The other's stay fixed."""
    rate = C.cosine_schedule(RATE, updates * MINIBATCH, final=RATE / 100)
    learner = C.adam(
        player.parameters, rate, 0.5, variance_momentum=0.9, minibatch_size=C.learners.IGNORE
    )
    return C.Trainer(loss, loss, learner)


def train(rounds: int, rng: np.random.Generator) -> tuple[C.Function, C.Function]:
    """The generator, from noise to a point, and the critic, from a point to its score."""
    real, noise = C.input_variable(2), C.input_variable(NOISE)
    fake, critic = network(2)(noise), network(1)

    # The critic's slope should be 1 on the lines from real points to generated ones.
    between = real + C.random.uniform_like(real[0]) * (fake - real)
    slope = C.reduce_l2(C.gradients(critic(between), between))
    critic_loss = critic(fake) - critic(real) + PENALTY * C.square(slope - 1)

    critic_trainer = trainer(critic_loss, critic, rounds * CRITIC_STEPS)
    generator_trainer = trainer(-critic(fake), fake, rounds)
    for _ in trange(rounds, desc="rounds"):
        *for_critic, for_generator = rng.standard_normal((CRITIC_STEPS + 1, MINIBATCH, NOISE), "f")
        for draws in for_critic:
            critic_trainer.train_minibatch({real: mixture(MINIBATCH, rng), noise: draws})
        generator_trainer.train_minibatch({noise: for_generator})
    return fake, critic(real)


def plot(samples: dict[str, np.ndarray], critic: C.Function, path: Path) -> None:
    """Save both kinds of samples, over the critic's contours."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    x, y = np.mgrid[-3:3:100j, -3:3:100j].astype(np.float32)
    scores = critic.eval(np.stack([x.ravel(), y.ravel()], axis=1)).reshape(x.shape)
    for axes, (title, points) in zip(figure.subplots(1, 2), samples.items(), strict=True):
        axes.contour(x, y, scores, levels=15, linewidths=0.5)
        axes.scatter(*points.T, s=3, color="C3", alpha=0.4)
        axes.set(title=f"{title}, and the critic's score", aspect="equal")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Train, and count the generated points at each mode."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--seed", type=int, default=0, help="seed of the samples and the noise")
    parser.add_argument("--short", action="store_true", help="fewer rounds, for a lower goal")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path, rng = options.output / "wgan_gp.png", np.random.default_rng(options.seed)
    rounds, goal = (800, 0.4) if options.short else (6000, 0.8)

    generator, critic = train(rounds, rng)
    fake = generator.eval(rng.standard_normal((4000, NOISE), np.float32))
    plot({"real": mixture(len(fake), rng), "generated": fake}, critic, path)

    shares = (np.linalg.norm(fake[:, None] - CENTRES, axis=2) < 3 * SPREAD).mean(axis=0)
    print(f"near:   {shares.sum():.1%} of the generated points, within 3 deviations of a mode")
    print(f"rarest: {shares.min():.1%} at one of the {MODES} modes; picture in {path}")
    if not (shares.sum() >= goal and shares.min() >= goal / MODES / 2):
        sys.exit(f"under {goal:.0%} of the points are near a mode, or a mode was dropped.")


if __name__ == "__main__":
    main()
