"""Time causal attention and its gradient: long_attention.py TOOLKIT POSITIONS SECONDS RESULT.npy

TOOLKIT is graphkit or torch. Prints a line of JSON, and saves the gradients. scaling.py runs it.
"""

import json
import sys
from collections.abc import Callable

import memory
import numpy as np
from timing import median_seconds

HEADS, HEAD_WIDTH = 8, 64
Gradients = Callable[[], list[np.ndarray]]


def with_graphkit(arrays: np.ndarray) -> Gradients:
    """A call that returns the gradients of the queries, keys and values."""
    import graphkit as C

    inputs = [C.input_variable(a.shape[1:], needs_gradient=True) for a in arrays]
    attended = C.scaled_dot_product_attention(*inputs, num_heads=HEADS, causal=True)
    loss, batch = C.reduce_sum(C.square(attended)), dict(zip(inputs, arrays, strict=True))

    def gradients() -> list[np.ndarray]:
        found = loss.grad(batch, wrt=inputs)
        return [found[x] for x in inputs]

    return gradients


def with_torch(arrays: np.ndarray) -> Gradients:
    """The same call, by PyTorch's fused attention."""
    import torch

    inputs = [torch.from_numpy(a).requires_grad_() for a in arrays]

    def gradients() -> list[np.ndarray]:
        heads = [x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in inputs]
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return [g.numpy() for g in torch.autograd.grad(attended.square().sum(), inputs)]

    return gradients


def main(toolkit: str, positions: str, seconds: str, result_path: str) -> None:
    """Run once for the comparison, then as often as fits in the time."""
    shape = 3, 1, int(positions), HEADS * HEAD_WIDTH
    arrays = np.random.default_rng(0).standard_normal(shape, np.float32)
    gradients = {"graphkit": with_graphkit, "torch": with_torch}[toolkit](arrays)
    np.save(result_path, gradients())
    median = median_seconds(gradients, float(seconds))
    print(json.dumps({"ms": 1e3 * median, "peak_mb": memory.peak_mb()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
