"""A model's weights by name, and safetensors files of them."""

from graphkit.weights.paths import named_weights
from graphkit.weights.storing import load_weights, read_weights, save_weights

__all__ = ["load_weights", "named_weights", "read_weights", "save_weights"]
