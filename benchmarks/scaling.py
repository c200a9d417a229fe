"""Print costs that must follow the job, each beside a smaller case or a peer.

A row shows the reference, the case, their ratio, and the ratio that the job itself accounts for.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import scipy.sparse
from compare import difference
from costs import in_new_process
from timing import median_seconds

import graphkit as C
from graphkit import layers as L

Options = argparse.Namespace
# How far graphkit's attention gradients may be from PyTorch's, relative to their length.
TOLERANCE = 1e-4


class Row(NamedTuple):
    """Two labelled costs, and the ratio of the second's work to the first's."""

    what: str
    costs: list[tuple[str, float]]
    job: float = 1
    unit: str = "ms"


def ones(*shape: int) -> np.ndarray:
    """Data whose values do not matter."""
    return np.ones(shape, np.float32)


def milliseconds(call: Callable[[], Any], options: Options) -> float:
    """The median time of a call, after one that compiles it."""
    call()
    return 1e3 * median_seconds(call, options.seconds)


def scaled(size: int, options: Options, least: int = 1) -> int:
    """A case's size under `--scale`."""
    return max(round(size * options.scale), least)


def at_sizes(cost: Callable[[int], float], *sizes: int) -> list[tuple[str, float]]:
    """The cost at each size, labelled with the size."""
    return [(f"{size:,}", cost(size)) for size in sizes]


def regression(features: C.Function) -> C.Trainer:
    """SGD on one linear output, at a rate too small to diverge."""
    z = L.Dense(1)(features)
    return C.Trainer(z, C.square(z), C.sgd(z.parameters, 1e-6))


def vocabulary(options: Options) -> Iterator[Row]:
    """An SGD step touches 64 rows of an embedding, however many it has."""

    def cost(words: int) -> float:
        x = C.input_variable(words, is_sparse=True)
        trainer = regression(L.Embedding(64)(x))
        data = {x: C.Value.one_hot([[k] for k in range(64)], words)}
        return milliseconds(lambda: trainer.train_minibatch(data), options)

    small = scaled(100_000, options, least=64)
    yield Row("SGD step, by words", at_sizes(cost, small, 10 * small))


def loop_scatter(options: Options) -> Iterator[Row]:
    """Each step of a loop writes one row of its state."""

    def cost(steps: int) -> float:
        xs, start = C.input_variable((steps, 32)), (C.constant(0, (steps, 32)), 0)
        (rows, _), _ = C.scan(lambda s, x: ((C.scatter(s[0], s[1], x), s[1] + 1), None), start, xs)
        data = ones(2, steps, 32)
        return milliseconds(lambda: rows.eval(data), options)

    small = scaled(300, options)
    yield Row("loop, by steps and rows", at_sizes(cost, small, 10 * small), job=10)


def replay_buffer(options: Options) -> Iterator[Row]:
    """Each step of a loop writes one row of a buffer and samples 32, however many it has."""
    steps = scaled(1000, options)
    for write in (C.scatter, C.scatter_add):

        def step(buffer: C.Variable, t: C.Variable, write: Any = write) -> tuple[Any, Any]:
            buffer = write(buffer, t, C.random.normal(10))
            return buffer, C.reduce_sum(C.gather(buffer, C.floor(C.random.uniform(32) * t)))

        def cost(rows: int) -> float:
            buffer = C.input_variable((rows, 10), dynamic_axes=[])
            sums, data = C.scan(step, buffer, C.arange(0, steps))[1], {buffer: ones(rows, 10)}
            return milliseconds(lambda: sums.eval(data), options)

        yield Row(f"{write.__name__}, by rows", at_sizes(cost, steps, 100 * steps))


def sparse_row(options: Options) -> Iterator[Row]:
    """One long row in a sparse batch costs only its nonzeros."""
    rows, usual, longest = 1024, 20, scaled(5000, options)
    width = max(50_000, longest)
    x = C.input_variable(width, is_sparse=True)
    trainer = regression(L.Embedding(128)(x))

    def cost(first: int) -> float:
        counts = np.array([first] + [usual] * (rows - 1))
        columns = np.concatenate([np.arange(count) for count in counts])
        parts = ones(len(columns)), columns, np.r_[0, counts.cumsum()]
        data = {x: scipy.sparse.csr_matrix(parts, (rows, width))}
        return milliseconds(lambda: trainer.train_minibatch(data), options)

    job = 1 + (longest - usual) / (rows * usual)
    yield Row("step, by longest row", at_sizes(cost, usual, longest), job)


def long_sequence(options: Options) -> Iterator[Row]:
    """One long sequence in a batch costs only its steps."""
    count, usual, longest = 256, 10, scaled(300, options)
    x = C.sequence.input_variable(32)
    trainer = regression(L.Recurrence(L.LSTM(128))(x))

    def cost(last: int) -> float:
        data = {x: [ones(usual, 32)] * (count - 1) + [ones(last, 32)]}
        return milliseconds(lambda: trainer.train_minibatch(data), options)

    job = 1 + (longest - usual) / (count * usual)
    yield Row("step, by longest sequence", at_sizes(cost, usual, longest), job)


