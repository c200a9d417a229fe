"""Rewriting finished models."""

from graphkit.misc import converter, optimized_rnnstack_converter
from graphkit.misc.converter import convert
from graphkit.misc.optimized_rnnstack_converter import convert_optimized_rnnstack

__all__ = ["convert", "convert_optimized_rnnstack"]
