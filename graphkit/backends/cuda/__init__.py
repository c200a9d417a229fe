"""Internal: the CUDA backend. `runtime` puts `kernels` and calls of `libraries` on a stream."""