def batch_shapes(options: Options) -> Iterator[Row]:
    """A step costs the same among many batch shapes as among a few."""
    x = C.sequence.input_variable(16)
    trainer = regression(L.Recurrence(L.GRU(16))(x))
    few, many = scaled(20, options), scaled(140, options)
    batches = [ones(2 + k % 12, 10 + k // 12, 16) for k in range(many)]

    def cost(count: int) -> float:
        used = batches[:count]
        return (
            milliseconds(lambda: [trainer.train_minibatch({x: b}) for b in used], options) / count
        )

    sizes = [batch.size for batch in batches]
    job = np.mean(sizes) / np.mean(sizes[:few])
    yield Row("mean step, by shapes", at_sizes(cost, few, many), job)


def first_step_of_heads(count: int) -> float:
    """Seconds for the first step of `count` layers that read one input."""
    import numba  # noqa: F401 (importing the compiler is no cost of the model)

    x = C.input_variable(32)
    heads = C.splice(*[L.Dense(1)(x) for _ in range(count)])
    trainer = C.Trainer(heads, C.reduce_sum(heads * heads), C.adamw(heads.parameters, 1e-4))
    start = time.perf_counter()
    trainer.train_minibatch({x: ones(16, 32)})
    return time.perf_counter() - start


def parallel_heads(options: Options) -> Iterator[Row]:
    """Heads of one shape need the same kernels, however many there are."""

    def cost(count: int) -> float:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, GRAPHKIT_CACHE_DIR=cache),
        ):
            return in_new_process(partial(first_step_of_heads, count))

    few = scaled(10, options)
    yield Row("compiling, by heads", at_sizes(cost, few, 4 * few), unit="s")


def while_gradient(options: Options) -> Iterator[Row]:
    """The gradient of a while_loop costs the five steps that run, whatever its limit."""

    def cost(max_steps: int) -> float:
        x = C.input_variable(3, needs_gradient=True)
        y = C.while_loop(lambda r: C.reduce_sum(r) < 100, lambda r: r * 2, x, max_steps)
        return milliseconds(lambda: y.grad({x: [[1, 2, 3]]}), options)

    yield Row("gradient, by max_steps", at_sizes(cost, 100, scaled(10**7, options, least=100)))


def cumsum(options: Options) -> Iterator[Row]:
    """A running sum along one long axis, beside NumPy's."""
    length = scaled(3_000_000, options)
    sums, data = C.cumsum(C.input_variable(length)), ones(1, length)
    calls = {"NumPy": lambda: data.cumsum(1), "graphkit": lambda: sums.eval(data)}
    yield Row(f"{length:,} values", [(who, milliseconds(f, options)) for who, f in calls.items()])


def attention_memory(options: Options) -> Iterator[Row]:
    """Attention's gradient needs memory for each position, and not for each pair of them."""

    def gradient(positions: int) -> None:
        x = C.input_variable((positions, 64), needs_gradient=True)
        attended = C.scaled_dot_product_attention(x, x, x, num_heads=8, causal=True)
        C.reduce_sum(C.square(attended)).grad({x: ones(1, positions, 64)})

    def cost(positions: int) -> float:
        gradient(positions)  # so that the compiler's own memory is not counted
        tracemalloc.start()
        gradient(positions)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 2**20

    few = scaled(512, options)
    yield Row("arrays, by positions", at_sizes(cost, few, 4 * few), job=4, unit="MB")


def attention(options: Options) -> Iterator[Row]:
    """Causal attention with 8 heads and its gradient, beside PyTorch's fused attention."""
    positions, figures, gradients = scaled(4096, options), {}, {}
    script = Path(__file__).with_name("long_attention.py")
    for toolkit, python in [("torch", options.peer_python), ("graphkit", sys.executable)]:
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, "gradients.npy")
            command = [python, script, toolkit, str(positions), str(options.seconds), saved]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(f"{toolkit} failed on attention, with exit status {done.returncode}.")
            figures[toolkit] = json.loads(done.stdout.splitlines()[-1])
            gradients[toolkit] = np.load(saved)
    off = difference(gradients["graphkit"], gradients["torch"])
    if not off <= TOLERANCE:
        sys.exit(f"The gradients of attention differ from PyTorch's by {off:.2g}.")
    yield Row(f"{positions:,} positions", [(who, f["ms"]) for who, f in figures.items()])
    yield Row("peak of the process", [(who, f["peak_mb"]) for who, f in figures.items()], unit="MB")


CASES = {
    case.__name__: case
    for case in (
        vocabulary,
        loop_scatter,
        replay_buffer,
        sparse_row,
        long_sequence,
        batch_shapes,
        parallel_heads,
        while_gradient,
        cumsum,
        attention_memory,
        attention,
    )
}


def main() -> None:
    """Print the cases named on the command line, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"from {', '.join(CASES)}")
    parser.add_argument("--peer-python", default=sys.executable, help="has PyTorch")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each is timed")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; choose from {', '.join(CASES)}")
    print(f"{'':43}{'reference':>23}{'case':>23}{'ratio':>9}{'job':>6}")
    for name in options.cases:
        for what, costs, job, unit in CASES[name](options):
            cells = "".join(f"{label:>11}{cost:9.2f} {unit:2}" for label, cost in costs)
            ratio = costs[1][1] / costs[0][1]
            print(f"{name:17}{what:26}{cells}{ratio:9.2f}{job:6.1f}", flush=True)


if __name__ == "__main__":
    main()
