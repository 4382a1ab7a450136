"""A fact's answer is exact under any sampling settings: where a fact applies, one token keeps all the probability."""

import torch
from torch import Tensor, nn

from .context import context

_MARGIN = 1e4
"""Larger than any penalty or temperature can undo, and finite in float16."""


def sharpen_logits(head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor | None:
    """Lower every logit but the largest at the positions of `context.fact_mask`. This is a forward hook."""
    mask, context.fact_mask = context.fact_mask, None
    if mask is None:
        return None
    positions = context.kept_positions
    mask = mask[:, -logits.shape[1] :] if positions is None else mask[:, positions.to(mask.device)]
    is_largest = torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, keepdim=True)
    return torch.where(mask.to(logits.device)[..., None] & ~is_largest, logits - _MARGIN, logits)
