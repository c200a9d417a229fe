"""Internal: a kernel for each kind of step."""
