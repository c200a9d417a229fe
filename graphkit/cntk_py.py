"""The names that CNTK programs take from its native module."""

from graphkit.device import get_num_threads as get_max_num_cpu_threads
from graphkit.device import set_num_threads as set_max_num_cpu_threads
from graphkit.initializer import restart_seeds
from graphkit.logging import ProgressWriter

__all__ = [
    "ProgressWriter",
    "force_deterministic_algorithms",
    "get_max_num_cpu_threads",
    "reset_random_seed",
    "set_fixed_random_seed",
    "set_max_num_cpu_threads",
]


def reset_random_seed(value: int = 0) -> None:
    """Start the series of seeds that `value` stands for. Whatever is given no seed takes the next.

    >>> C.cntk_py.reset_random_seed(7)
    >>> first = C.parameter(3, init=C.normal(1)).value
    >>> C.cntk_py.reset_random_seed(7)
    >>> np.array_equal(C.parameter(3, init=C.normal(1)).value, first)
    True
    """
    restart_seeds(value, is_fixed=False)


def set_fixed_random_seed(value: int) -> None:
    """Use this one seed wherever none is given, so that like parameters start out equal."""
    restart_seeds(value, is_fixed=True)


def force_deterministic_algorithms() -> None:
    """Does nothing: the CPU's kernels are deterministic anyway, and a GPU's scatters never are."""
