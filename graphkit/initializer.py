"""Rules for the first values of a parameter, applied once its shape is known."""

import itertools
import math
from typing import NamedTuple

import numpy as np

__all__ = [
    "DefaultParamInitScale",
    "SentinelValueForAutoSelectRandomSeed",
    "SentinelValueForInferParamInitRank",
    "bilinear",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "initializer_with_rank",
    "normal",
    "truncated_normal",
    "uniform",
    "xavier",
]

DefaultParamInitScale = 1
#: As a seed: take the next of a fixed series, so that a script draws the same on every run.
SentinelValueForAutoSelectRandomSeed = 2**64 - 3
#: As a rank: leave it to the layer, or else count the last axis as the output.
SentinelValueForInferParamInitRank = 2**31 - 1

_INFER = SentinelValueForInferParamInitRank
# Far from the small numbers that people choose, so that the two never share a stream.
_automatic_seeds = itertools.count(2**40)


def resolve_seed(seed: int | None) -> int:
    """Internal: the user's seed, or the next automatic one."""
    if seed is None or seed == SentinelValueForAutoSelectRandomSeed:
        return next(_automatic_seeds)
    if not isinstance(seed, (int, np.integer)) or not 0 <= seed < 2**64:
        raise ValueError(f"a seed is an integer from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)


def restart_seeds(seed: int, is_fixed: bool) -> None:
    """Internal: make the automatic seeds all `seed`, or a series that no other `seed` runs into."""
    global _automatic_seeds
    seed = resolve_seed(seed)
    scattered = int(np.random.default_rng(seed).integers(2**41, 2**62))
    _automatic_seeds = itertools.count(seed, step=0) if is_fixed else itertools.count(scattered)


class Initializer(NamedTuple):
    """What the functions of this module return, to pass as `init=`."""

    distribution: str
    scale: float
    seed: int | None = None
    #: The variance is `scale**2 / (a * fan_in + b * fan_out)` for these (a, b).
    fan_weights: tuple[float, float] | None = None
    output_rank: int = _INFER
    filter_rank: int = _INFER
    window: tuple[int, int] = (0, 0)

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Values for a parameter of `shape`, in float64."""
        if self.distribution == "bilinear":
            return self._bilinear(shape)
        if not self.scale > 0:
            raise ValueError(
                f"an initializer's first argument is its spread, which cannot be {self.scale}. "
                "Its mean is always 0. For zeros, pass init=0."
            )
        random = np.random.default_rng(resolve_seed(self.seed))
        spread = self.scale
        if self.fan_weights:
            variance = 1 / max(np.dot(self.fan_weights, self._fans(shape)), 0.5)
            spread *= math.sqrt(3 * variance if self.distribution == "uniform" else variance)
        if self.distribution == "uniform":
            return random.uniform(-1, 1, shape) * spread
        values = random.standard_normal(math.prod(shape))
        while self.distribution == "truncated" and (outside := np.abs(values) > 2).any():
            values[outside] = random.standard_normal(np.count_nonzero(outside))
        return values.reshape(shape) * spread

    def _fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        filter_rank = 0 if self.filter_rank == _INFER else self.filter_rank
        output_rank = min(1, len(shape)) if self.output_rank == _INFER else self.output_rank
        split = len(shape) - filter_rank
        if filter_rank < 0 or abs(output_rank) > split:
            raise ValueError(
                f"output_rank={output_rank} and filter_rank={filter_rank} do not fit a parameter "
                f"of shape {shape}."
            )
        outputs = shape[:-output_rank] if output_rank < 0 else shape[split - output_rank : split]
        fan_out = math.prod(outputs)
        return math.prod(shape) // max(fan_out, 1), fan_out * math.prod(shape[split:])

    def _bilinear(self, shape: tuple[int, ...]) -> np.ndarray:
        side = self.window[0]
        channels = math.isqrt(math.prod(shape) // side**2)
        if self.window[1] != side or math.prod(shape) != (channels * side) ** 2:
            raise ValueError(
                f"bilinear{self.window} needs a square window and a parameter of shape "
                f"(channels, channels, {side}, {side}), not {shape}."
            )
        tent = 1 - np.abs(np.arange(side) - (side - 1) / 2) / ((side + 1) // 2)
        return np.multiply.outer(np.eye(channels), np.outer(tent, tent)).reshape(shape)


def uniform(scale: float, seed: int | None = None) -> Initializer:
    """Uniform on [-scale, scale]."""
    return Initializer("uniform", scale, seed)


def normal(
    scale: float, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal with standard deviation `scale`, whatever the ranks."""
    return Initializer("normal", scale, seed, None, output_rank, filter_rank)


def truncated_normal(stdev: float, seed: int | None = None) -> Initializer:
    """Normal, drawn again where it falls beyond two standard deviations."""
    return Initializer("truncated", stdev, seed)


def xavier(
    scale: float = 1, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform with variance 1 / fan_in, times `scale`."""
    return Initializer("uniform", scale, seed, (1, 0), output_rank, filter_rank)


def glorot_uniform(
    scale: float = 1, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform with variance 2 / (fan_in + fan_out), times `scale`."""
    return Initializer("uniform", scale, seed, (0.5, 0.5), output_rank, filter_rank)


def glorot_normal(
    scale: float = 1, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal with variance 2 / (fan_in + fan_out), times `scale`."""
    return Initializer("normal", scale, seed, (0.5, 0.5), output_rank, filter_rank)


def he_uniform(
    scale: float = 1, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform with variance 2 / fan_in, times `scale`."""
    return Initializer("uniform", scale, seed, (0.5, 0), output_rank, filter_rank)


def he_normal(
    scale: float = 1, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal with variance 2 / fan_in, times `scale`."""
    return Initializer("normal", scale, seed, (0.5, 0), output_rank, filter_rank)


def bilinear(kernel_width: int, kernel_height: int) -> Initializer:
    """The filters with which a transposed convolution upsamples each channel bilinearly."""
    return Initializer("bilinear", 1, window=(kernel_width, kernel_height))


def initializer_with_rank(
    initializer: Initializer, output_rank: int | None = None, filter_rank: int | None = None
) -> Initializer:
    """`initializer` with these ranks, where it has none of its own."""
    ranks = {"output_rank": output_rank, "filter_rank": filter_rank}
    for key, rank in ranks.items():
        if rank is not None and getattr(initializer, key) == _INFER:
            initializer = initializer._replace(**{key: rank})  # type: ignore[arg-type]
    return initializer
