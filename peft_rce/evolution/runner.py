"""What evolution requires of the model that it runs in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.forward import LibraryForward
from ..routing.space import KeySpace
from ..routing.tokens import TokenBatch, TurnFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ForwardFactory = Callable[[TokenBatch], LibraryForward]
_CENTER_ROW_COUNT = 256


class LMHead(NamedTuple):
    """The output projection, with the model's scaling and soft cap of its logits."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    def compute_log_probs(self, last_hidden_state: Tensor) -> Tensor:
        return self.normalize_logits(functional.linear(last_hidden_state.to(self.weight), self.weight, self.bias))

    def normalize_logits(self, outputs: Tensor) -> Tensor:
        """Return the log-probabilities that the model derives from the outputs of its `lm_head`."""
        logits = outputs.float() if self.scale == 1 else outputs.float() * self.scale
        return (logits if self.cap is None else (logits / self.cap).tanh() * self.cap).log_softmax(-1)

    def get_centered_rows(self, token_ids: Tensor) -> Tensor:
        """Return the rows (..., d) of `token_ids` relative to a typical row, and zeros for negative ids."""
        center = self.weight[:: max(len(self.weight) // _CENTER_ROW_COUNT, 1)].float().mean(0)
        return (self.weight[token_ids.clamp(min=0)] - center) * (token_ids[..., None] >= 0) * self.scale

    def backpropagate_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient at the last hidden state for a gradient at the logits."""
        return (gradient.to(self.weight) @ self.weight).float() * self.scale


class Runner(Protocol):
    """Auxiliary forward passes, which have no effect on evolution."""

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        """None if the model has no tokenizer that can be found."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def key_layer(self) -> int:
        """The decoder layer whose input a new key space reads, unless a target layer is below it."""

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP shards the weights, so that a pass is possible only inside the model's own forward pass."""

    def find_delimiters(self) -> tuple[tuple[TurnFormat, ...], tuple[int, ...]]:
        """Return the formats of the tokenizer's chat template, and the end-of-text tokens."""

    def add_encoder(self, space: KeySpace, configured: str | None) -> KeySpace:
        """Return `space` with the sentence encoder of `RCEConfig.encoder`, unless it has one or there is none."""

    def encode_prompts(self, space: KeySpace, prompts: Sequence[list[int]]) -> Tensor:
        """Return the embeddings (p, v, e) of the requests that `prompts` end with, on the CPU."""

    def get_lm_head(self) -> LMHead: ...

    def compute_states(self, sequences: Sequence[list[int]], layers: Collection[int]) -> list[dict[int, Tensor]]:
        """Return, for each sequence, the base model's inputs (t, d) of `layers`."""

    def compute_last_hidden_state(
        self,
        inputs: Mapping[str, object],
        create_forward: ForwardFactory,
        cached_hidden_states: Mapping[int, Tensor],
        *,
        has_graph: bool = False,
    ) -> Tensor:
        """Return the last hidden state (b, t, d) under another library. Layers below the cached states may not run.

        With `has_graph`, the pass runs in evaluation mode and can be differentiated.
        """


def pad_sequences(sequences: Sequence[list[int] | Tensor], *, left: bool = False) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask` for sequences of any lengths."""
    side = "left" if left else "right"
    input_ids = [torch.as_tensor(sequence) for sequence in sequences]
    return {
        name: torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for name, parts in (("input_ids", input_ids), ("attention_mask", [torch.ones_like(ids) for ids in input_ids]))
    }
