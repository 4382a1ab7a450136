"""Gates that weight concepts anew at every token: the paper's learned gate, and the one in `format_1`.

Both are linear in the pooled views up to their last step, so they pool a few scores instead of whole states.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .pooling import compute_running_sums, normalize_states
from .tokens import TokenBatch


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
