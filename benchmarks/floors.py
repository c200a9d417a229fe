"""How far each workload is from what its arithmetic, or its memory traffic, alone would take.

The rates are those of NumPy's large matrix product and copy on all cores. They are measured again
for each workload, since a shared machine's speed drifts.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import data
import graph_workloads
import numpy as np
import timing

import graphkit as C


def _training(first: int, *others: int) -> int:
    """Each product has two gradients, except the first, whose input is data."""
    return 2 * first + 3 * sum(others)


#: The multiply-adds in a step's matrix products and convolutions.
PRODUCTS = {
    "ppo_update": 64 * _training(2 * 8 * 64, 2 * 64 * 64, 64 * 5),
    "ppo_act": 8 * 64 + 64 * 64 + 64 * 4,
    "mlp": 256 * _training(784 * 512, 512 * 512, 512 * 10),
    "convnet": 32 * 9 * _training(32**2 * 3 * 32, 16**2 * 32 * 64, 8**2 * 64 * 64),
    "lstm": 32 * 50 * _training(64 * 512, 128 * 512),
    "attention": 32 * 64 * _training(3 * 128 * 128, 2 * 64 * 128, 2 * 128 * 512),
}


def seconds(call: Callable[[], Any]) -> float:
    """The median time of a call, over a second, after one to warm up."""
    call()
    return timing.median_seconds(call, 1)


def multiply_adds_per_second() -> float:
    """The rate of a large product."""
    left, right, result = np.ones((3, 1024, 1024), np.float32)
    return 1024**3 / seconds(lambda: np.matmul(left, right, out=result))


def bytes_per_second() -> float:
    """What a large copy reads and writes."""
    cores = len(os.sched_getaffinity(0))
    sources, targets = both = np.ones((2, cores, 2**26 // cores), np.float32)
    with ThreadPoolExecutor(cores) as pool:
        return both.nbytes / seconds(lambda: list(pool.map(np.copyto, targets, sources)))


def report(name: str) -> None:
    """Print a workload's step, its floor, and their ratio."""
    weights, (batch, _) = data.make(name, 1)
    step, _ = getattr(graph_workloads, name)(C, weights, batch)
    own = seconds(lambda: step(batch))
    if name in PRODUCTS:
        amount, rate, unit = 2 * PRODUCTS[name], 2 * multiply_adds_per_second(), "FLOP"
    else:  # each input is read and its gradient written
        amount, rate, unit = 2 * sum(x.nbytes for x in batch), bytes_per_second(), "B"
    floor = amount / rate
    work = f"{amount / 1e6:.2f} M{unit} at {rate / 1e9:.0f} G{unit}/s"
    print(f"{name:16}{1e3 * own:9.3f} ms{1e3 * floor:10.5f} ms{own / floor:7.1f}x  {work}")


if __name__ == "__main__":
    for workload in data.NAMES:
        report(workload)
