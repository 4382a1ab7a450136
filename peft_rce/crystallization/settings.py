"""The settings of crystallization. The defaults are meant for all data."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CrystalSettings:
    """The limits on a crystal's error, size and cost.

    Args:
        epsilon: The bound on `Δθᵀ F Δθ` (Eq. 8), which is measured as twice the KL that the change causes on held-out
            generic text, in nats per token. With None, neither generic text nor the replay rows are protected.
        max_kl: A result is lossy above this KL, in nats per completion token, for any concept or for the replay rows.
        max_rank: The maximum rank of the change to one module.
        epochs: The maximum number of distillation epochs. An epoch repeats a small data set until it has 48 batches.
        max_tokens: The maximum number of tokens for each concept, from the replay rows, and from generic text.
        hold_out: With False, every row is fitted, and the report describes the fitted rows. That is always so for a
            concept that has a key for each of its training examples.
        min_steps: The minimum number of optimizer steps since a concept was spawned, unless the concept is named.
        min_usage: The minimum gate on the completions, relative to the most used concept, unless the concept is named.
        seed: Determines the order of the rows, and which are held out.

    Raises:
        ValueError: If a value is out of range.
    """

    epsilon: float | None = 0.18
    max_kl: float = 0.1
    max_rank: int = 128
    epochs: float = 1.0
    max_tokens: int = 16384
    hold_out: bool = True
    min_steps: int = 16
    min_usage: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name, maximum in {"max_kl": math.inf, "epochs": 1e6, "min_usage": 1.0}.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= maximum:
                raise ValueError(f"`{name}` must be a number from 0 to {maximum:g}, but got {value!r}")
        for name, minimum in {"max_rank": 1, "max_tokens": 1, "min_steps": 0, "seed": 0}.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"`{name}` must be an integer of at least {minimum}, but got {value!r}")
        if self.epsilon is not None and not (isinstance(self.epsilon, int | float) and 0 < self.epsilon < math.inf):
            raise ValueError(f"`epsilon` must be a positive number or None, but got {self.epsilon!r}")
        if not isinstance(self.hold_out, bool):
            raise ValueError(f"`hold_out` must be a boolean, but got {self.hold_out!r}")
