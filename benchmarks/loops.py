"""Gradients through a long `scan`: time beside JAX's, and memory with checkpoints."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import memory
import numpy as np

SIDE, STEPS, LONG_STEPS, CHECKPOINT = 256, 1024, 10_000, 100
TOLERANCE = 1e-3
Gradient = Callable[[np.ndarray], np.ndarray]


def advance(state: Any, pad: Callable[..., Any], tanh: Callable[..., Any]) -> Any:
    """One step of a wave equation."""
    before, now = state
    p = pad(now, [(1, 1), (1, 1)])
    around = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    return (now, 1.2 * now - before + 0.2 * around - 0.01 * tanh(now)), None


def with_graphkit(steps: int, checkpoint: int | None) -> Gradient:
    """The gradient of the last field's length for the first field."""
    import graphkit as C

    start = C.input_variable((SIDE, SIDE), needs_gradient=True, dynamic_axes=[])
    (_, last), _ = C.scan(
        lambda state, _: advance(state, C.pad, C.tanh),
        (start, start),
        length=steps,
        checkpoint=checkpoint,
    )
    loss = C.reduce_l2(last)
    return lambda field: loss.grad({start: field})


def with_jax(steps: int, checkpoint: None) -> Gradient:
    """The same, with `lax.scan`."""
    import jax
    import jax.numpy as jnp

    def loss(start: Any) -> Any:
        (_, last), _ = jax.lax.scan(
            lambda state, _: advance(state, jnp.pad, jnp.tanh), (start, start), length=steps
        )
        return jnp.sqrt(jnp.sum(last * last))

    compiled = jax.jit(jax.grad(loss))
    return lambda field: np.asarray(compiled(field))


def measure(toolkit: str, steps: str, checkpoint: str, path: str) -> None:
    """Save the gradient, the median seconds, and the peak memory beyond that after the import."""
    __import__(toolkit)
    before = memory.resident_mb()
    gradient = globals()[f"with_{toolkit}"](int(steps), int(checkpoint) or None)
    field = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    result, times = gradient(field), []
    for _ in range(9):
        began = time.perf_counter()
        gradient(field)
        times.append(time.perf_counter() - began)
    np.savez(path, result, statistics.median(times), memory.peak_mb() - before)


def in_new_process(python: str, toolkit: str, steps: int, checkpoint: int = 0) -> tuple[Any, Any]:
    """Print one row, and return its gradient and seconds."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.npz")
        arguments = toolkit, str(steps), str(checkpoint), path
        subprocess.run([python, __file__, "--measure", *arguments], check=True)
        with np.load(path) as saved:
            gradient, seconds, megabytes = saved.values()
    kept = f"checkpoint={checkpoint}" if checkpoint else ""
    print(f"{toolkit:10}{steps:6} steps {kept:16}{1e3 * seconds:8.0f} ms{megabytes:8.0f} MB")
    return gradient, seconds


def main() -> None:
    """Compare the two, then run the long loop."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has JAX")
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    wanted, theirs = in_new_process(options.peer_python, "jax", STEPS)
    for checkpoint in (0, CHECKPOINT):
        got, ours = in_new_process(sys.executable, "graphkit", STEPS, checkpoint)
        difference = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        if not difference <= TOLERANCE:
            sys.exit(f"the gradients differ by {difference:.2g}.")
        print(f"  {theirs / ours:.2f}x as fast as JAX; the gradients differ by {difference:.0e}")
    in_new_process(sys.executable, "graphkit", LONG_STEPS, CHECKPOINT)


if __name__ == "__main__":
    main()
