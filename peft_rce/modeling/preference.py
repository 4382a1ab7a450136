"""Batches with rejected completions, in `rejected_input_ids`, `rejected_attention_mask` and `rejected_labels`."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..evolution.losses import compute_completion_scores, compute_discriminative_loss
from .context import context, get_tensor

REJECTED_PREFIX = "rejected_"


def add_discriminative_loss(
    model: nn.Module, output: ModelOutput, inputs: Mapping[str, object], rejected: Mapping[str, object], weight: float
) -> ModelOutput:
    """Add the term of Eq. 10 to `output.loss`, normalized like that loss so that accumulation does not change it.

    `output` is that of `model` for `inputs`. The names in `rejected` lack `REJECTED_PREFIX`.
    """
    if not weight or not torch.is_grad_enabled():
        return output
    labels, rejected_labels = get_tensor(inputs, "labels"), get_tensor(rejected, "labels")
    if labels is None or rejected_labels is None or getattr(output, "logits", None) is None:
        raise ValueError(
            f"`{REJECTED_PREFIX}{next(iter(rejected))}` needs `labels`, `rejected_labels` and `return_dict=True`"
        )
    # Keys must not be fitted to rejected completions.
    context.is_unobserved = True
    try:
        rejected_scores, rejected_lengths = compute_completion_scores(model(**rejected).logits, rejected_labels)
    finally:
        context.is_unobserved = False
    scores, lengths = compute_completion_scores(output.logits, labels)
    total = (compute_discriminative_loss(scores, rejected_scores) * lengths * (rejected_lengths > 0)).sum()
    token_count = cast(Tensor | int | None, inputs.get("num_items_in_batch"))
    output.loss = output.loss + weight * total / (lengths.sum().clamp(min=1) if token_count is None else token_count)
    return output
