"""Keys on a device: how near each is to a request, and whether it accepts it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .features import Requests
from .keys import (
    ANCHOR,
    INTEGER_NAMES,
    NO_THRESHOLD,
    THRESHOLD_NAMES,
    VECTOR_NAMES,
    RoutingKeys,
    Trigger,
    find_set_columns,
)

_SURFACE_WEIGHT, _FACT_SURFACE_WEIGHT, _MIN_SURFACE = 0.3, 0.6, 0.3
"""The mean of a fact can reject the fact's own words, because each of its phrasings also has a key."""
MAX_THRESHOLD = 0.995
DEFAULT_STRICTNESS = 0.5
RECENCY_BONUS = 1e-4
_STRICTNESS_RANGE = 0.6
_SHARED_ENDING_CLOSENESS = 0.8
_EXACT_CLOSENESS, _EXACT_CONTEXT_CLOSENESS, _EXACT_BONUS = 0.98, 0.99, 4.0
_ANCHOR_ERROR = 0.01
_CONTEXT_NOISE = 2e-3
"""A squared distance between context vectors that is too small to count."""
_SYSTEM_WEIGHT, _SYSTEM_SLOPE, _PREVIOUS_WEIGHT, _INCIDENTAL_WEIGHT = 0.035, 0.25, 0.05, 0.01
_MAX_SCORE_ELEMENTS = 2**22


class KeyScores(NamedTuple):
    """Tensors of shape (p, m).

    Attributes:
        similarity: The cosine with `content`.
        closeness: That cosine as a fraction of the one that the key's own prompts have on average.
        penalty: The cost of a context that differs from the key's.
        has_ending: Whether the trigger and the suffix allow the key here.
        has_context: Whether the thresholds on the context and on the whole turn allow it.
        exactness: 0, or above `_EXACT_BONUS` if the request is one of a narrow key's prompts in their context.
        surface: The similarity in words, which for narrow keys is the mean of the cosines with `content` and `whole`.
    """

    similarity: Tensor
    closeness: Tensor
    penalty: Tensor
    has_ending: Tensor
    has_context: Tensor
    exactness: Tensor
    surface: Tensor


class KeyMatch(NamedTuple):
    """The best accepting key of each of p requests. Where there is none, `key_index` is -1.

    Attributes:
        key_index: The index among all keys of the router.
        similarity: As in `KeyScores`.
        closeness: As in `KeyScores`.
        penalty: As in `KeyScores`.
        rank: What decides between narrow keys.
        confirmation: The cosine with the key's embedding, or 0 if it has none.
    """

    key_index: Tensor
    similarity: Tensor
    closeness: Tensor
    penalty: Tensor
    rank: Tensor
    confirmation: Tensor

    @classmethod
    def create_empty(cls, reply_mask: Tensor) -> "KeyMatch":
        zeros = torch.zeros_like(reply_mask, dtype=torch.float32)
        return cls(zeros.long() - 1, zeros - 1, zeros, zeros, zeros - torch.inf, zeros)

    @property
    def is_exact(self) -> Tensor:
        return self.rank >= _EXACT_BONUS

    def replace_where(self, mask: Tensor, other: "KeyMatch") -> "KeyMatch":
        return KeyMatch._make(torch.where(mask, new, old) for old, new in zip(self, other, strict=True))


