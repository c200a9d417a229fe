"""Measuring a model on data."""

from graphkit.eval.evaluator import Evaluator

__all__ = ["Evaluator"]
