"""Training models on minibatches."""

from graphkit.train import trainer
from graphkit.train.trainer import Trainer

__all__ = ["Trainer", "trainer"]
