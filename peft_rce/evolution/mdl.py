"""Admission by minimum description length (4.3), in nats."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..concepts.edit import Edit

RANK_WEIGHT = 0.25
"""The weight of the first term of Eq. 4. That of the second is 1."""
SPARSE_PRIOR = 0.05
_MIN_BOUND_COUNT, _LOWER_BOUND_ERRORS = 16, 4


def compute_description_length(edit: Edit, activity: float) -> float:
    """Return Eq. 4: the effective rank of `edit`, plus the KL from a sparse prior of a gate with mean `activity`.

    For an orthonormal basis the effective rank is r, which is the paper's nuclear norm.
    """
    values = edit.compute_singular_values()
    totals = values.sum(1, keepdim=True)
    ranks = torch.special.entr(values / totals.clamp(min=1e-30)).sum(1).exp() * (totals[:, 0] > 0)
    outcomes = ((activity, SPARSE_PRIOR), (1 - activity, 1 - SPARSE_PRIOR))
    return RANK_WEIGHT * ranks.mean().item() + sum(p * math.log(p / prior) for p, prior in outcomes if p > 0)


def compute_reconstruction_gain(basis: Tensor, states: Tensor) -> Tensor:
    """Return the paper's ΔL: the decrease in squared error of `states` (p, d) on orthonormal `basis` (..., d, r)."""
    return (states @ basis).square().sum(-1).mean(-1)


def passes_mdl_test(loss_reduction: float, description_length: float, mdl_weight: float) -> bool:
    """Return whether `loss_reduction` exceeds `mdl_weight * description_length` (Eq. 5)."""
    return loss_reduction - mdl_weight * description_length > 0


@dataclass
class RunningMean:
    """A weighted mean with its standard error."""

    count: int = 0
    weight: float = 0.0
    squared_weight: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def add_value(self, value: float, weight: float = 1.0) -> None:
        """Include `value`, unless it is not finite."""
        if math.isfinite(value):
            self.count += 1
            self.weight += weight
            self.squared_weight += weight**2
            self.total += weight * value
            self.squares += weight * value**2

    @property
    def value(self) -> float:
        return self.total / self.weight if self.count else 0.0

    @property
    def error(self) -> float:
        if not self.count:
            return 0.0
        variance = max(self.squares / self.weight - self.value**2, 0.0)
        return math.sqrt(variance * self.squared_weight) / self.weight

    @property
    def upper_bound(self) -> float:
        """One standard error above the mean, so that noise does not discard a training run."""
        return self.value + self.error

    @property
    def lower_bound(self) -> float:
        """Four standard errors below the mean, or 0 if there are too few values."""
        return self.value - _LOWER_BOUND_ERRORS * self.error if self.count >= _MIN_BOUND_COUNT else 0.0
