"""Internal: running kernels: a table of launches, and the threads that work through it."""
