"""Training models on minibatches."""

from graphkit.train import distributed, fitting, trainer
from graphkit.train.distributed import *
from graphkit.train.trainer import Trainer
from graphkit.train.training_session import (
    CheckpointConfig,
    CrossValidationConfig,
    DataUnit,
    TestConfig,
    TrainingSession,
    minibatch_size_schedule,
    training_session,
)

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
