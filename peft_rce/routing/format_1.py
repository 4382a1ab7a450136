"""The gate of the concepts in format 1, and how it competes with keys. Training creates no such concept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .space import KeySpace
from .table import KeyMatch
from .view_gates import PoolingSpec, ViewGate

# The scores between which a linear probe switches a format-1 concept on or off. They are part of that format.
_ANSWER_ON, _PROMPT_ON, _PROMPT_OFF = (0.70, 0.78), (0.87, 0.95), (1.35, 1.50)
_MIN_WEIGHT = 0.02
SHRINKAGE, _VARIANCE_FLOOR = 0.3, 1e-6
_WINNING_SIMILARITY = 0.9
"""A key that is this near wins over any probe."""
_MARGIN_DEVIATIONS, _MIN_DISJOINT_EXAMPLES = 2, 32


@dataclass(frozen=True)
class LinearProbes:
    """The gate of one format-1 concept. The field names are those of its stored tensors.

    Attributes:
        centre: (f,), the mean of prompts and completions.
        detectors: (2, f + 1), the weights and the bias of a probe for prompts and of one for completions.
        inputs: (f,), the mean of prompts.
        error: (f,), a sample of the error of these means.
    """

    centre: Tensor
    detectors: Tensor
    inputs: Tensor
    error: Tensor

    def compute_prototype(self, views: Sequence[PoolingSpec], space: KeySpace) -> Tensor:
        """Return the direction (f,) of the mean prompt in `space`."""
        nearest = min(range(len(views)), key=lambda index: (abs(views[index].layer - space.layer), views[index].decay))
        mean = self.inputs.view(len(views), -1)[nearest]
        return functional.normalize((mean - space.means[0]) @ space.projection.float(), dim=0)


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


@dataclass(frozen=True)
class Discriminant(ViewGate):
    """Each concept's probes decide whether it applies, and a linear discriminant chooses among those that do."""

    @classmethod
    def from_probes(
        cls, probes: Sequence[LinearProbes], covariance: Covariance, view_count: int, top_k: int, device: torch.device
    ) -> "Discriminant":
        centroids, errors = (torch.stack([getattr(probe, name) for probe in probes]) for name in ("centre", "error"))
        center = centroids.mean(0)
        weights = covariance.solve_linear(centroids - center)
        # The error of a centroid adds to its distance from every example, which would favor large concepts.
        excess = (covariance.solve_linear(errors) * errors).sum(1)
        choice = torch.cat([weights, (excess - (weights * (centroids + center)).sum(1))[:, None] / 2], dim=1)
        rows = torch.cat([choice, *torch.stack([probe.detectors for probe in probes], dim=1)]).to(device)
        return cls(rows[:, :-1].T.unflatten(0, (view_count, -1)).contiguous(), rows[:, -1].clone(), top_k)

    def compute_weights(self, scores: Tensor) -> Tensor:
        choice, prompt, answer = (scores + self.offset).chunk(3, dim=-1)
        prompt_weight = _apply_ramp(prompt, _PROMPT_ON) - _apply_ramp(prompt, _PROMPT_OFF)
        applies = torch.maximum(_apply_ramp(answer, _ANSWER_ON), prompt_weight)
        logits = choice + applies.log().clamp(min=-1e6)
        best, index = logits.topk(min(self.top_k, logits.shape[-1]), dim=-1)
        weights = functional.threshold(best.softmax(-1), _MIN_WEIGHT, 0.0)
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=_MIN_WEIGHT)
        return torch.zeros_like(logits).scatter(-1, index, weights) * applies

    def score_concepts(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        _, prompt, answer = (scores + self.offset).chunk(3, dim=-1)
        uses_prompt = (prompt - _PROMPT_ON[0] > answer - _ANSWER_ON[0]) & (prompt < _PROMPT_OFF[1])
        return torch.where(uses_prompt, prompt, answer), torch.where(uses_prompt, _PROMPT_ON[0], _ANSWER_ON[0])


def _apply_ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp(0, 1)


def find_duplicate_probes(probes: Sequence[LinearProbes], covariance: Covariance) -> list[list[int]]:
    """Return the pairs of indices of `probes` whose mean prompts are equal up to their errors."""
    means, errors = (torch.stack([getattr(probe, name) for probe in probes]) for name in ("inputs", "error"))
    solved, noise = covariance.solve_linear(means), (covariance.solve_linear(errors) * errors).sum(1)
    distances = torch.stack([((solved - solved[i]) * (means - means[i])).sum(1) for i in range(len(means))])
    return (distances < 1 + 1.25 * (noise[:, None] + noise)).triu(1).nonzero().tolist()


def fit_margin(deficits: Tensor, prompt_count: int) -> float:
    """Return the advantage with which a keyed concept wins its prompts from a probe.

    `deficits` is how much nearer the probe's prototype is, for those of the `prompt_count` prompts that it accepts.
    """
    if len(deficits) > 1:
        return max((deficits.mean() + _MARGIN_DEVIATIONS * deficits.std()).item(), 0.0)
    # The probe was closed on many prompts, so a request that opens it is not one of them.
    return -2.0 if prompt_count >= _MIN_DISJOINT_EXAMPLES else 0.0


class Prototypes(NamedTuple):
    """What decides between a key and a concept whose probe is open: the nearer mean of all prompts.

    Attributes:
        probed: (format-1 concept count, f).
        keyed: (n, f), by the index of the concept in the library.
        margin: (n, format-1 concept count), which is added to the cosine with `keyed`.
    """

    probed: Tensor
    keyed: Tensor
    margin: Tensor

    def remove_losers(self, match: KeyMatch, targets: Tensor, content: Tensor, probe_weights: Tensor) -> KeyMatch:
        """Return `match` without the requests that a probe wins. `targets` (p,) are those of its keys."""
        targets = targets.clamp(max=len(self.keyed) - 1)
        rival = torch.where(probe_weights > 0, content @ self.probed.T - self.margin[targets], -2.0).amax(1)
        loses = (probe_weights.sum(1) > 0.5) & (rival > (content * self.keyed[targets]).sum(1))
        loses = loses & (match.similarity < _WINNING_SIMILARITY) & ~match.is_exact
        return match.replace_where(loses, KeyMatch.create_empty(loses))
