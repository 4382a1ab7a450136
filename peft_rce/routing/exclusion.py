"""Raising thresholds until keys reject given requests: negatives, and the prompts of erased facts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .features import PooledFeatures, Requests
from .keys import IDENTITY_SIMILARITY, NO_THRESHOLD, RoutingKeys, concatenate_rows
from .table import MAX_THRESHOLD, KeyTable

_MARGIN, _ANY_CONTEXT_MARGIN = 0.02, 0.06
"""Another system prompt moves the states of a turn, so a request without one needs the larger margin."""
_SAME_TURN_CLOSENESS, _SAME_PREVIOUS_CLOSENESS, _SAME_SYSTEM_CLOSENESS = 0.8, 0.95, 0.99
_MIN_STRICTNESS = 0.0


def exclude_requests(keys: RoutingKeys, requests: Requests, *, is_fact: bool, margin: float = 0.0) -> RoutingKeys:
    """Return `keys` with thresholds that reject `requests`, except for a request that is a key's own prompt.

    Each pair is separated where that loses the fewest other requests: by the context if the turns are alike, or else
    by the sentence encoder, or else by `content`. `margin` also rejects the requests that are that much nearer.
    """
    if not len(keys) or not len(requests.reply_mask):
        return keys
    table = KeyTable.from_keys(keys, requests.reply_mask.device, is_fact=is_fact)
    names = ("threshold", "embedding_floor", "system_threshold", "previous_threshold")
    minimums = table.map_chunks(lambda chunk: _find_minimums(table, chunk, margin), requests)
    return keys.raise_thresholds(**{name: minimum.amax(0).cpu() for name, minimum in zip(names, minimums, strict=True)})


def _find_minimums(table: KeyTable, requests: Requests, margin: float) -> tuple[Tensor, ...]:
    """Return the four thresholds (1, m) that reject `requests`."""
    scores, columns = table.score_keys(requests), table.columns
    (system, system_closeness), (previous, previous_closeness) = (
        table.compare_vectors(requests, name) for name in ("system", "previous")
    )
    has_system = requests.features.system[:, :-1].any(1, keepdim=True)
    content = (
        scores.similarity
        + margin
        + torch.where(requests.reply_mask[:, None] & ~has_system, _ANY_CONTEXT_MARGIN, _MARGIN)
    )
    is_own = (scores.exactness > 0) & ((scores.closeness - 1).abs() <= 1 - IDENTITY_SIMILARITY)
    remains = scores.has_ending & scores.has_context & (content > columns["threshold"]) & ~is_own
    is_alike = scores.closeness >= _SAME_TURN_CLOSENESS
    by_previous = is_alike | (columns["previous_threshold"] > NO_THRESHOLD)
    by_previous &= requests.features.previous[:, :-1].any(1, keepdim=True) & (
        previous_closeness < _SAME_PREVIOUS_CLOSENESS
    )
    by_system = is_alike & has_system & (system_closeness < _SAME_SYSTEM_CLOSENESS) & ~by_previous
    by_encoder, score = torch.zeros_like(remains), content
    if table.is_confirmed and requests.embeddings is not None:
        _, encoder_score, floor_score = table.score_embeddings(requests.embeddings, scores)
        score = floor_score + margin + _MARGIN
        is_embedded = requests.embeddings.flatten(1).any(1, keepdim=True) & (table.lengths["embedding"] > 0)
        remains &= ~is_embedded | (encoder_score + margin + _MARGIN > table.get_embedding_thresholds(_MIN_STRICTNESS))
        by_encoder = is_embedded & (floor_score < MAX_THRESHOLD) & ~by_previous & ~by_system
    by_content = ~(by_previous | by_system | by_encoder)

    def find_context_threshold(cosine: Tensor, closeness: Tensor) -> Tensor:
        """Stay below the cosine of the key's own contexts."""
        return cosine + torch.where(closeness > 0, (cosine / closeness - cosine) / 2, 1.0).clamp(
            max=_ANY_CONTEXT_MARGIN
        )

    parts = (
        (by_content, content),
        (by_encoder, score),
        (by_system, find_context_threshold(system, system_closeness)),
        (by_previous, find_context_threshold(previous, previous_closeness)),
    )
    return tuple(
        torch.where(remains & mask, value.clamp(max=MAX_THRESHOLD), NO_THRESHOLD).amax(0, keepdim=True)
        for mask, value in parts
    )


@dataclass(frozen=True, eq=False)
class Negatives:
    """Requests that the keys of later updates must not accept, as they are stored.

    Attributes:
        features: (p, 4f + 5g) in float16.
        embeddings: (p, v, e) in float16, which is zero or has no entries for a request that was not embedded.
        is_reply: (p,), 1 at the start of a chat reply.
        run: (p,), the training run whose rollback removes the request, or 0.
    """

    features: Tensor
    embeddings: Tensor
    is_reply: Tensor
    run: Tensor

    @classmethod
    def from_requests(cls, requests: Requests, run: int = 0) -> "Negatives":
        is_reply = requests.reply_mask.long().cpu()
        embeddings = torch.zeros(len(is_reply), 0, 0) if requests.embeddings is None else requests.embeddings
        unused = torch.zeros_like(requests.features.mean)
        features = requests.features._replace(mean=unused, balanced=unused).pack_vectors().half().cpu()
        return cls(features, embeddings.half().cpu(), is_reply, torch.full_like(is_reply, run))

    def to_requests(self, sizes: list[int], device: torch.device | str = "cpu") -> Requests:
        """`sizes` are those of the fields of `PooledFeatures`."""
        features = PooledFeatures(*self.features.split(sizes, dim=1))
        return Requests(features, self.is_reply > 0, self.embeddings if self.embeddings.numel() else None).to(device)

    def select_rows(self, mask: Tensor) -> "Negatives | None":
        return Negatives(*(tensor[mask] for tensor in vars(self).values())) if mask.any() else None

    def remove_known(self, other: "Negatives | None") -> "Negatives | None":
        """Return the requests that `other` lacks."""
        known = set() if other is None else {row.numpy().tobytes() for row in other.features}
        return self.select_rows(torch.tensor([row.numpy().tobytes() not in known for row in self.features]))


def concatenate_negatives(first: Negatives | None, second: Negatives | None) -> Negatives | None:
    """Return the requests of both, each once."""
    if first is None or second is None:
        return first or second
    if (new := second.remove_known(first)) is None:
        return first
    views = max(first.embeddings.shape[1], new.embeddings.shape[1])
    parts = [
        replace(part, embeddings=part.embeddings.reshape(len(part.run), views, part.embeddings.shape[2]))
        for part in (first, new)
    ]
    return Negatives(*(concatenate_rows([getattr(part, name) for part in parts]) for name in vars(first)))
