"""Layers: functions that own their parameters, to be applied to inputs."""

from graphkit.default_options import default_options
from graphkit.layers.layers import Dense, identity

__all__ = ["Dense", "default_options", "identity"]
