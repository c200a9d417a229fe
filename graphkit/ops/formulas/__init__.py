"""Tensors from formulas over their indices."""
