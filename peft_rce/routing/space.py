"""The feature space of keys: whitened states of one frozen layer, pooled over the current user turn.

The space depends on the base model and on built-in text, never on training data. A key therefore accepts the same
requests for as long as it exists, and keys that were trained separately are comparable.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .features import PooledFeatures
from .pooling import compute_decay_weights, compute_running_sums, normalize_states
from .tokens import HISTORY_LENGTH, TokenBatch, TurnFormat, TurnMasks, TurnMatcher

MAX_FEATURE_SIZE = 768
MAX_SHORT_SIZE = 128
_SHRINKAGE = 0.1
_CONTENT_DECAY, _RARE_DECAY, _PREFIX_DECAY, _SUFFIX_DECAY = 0.95, 0.89, 0.85, 0.35
_RARE_EXPONENT = 3
_DEFAULT_SYSTEM_SIMILARITY = 0.998
_FINGERPRINT_TOLERANCE = 2e-3


class EncoderSpec(NamedTuple):
    """The sentence encoder of a library: a Hub id with its commit, or a directory, and a sample of its output."""

    name: str
    revision: str | None
    fingerprint: tuple[float, ...]

    def is_equivalent(self, other: "EncoderSpec") -> bool:
        return len(self.fingerprint) == len(other.fingerprint) and all(
            abs(a - b) <= _FINGERPRINT_TOLERANCE for a, b in zip(self.fingerprint, other.fingerprint, strict=True)
        )


@dataclass(frozen=True, eq=False)
class KeySpace:
    """The map from hidden states to `PooledFeatures`.

    Attributes:
        layer: The index of the decoder layer whose input is read.
        means: (2, d), the mean normalized state of later tokens and of the first token of a sequence.
        projection: (d, f), which whitens generic text to a mean squared length of 1.
        formats: The delimiters of the chat templates that the library was trained with.
        stop_ids: The end-of-text tokens.
        default_system: (g,), the system prompt that the chat template writes where a conversation has none.
        encoder: The sentence encoder, once a key has needed one.
    """

    layer: int
    means: Tensor
    projection: Tensor
    formats: tuple[TurnFormat, ...] = ()
    stop_ids: tuple[int, ...] = ()
    default_system: Tensor | None = None
    encoder: EncoderSpec | None = None

    @classmethod
    def from_states(cls, layer: int, states: Tensor, first_states: Tensor) -> "KeySpace":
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
    def feature_sizes(self) -> list[int]:
        """The sizes of the fields of `PooledFeatures`."""
        return [self.feature_size, *[self.short_size] * 5, *[self.feature_size] * 3]

    def unpack_features(self, packed: Tensor) -> PooledFeatures:
        return PooledFeatures(*packed.split(self.feature_sizes, dim=-1))

    @property
    def delimiter_ids(self) -> list[int]:
        """Every token id that turn matching looks for."""
        ids = {id for format in self.formats for id in (*format.user_start, *format.reply_start, *format.system_end)}
        return sorted(ids.union(self.stop_ids))

    def add_delimiters(self, formats: tuple[TurnFormat, ...], stop_ids: tuple[int, ...]) -> "KeySpace":
        """Return the space with the delimiters of another template too, or this object if it has them already.

        A known template gets no further delimiters, which would change the features that its keys were made from.
        """
        known = {format.reply_start for format in self.formats}
        formats = self.formats + tuple(dict.fromkeys(format for format in formats if format.reply_start not in known))
        stop_ids = tuple(dict.fromkeys(self.stop_ids + stop_ids))
        is_unchanged = formats == self.formats and stop_ids == self.stop_ids
        return self if is_unchanged else replace(self, formats=formats, stop_ids=stop_ids)

    def create_pooler(self, device: torch.device) -> "Pooler":
        matcher = TurnMatcher.from_formats(self.formats, self.stop_ids, device)
        default_system = torch.zeros(self.short_size) if self.default_system is None else self.default_system
        return Pooler(
            self.means.to(device),
            self.projection.to(device, torch.float32),
            matcher,
            default_system.to(device),
            has_context=any(format.user_start for format in self.formats),
            has_merged_system=any(format.system_end for format in self.formats),
        )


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
    matcher: TurnMatcher
    default_system: Tensor
    has_context: bool
    has_merged_system: bool

    @property
    def state_sizes(self) -> list[int]:
        """The token history comes last."""
        f, g = self.projection.shape[1], len(self.default_system)
        return [f, g, g, f, f, f, 1, (3 * g + 3) * self.has_context, HISTORY_LENGTH]

    def pool_features(self, hidden_states: Tensor, batch: TokenBatch, previous: Tensor | None = None) -> Pooled:
        """Return the features at every token.

        Args:
            hidden_states: (b, t, d), the input of the key layer.
            batch: The tokens.
            previous: (b, sum of `state_sizes`), the concatenated state before the first token.
        """
        content, prefix, suffix, mean, rare, balanced, count, context, history = (
            [None] * 9 if previous is None else previous.split(self.state_sizes, dim=-1)
        )
        turns, history = self.matcher.find_turns(batch, None if history is None else history.long())
        is_first = batch.start_mask[..., None]
        centered = normalize_states(hidden_states) - torch.where(is_first, self.means[1], self.means[0])
        whitened = centered @ self.projection
        whitened = torch.where(is_first, functional.normalize(whitened, dim=-1), whitened)
        # The whitened length of a state measures how unusual its token is.
        length, short = whitened.norm(dim=-1, keepdim=True), whitened[..., : len(self.default_system)]
        masks = batch.attention_mask & ~turns.delimiter, batch.start_mask | turns.user_start | turns.system_end
        count = compute_running_sums(torch.ones_like(length), 1.0, *masks, count)
        sums = [
            compute_running_sums(whitened * length, _CONTENT_DECAY, *masks, content),
            compute_running_sums(short * compute_decay_weights(_PREFIX_DECAY, count), 1.0, *masks, prefix),
            compute_running_sums(functional.normalize(short, dim=-1), _SUFFIX_DECAY, *masks, suffix),
            compute_running_sums(whitened, 1.0, *masks, mean),
            compute_running_sums(whitened * length**_RARE_EXPONENT, _RARE_DECAY, *masks, rare),
            compute_running_sums(functional.normalize(whitened, dim=-1), _CONTENT_DECAY, *masks, balanced),
        ]
        content, prefix, suffix, mean, rare, balanced = (functional.normalize(tensor, dim=-1) for tensor in sums)
        whole = functional.normalize(mean[..., : short.shape[-1]], dim=-1)
        system = earlier = torch.zeros_like(short)
        state = [*sums, count]
        if self.has_context:
            state += (parts := self._pool_context(short, length, batch, turns, context))
            system = self._mark_absent(parts[0], self.default_system) * turns.reply_start[..., None]
            earlier = self._mark_absent(parts[1], None) * turns.reply_start[..., None]
        features = PooledFeatures(content, prefix, suffix, system, earlier, whole, rare, mean, balanced)
        return Pooled(features, turns, [*state, history])

    def _pool_context(
        self, short: Tensor, length: Tensor, batch: TokenBatch, turns: TurnMasks, state: Tensor | None
    ) -> list[Tensor]:
        """Return the sums over the system prompt and over the latest reply, followed by the rest of their state."""
        sizes, mask, start = [short.shape[-1]] * 3 + [1] * 3, batch.attention_mask, batch.start_mask
        system, reply, turn, turn_count, reply_count, was_reply_start = (
            [None] * 6 if state is None else state.split(sizes, dim=-1)
        )
        ones, is_pooled = torch.ones_like(length), mask & ~turns.delimiter & ~turns.stop
        turn_count = compute_running_sums(ones, 1.0, turns.user_start | turns.reply_start, start, turn_count)
        reply_count = compute_running_sums(
            ones, 1.0, turns.reply_start, start | turns.user_start | turns.stop, reply_count
        )
        is_reply_start = turns.reply_start[..., None].float()
        first = torch.zeros_like(ones[:, :1]) if was_reply_start is None else was_reply_start[:, None]
        begins_reply = torch.cat([first, is_reply_start[:, :-1]], dim=1)[..., 0] > 0
        in_reply = is_pooled & (reply_count[..., 0] > 0) & ~turns.reply_start
        reply = compute_running_sums(short, 1.0, in_reply, start | begins_reply, reply)

        # Names tell two system prompts apart, and they are its most unusual tokens.
        values, in_system = short * length**_RARE_EXPONENT, is_pooled & ~start & (turn_count[..., 0] == 0)
        if self.has_merged_system:
            turn = compute_running_sums(values, 1.0, is_pooled, start | turns.user_start, turn)
            values, in_system = torch.where(turns.system_end[..., None], turn, values), in_system | turns.system_end
        else:
            turn = torch.zeros_like(short)
        system = compute_running_sums(values, 1.0, in_system, start | turns.system_end, system)
        return [system, reply, turn, turn_count, reply_count, is_reply_start]

    @staticmethod
    def _mark_absent(sums: Tensor, default: Tensor | None) -> Tensor:
        """Return unit vectors whose last entry says that a sum is empty or has the direction `default`."""
        vectors = functional.normalize(sums[..., :-1], dim=-1)
        is_absent = vectors.square().sum(-1, keepdim=True) < 0.5
        if default is not None:
            is_absent = is_absent | (vectors @ default[:-1, None] >= _DEFAULT_SYSTEM_SIMILARITY)
        return torch.cat([vectors * ~is_absent, is_absent], dim=-1)
