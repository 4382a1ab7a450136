"""Low-rank covariances, which are small at any hidden size and can be pooled without data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SHRINKAGE = 0.3
SCATTER_RANK = 96
_VARIANCE_FLOOR = 1e-6


def compute_scatter(residuals: Tensor) -> Tensor:
    """Return the principal directions (at most `SCATTER_RANK`, c) of `residuals` (p, c), scaled to a trace of 1."""
    values, vectors = torch.linalg.eigh(residuals.T @ residuals)
    values = values.clamp(min=0) / values.sum().clamp(min=_VARIANCE_FLOOR)
    # Half as many directions as samples do not span any single sample.
    rank = min(SCATTER_RANK, len(residuals) // 2, len(values))
    return (vectors * values.sqrt()).T[len(values) - rank :]


def compute_choice_metric(scatters: Sequence[tuple[float, Tensor]], size: int) -> Tensor:
    """Return the inner product (size, size) that shrinks the directions in which prompts of one completion differ.

    Args:
        scatters: A weight and a result of `compute_scatter` for each concept.
        size: The size of the features.
    """
    total_weight = sum(weight for weight, scatter in scatters if len(scatter))
    if not total_weight:
        return torch.eye(size)
    factor = torch.cat([(weight / total_weight) ** 0.5 * scatter.float() for weight, scatter in scatters])
    return torch.cholesky_inverse(torch.linalg.cholesky(torch.eye(size) + size * factor.T @ factor))


@dataclass(frozen=True)
class Covariance:
    """The covariance of a format-1 library.

    Attributes:
        factor: (directions, f). `factor.T @ factor` approximates everything off the diagonal.
        variance: (f,), the diagonal.
    """

    factor: Tensor
    variance: Tensor

    def solve_linear(self, vectors: Tensor) -> Tensor:
        """Return `vectors` (n, f) times the inverse of the shrunk covariance, by Woodbury's identity."""
        factor = self.factor.double()
        diagonal = (self.variance - factor.square().sum(0)).clamp(min=0) + SHRINKAGE * (self.variance + _VARIANCE_FLOOR)
        scaled, plain = factor / diagonal, vectors.double() / diagonal
        core = scaled @ factor.T + torch.eye(len(factor), dtype=factor.dtype)
        return (plain - torch.linalg.solve(core, factor @ plain.T).T @ scaled).float()


def average_covariances(parts: Sequence[tuple[float, Covariance]], max_rank: int) -> Covariance:
    """Return the weighted mean of covariances, with its `max_rank` strongest directions of correlation."""
    total_weight = sum(weight for weight, _ in parts)
    factor = torch.cat([(weight / total_weight) ** 0.5 * part.factor.float() for weight, part in parts])
    variance = torch.stack([weight / total_weight * part.variance for weight, part in parts]).sum(0)
    if len(factor) > max_rank:
        standardized = factor / (variance + _VARIANCE_FLOOR).sqrt()
        directions = torch.linalg.eigh((standardized @ standardized.T).double()).eigenvectors[:, -max_rank:]
        factor = directions.T.float() @ factor
    return Covariance(factor.half(), variance)
