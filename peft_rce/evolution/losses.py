"""The failure score (4.2), and the terms that are added to the trainer's own loss (section 5)."""

import torch
from torch import Tensor
from torch.nn import functional

from ..data import IGNORE_INDEX

_DUAL_RATE = 0.1
_MAX_MULTIPLIER = 1.0


def compute_entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)


def compute_failure_score(log_probs: Tensor) -> Tensor:
    """Return Eq. 2 at each position: the entropy divided by the margin between the two most likely tokens."""
    best = log_probs.topk(2, dim=-1).values.exp()
    return compute_entropy(log_probs) / (best[..., 0] - best[..., 1] + 1e-6)


def compute_overlap(basis: Tensor, others: Tensor) -> Tensor:
    """Return the terms of `Σ ‖BᵢᵀBⱼ‖²` in Eq. 9 that contain `basis` (s, d, r). `others` is (s, d, n * r)."""
    return 2 * (basis.mT @ others).square().sum((1, 2)).mean()


def compute_orthonormality_error(basis: Tensor) -> Tensor:
    """Return `‖BᵀB − I‖²` in Eq. 9 for `basis` (s, d, r), as a mean over target layers."""
    return (basis.mT @ basis - torch.eye(basis.shape[2], device=basis.device)).square().sum((1, 2)).mean()


def compute_gate_entropy(probabilities: Tensor) -> Tensor:
    """Return `H(g)` in Eq. 9 for `probabilities` (p, n), as a mean over positions."""
    return -(probabilities * probabilities.clamp(min=1e-12).log()).sum(-1).mean()


def compute_completion_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return `log s(x, y)` in Eq. 10, the mean log-probability of each row's completion, and its length."""
    shift_labels = labels[:, 1:].to(logits.device)
    index = (shift_labels != IGNORE_INDEX).nonzero(as_tuple=True)
    losses = functional.cross_entropy(logits[index].float(), shift_labels[index], reduction="none")
    lengths = (shift_labels != IGNORE_INDEX).sum(1)
    return -losses.new_zeros(shift_labels.shape).index_put(index, losses).sum(1) / lengths.clamp(min=1), lengths


def compute_discriminative_loss(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    """Return Eq. 10 for each row, through a softplus, because the plain difference has no lower bound."""
    return functional.softplus(rejected_scores - chosen_scores)


def compute_kl_and_gradient(log_probs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return the KL of Eq. 11 at each position of (p, vocabulary size), and its gradient at the logits."""
    probabilities, log_ratio = log_probs.exp(), log_probs - reference
    kl = (probabilities * log_ratio).sum(-1)
    return kl, probabilities * (log_ratio - kl[:, None])


def update_kl_multiplier(multiplier: float, kl: float, limit: float) -> float:
    """Take a step of dual ascent on the constraint of Eq. 11. The cap keeps it from outweighing the task."""
    return min(max(multiplier + _DUAL_RATE * (kl - limit), 0.0), _MAX_MULTIPLIER)
