"""Training from a data file to an adapter directory, on transformers' `Trainer`."""

from .run import TrainingError, TrainingResult, train
from .settings import TrainingSettings

__all__ = ["TrainingError", "TrainingResult", "TrainingSettings", "train"]
