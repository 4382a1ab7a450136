"""Keys as they are stored: prototypes of prompts, each with the conditions under which it accepts a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from .features import PooledFeatures, Requests

MAX_HOLD = 2**24
"""A hold that only the end of the reply ends. It is exact in float32."""
MAX_SUFFIX_THRESHOLD = 0.55
NO_THRESHOLD = -2.0
ANCHOR = 2
VECTOR_NAMES = ("content", "prefix", "suffix", "system", "previous", "whole", "balanced", "embedding")
THRESHOLD_NAMES = (
    *("threshold", "suffix_threshold", "system_threshold", "previous_threshold", "whole_threshold"),
    *("embedding_threshold", "embedding_floor"),
)
INTEGER_NAMES = ("trigger", "hold", "count", "group", "uid", "is_narrow")
IDENTITY_SIMILARITY = 0.999
"""Two vectors with this cosine come from the same tokens, in any precision of the model."""
_IDENTITY_NAMES = ("content", "prefix", "system", "previous", "whole")
_IDENTITY_CHUNK_LENGTH = 256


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
    """A table of m keys.

    The vectors are means of the unit vectors of `PooledFeatures` in float16, so their lengths give the variance. A
    vector that a key lacks is zero and matches everything, and one that no key of the table has is (m, 0).

    Attributes:
        content: (m, f), a mean of `content` for a concept and of `rare` for a fact.
        prefix: (m, g).
        suffix: (m, g).
        system: (m, g).
        previous: (m, g).
        whole: (m, g).
        balanced: (m, f), which only the key of a task has, from format 3.
        embedding: (m, e), from the sentence encoder, which must confirm every request that this key accepts.
        threshold: (m,), the least cosine with `content` that the key accepts.
        suffix_threshold: (m,), the least cosine with `suffix`.
        system_threshold: (m,), the least cosine with `system`, which only a negative or an erased fact sets.
        previous_threshold: (m,), the least cosine with `previous`, for a turn that means nothing alone.
        whole_threshold: (m,), the least cosine with `whole` for a request that ends like the key's long prompts.
        embedding_threshold: (m,), the least encoder score at the default strictness.
        embedding_floor: (m,), the least floor's score of `KeyTable.score_embeddings`, at any strictness.
        trigger: (m,), values of `Trigger`.
        hold: (m,), the number of tokens for which the route is held after the key accepts.
        count: (m,), the number of prompts in the means.
        group: (m,), equal for the keys of one completion in a concept, and the index of the fact in a fact table.
        uid: (m,), a random number that is equal for the keys of one prompt in a fact table, and otherwise 0.
        is_narrow: (m,), 0 for the key of a task, 1 for that of memorized prompts, and `ANCHOR` for one that accepts
            only its own prompts.
    """

    content: Tensor
    prefix: Tensor
    suffix: Tensor
    system: Tensor
    previous: Tensor
    whole: Tensor
    balanced: Tensor
    embedding: Tensor
    threshold: Tensor
    suffix_threshold: Tensor
    system_threshold: Tensor
    previous_threshold: Tensor
    whole_threshold: Tensor
    embedding_threshold: Tensor
    embedding_floor: Tensor
    trigger: Tensor
    hold: Tensor
    count: Tensor
    group: Tensor
    uid: Tensor
    is_narrow: Tensor

    def __len__(self) -> int:
        return len(self.content)

    @classmethod
    def from_columns(cls, content: Tensor, **columns: Tensor) -> "RoutingKeys":
        """Return keys in the stored precision, from tensors on the CPU. An omitted column sets no condition."""
        count, columns = len(content), columns | {"content": content}
        zeros = torch.zeros(count, dtype=torch.long, device="cpu")
        vectors = {name: columns[name].half() for name in find_set_columns(columns) if name in VECTOR_NAMES}
        return cls(
            **{name: vectors.get(name, zeros.new_zeros(count, 0).half()) for name in VECTOR_NAMES[1:]},
            **{name: columns.get(name, zeros + NO_THRESHOLD).float() for name in THRESHOLD_NAMES},
            **{name: columns.get(name, zeros + (name == "count")).long() for name in INTEGER_NAMES},
            content=columns["content"].half(),
        )

    @classmethod
    def concatenate(cls, tables: Sequence["RoutingKeys"]) -> "RoutingKeys":
        return cls(*(concatenate_rows([getattr(table, field.name) for table in tables]) for field in fields(cls)))

    @property
    def is_confirmed(self) -> Tensor:
        """(m,), True for the keys that need the sentence encoder."""
        return self.embedding.any(1)

    def select_rows(self, index: Tensor | slice) -> "RoutingKeys":
        return RoutingKeys(**{name: tensor[index] for name, tensor in vars(self).items()})

    def to(self, device: torch.device | str) -> "RoutingKeys":
        return RoutingKeys(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def replace_where(self, mask: Tensor, other: "RoutingKeys") -> "RoutingKeys":
        """Return the keys with the thresholds of `other`, which has the same keys, where `mask` (m,) is True."""
        return replace(
            self, **{name: getattr(other, name).where(mask, getattr(self, name)) for name in THRESHOLD_NAMES}
        )

    def raise_thresholds(self, **minimums: Tensor) -> "RoutingKeys":
        """Return the keys in which each named threshold is at least its minimum (m,)."""
        return replace(self, **{name: getattr(self, name).maximum(low) for name, low in minimums.items()})

    def to_requests(self, short_size: int) -> Requests:
        """Return each key as a request. That of a single prompt is the request that it was made from."""
        vectors = {name: functional.normalize(getattr(self, name).float()) for name in VECTOR_NAMES}
        content, balanced, embedding = (vectors.pop(name) for name in ("content", "balanced", "embedding"))
        balanced = torch.where(balanced.any(1, keepdim=True), balanced, content) if balanced.numel() else content
        shorts = {name: functional.pad(vector, (0, short_size - vector.shape[1])) for name, vector in vectors.items()}
        features = PooledFeatures(content=content, rare=content, mean=content, balanced=balanced, **shorts)
        return Requests(features, self.trigger == Trigger.REPLY, embedding[:, None] if embedding.numel() else None)


def find_set_columns(columns: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the columns of `RoutingKeys` in which at least one key has a vector or a condition."""
    is_set = [(tensor != (NO_THRESHOLD if name in THRESHOLD_NAMES else 0)).any() for name, tensor in columns.items()]
    return list(compress(columns, torch.stack(is_set).tolist()))


