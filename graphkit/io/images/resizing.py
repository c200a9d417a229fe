"""Internal: resizing images as OpenCV does, which is what CNTK's models were trained on.

Pillow blurs an image before it shrinks it, and so gives other pixels.
"""

from functools import lru_cache

import numpy as np


def _linear(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return np.where(distance < 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 4)


#: The weight of a pixel at a distance, and how many pixels count on each side.
_KERNELS = {"linear": (_linear, 1), "cubic": (_cubic, 2), "lanczos": (_lanczos, 4)}
INTERPOLATIONS = ("nearest", *_KERNELS)


def resize(image: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """A (rows, columns, channels) image at another size. Bytes are rounded to bytes again."""
    if image.shape[:2] == (height, width):
        return image
    rows = _resize_rows(image, height, interpolation)
    resized = _resize_rows(rows.swapaxes(0, 1), width, interpolation).swapaxes(0, 1)
    if image.dtype == np.uint8 != resized.dtype:
        return (resized + 0.5).clip(0, 255).astype(np.uint8)
    return resized


def _resize_rows(image: np.ndarray, count: int, interpolation: str) -> np.ndarray:
    if interpolation == "nearest":
        return image[(np.arange(count) * (1 / (count / len(image)))).astype(int)]
    sources, weights = _taps(len(image), count, interpolation)
    return np.einsum("tr,trxc->rxc", weights, np.ascontiguousarray(image)[sources])


@lru_cache(maxsize=1024)
def _taps(old: int, new: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """For each new row, in a column: the old rows that it mixes, and their weights."""
    kernel, reach = _KERNELS[interpolation]
    centres = (np.arange(new) + 0.5) * (old / new) - 0.5
    sources = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    weights = kernel(abs(sources - centres))
    return sources.clip(0, old - 1), (weights / weights.sum(axis=0)).astype(np.float32)
