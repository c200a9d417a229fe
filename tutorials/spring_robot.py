"""Teach a robot of masses and springs to walk, by gradients through its simulation.

A network sets the lengths of the springs. Only their energy is written down: the forces are its
gradient, so training takes a second derivative, through a loop.
"""

import argparse
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from tqdm import trange

import graphkit as C

#: The corners of five squares of 0.1 m: a back of three, and a leg under each end.
SQUARES = [
    [(x + right, y + up) for right in (0, 1) for up in (0, 1)]
    for x, y in [(0, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
]
CORNERS = sorted({corner for square in SQUARES for corner in square})
BODY = 0.1 * np.array(CORNERS, np.float32)
#: The two masses of each spring. A square has one on each side and each diagonal.
SPRINGS = np.array(
    sorted({pair for square in SQUARES for pair in combinations(map(CORNERS.index, square), 2)})
)
FEET = np.flatnonzero(BODY[:, 1] == 0)
REST = np.linalg.norm(BODY[SPRINGS[:, 0]] - BODY[SPRINGS[:, 1]], axis=1, keepdims=True)

#: In metres and seconds, for masses of 1 kg.
TICK, GRAVITY, STIFFNESS, DAMPING = 0.004, 9.8, 4000, 15
GROUND_STIFFNESS, GRIP, SOFTNESS = 8000, 100, 0.002
#: How far a muscle changes its length, and the rhythm that the network hears, in Hz.
STROKE, BEAT = 0.15, 3
HIDDEN, RATE = 32, 0.01
#: In metres for each second.
GOAL = 0.5


def spans(values: C.Variable) -> C.Function:
    """For each spring, the value at its second mass less that at its first."""
    return C.gather(values, SPRINGS[:, 1]) - C.gather(values, SPRINGS[:, 0])


def energy(position: C.Variable, lengths: C.Variable) -> C.Function:
    """That of the springs, of gravity, and of the ground where a mass presses into it."""
    stretch, height = C.reduce_l2(spans(position), axis=1) - lengths, position[:, 1]
    of_masses = GRAVITY * height + GROUND_STIFFNESS / 2 * C.square(C.relu(-height))
    return STIFFNESS / 2 * C.reduce_sum_square(stretch) + C.reduce_sum(of_masses)


def friction(position: C.Variable, velocity: C.Variable) -> C.Function:
    """The forces that have no energy: the ground's grip, and a damper beside each spring."""
    force = -GRIP * C.sigmoid(-position[:, 1] / SOFTNESS) * velocity
    drag = DAMPING * spans(velocity)
    return C.scatter_add(C.scatter_add(force, SPRINGS[:, 0], drag), SPRINGS[:, 1], -drag)


def simulate(controller: C.Function, steps: int) -> C.Function:
    """The positions of the masses after each step."""

    def advance(state: tuple, rhythm: C.Variable) -> tuple:
        position, velocity = state
        posture = 10 * (position - C.reduce_mean(position, axis=0))
        senses = C.splice(rhythm, C.reshape(posture, -1), 0.3 * C.reshape(velocity, -1))
        lengths = REST * (1 + STROKE * controller(senses))
        # The lengths depend on the position too. A gradient for an alias leaves that path out.
        moved = C.alias(position)
        force = friction(position, velocity) - C.gradients(energy(moved, lengths), moved)
        velocity = velocity + TICK * force
        position = position + TICK * velocity
        return (position, velocity), position

    phases = 2 * np.pi * (BEAT * TICK * np.arange(steps)[:, None] + np.arange(8) / 8)
    return C.scan(advance, (BODY, np.zeros_like(BODY)), np.sin(phases, dtype=np.float32))[1]


def plot(film: np.ndarray, distances: list[float], path: Path) -> None:
    """Save the robot at several times, with the tracks of its feet, and the learning curve."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    walk, curve = figure.subplots(2, height_ratios=(1, 2))
    for shade, step in enumerate(np.linspace(0, len(film) - 1, 5, dtype=int)):
        walk.add_collection(LineCollection(film[step, SPRINGS], color="C0", alpha=(shade + 2) / 6))
    walk.plot(film[:, FEET, 0], film[:, FEET, 1], color="C1", linewidth=0.6)
    walk.axhline(0, color="grey")
    walk.set(title=f"The trained robot over {len(film) * TICK:.1f} s", xlabel="m", aspect="equal")
    curve.plot(distances)
    curve.set(xlabel="update", ylabel="distance walked (m)")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Train the controller to carry the robot to the right, and draw its walk."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--short", action="store_true", help="a shorter walk, and fewer updates")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "spring_robot.png"
    steps, updates = (400, 150) if options.short else (750, 300)

    controller = C.layers.Sequential(
        [
            C.layers.Dense(HIDDEN, activation=C.tanh),
            C.layers.Dense(REST.shape, activation=C.tanh, init=C.glorot_uniform(scale=0.1)),
        ]
    )
    film = simulate(controller, steps)
    distance = C.reduce_mean((film[-1] - BODY)[..., 0])
    # Each mass should stay near its height, so that the robot walks upright.
    sway = C.reduce_mean(C.square((film - BODY)[..., 1]))

    # A gradient through a long simulation can explode, so it is clipped.
    learner = C.adamw(film.parameters, RATE, gradient_clipping_global_norm=1)
    trainer = C.Trainer(film, (100 * sway - distance, distance), learner)
    distances = []
    for _ in trange(updates, desc="updates"):
        trainer.train_minibatch({})
        distances.append(trainer.previous_minibatch_evaluation_average)
    plot(film.eval(), distances, path)

    walked, seconds = distance.eval(), steps * TICK
    print(f"untrained: {distances[0]:.3f} m in {seconds:.1f} s")
    print(f"trained:   {walked:.3f} m; picture in {path}")
    if not walked / seconds >= GOAL:
        sys.exit(f"the robot did not reach {GOAL} m/s.")


if __name__ == "__main__":
    main()
