"""What the router knows about a token: unit vectors that describe its turn and the context of that turn."""

from typing import NamedTuple

import torch
from torch import Tensor


class PooledFeatures(NamedTuple):
    """Unit vectors that describe the conversation up to a token.

    The two context vectors are zero except at the start of a chat reply. Their last entry is 1 if there is no such
    turn, and 0 otherwise.

    Attributes:
        content: (..., f), the recent tokens of the turn. The keys of concepts match it.
        prefix: (..., g), its first tokens, which contain the instruction of a long prompt.
        suffix: (..., g), its last few tokens, which show where a prompt without a chat template ends.
        system: (..., g), the system prompt.
        previous: (..., g), the assistant message or tool call before the turn.
        whole: (..., g), all tokens of the turn.
        rare: (..., f), the recent tokens, dominated by unusual ones such as names. The keys of facts match it.
        mean: (..., f), all tokens of the turn. The classifiers of labels read it.
        balanced: (..., f), the recent tokens, in which unusual ones weigh no more. It chooses among tasks.
    """

    content: Tensor
    prefix: Tensor
    suffix: Tensor
    system: Tensor
    previous: Tensor
    whole: Tensor
    rare: Tensor
    mean: Tensor
    balanced: Tensor

    def select_rows(
        self, index: Tensor | int | slice | list[int] | tuple[Tensor | int | slice, ...]
    ) -> "PooledFeatures":
        """Return the features at `index` of the leading axes."""
        return PooledFeatures._make(tensor[index] for tensor in self)

    def get_key_vectors(self) -> dict[str, Tensor]:
        """Return, by name, the vectors that every key stores."""
        return {name: vector for name, vector in self._asdict().items() if name not in ("rare", "mean", "balanced")}

    def pack_vectors(self) -> Tensor:
        """Return one tensor (..., 4f + 5g), which `KeySpace.unpack_features` splits again."""
        return torch.cat(tuple(self), dim=-1)


class Requests(NamedTuple):
    """p requests, each at one token.

    Attributes:
        features: Tensors of shape (p, ...).
        reply_mask: (p,), True at the start of a chat reply.
        embeddings: (p, v, e), the sentence encoder's vectors for the whole request and for its last sentences,
            or None if they are not computed.
    """

    features: PooledFeatures
    reply_mask: Tensor
    embeddings: Tensor | None = None

    def select_rows(self, index: Tensor | slice | list[int]) -> "Requests":
        embeddings = None if self.embeddings is None else self.embeddings[index]
        return Requests(self.features.select_rows(index), self.reply_mask[index], embeddings)

    def to(self, device: torch.device | str) -> "Requests":
        """Return the requests in float32 on `device`."""
        features = PooledFeatures._make(tensor.to(device, torch.float32) for tensor in self.features)
        embeddings = None if self.embeddings is None else self.embeddings.to(device, torch.float32)
        return Requests(features, self.reply_mask.to(device), embeddings)
