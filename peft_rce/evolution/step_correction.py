"""A correction of Adam's step for the factors of an edit, with which a short run learns more from the same rows.

Adam's momentum lags by about ten steps, and its step is dominated by a few directions, which limit the learning rate.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .candidate import Weights

_STEP_FACTOR = 2.0
_ITERATION_COUNT, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
"""The Newton-Schulz iteration of Muon (Jordan et al. 2024)."""


def _normalize_matrices(matrices: Tensor) -> Tensor:
    return functional.normalize(matrices, dim=(1, 2), eps=1e-30)


def orthogonalize_rows(matrices: Tensor) -> Tensor:
    """Return `matrices` (s, r, d) with their singular vectors, and singular values that are about equal or stay 0."""
    linear, cubic, quintic = _COEFFICIENTS
    matrices = _normalize_matrices(matrices)
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return _normalize_matrices(matrices)


def correct_step(before: Weights, after: Weights, gradients: Weights) -> dict[str, Tensor]:
    """Return `after` with each layer's step turned halfway to the latest gradient, orthogonalized and doubled.

    The optimizer still sets the length of the step, so schedules apply, and a step of zero stays zero.
    """
    corrected = dict(after)
    for name in gradients.keys() & {"candidate_read", "candidate_write"}:
        step = after[name] - before[name]
        direction = _normalize_matrices(step) - _normalize_matrices(gradients[name].to(step))
        is_read = name == "candidate_read"
        direction = orthogonalize_rows(direction.mT).mT if is_read else orthogonalize_rows(direction)
        corrected[name] = before[name] + _STEP_FACTOR * torch.linalg.matrix_norm(step, keepdim=True) * direction
    return corrected
