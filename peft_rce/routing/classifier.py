"""A linear discriminant over the labels of a task, whose posterior is added to the logits of the reply.

It is fitted in closed form, so it has converged on rows from which gradient descent has learned only the format.
Here c counts labels, and l the tokens of the longest.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MAX_LABEL_LENGTH = 8
_FOLD_COUNT = 4
_TEMPERATURES = [10 ** (exponent / 8) for exponent in range(-24, 5)]
_WEIGHT, NEUTRAL_LOG_PROB, _MIN_LOG_PROB = 2.0, -3.0, -4.0
"""A token's logit changes by -2 to 6 nats. The tokens of a label without a class do not change."""
_EXCLUDED_SCORE = -1e4


class LabelClassifier(NamedTuple):
    """The classifier of one concept, in float16.

    Attributes:
        read: (c, f + 1), the weights and the bias of each label's score.
        write: (c, l, d), for each position the change of the last hidden state that adds 1 to the logit of the
            label's token and nothing to those of other labels. It is zero after the end of the label.
    """

    read: Tensor
    write: Tensor

    def compute_scores(self, features: Tensor) -> Tensor:
        """Return (p, c) for the `mean` features (p, f)."""
        return functional.linear(features, self.read[:, :-1].float(), self.read[:, -1].float())

    def find_labels(self, head_rows: Tensor) -> Tensor:
        """Return the class (p,) of each label, or -1, given its `head_rows` as in `fit_classifier`."""
        write = functional.pad(self.write.float(), (0, 0, 0, MAX_LABEL_LENGTH - self.write.shape[1]))
        gains = torch.einsum("pld,cld->pcl", head_rows, write)
        is_same = ((gains - head_rows.any(-1)[:, None].float()).abs() < 0.05).all(-1)
        return torch.where(is_same.any(1), is_same.int().argmax(1), -1)


def _fit_discriminant(features: Tensor, membership: Tensor) -> Tensor:
    """Return `read` (c, f + 1). All class means get one length, because that of a rare class is mostly noise."""
    center, counts = features.mean(0), membership.sum(0)
    centered = features - center
    means = membership.T @ centered / counts.clamp(min=1)[:, None]
    residuals = centered - membership @ means
    shrinkage = centered.square().mean().clamp(min=1e-9) * torch.eye(len(center))
    weights = torch.linalg.solve(residuals.T @ residuals / len(features) + shrinkage, means.T).T
    squared_lengths = (weights * means).sum(1, keepdim=True)
    weights = weights * (squared_lengths[counts > 0].mean() / squared_lengths.clamp(min=1e-9)).sqrt()
    return torch.cat([weights, -(weights @ center)[:, None]], dim=1)


def _compute_write(head_rows: Tensor) -> Tensor:
    """Return the dual basis of the distinct rows at each position."""
    parts = []
    for rows in head_rows[:, : int(head_rows.any(-1).sum(1).max())].unbind(1):
        distinct, index = rows.unique(dim=0, return_inverse=True)
        parts.append((torch.linalg.pinv(distinct, rtol=1e-2).T * distinct.any(1, keepdim=True))[index])
    return torch.stack(parts, dim=1)


def fit_classifier(features: Tensor, labels: Tensor, folds: Tensor, head_rows: Tensor) -> tuple[LabelClassifier, float]:
    """Return the classifier, calibrated by cross-validation, and its held-out loss.

    Args:
        features: (p, f), the `mean` features of prompts.
        labels: (p,), their classes.
        folds: (p,), equal for the copies of one prompt.
        head_rows: (c, MAX_LABEL_LENGTH, d), the centered rows of the `lm_head` for each label's tokens, then zeros.
    """
    membership = functional.one_hot(labels, len(head_rows)).float()
    held_out = torch.zeros_like(membership)
    for fold in range(_FOLD_COUNT):
        if (is_held_out := folds % _FOLD_COUNT == fold).any() and not is_held_out.all():
            read = _fit_discriminant(features[~is_held_out], membership[~is_held_out])
            held_out[is_held_out] = functional.linear(features[is_held_out], read[:, :-1], read[:, -1])
    loss, temperature = min((functional.cross_entropy(held_out * t, labels).item(), t) for t in _TEMPERATURES)
    read = temperature * _fit_discriminant(features, membership)
    return LabelClassifier(read.half(), _compute_write(head_rows).half()), loss


