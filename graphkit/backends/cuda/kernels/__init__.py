"""Internal: a kernel for each kind of step, and its way to PTX."""
