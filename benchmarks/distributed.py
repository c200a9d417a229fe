"""Two one-thread ranks against one, and what communication costs: distributed.py [ROUNDS]

It starts the ranks itself, on loopback, and prints the tables of docs/distributed.md. The variants
take turns within one job, so that a slow spell of the machine meets them all.
"""

import functools
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import data
import graph_workloads
import numpy as np

import graphkit as C

Step = Callable[[], Any]

BATCH, STEPS = 32, 20
ENVIRONMENT = {
    "GRAPHKIT_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "HYDRA_IFACE": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_TLS": "self,sm",
}

parallel = C.data_parallel_distributed_learner
one_bit = functools.partial(parallel, num_quantization_bits=1)
in_blocks = functools.partial(C.block_momentum_distributed_learner, block_size=2 * BATCH * STEPS)


def alone(learner: Any) -> Any:
    """The learner as it is."""
    return learner


def convnet(wrap: Callable[..., Any], samples: int = BATCH, sync: bool = False) -> Step:
    """A step of the convnet workload on this rank's own batch, with its learner wrapped."""
    toolkit = SimpleNamespace(**vars(C))
    toolkit.Trainer = lambda model, criterion, learner: C.Trainer(model, criterion, wrap(learner))
    toolkit.batch_normalization = functools.partial(C.batch_normalization, sync=sync)
    weights, batches = data.make("convnet", samples / BATCH)
    batch = batches[C.Communicator.rank()]
    return functools.partial(graph_workloads.convnet(toolkit, weights, batch)[0], batch)


def update(wrap: Callable[..., Any], size: int) -> Step:
    """A step that does little but update so many parameters."""
    x, w = C.input_variable(1), C.parameter(size)
    slopes = C.constant(np.random.default_rng(0).standard_normal(size, np.float32))
    trainer = C.Trainer(None, C.reduce_sum(w * slopes) * x, wrap(C.sgd([w], 1e-3)))
    return functools.partial(trainer.train_minibatch, {x: np.ones((1, 1), np.float32)})


def timed(step: Step) -> float:
    """Seconds per step, until the slower rank has finished."""
    step()
    C.Communicator().barrier()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    C.Communicator().barrier()
    return (time.perf_counter() - began) / STEPS


def timed_on_rank_zero(step: Step, seconds: float) -> float:
    """Seconds per step while the other rank sleeps."""
    step()
    C.Communicator().barrier()
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() < began + seconds:
        time.sleep(seconds) if C.Communicator.rank() else step()
        count += 1
    return (time.perf_counter() - began) / count


def print_table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """As Markdown, on rank 0."""
    if C.Communicator.rank() == 0:
        lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
        print(lines[0], "|---" * len(heads) + "|", *lines[1:], "", sep="\n", flush=True)


def compare_throughput(rounds: int) -> None:
    """Print how fast two ranks train beside one."""
    single = convnet(alone)
    variants = {
        "2 that do not communicate": (2 * BATCH, single),
        "2, data parallel": (2 * BATCH, convnet(parallel)),
        "2, data parallel, 1 bit": (2 * BATCH, convnet(one_bit)),
        "2, data parallel, `sync=True`": (2 * BATCH, convnet(parallel, sync=True)),
        f"2, block momentum every {STEPS} steps": (2 * BATCH, convnet(in_blocks)),
        "2, data parallel, half the batch each": (BATCH, convnet(parallel, BATCH // 2)),
    }
    times: dict[str, list[float]] = {name: [] for name in ("1", *variants)}
    for _ in range(rounds):
        for name, (_, step) in variants.items():
            times[name].append(timed(step))
        times["1"].append(timed_on_rank_zero(single, STEPS * times["2, data parallel"][-1]))
    rows = []
    for name, (samples, _) in {"1": (BATCH, single), **variants}.items():
        seconds = statistics.median(times[name])
        ratio = np.median(np.divide(times["1"], times[name])) * samples / BATCH
        rows.append(
            [name, samples, f"{1e3 * seconds:.2f}", round(samples / seconds), f"{ratio:.2f}"]
        )
    print_table(["Ranks", "Samples per step", "ms per step", "Samples per second", "Ratio"], rows)


def measure_communication(sizes: Sequence[int], rounds: int) -> None:
    """Print what a distributed learner adds to a step: packing, waiting and sending."""
    rows = []
    for size in sizes:
        steps = [update(wrap, size) for wrap in (alone, parallel, one_bit)]
        times = np.array([[timed(step) for step in steps] for _ in range(rounds)])
        added = np.median(times[:, 1:] - times[:, :1], axis=0)
        rows.append([f"{size:,}", *[f"{1e3 * seconds:.2f}" for seconds in added]])
    print_table(["Parameters", "ms added per step", "With 1 bit"], rows)


def main(rounds: str = "15") -> None:
    """Start two ranks, or be one of them."""
    if "PMI_RANK" not in os.environ:
        mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
        command = [mpiexec, "-n", "2", sys.executable, __file__, rounds]
        sys.exit(subprocess.call(command, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL))
    size = sum(weight.size for weight in data.make("convnet", 1)[0])
    compare_throughput(int(rounds))
    measure_communication([1, size, 1_000_000], int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
