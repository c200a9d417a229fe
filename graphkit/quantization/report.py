"""What quantizing gives: a file's content, and how far the results moved."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from graphkit.files import FileName, drafting, user_path


class Change(NamedTuple):
    """How far one output moved."""

    #: The largest difference in any element.
    largest: float
    #: The root mean square of the differences, over that of the output.
    relative: float
    #: How often the largest element along the last axis keeps its place, if there are several.
    same_top: float | None

    def __str__(self) -> str:
        text = f"moved by {self.relative:.2%}, and at most by {self.largest:.3g}"
        return text if self.same_top is None else f"{text}; same top in {self.same_top:.1%}"


class Tally:
    """Internal: the sums over minibatches that make a `Change`."""

    def __init__(self) -> None:
        self._largest = self._error = self._signal = 0.0
        self._same = self._rows = 0

    def add(self, old: np.ndarray, new: np.ndarray) -> None:
        """Count the values before and after, as matrices."""
        if old.shape != new.shape:  # the lengths of sequences can depend on values
            self._largest = self._error = math.inf
            return
        old, new = old.astype(np.float64), new.astype(np.float64)
        is_same = (old == new) | (np.isnan(old) & np.isnan(new))
        gaps = np.abs(np.subtract(new, old, out=np.zeros_like(old), where=~is_same))
        gaps[np.isnan(gaps)] = np.inf
        self._largest = max(self._largest, float(gaps.max(initial=0)))
        self._error += float(np.square(gaps).sum())
        self._signal += float(np.square(old[np.isfinite(old)]).sum())
        if old.shape[1] > 1:
            self._same += int((old.argmax(1) == new.argmax(1)).sum())
            self._rows += len(old)

    def change(self) -> Change:
        """Over all that was added."""
        ratio = self._error / self._signal if self._signal else math.inf if self._error else 0.0
        same_top = self._same / self._rows if self._rows else None
        return Change(self._largest, math.sqrt(ratio), same_top)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """What `quantize` returns. Print it for a report.

    `content` is the ONNX file, which `load_model` and onnxruntime take. It has `size` bytes, and
    the float model `float_size`. Of its `products` with weights, `integer_products` are computed
    in 8 bits. `changes` has for each output the `largest` difference, the `relative` one in root
    mean squares, and `same_top`: how often the largest element along the last axis keeps its place.
    """

    content: bytes = dataclasses.field(repr=False)
    float_size: int
    products: int
    integer_products: int
    changes: dict[str, Change]

    @property
    def size(self) -> int:
        """The bytes in the file."""
        return len(self.content)

    def save(self, filename: FileName) -> None:
        """Write the ONNX file. If that fails, an earlier file stays as it was."""
        from graphkit.onnx.writing.storing import move_in

        with drafting(filename) as path:
            path.write_bytes(self.content)
            move_in(path, user_path(filename))

    def __str__(self) -> str:
        share = self.size / self.float_size
        lines = [
            f"size: {self.size:,} bytes, {share:.1%} of {self.float_size:,}",
            f"products in 8 bits: {self.integer_products} of {self.products}",
            *[f"output {name!r}: {change}" for name, change in self.changes.items()],
        ]
        return "\n".join(lines)
