"""Beside JAX: whole PPO runs for many seeds, and the gradient of each sample of a minibatch."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tutorials"))

SEEDS, ROUNDS = 64, 10
SAMPLES, IMAGE, CLASSES = 128, (3, 32, 32), 10
#: Three convolutions, each followed by pooling, and two dense layers.
FILTERS, DENSE = [(32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3)], [(1024, 64), (64, CLASSES)]
Run = Callable[[], list[np.ndarray]]


def ppo_with_graphkit() -> Run:
    """The tutorial's program. It gives the mean age of the games after each round."""
    import ppo_many_seeds as ppo

    import graphkit as C

    model = ppo.networks()
    ages = C.vmap(lambda weights: ppo.train(model, weights, ROUNDS)[1])(ppo.fresh_weights(SEEDS))
    return lambda: [ages.eval().mean(0)]


def ppo_with_jax() -> Run:
    """The same program."""
    import jax
    import jax_ppo

    keys = jax.random.split(jax.random.key(0), SEEDS)
    weights = jax.vmap(jax_ppo.fresh_weights)(keys)
    compiled = jax.jit(jax.vmap(lambda own, key: jax_ppo.train(own, key, ROUNDS)))
    return lambda: [np.asarray(compiled(weights, keys)).mean(0)]


def _classification() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = [x for shape in FILTERS for x in (shape, (shape[0], 1, 1))]
    shapes += [x for shape in DENSE for x in (shape, shape[1:])]
    weights = [0.05 * rng.standard_normal(shape, np.float32) for shape in shapes]
    labels = np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=SAMPLES)]
    return weights, rng.standard_normal((SAMPLES, *IMAGE), np.float32), labels


def gradients_with_graphkit() -> Run:
    """A `jacobian` of the loss for the parameters."""
    import graphkit as C

    values, images, labels = _classification()
    weights = [C.parameter(init=x) for x in values]
    y = x = C.input_variable(IMAGE)
    for k in range(0, 2 * len(FILTERS), 2):
        y = C.relu(C.convolution(weights[k], y) + weights[k + 1])
        y = C.pooling(y, C.AVG_POOLING, (2, 2), (2, 2))
    y = C.relu(C.reshape(y, -1) @ weights[-4] + weights[-3]) @ weights[-2] + weights[-1]
    label = C.input_variable(CLASSES)
    each = C.combine(C.jacobian(C.reshape(C.cross_entropy_with_softmax(y, label), ()), weights))
    return lambda: list(each.eval({x: images, label: labels}).values())


def gradients_with_jax() -> Run:
    """`vmap` of `grad`, with the channels last, as XLA likes them."""
    import jax

    def loss(weights: list[Any], y: Any, label: Any) -> Any:
        for k in range(0, 2 * len(FILTERS), 2):
            layout = "NHWC", "HWIO", "NHWC"
            y = jax.lax.conv_general_dilated(
                y[None], weights[k], (1, 1), "SAME", None, None, layout
            )
            y = jax.nn.relu(y[0] + weights[k + 1].ravel())
            y = y.reshape(len(y) // 2, 2, len(y) // 2, 2, -1).mean((1, 3))
        y = jax.nn.relu(y.transpose(2, 0, 1).ravel() @ weights[-4] + weights[-3])
        return -label @ jax.nn.log_softmax(y @ weights[-2] + weights[-1])

    values, images, labels = _classification()
    values = [x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for x in values]
    given = jax.device_put((values, images.transpose(0, 2, 3, 1), labels))
    compiled = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))
    return lambda: [
        x.transpose(0, 4, 3, 1, 2) if x.ndim == 5 else x for x in map(np.asarray, compiled(*given))
    ]


#: For each, how often it is timed and how far the results may differ. PPO's random numbers do.
PROGRAMS = {"ppo": (3, 0.1), "gradients": (15, 1e-3)}


def measure(name: str, toolkit: str, path: str) -> None:
    """Save the seconds until the first result, the median of later runs, and the results."""
    began = time.perf_counter()
    run = globals()[f"{name}_with_{toolkit}"]()
    results, first, times = run(), time.perf_counter() - began, []
    for _ in range(PROGRAMS[name][0]):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    np.savez(path, first, statistics.median(times), *results)


def in_new_process(python: str, name: str, toolkit: str) -> tuple[float, list[np.ndarray]]:
    """Print one row, and return its seconds and results."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.npz")
        subprocess.run([python, __file__, "--measure", name, toolkit, path], check=True)
        with np.load(path) as saved:
            first, seconds, *results = saved.values()
    print(f"{name:10}{toolkit:10}{1e3 * seconds:8.0f} ms; the first result after {first:.1f} s")
    return seconds, results


def main() -> None:
    """Compare the two on each program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=PROGRAMS, help=" or ".join(PROGRAMS))
    parser.add_argument("--peer-python", default=sys.executable, help="has JAX")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    for name in options.names:
        theirs, wanted = in_new_process(options.peer_python, name, "jax")
        ours, found = in_new_process(sys.executable, name, "graphkit")
        pairs = zip(found, wanted, strict=True)
        difference = max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)
        if not difference <= PROGRAMS[name][1]:
            sys.exit(f"the results differ by {difference:.2g}.")
        print(f"  {theirs / ours:.2f}x as fast as JAX; the results differ by {difference:.0e}")


if __name__ == "__main__":
    main()
