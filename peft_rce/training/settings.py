"""The settings of a run."""

import math
from dataclasses import dataclass

from ..data import MAX_LENGTH
from ..utils.validation import require_at_least, require_positive, require_seed

DEFAULT_EPOCHS = 3
MIN_DEFAULT_STEPS = 40


@dataclass(frozen=True)
class TrainingSettings:
    """The settings of `train`, which uses AdamW with a cosine schedule, no warmup and no weight decay.

    Args:
        epochs: The number of epochs. The default is 3, or more if they are needed for 40 optimizer steps.
        batch_size: The number of examples in a forward pass of one process.
        accumulation_steps: The number of forward passes in an optimizer step.
        learning_rate: The peak learning rate.
        max_length: The maximum number of tokens in an example, unless the model's context is shorter.
        seed: The seed of the adapter's initialization and of the order of the examples.
        gradient_checkpointing: Whether to recompute activations in the backward pass, to save memory.
        checkpoint_steps: The number of optimizer steps between checkpoints. The default is one checkpoint per minute.
        cache_megabytes: The memory limit for caching the hidden states below the first target layer between epochs.

    Raises:
        ValueError: If a value is out of range.
    """

    epochs: float | None = None
    batch_size: int = 8
    accumulation_steps: int = 1
    learning_rate: float = 1e-3
    max_length: int = MAX_LENGTH
    seed: int = 0
    gradient_checkpointing: bool = False
    checkpoint_steps: int | None = None
    cache_megabytes: int = 1024

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "accumulation_steps", "learning_rate", "max_length", "checkpoint_steps"):
            require_positive(name, getattr(self, name))
        require_at_least("cache_megabytes", self.cache_megabytes, 0)
        require_seed(self.seed)

    def count_steps(self, example_count: int, process_count: int = 1) -> int:
        """Return the number of optimizer steps of a run on `example_count` examples."""
        steps_per_epoch = math.ceil(example_count / (self.batch_size * self.accumulation_steps * process_count))
        return math.ceil(
            steps_per_epoch * (self.epochs or max(DEFAULT_EPOCHS, math.ceil(MIN_DEFAULT_STEPS / steps_per_epoch)))
        )
