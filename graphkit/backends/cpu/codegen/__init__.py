"""Internal: what the kernel language has on the CPU alone."""