@dataclass(frozen=True)
class ClassifierTable:
    """The classifiers of a library on a device.

    Attributes:
        read: (all labels, f + 1).
        owners: (all labels,), the index of each label's concept.
        rows: (MAX_LABEL_LENGTH + 1, all labels), the row of `write` for each position of each label.
        write: (any, d), in which the labels of a concept share the row of a common token.
    """

    read: Tensor
    owners: Tensor
    rows: Tensor
    write: Tensor

    @classmethod
    def from_classifiers(cls, classifiers: Mapping[int, LabelClassifier], device: torch.device) -> "ClassifierTable":
        """Prepare `classifiers`, which are keyed by the index of their concept."""
        rows, writes = list[Tensor](), list[Tensor]()
        for _, write in classifiers.values():
            padded = functional.pad(write.float(), (0, 0, 0, MAX_LABEL_LENGTH + 1 - write.shape[1]))
            distinct, index = padded.flatten(0, 1).unique(dim=0, return_inverse=True)
            rows.append(index.view(len(write), -1) + sum(map(len, writes)))
            writes.append(distinct)
        read = torch.cat([read.float() for read, _ in classifiers.values()])
        owners = torch.tensor([index for index, (_, write) in classifiers.items() for _ in write])
        return cls(*(tensor.to(device) for tensor in (read, owners, torch.cat(rows).T, torch.cat(writes))))

    def compute_delta(self, targets: Tensor, state: Tensor) -> Tensor:
        """Return what to add to the last hidden state (..., d), given `targets` (...) and `hold_features` there."""
        is_own = targets[..., None] == self.owners
        scores = functional.linear(state[..., :-1], self.read[:, :-1], self.read[:, -1])
        posterior = scores.masked_fill(~is_own, _EXCLUDED_SCORE).softmax(-1)
        rows = self.rows[state[..., -1].long().clamp(max=MAX_LABEL_LENGTH)]
        zeros = scores.new_zeros(*targets.shape, len(self.write))
        log_probs = zeros.scatter_add(-1, rows, posterior).log().clamp(min=_MIN_LOG_PROB)
        is_present = zeros.scatter_add(-1, rows, is_own.float()) > 0
        return (_WEIGHT * (log_probs - NEUTRAL_LOG_PROB) * is_present) @ self.write


def hold_features(
    features: Tensor, is_accepted: Tensor, is_exempt: Tensor, attention_mask: Tensor, previous: Tensor | None
) -> Tensor:
    """Return (b, t, f + 1): `features` (b, t, f) at the latest token that `is_accepted`, and the tokens since.

    A prompt that `is_exempt` counts as past the end of every label. `previous` is the result before the first token.
    """
    clock = attention_mask.cumsum(1)[..., None]
    first = features.new_zeros(len(features), features.shape[-1] + 1) if previous is None else previous
    ages = MAX_LABEL_LENGTH * is_exempt[..., None] - clock
    origins = torch.cat([first[:, None], torch.cat([features, ages], dim=-1)], dim=1)
    index = (is_accepted * torch.arange(1, clock.shape[1] + 1, device=clock.device)).cummax(1).values
    return advance_features(origins.take_along_dim(index[..., None], dim=1), clock)


def advance_features(state: Tensor, token_count: Tensor | int) -> Tensor:
    """Return the result of `hold_features` (..., f + 1) as it is `token_count` (..., 1) tokens later."""
    return torch.cat([state[..., :-1], state[..., -1:] + token_count], dim=-1)
