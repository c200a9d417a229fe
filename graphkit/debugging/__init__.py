"""Looking at what graphkit runs: the fused program, its kernels' times, and the other backend."""

from graphkit.debugging.backend import compiled_kernel_count, use_backend
from graphkit.debugging.profiling import KernelTime, Profile, profile

__all__ = ["KernelTime", "Profile", "compiled_kernel_count", "profile", "use_backend"]
