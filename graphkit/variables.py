"""The kinds of variable."""

from graphkit.graph.variables import Constant, Parameter, Variable

__all__ = ["Constant", "Parameter", "Variable"]
