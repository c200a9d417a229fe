"""Internal: the kernels, in the language that the CPU's are written in."""
