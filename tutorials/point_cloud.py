"""Bend a sphere of points into a knot, with a chamfer loss.

The loss is the squared distance from each point to the nearest of the other cloud, both ways. The
search for it is a plain loop, which `numba_op` makes a part of the compiled training step.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

THICKNESS, RATE = 0.08, 0.03
#: The loss must fall by this factor.
GOAL = 30


@C.numba_op(shape=lambda points, others: points[0])
def nearest(points: np.ndarray, others: np.ndarray, found: np.ndarray) -> None:
    """For each of `points`, the index of the closest of `others`."""
    for i, (x, y, z) in enumerate(points):
        least = np.inf
        for j in range(len(others)):
            squared = (others[j, 0] - x) ** 2 + (others[j, 1] - y) ** 2 + (others[j, 2] - z) ** 2
            if squared < least:
                least, found[i] = squared, j


def gap(points: C.Variable, others: C.Variable) -> C.Function:
    """The mean squared distance to the nearest. An index needs no gradient: `gather` has one."""
    closest = C.gather(others, nearest(points, others))
    return C.reduce_mean(C.reduce_sum_square(points - closest, axis=1))


def sphere(count: int, rng: np.random.Generator) -> np.ndarray:
    """Random points at a distance of 1 from the origin."""
    points = rng.standard_normal((count, 3), np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def knot(count: int, rng: np.random.Generator) -> np.ndarray:
    """Random points around a trefoil."""
    t = rng.uniform(0, 2 * np.pi, count).astype(np.float32)
    curve = np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -np.sin(3 * t)
    return np.stack(curve, axis=1) / 2 + THICKNESS * sphere(count, rng)


def plot(clouds: dict[str, np.ndarray], losses: list[float], path: Path) -> None:
    """Save each cloud, and the learning curve."""
    figure = Figure(figsize=(14, 3.6), layout="constrained")
    for place, (title, points) in enumerate(clouds.items(), 1):
        axes = figure.add_subplot(1, len(clouds) + 1, place, projection="3d", elev=60)
        axes.scatter(*points.T, c=points[:, 2], s=2)
        axes.locator_params(nbins=3)
        axes.set(title=title, xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), zlim=(-1.5, 1.5))
    curve = figure.add_subplot(1, len(clouds) + 1, len(clouds) + 1)
    curve.semilogy(losses)
    curve.set(title="chamfer loss", xlabel="update")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Fit the points to ever new samples of the knot, and draw them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--seed", type=int, default=0, help="seed of the points")
    parser.add_argument("--short", action="store_true", help="fewer points and updates")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path, rng = options.output / "point_cloud.png", np.random.default_rng(options.seed)
    count, updates = (600, 100) if options.short else (2000, 300)

    start = sphere(count, rng)
    points, target = C.parameter(init=start), C.input_variable((count, 3))
    loss = gap(points, target) + gap(target, points)

    rate = C.cosine_schedule(RATE, updates, final=RATE / 100)
    learner = C.adam([points], rate, 0.9, variance_momentum=0.99, minibatch_size=C.learners.IGNORE)
    trainer = C.Trainer(loss, loss, learner)
    losses = []
    for _ in trange(updates, desc="updates"):
        trainer.train_minibatch({target: [knot(count, rng)]})
        losses.append(trainer.previous_minibatch_loss_average)
    plot({"start": start, "fitted": points.value, "target": knot(count, rng)}, losses, path)

    fall = losses[0] / losses[-1]
    print(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last; picture in {path}")
    print(f"fall: {fall:.1f} times, with {count:,} points")
    if not fall >= GOAL:
        sys.exit(f"the loss did not fall {GOAL} times.")


if __name__ == "__main__":
    main()
