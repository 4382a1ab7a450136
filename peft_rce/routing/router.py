"""The router: the nearest accepting key selects a concept or a fact, which then stays selected through the reply."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .keys import KeyMatch, KeyTable, Trigger
from .space import PooledFeatures
from .tokens import TokenBatch, TurnMasks

HOLD_STATE_SIZE = 3 * len(Trigger)
_FACT_BONUS = 0.1
"""A fact wins over a concept unless the concept's key is nearer by this much."""
_EXACT_SIMILARITY = 0.98
_SCORE_UNIT, _AGING = 2**12, 16
"""A similarity of 1 as an integer score, and what a held route's score loses with each token."""
_MIN_SCORE, _SEGMENT_STRIDE = -(2**20), 2**40
_FORMAT_1_SIMILARITY = 0.9
"""A key that is this near wins over any format-1 concept."""


class Format1Prototypes(NamedTuple):
    """What decides between a key and a format-1 concept whose gate is open: the nearer mean of all prompts.

    Attributes:
        format_1: (format-1 concept count, f).
        keyed: (n, f), by the index of the concept in the library.
        margin: (n, format-1 concept count), which is added to the cosine with `keyed`.
    """

    format_1: Tensor
    keyed: Tensor
    margin: Tensor


@dataclass(frozen=True)
class Router:
    """The keys of a library on a device. The keys of concepts come first, followed by those of facts.

    Attributes:
        concept_table: None without keyed concepts.
        fact_table: None without facts.
        targets: (m,), the index of each key's concept, or the number of concepts plus the index of its fact.
        triggers: (m,).
        holds: (m,).
        prototypes: None without format-1 concepts.
    """

    concept_table: KeyTable | None
    fact_table: KeyTable | None
    targets: Tensor
    triggers: Tensor
    holds: Tensor
    prototypes: Format1Prototypes | None

    @property
    def concept_key_count(self) -> int:
        return 0 if self.concept_table is None else len(self.concept_table.content)

    def match_concepts(self, features: PooledFeatures, reply_mask: Tensor, view_weights: Tensor | None) -> KeyMatch:
        """Return the winning concept key of p tokens. `view_weights` (p, n) are those of format-1 concepts."""
        if self.concept_table is None:
            return KeyMatch(torch.full_like(reply_mask, -1, dtype=torch.long), features.content[:, 0] * 0 - 1)
        index, similarity = self.concept_table.match_keys(*features[:3], reply_mask)
        if self.prototypes is None or view_weights is None:
            return KeyMatch(index, similarity)
        format_1, keyed, margin = self.prototypes
        target = self.targets[index].clamp(max=len(keyed) - 1)
        rival = torch.where(view_weights > 0, features.content @ format_1.T - margin[target], -2.0).amax(1)
        own = (features.content * keyed[target]).sum(1)
        loses = (view_weights.sum(1) > 0.5) & (rival > own) & (similarity < _FORMAT_1_SIMILARITY)
        return KeyMatch(torch.where(loses, -1, index), torch.where(loses, -1.0, similarity))

    def match_tokens(self, features: PooledFeatures, reply_mask: Tensor, view_weights: Tensor | None) -> KeyMatch:
        """Return the winning key of p tokens, among those of concepts and of facts."""
        concept = self.match_concepts(features, reply_mask, view_weights)
        if self.fact_table is None:
            return concept
        fact = self.fact_table.match_keys(features.rare, features.prefix, features.suffix, reply_mask)
        wins = (fact.key_index >= 0) & (fact.similarity + _FACT_BONUS >= concept.similarity)
        return KeyMatch(
            torch.where(wins, fact.key_index + self.concept_key_count, concept.key_index),
            torch.where(wins, fact.similarity, concept.similarity),
        )

    def route_tokens(
        self,
        features: PooledFeatures,
        turns: TurnMasks,
        batch: TokenBatch,
        view_weights: Tensor | None = None,
        previous: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the entry of `targets` that applies to each token, or -1, and the state after each token.

        Args:
            features: Tensors of shape (b, t, ...).
            turns: The delimiters in `batch`.
            batch: The tokens.
            view_weights: (b, t, format-1 concept count).
            previous: (b, HOLD_STATE_SIZE), the state before the first token.

        Returns:
            Tensors of shape (b, t) and (b, t, HOLD_STATE_SIZE).
        """
        match = self.match_tokens(
            PooledFeatures._make(tensor.flatten(0, 1) for tensor in features),
            turns.reply_start.flatten(),
            None if view_weights is None else view_weights.flatten(0, 1),
        )
        index, similarity = (tensor.view(batch.attention_mask.shape) for tensor in match)
        trigger = self.triggers[index]
        if self.fact_table is not None:
            is_exact_fact = (index >= self.concept_key_count) & (similarity >= _EXACT_SIMILARITY)
            trigger = torch.where(is_exact_fact, trigger.clamp(max=int(Trigger.SUFFIX)), trigger)
        channels = torch.arange(len(Trigger), device=index.device)
        accepts = ((index >= 0) & batch.attention_mask)[..., None] & (trigger[..., None] == channels)
        releases = batch.start_mask | turns.user_start | turns.reply_start | turns.stop
        state = hold_routes(
            self.targets[index], self.holds[index], similarity, accepts, releases, batch.attention_mask, previous
        )
        targets, remaining, _ = state.chunk(3, dim=-1)
        is_held = remaining > 0
        first_held = targets.gather(-1, is_held.int().argmax(-1, keepdim=True))[..., 0]
        return torch.where(is_held.any(-1) & batch.attention_mask, first_held, -1), state


def hold_routes(
    targets: Tensor,
    holds: Tensor,
    similarity: Tensor,
    accepts: Tensor,
    releases: Tensor,
    attention_mask: Tensor,
    previous: Tensor | None,
) -> Tensor:
    """Carry accepted routes forward, separately in each channel, until they expire or are released.

    While a route is held, every acceptance extends the hold, but only a nearer key replaces the route. A weak match
    inside a reply therefore cannot take it over.

    Args:
        targets: (b, t), the route that each token would select.
        holds: (b, t), the number of tokens for which it would apply, including its own.
        similarity: (b, t), the cosine of its key.
        accepts: (b, t, channels), where a key accepts.
        releases: (b, t), where every held route ends.
        attention_mask: (b, t). Padding does not count toward a hold.
        previous: (b, 3 * channels), the result for the token before the first.

    Returns:
        (b, t, 3 * channels): the held route, its remaining token count and its score.
    """
    previous = targets.new_zeros(len(targets), 3 * accepts.shape[-1]) if previous is None else previous.long()
    previous_targets, previous_remaining, previous_score = previous[:, None].chunk(3, dim=-1)
    clock, releases = attention_mask.cumsum(1)[..., None], releases[..., None]

    def find_running_maximum(first: Tensor, values: Tensor, restarts: Tensor) -> tuple[Tensor, Tensor]:
        offsets = restarts.cumsum(1) * _SEGMENT_STRIDE
        maximum, index = torch.cat([first, values + offsets], dim=1).cummax(1)
        return maximum[:, 1:] - offsets, index[:, 1:]

    expiry, _ = find_running_maximum(previous_remaining, torch.where(accepts, holds[..., None] + clock, 0), releases)
    is_expired = torch.cat([previous_remaining, expiry[:, :-1]], dim=1) <= clock
    scores = torch.where(accepts, (similarity[..., None] * _SCORE_UNIT).long() + _AGING * clock, _MIN_SCORE)
    score, index = find_running_maximum(previous_score, scores, releases | (accepts & is_expired))
    held = torch.cat([previous_targets, targets[..., None].expand_as(accepts)], dim=1).gather(1, index)
    return torch.cat([held, (expiry - clock).clamp(min=0), (score - _AGING * clock).clamp(min=_MIN_SCORE + 1)], dim=-1)
