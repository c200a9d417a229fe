"""Larger parts of models."""

from graphkit.layers.models import attention
from graphkit.layers.models.attention import AttentionModel

__all__ = ["AttentionModel"]