@dataclass(frozen=True)
class KeyTable:
    """Keys that are either all of facts or all of concepts.

    Attributes:
        indices: (m,), the index of each key in the router.
        is_fact: Whether the keys match `rare` instead of `content`.
        directions: By name, the unit vectors that at least one key has.
        lengths: By name, the lengths (m,) of the stored vectors.
        columns: By name, the other tensors (m,) of `RoutingKeys`, with the facts numbered from 0.
        conditions: The columns that at least one key sets.
        bonus: (m,), which breaks a tie in favor of the later key.
    """

    indices: Tensor
    is_fact: bool
    directions: dict[str, Tensor]
    lengths: dict[str, Tensor]
    columns: dict[str, Tensor]
    conditions: frozenset[str]
    bonus: Tensor

    @classmethod
    def from_keys(
        cls, keys: RoutingKeys, device: torch.device, *, is_fact: bool = False, indices: Tensor | None = None
    ) -> "KeyTable":
        """Prepare one or more keys. `indices` default to their positions."""
        keys = replace(keys, group=keys.group.unique(return_inverse=True)[1]) if is_fact else keys
        conditions = frozenset(find_set_columns(vars(keys)))
        vectors = {name: getattr(keys, name) for name in VECTOR_NAMES if name in conditions or name == "content"}
        vectors = {name: vector.to(device, torch.float32) for name, vector in vectors.items()}
        return cls(
            (torch.arange(len(keys)) if indices is None else indices).to(device),
            is_fact,
            {name: functional.normalize(vector) for name, vector in vectors.items()},
            {name: vector.norm(dim=1) for name, vector in vectors.items()},
            {name: getattr(keys, name).to(device) for name in (*THRESHOLD_NAMES, *INTEGER_NAMES)},
            conditions,
            torch.linspace(0, RECENCY_BONUS, len(keys), device=device),
        )

    @property
    def is_confirmed(self) -> bool:
        return "embedding" in self.directions

    def disable_keys(self, is_disabled: Tensor) -> "KeyTable":
        """Return the table without the keys for which `is_disabled`, which has an entry for each of the router's."""
        threshold = self.columns["threshold"].masked_fill(is_disabled[self.indices], torch.inf)
        return replace(self, columns=self.columns | {"threshold": threshold})

    def drop_embeddings(self, min_closeness: float) -> "KeyTable":
        """Return the table that needs no sentence encoder, and accepts from `min_closeness` on."""
        threshold = self.columns["threshold"].maximum(min_closeness * self.lengths["content"])
        directions = {name: vectors for name, vectors in self.directions.items() if name != "embedding"}
        return replace(self, directions=directions, columns=self.columns | {"threshold": threshold})

    def map_chunks(self, function: Callable[[Requests], tuple[Tensor, ...]], requests: Requests) -> list[Tensor]:
        """Return `function(requests)`, computed on so few requests at a time that scores (p, m) stay small."""
        count, length = len(requests.reply_mask), max(_MAX_SCORE_ELEMENTS // len(self.indices), 1)
        if count <= length:
            return list(function(requests))
        parts = [function(requests.select_rows(slice(start, start + length))) for start in range(0, count, length)]
        return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]

    def compare_vectors(self, requests: Requests, name: str) -> tuple[Tensor, Tensor]:
        """Return the cosine and the closeness (p, m) for one vector. Both are 1 for a key that lacks it."""
        if name not in self.directions:
            return (ones := self.bonus.new_ones(()).expand(len(requests.reply_mask), len(self.bonus))), ones
        feature = getattr(requests.features, "rare" if name == "content" and self.is_fact else name)
        cosine, is_absent = feature @ self.directions[name].T, self.lengths[name] == 0
        return cosine + is_absent, cosine / self.lengths[name].clamp(min=1e-6) + is_absent

    def score_keys(self, requests: Requests) -> KeyScores:
        """Return everything about p requests that does not need the sentence encoder."""
        columns, (similarity, closeness) = self.columns, self.compare_vectors(requests, "content")
        has_ending = requests.reply_mask[:, None] | (columns["trigger"] != Trigger.REPLY)
        if "suffix_threshold" in self.conditions:
            has_ending = has_ending & (self.compare_vectors(requests, "suffix")[0] >= columns["suffix_threshold"])
        has_context = is_exact = torch.ones_like(has_ending)
        penalty = exactness = surface = torch.zeros_like(similarity)
        for name in ("system", "previous"):
            if name in self.directions:
                cosine, context_closeness = self.compare_vectors(requests, name)
                has_context = has_context & (cosine >= columns[f"{name}_threshold"])
                is_exact = is_exact & (context_closeness >= _EXACT_CONTEXT_CLOSENESS)
                penalty = penalty + self._compute_penalty(name, context_closeness)
        if "is_narrow" in self.conditions:
            whole, whole_closeness = self.compare_vectors(requests, "whole")
            surface = (similarity + whole) / 2
            has_context = has_context & ((closeness < _SHARED_ENDING_CLOSENESS) | (whole >= columns["whole_threshold"]))
            # Each of two prompts has exactly the average cosine with their mean.
            errors = torch.stack([closeness, whole_closeness, self.compare_vectors(requests, "prefix")[1]]).sub(1).abs()
            has_context = has_context & ((errors.amax(0) <= _ANCHOR_ERROR) | (columns["is_narrow"] != ANCHOR))
            is_exact = is_exact & (errors.amax(0) <= 1 - _EXACT_CLOSENESS) & (columns["count"] <= 2 - self.is_fact)
            exactness = is_exact * (_EXACT_BONUS + 1 - errors.sum(0))
        return KeyScores(similarity, closeness, penalty, has_ending, has_context, exactness, surface)

    def _compute_penalty(self, name: str, closeness: Tensor) -> Tensor:
        """The logarithm of a squared distance, in units of the key's variance, separates nearly equal contexts too."""
        squared_length, deficit = self.lengths[name].square().clamp(max=1), (1 - closeness).clamp(min=0)
        log_distance = torch.log1p(2 * squared_length * deficit / (1 - squared_length + _CONTEXT_NOISE))
        if name == "system":
            return _SYSTEM_WEIGHT * log_distance + _SYSTEM_SLOPE * deficit * squared_length
        is_incidental = (self.columns["is_narrow"] > 0) & (self.columns["previous_threshold"] <= NO_THRESHOLD)
        return torch.where(is_incidental, _INCIDENTAL_WEIGHT, _PREVIOUS_WEIGHT) * log_distance

    def find_nominees(self, scores: KeyScores) -> Tensor:
        """Return (p, m), True where a key accepts unless the sentence encoder objects."""
        return scores.has_ending & scores.has_context & (scores.similarity >= self.columns["threshold"])

    def score_embeddings(self, embeddings: Tensor, scores: KeyScores) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cosine (p, m) with the best of the views (p, v, e), and the scores for threshold and floor.

        A request that repeats the words of a mean's prompts must be nearer in meaning, or it swaps one word. The
        floor's score favors other words less, so that it also rejects the rephrasings of an excluded request.
        """
        products, surface = embeddings @ self.directions["embedding"].T, scores.surface
        cosine = (products / embeddings.norm(dim=2, keepdim=True).clamp(min=1e-6)).amax(1)
        if self.is_fact:
            groups = self.columns["group"].expand_as(surface)
            surface = torch.zeros_like(surface).scatter_reduce(1, groups, surface, "amax").gather(1, groups)
        is_mean, surface = self.columns["count"] > 1, surface.clamp(min=_MIN_SURFACE)
        score = products.amax(1) - (_FACT_SURFACE_WEIGHT if self.is_fact else _SURFACE_WEIGHT) * surface
        return cosine, torch.where(is_mean, score, cosine), cosine - _SURFACE_WEIGHT * surface * is_mean

    def get_embedding_thresholds(self, strictness: float) -> Tensor:
        """Return the least encoder score (m,) that each key accepts at `strictness`."""
        threshold = self.columns["embedding_threshold"] + _STRICTNESS_RANGE * (strictness - DEFAULT_STRICTNESS)
        return threshold.clamp(max=MAX_THRESHOLD)

    def match_narrow_keys(self, requests: Requests, strictness: float) -> KeyMatch:
        """Return the nearest accepting key. A table that `is_confirmed` needs the embeddings of `requests`."""
        scores = self.score_keys(requests)
        is_accepted = self.find_nominees(scores)
        # A fact has a key for each of its prompts, but those of a concept must be as near to their means.
        nearness = meaning = scores.similarity if self.is_fact else scores.closeness.clamp(max=1)
        confirmation = score = torch.zeros_like(nearness)
        if self.is_confirmed:
            assert requests.embeddings is not None
            confirmation, score, floor_score = self.score_embeddings(requests.embeddings, scores)
            meaning = confirmation if self.is_fact else (confirmation / self.lengths["embedding"]).clamp(max=1)
            is_accepted = is_accepted & (floor_score >= self.columns["embedding_floor"])
        rank = torch.where(scores.exactness > 0, scores.exactness, nearness + meaning)
        rank = torch.where(is_accepted, rank - scores.penalty + self.bonus + self.is_fact * RECENCY_BONUS, -torch.inf)
        if self.is_confirmed:
            # A near miss of the nearest answer must not pass on to one that it resembles less.
            groups = self.columns["group"] if self.is_fact else self.indices
            is_nearest = groups == groups[rank.argmax(1, keepdim=True)]
            rank = torch.where(is_nearest & (score >= self.get_embedding_thresholds(strictness)), rank, -torch.inf)
        rank, column = rank.max(1)
        return self.describe_choice(scores, column, rank, confirmation)

    def describe_choice(self, scores: KeyScores, column: Tensor, rank: Tensor, confirmation: Tensor) -> KeyMatch:
        """Return the match of the keys `column` (p,), which is none where `rank` is minus infinity."""
        similarity, closeness, penalty, confirmation = (
            tensor.gather(1, column[:, None])[:, 0] for tensor in (*scores[:3], confirmation)
        )
        is_accepted = rank > -torch.inf
        index, similarity = torch.where(is_accepted, self.indices[column], -1), torch.where(is_accepted, similarity, -1)
        return KeyMatch(index, similarity, closeness, penalty, rank, confirmation)
