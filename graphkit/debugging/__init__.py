"""Looking at what graphkit runs: values, the fused program, its times, and the other backend."""

from graphkit.debugging import debug, profiler
from graphkit.debugging.backend import compiled_kernel_count, stop_at_nan, use_backend
from graphkit.debugging.debug import *
from graphkit.debugging.gradients import check_gradients
from graphkit.debugging.profiler import *
from graphkit.debugging.times import KernelTime, Profile

__all__ = ["KernelTime", "Profile", "compiled_kernel_count", "debug", "profiler", "use_backend"]
__all__ += debug.__all__ + profiler.__all__
__all__ += ["check_gradients", "stop_at_nan"]
