"""Internal: running kernels: the GPU's memory, its stream and its graphs."""
