"""Internal: the CPU backend.

`executable` runs a schedule as a table of kernel launches. Kernels are written in the small
language of `code`, compiled by numba in `jit`, and kept by `cache`.
"""
