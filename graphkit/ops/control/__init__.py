"""Loops, branches, derivatives, and the user's own kernels."""
