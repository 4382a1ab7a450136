"""Padding of examples into a batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .encoding import IGNORE_INDEX
from .end_tokens import find_end_token_replacements
from .examples import Example

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Collator:
    """Pads examples on the right into `input_ids`, `attention_mask` and `labels`.

    Padding is masked by position rather than by token id, so a pad token that is also the EOS token is still trained.

    Args:
        tokenizer: Supplies the pad token, or else the EOS token.
        rejected: Whether a batch with preference pairs also gets the three tensors with the prefix `rejected_`. There,
            an example without a rejected completion has only its first token, and no label.
        model: The model to train. If it cannot generate the chat template's end token, the label is an EOS token.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", *, rejected: bool = True, model: "PreTrainedModel | None" = None
    ) -> None:
        self.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.rejected = rejected
        self.label_replacements = {} if model is None else find_end_token_replacements(model, tokenizer)

    def __call__(self, examples: Sequence[Example]) -> dict[str, "Tensor"]:
        batch = self._pad_sequences(
            [example["input_ids"] for example in examples], [example["labels"] for example in examples]
        )
        if self.rejected and any("rejected_input_ids" in example for example in examples):
            rejected = self._pad_sequences(
                [example.get("rejected_input_ids", example["input_ids"][:1]) for example in examples],
                [example.get("rejected_labels", [IGNORE_INDEX]) for example in examples],
            )
            batch |= {f"rejected_{name}": tensor for name, tensor in rejected.items()}
        return batch

    def _pad_sequences(self, ids: list[list[int]], labels: list[list[int]]) -> dict[str, "Tensor"]:
        import torch

        max_length = max(map(len, ids))
        labels = [[self.label_replacements.get(label, label) for label in row] for row in labels]
        return {
            "input_ids": torch.tensor([row + [self.pad_token_id] * (max_length - len(row)) for row in ids]),
            "attention_mask": torch.tensor([[1] * len(row) + [0] * (max_length - len(row)) for row in ids]),
            "labels": torch.tensor([row + [IGNORE_INDEX] * (max_length - len(row)) for row in labels]),
        }
