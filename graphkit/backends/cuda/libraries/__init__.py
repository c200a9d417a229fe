"""Internal: NVIDIA's driver and libraries."""
