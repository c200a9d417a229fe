"""Internal: a sum over the ranks that sends only a few bits for each number.

What the rounding loses is kept, and added to the next step's numbers. So it is only late.
"""

import numpy as np

from graphkit.distributed import job

#: This many neighbours share a scale, which costs a quarter of a bit for each.
_BLOCK = 256


# A NaN or an infinity reaches all ranks, through the mean of its block.
@np.errstate(invalid="ignore", over="ignore")
def quantized_sum(values: np.ndarray, unsent: np.ndarray, bits: int) -> np.ndarray:
    """Nearly the sum of all ranks' `values + unsent`. What is missing is left in `unsent`.

    Each rank adds up one stripe and sends it to all, so the traffic does not grow with the ranks.
    """
    stripes = np.zeros((job.size(), -(-len(values) // (job.size() * _BLOCK)), _BLOCK), values.dtype)
    flat = stripes.reshape(-1)[: len(values)]
    np.add(values, unsent, out=flat)
    sent = encoded(stripes, bits)
    stripes -= decoded(sent, bits)
    # A rank's own stripe goes nowhere, so nothing of it need be missing from the total.
    total = decoded(job.own_rows(sent), bits).sum(axis=0) + stripes[job.rank()]
    received = decoded(job.stacked(encoded(total, bits)), bits)
    stripes[job.rank()] = total - received[job.rank()]
    unsent[...] = flat
    return received.reshape(-1)[: len(values)].astype(values.dtype, copy=False)


@np.errstate(invalid="ignore")
def encoded(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Each block as bytes: the value of code 0, the step between codes, and the packed codes."""
    mean, levels = blocks.mean(axis=-1, keepdims=True), 2**bits
    centred = blocks - mean
    reach = np.abs(centred).max(axis=-1, keepdims=True)
    cells = np.fmax((centred / reach + 1) * (levels / 2), 0)
    codes = np.minimum(cells, levels - 1).astype(np.uint16 if bits > 8 else np.uint8)
    # A least-squares line through the codes never makes the error larger than the numbers were.
    # For one bit, it gives each side of the mean its own average.
    middle = codes.mean(axis=-1, keepdims=True, dtype=blocks.dtype)
    offsets = codes - middle
    step = np.vecdot(offsets, centred) / np.maximum(np.vecdot(offsets, offsets), 0.5)
    line = np.concatenate([mean - step[..., None] * middle, step[..., None]], -1, dtype=np.float32)
    if bits < 8:
        planes = codes.reshape(*codes.shape[:-1], 8 // bits, -1)
        codes = np.bitwise_or.reduce(planes << _shifts(bits), axis=-2)
    return np.concatenate([line.view(np.uint8), codes.view(np.uint8)], axis=-1)


def decoded(packed: np.ndarray, bits: int) -> np.ndarray:
    """The blocks that `encoded` stands for."""
    line, codes = packed[..., :8].view(np.float32), packed[..., 8:]
    if bits < 8:
        planes = (codes[..., None, :] >> _shifts(bits)) & (2**bits - 1)
        codes = planes.reshape(*codes.shape[:-1], _BLOCK)
    return line[..., :1] + line[..., 1:] * (codes.view(np.uint16) if bits > 8 else codes)


def _shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=np.uint8)[:, None]
