"""Internal: the CPU backend. `runtime` launches the `kernels`, which are written with `codegen`."""
