"""What graphkit costs besides its steps: starting up, rebuilding a Trainer, and memory."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import data
import graph_workloads
import memory
import numpy as np


def first_step() -> float:
    """Seconds from importing graphkit to the end of the first PPO update."""
    weights, batches = data.make("ppo_update", 1)
    began = time.perf_counter()
    import graphkit as C

    graph_workloads.ppo_update(C, weights, batches[0])[0](batches[0])
    return time.perf_counter() - began


def rebuild() -> tuple[float, int]:
    """Seconds to build PPO again and step at a new batch size, and the kernels that compiles."""
    first_step()
    import graphkit as C

    before, times = C.debugging.compiled_kernel_count(), []
    for size in range(1, 100):
        weights, batches = data.make("ppo_update", size / 4)
        began = time.perf_counter()
        graph_workloads.ppo_update(C, weights, batches[0])[0](batches[0])
        times.append(time.perf_counter() - began)
    return statistics.median(times), C.debugging.compiled_kernel_count() - before


def large_warp() -> tuple[float, float, float]:
    """The warp's gradient on 4x64x512x512: seconds, peak GB, and its largest relative error."""
    import graphkit as C

    image = np.random.default_rng(0).standard_normal((4, 64, 512, 512), np.float32)
    flow = np.zeros((4, 2, 512, 512), np.float32)
    flow[:, 0] = 1  # each pixel reads its right neighbour, so the exact gradient is known
    step, _ = graph_workloads.flow_warp(C, [], [image, flow])
    step([image, flow])
    began = time.perf_counter()
    gradient = step([image, flow])[0]
    seconds = time.perf_counter() - began
    peak = memory.peak_mb() / 1024
    reads = np.array([0, *[1] * 510, 2], np.float32)
    length = np.sqrt(np.sum(image * image * reads, dtype=np.float64))
    error = np.abs(gradient * np.float32(length) - image * reads).max() / np.abs(image).max()
    return seconds, peak, error


def in_new_process(task: Callable[[], Any]) -> Any:
    """The task's result, from a process that has imported nothing of graphkit."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(task)


def main() -> None:
    """Print each figure."""
    with tempfile.TemporaryDirectory() as os.environ["GRAPHKIT_CACHE_DIR"]:
        print(f"first step, empty cache: {in_new_process(first_step):.2f} s")
        warm = statistics.median(in_new_process(first_step) for _ in range(5))
        print(f"first step, warm cache: {warm:.2f} s")
        seconds, compiled = in_new_process(rebuild)
        print(f"rebuild and step: {1e3 * seconds:.1f} ms, {compiled} kernels compiled")
        print("large warp: {:.2f} s, {:.2f} GB, error {:.0e}".format(*in_new_process(large_warp)))


if __name__ == "__main__":
    main()
