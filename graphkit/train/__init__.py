"""Training models on minibatches."""

from graphkit.train import distributed, fitting, trainer
from graphkit.train.batches import minibatch_size_schedule
from graphkit.train.configs import CheckpointConfig, CrossValidationConfig, DataUnit, TestConfig
from graphkit.train.distributed import *
from graphkit.train.trainer import Trainer
from graphkit.train.training_session import TrainingSession, training_session

__all__ = [
    "CheckpointConfig",
    "CrossValidationConfig",
    "DataUnit",
    "TestConfig",
    "Trainer",
    "TrainingSession",
    "minibatch_size_schedule",
    "trainer",
    "training_session",
    *distributed.__all__,
]