def concatenate_rows(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis. Vectors that some parts lack, because their last axis is 0, become zeros."""
    if parts[0].ndim == 1:
        return torch.cat(list(parts))
    width = max(part.shape[-1] for part in parts)
    return torch.cat([functional.pad(part, (0, width - part.shape[-1])) for part in parts])


def find_identical_keys(first: RoutingKeys, second: RoutingKeys) -> list[tuple[int, int]]:
    """Return the pairs of indices of keys that have the same prompts in the same context, in ascending order."""
    pairs, contents = list[tuple[int, int]](), functional.normalize(second.content.float())
    for start in range(0, len(first), _IDENTITY_CHUNK_LENGTH):
        chunk = functional.normalize(first.content[start : start + _IDENTITY_CHUNK_LENGTH].float())
        rows, columns = (chunk @ contents.T >= IDENTITY_SIMILARITY).nonzero().unbind(1)
        left, right = first.select_rows(rows + start), second.select_rows(columns)
        is_same = (left.trigger == right.trigger) & (left.count == right.count)
        for name in _IDENTITY_NAMES:
            a, b = concatenate_rows([getattr(left, name), getattr(right, name)]).float().tensor_split(2)
            is_same &= (functional.cosine_similarity(a, b) >= IDENTITY_SIMILARITY) | ~a.any(1) | ~b.any(1)
        pairs += zip((rows + start)[is_same].tolist(), columns[is_same].tolist(), strict=True)
    return pairs
