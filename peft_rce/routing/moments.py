"""Low-rank covariances, which are small at any hidden size and can be pooled without data."""

from collections.abc import Sequence

import torch
from torch import Tensor

SCATTER_RANK, POOLED_SCATTER_RANK = 96, 160
_VARIANCE_FLOOR = 1e-6


def compute_scatter(residuals: Tensor) -> Tensor:
    """Return the principal directions (at most `SCATTER_RANK`, c) of `residuals` (p, c), scaled to a trace of 1."""
    values, vectors = torch.linalg.eigh(residuals.T @ residuals)
    values = values.clamp(min=0) / values.sum().clamp(min=_VARIANCE_FLOOR)
    # Half as many directions as samples do not span any single sample.
    rank = min(SCATTER_RANK, len(residuals) // 2, len(values))
    return (vectors * values.sqrt()).T[len(values) - rank :]


def pool_scatters(scatters: Sequence[tuple[float, Tensor]], max_rank: int) -> Tensor:
    """Return the principal directions (at most `max_rank`, c) of the weighted mean of one or more scatters."""
    total_weight = sum(weight for weight, scatter in scatters if len(scatter)) or 1.0
    factor = torch.cat([(weight / total_weight) ** 0.5 * scatter.float() for weight, scatter in scatters])
    if len(factor) <= max_rank:
        return factor
    _, values, directions = torch.linalg.svd(factor, full_matrices=False)
    return values[:max_rank, None] * directions[:max_rank]


def apply_metric(points: Tensor, scatter: Tensor) -> Tensor:
    """Return `M v / |v|` for each row v of `points` (m, c), by Woodbury's identity.

    The length is taken in the metric `M = (I + c scatterᵀ scatter)⁻¹`, which shrinks the directions in which prompts of
    one completion differ.
    """
    factor = scatter.float()
    core = factor @ factor.T + torch.eye(len(factor), device=factor.device) / points.shape[1]
    mapped = points - torch.linalg.solve(core, factor @ points.T).T @ factor
    return mapped / (mapped * points).sum(1, keepdim=True).sqrt().clamp(min=1e-12)
