"""The feature space of keys: whitened states of one frozen layer, pooled over the current user turn.

The space depends on the base model and on built-in text, never on training data. A key therefore accepts the same
requests for as long as it exists, and keys that were trained separately are comparable.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .pooling import compute_decay_weights, compute_running_sums, normalize_states
from .tokens import HISTORY_LENGTH, TokenBatch, TurnFormat, TurnMasks, TurnMatcher

MAX_FEATURE_SIZE = 768
MAX_SHORT_SIZE = 128
_SHRINKAGE = 0.1
_CONTENT_DECAY, _RARE_DECAY, _PREFIX_DECAY, _SUFFIX_DECAY = 0.95, 0.89, 0.85, 0.35
_RARE_EXPONENT = 3


class PooledFeatures(NamedTuple):
    """Unit vectors that describe the current turn up to a token.

    Attributes:
        content: (..., f), the recent tokens. The keys of concepts match it.
        prefix: (..., g), the first tokens, which contain the instruction of a long prompt.
        suffix: (..., g), the last few tokens, which show where a prompt without a chat template ends.
        rare: (..., f), the recent tokens, dominated by unusual ones such as names. The keys of facts match it.
    """

    content: Tensor
    prefix: Tensor
    suffix: Tensor
    rare: Tensor

    def select(self, index: Tensor | tuple[Tensor, ...]) -> "PooledFeatures":
        """Return the features at `index` of the leading axes."""
        return PooledFeatures._make(tensor[index] for tensor in self)


@dataclass(frozen=True, eq=False)
class KeySpace:
    """The map from hidden states to `PooledFeatures`.

    Attributes:
        layer: The index of the decoder layer whose input is read.
        means: (2, d), the mean normalized state of later tokens and of the first token of a sequence.
        projection: (d, f), which whitens generic text to a mean squared length of 1.
        formats: The delimiters of the chat templates that the library was trained with.
        stop_ids: The end-of-text tokens.
    """

    layer: int
    means: Tensor
    projection: Tensor
    formats: tuple[TurnFormat, ...] = ()
    stop_ids: tuple[int, ...] = ()

    @classmethod
    def fit(cls, layer: int, states: Tensor, first_states: Tensor) -> "KeySpace":
        """Fit the space to generic text.

        Args:
            layer: The index of the decoder layer whose inputs the states are.
            states: (p, d), the states of tokens that are not the first of their sequence.
            first_states: (p, d), the states of first tokens, which a large constant dominates.
        """
        states, hidden_size = normalize_states(states), states.shape[1]
        centered = states - states.mean(0)
        std = centered.std(0) + 1e-6
        values, vectors = torch.linalg.eigh(torch.cov((centered / std).T))
        # The symmetric root and a seeded rotation are unique, so every device derives the same axes.
        whitening = (vectors * (values + _SHRINKAGE).rsqrt()) @ vectors.T / std[:, None]
        noise = torch.randn(hidden_size, min(hidden_size, MAX_FEATURE_SIZE), generator=torch.Generator().manual_seed(0))
        projection = whitening @ torch.linalg.qr(noise).Q.to(states.device)
        projection /= (centered @ projection).square().sum(1).mean().sqrt()
        means = torch.stack([states.mean(0), normalize_states(first_states).mean(0)])
        return cls(layer, means.cpu(), projection.half().cpu())

    @property
    def feature_size(self) -> int:
        return self.projection.shape[1]

    @property
    def short_size(self) -> int:
        return min(self.feature_size, MAX_SHORT_SIZE)

    @property
    def delimiter_ids(self) -> list[int]:
        """Every token id that turn matching looks for."""
        ids = {id for user_start, reply_start, _ in self.formats for id in (*user_start, *reply_start)}
        return sorted(ids.union(self.stop_ids))

    def add_delimiters(self, formats: tuple[TurnFormat, ...], stop_ids: tuple[int, ...]) -> "KeySpace":
        """Return the space with these delimiters as well, or this object if it has them already."""
        formats, stop_ids = (
            tuple(dict.fromkeys(self.formats + formats)),
            tuple(dict.fromkeys(self.stop_ids + stop_ids)),
        )
        is_unchanged = formats == self.formats and stop_ids == self.stop_ids
        return self if is_unchanged else replace(self, formats=formats, stop_ids=stop_ids)

    def create_pooler(self, device: torch.device) -> "Pooler":
        matcher = TurnMatcher.from_formats(self.formats, self.stop_ids, device)
        return Pooler(self.means.to(device), self.projection.to(device, torch.float32), self.short_size, matcher)


class Pooled(NamedTuple):
    """The result of pooling. `state` has the tensors (b, t, ...) from which pooling continues after each token."""

    features: PooledFeatures
    turns: TurnMasks
    state: list[Tensor]


@dataclass(frozen=True)
class Pooler:
    """A `KeySpace` on a device."""

    means: Tensor
    projection: Tensor
    short_size: int
    matcher: TurnMatcher

    @property
    def state_sizes(self) -> list[int]:
        feature_size = self.projection.shape[1]
        return [feature_size, self.short_size, self.short_size, feature_size, 1, HISTORY_LENGTH]

    def pool_features(self, hidden_states: Tensor, batch: TokenBatch, previous: Tensor | None = None) -> Pooled:
        """Return the features at every token.

        Args:
            hidden_states: (b, t, d), the input of the key layer.
            batch: The tokens.
            previous: (b, sum of `state_sizes`), the concatenated state before the first token.
        """
        content, prefix, suffix, rare, count, history = (
            [None] * 6 if previous is None else previous.split(self.state_sizes, dim=-1)
        )
        turns, history = self.matcher.find_turns(batch, None if history is None else history.long())
        is_first = batch.start_mask[..., None]
        centered = normalize_states(hidden_states) - torch.where(is_first, self.means[1], self.means[0])
        whitened = centered @ self.projection
        whitened = torch.where(is_first, functional.normalize(whitened, dim=-1), whitened)
        # The whitened length of a state measures how unusual its token is.
        length, short = whitened.norm(dim=-1, keepdim=True), whitened[..., : self.short_size]
        masks = batch.attention_mask & ~turns.delimiter, batch.start_mask | turns.user_start
        count = compute_running_sums(torch.ones_like(length), 1.0, *masks, count)
        sums = [
            compute_running_sums(whitened * length, _CONTENT_DECAY, *masks, content),
            compute_running_sums(short * compute_decay_weights(_PREFIX_DECAY, count), 1.0, *masks, prefix),
            compute_running_sums(functional.normalize(short, dim=-1), _SUFFIX_DECAY, *masks, suffix),
            compute_running_sums(whitened * length**_RARE_EXPONENT, _RARE_DECAY, *masks, rare),
        ]
        features = PooledFeatures(*(functional.normalize(tensor, dim=-1) for tensor in sums))
        return Pooled(features, turns, [*sums, count, history])
