"""Find the ripples on a pond that form a picture 256 steps later.

The simulation is one `scan`, and the surface at the start is the only parameter.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

#: Cells for each step. Above 0.7, the simulation is unstable.
WAVE_SPEED = 0.5
DAMPING, RATE = 0.002, 0.05
#: The loss must fall by this factor.
GOAL = 10
FRAMES = 5


def face(size: int) -> np.ndarray:
    """The target: a smiling face, with a mean height of 0."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    radius = np.hypot(x, y)
    outline, mouth = abs(radius - 0.8) < 0.06, (abs(radius - 0.5) < 0.06) & (y > 0.2)
    picture = outline | mouth | (np.hypot(abs(x) - 0.3, y + 0.25) < 0.12)
    return (picture - picture.mean()).astype(np.float32)


def advance(state: tuple, _: None) -> tuple:
    """One step of the wave equation, between fixed shores. It also reports the new height."""
    u, speed = state
    curvature = C.compute(
        u.shape,
        lambda i, j: u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j],
        boundary="zero",
    )
    speed = (1 - DAMPING) * speed + WAVE_SPEED**2 * curvature
    height = u + speed
    return (height, speed), height


def plot(film: np.ndarray, target: np.ndarray, losses: list[float], path: Path) -> None:
    """Save some frames of the film, the target, and the learning curve."""
    figure = Figure(figsize=(16, 2.6), layout="constrained")
    *panels, curve = figure.subplots(1, FRAMES + 2)
    shown = {f"step {k}": film[k] for k in np.linspace(0, len(film) - 1, FRAMES, dtype=int)}
    for axes, (title, height) in zip(panels, (shown | {"target": target}).items(), strict=True):
        axes.imshow(height, cmap="RdBu_r", vmin=-1.2, vmax=1.2)
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="mean squared error", xlabel="update")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Optimise the first surface, and draw what becomes of it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--short", action="store_true", help="a smaller pond, and fewer steps")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "inverse_wave.png"
    size, steps, updates = (32, 64, 100) if options.short else (128, 256, 200)

    start, target = C.parameter((size, size), init=0), face(size)
    (end, _), heights = C.scan(advance, (start, C.zeros_like(start)), length=steps)
    loss = C.reduce_mean(C.square(end - target))

    learner = C.adam([start], RATE, 0.9, variance_momentum=0.999, minibatch_size=C.learners.IGNORE)
    trainer = C.Trainer(end, loss, learner)
    losses = []
    for _ in trange(updates, desc="updates"):
        trainer.train_minibatch({})
        losses.append(trainer.previous_minibatch_loss_average)
    plot(np.concatenate([[start.value], heights.eval()]), target, losses, path)

    fall = losses[0] / losses[-1]
    print(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last; picture in {path}")
    print(f"fall: {fall:.1f} times, on {size} x {size} cells through {steps} steps")
    if not fall >= GOAL:
        sys.exit(f"the loss did not fall {GOAL} times.")


if __name__ == "__main__":
    main()
