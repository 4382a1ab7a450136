"""Gates that weight concepts anew at every token: the paper's learned gate, and the gate of format-1 concepts.

Both are linear in the pooled views up to their last step, so they pool a few scores instead of whole states.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .moments import Covariance
from .pooling import compute_running_sums, normalize_states
from .tokens import TokenBatch

# The scores between which a linear probe switches a format-1 concept on or off. They are part of that format.
_ANSWER_ON, _PROMPT_ON, _PROMPT_OFF = (0.70, 0.78), (0.87, 0.95), (1.35, 1.50)
_MIN_WEIGHT = 0.02


class PoolingSpec(NamedTuple):
    """A view: the mean of the normalized inputs of `layer`, in which each older token counts `decay` times less."""

    layer: int
    decay: float


def pool_views(
    values: Sequence[Tensor], views: Sequence[PoolingSpec], batch: TokenBatch, previous: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the running means (b, t, v, c) of one tensor (b, t, c) per view, and the state (b, t, v * (c + 1))."""
    states = [None] * len(views) if previous is None else previous.chunk(len(views), dim=-1)
    masks = batch.content_mask, batch.start_mask
    sums = torch.stack(
        [
            compute_running_sums(functional.pad(value, (0, 1), value=1.0), view.decay, *masks, state)
            for value, view, state in zip(values, views, states, strict=True)
        ],
        dim=2,
    )
    return sums[..., :-1] / sums[..., -1:].clamp(min=1.0), sums.flatten(2)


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


@dataclass(frozen=True)
class ViewGate(ABC):
    """A gate over n concepts. `projection` is (v, d, c) and `offset` is (c,)."""

    projection: Tensor
    offset: Tensor
    top_k: int

    @property
    def state_size(self) -> int:
        return len(self.projection) * (len(self.offset) + 1)

    @abstractmethod
    def compute_weights(self, scores: Tensor) -> Tensor:
        """Map pooled projections (..., c) to weights (..., n), of which at most `top_k` are not zero."""

    @abstractmethod
    def score_concepts(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map pooled projections (..., c) to one score (..., n) per concept, and to its threshold if it has one."""

    def project_features(self, features: Tensor) -> Tensor:
        """Return the scores (p, c) of concatenated pooled views (p, v * d)."""
        return features.to(self.offset.device) @ self.projection.flatten(0, 1)

    def route_tokens(
        self, states: Mapping[int, Tensor], views: Sequence[PoolingSpec], batch: TokenBatch, previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the weights (b, t, n) for the layer inputs `states`, and the state (b, t, `state_size`)."""
        scores = [
            normalize_states(states[view.layer].to(projection.device)) @ projection
            for view, projection in zip(views, self.projection, strict=True)
        ]
        means, state = pool_views(scores, views, batch, previous)
        return self.compute_weights(means.sum(2)) * batch.content_mask[..., None], state


@dataclass(frozen=True)
class Discriminant(ViewGate):
    """Each concept's probes decide whether it applies, and a linear discriminant chooses among those that do."""

    @classmethod
    def fit(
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


@dataclass(frozen=True)
class LearnedGate(ViewGate):
    """The paper's gate (4.1): a two-layer MLP whose top-k probabilities are normalized to sum to 1."""

    output_weights: Tensor
    """(n, c + 1), each concept's row of the second layer, and its bias."""

    def compute_logits(self, scores: Tensor) -> Tensor:
        hidden = functional.silu(scores + self.offset)
        return functional.linear(hidden, self.output_weights[:, :-1], self.output_weights[:, -1])

    def compute_weights(self, scores: Tensor) -> Tensor:
        logits = self.compute_logits(scores)
        best, index = logits.topk(min(self.top_k, logits.shape[-1]), dim=-1)
        # The softmax of one logit is a constant. This expression is 1 as well, and has a gradient.
        weights = best.softmax(-1) if best.shape[-1] > 1 else (best - best.detach()).exp()
        return torch.zeros_like(logits).scatter(-1, index, weights)

    def score_concepts(self, scores: Tensor) -> tuple[Tensor, None]:
        return self.compute_logits(scores).softmax(-1), None


def _apply_ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp(0, 1)
