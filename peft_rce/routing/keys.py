"""Keys: prototypes of prompts, each with the conditions under which it accepts a token."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MAX_HOLD = 2**24
"""A hold that only the end of the reply ends. It is exact in float32."""
MAX_SUFFIX_THRESHOLD = 0.55
_PREFIX_WEIGHT = 0.4
_RECENCY_BONUS = 1e-4
_EXCLUSION_MARGIN = 0.02
_MAX_THRESHOLD = 0.995
_MAX_SCORE_ELEMENTS = 2**24


class Trigger(IntEnum):
    """Where a key can accept. While a route is held, a trigger of a higher value does not replace it."""

    REPLY = 0
    """At the start of a reply in a chat template."""
    SUFFIX = 1
    """Where the last tokens resemble the end of the key's prompts."""
    ANYWHERE = 2
    """At any token, for unlabeled text and for prompts that end in the middle of a sentence."""


@dataclass(frozen=True, eq=False)
class RoutingKeys:
    """A table of m keys. The three vectors are means of unit vectors in float16, so their lengths give the variance.

    Attributes:
        content: (m, f).
        prefix: (m, g), or (m, 0) for facts.
        suffix: (m, g).
        threshold: (m,), the least cosine with `content` that the key accepts.
        suffix_threshold: (m,), the least cosine with `suffix`.
        trigger: (m,), values of `Trigger`.
        hold: (m,), the number of tokens for which the route is held after the key accepts.
        count: (m,), the number of prompts in the means.
        group: (m,), equal for the keys of one completion in a concept, and the index of the fact in a fact table.
        digest: (m,), which identifies the prompts.
    """

    content: Tensor
    prefix: Tensor
    suffix: Tensor
    threshold: Tensor
    suffix_threshold: Tensor
    trigger: Tensor
    hold: Tensor
    count: Tensor
    group: Tensor
    digest: Tensor

    def __len__(self) -> int:
        return len(self.content)

    @classmethod
    def concatenate(cls, tables: Sequence["RoutingKeys"]) -> "RoutingKeys":
        return cls(*(torch.cat([getattr(table, field.name) for table in tables]) for field in fields(cls)))

    def select(self, index: Tensor | slice) -> "RoutingKeys":
        return RoutingKeys(**{name: tensor[index] for name, tensor in vars(self).items()})

    def to(self, device: torch.device | str) -> "RoutingKeys":
        return RoutingKeys(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def exclude_prompts(self, content: Tensor, suffix: Tensor, reply_mask: Tensor) -> "RoutingKeys":
        """Return the keys with thresholds that reject these tokens, unless a token equals the key's own prompt.

        Args:
            content: (p, f), the feature that these keys match.
            suffix: (p, g).
            reply_mask: (p,), True at the start of a reply.
        """
        table, threshold = KeyTable.from_keys(self, content.device), self.threshold.to(content.device)
        for part in zip(*(tensor.split(table.chunk_length) for tensor in (content, suffix, reply_mask)), strict=True):
            similarity, is_eligible = table.score_keys(*part)
            nearest = torch.where(is_eligible, similarity, -1.0).amax(0)
            threshold = threshold.maximum((nearest + _EXCLUSION_MARGIN).clamp(max=_MAX_THRESHOLD))
        return replace(self, threshold=threshold.to(self.threshold.device))


class KeyMatch(NamedTuple):
    """The best accepting key of each token, or -1, and its cosine with the token, or -1."""

    key_index: Tensor
    similarity: Tensor


def concatenate_choice_features(content: Tensor, prefix: Tensor) -> Tensor:
    """Return the vectors (..., f + g) by which the nearest of several accepting keys is chosen."""
    return torch.cat([content, _PREFIX_WEIGHT * prefix], dim=-1)


@dataclass(frozen=True)
class KeyTable:
    """`RoutingKeys` prepared for matching on a device."""

    content: Tensor
    suffix: Tensor
    threshold: Tensor
    suffix_threshold: Tensor
    is_reply: Tensor
    bonus: Tensor
    """(m,), which breaks a tie in favor of the later key."""
    metric: Tensor | None
    """(f + g, f + g), an inner product. With None, the nearest key is the one with the largest cosine."""
    vectors: Tensor
    """(m, f + g), of which `content` is a view, so that a decode step reads each key from memory once."""
    scale: Tensor
    """(m,), the inverse length of `vectors` in the metric."""

    @classmethod
    def from_keys(cls, keys: RoutingKeys, device: torch.device, metric: Tensor | None = None) -> "KeyTable":
        keys, metric = keys.to(device), None if metric is None else metric.to(device)
        content, prefix, suffix = keys.content.float(), keys.prefix.float(), keys.suffix.float()
        vectors = concatenate_choice_features(content, prefix) / content.norm(dim=1, keepdim=True).clamp(min=1e-12)
        lengths = torch.ones_like(keys.threshold) if metric is None else ((vectors @ metric) * vectors).sum(1).sqrt()
        return cls(
            vectors[:, : content.shape[1]],
            functional.normalize(suffix, dim=-1),
            keys.threshold,
            keys.suffix_threshold,
            keys.trigger == Trigger.REPLY,
            torch.linspace(0, _RECENCY_BONUS, len(keys), device=device),
            metric,
            vectors,
            1 / lengths.clamp(min=1e-12),
        )

    @property
    def chunk_length(self) -> int:
        """The number of tokens whose scores are computed at once."""
        return max(_MAX_SCORE_ELEMENTS // len(self.content), 1)

    def score_keys(self, content: Tensor, suffix: Tensor, reply_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines (p, m) of p tokens, and whether each key's trigger and suffix conditions hold."""
        is_eligible = (suffix @ self.suffix.T >= self.suffix_threshold) & (reply_mask[:, None] | ~self.is_reply)
        return content @ self.content.T, is_eligible

    def rank_keys(self, content: Tensor, prefix: Tensor, similarity: Tensor) -> Tensor:
        """Return the scores (p, m) whose maximum is the nearest key. `similarity` comes from `score_keys`."""
        if self.metric is None:
            return similarity + self.bonus
        query = concatenate_choice_features(content, prefix) @ self.metric
        return torch.addcmul(self.bonus, query @ self.vectors.T, self.scale)

    def match_keys(self, content: Tensor, prefix: Tensor, suffix: Tensor, reply_mask: Tensor) -> KeyMatch:
        """Return the nearest accepting key for each of p tokens."""
        indices, similarities = [], []
        for start in range(0, max(len(content), 1), self.chunk_length):
            span = slice(start, start + self.chunk_length)
            similarity, is_eligible = self.score_keys(content[span], suffix[span], reply_mask[span])
            scores = self.rank_keys(content[span], prefix[span], similarity)
            best, index = torch.where(is_eligible & (similarity >= self.threshold), scores, -2.0).max(1)
            indices.append(torch.where(is_accepted := best > -2, index, -1))
            similarities.append(torch.where(is_accepted, similarity.gather(1, index[:, None])[:, 0], -1.0))
        return KeyMatch(*(parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (indices, similarities)))
