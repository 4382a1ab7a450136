"""The overlap between the subspaces of concepts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_RANK_TOLERANCE = 1e-5


def compute_overlaps(bases: Sequence[Tensor]) -> Tensor:
    """Return `‖BᵢᵀBⱼ‖²` of Eq. 9 over the smaller rank, as (n, n), for orthonormalized `bases` of shape (s, d, r).

    It is the mean over target layers, from 0 to 1. Its expected value for random bases is r / d.
    """
    count = len(bases)
    total = torch.zeros(count, count, device="cpu")
    if not count:
        return total
    layer_count, rank = len(bases[0]), max(basis.shape[-1] for basis in bases)
    # One target layer at a time, since all layers of a full library need gigabytes for a large model.
    for layer in range(layer_count):
        padded = [functional.pad(basis[layer].float(), (0, rank - basis.shape[-1])) for basis in bases]
        directions, values, _ = torch.linalg.svd(torch.stack(padded), full_matrices=False)
        is_nonzero = values > _RANK_TOLERANCE * values[:, :1]
        flat = (directions * is_nonzero[:, None]).mT.flatten(0, 1)
        shared = (flat @ flat.T).square().unflatten(1, (count, -1)).unflatten(0, (count, -1)).sum((1, 3))
        ranks = is_nonzero.sum(1)
        total += shared / torch.minimum(ranks[:, None], ranks).clamp(min=1)
    return ((total + total.T) / (2 * layer_count)).clamp(max=1)
