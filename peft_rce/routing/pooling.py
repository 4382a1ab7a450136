"""Causal pooling (Eq. 3): what the router knows about the text up to each token."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_LENGTH = 64
_MIN_LOG_WEIGHT = -40.0


def normalize_states(hidden_states: Tensor) -> Tensor:
    """Return `hidden_states` (..., d) in float32 with a root mean square of 1, detached from the graph."""
    return functional.rms_norm(hidden_states.detach().float(), hidden_states.shape[-1:], eps=1e-12)


def compute_decay_weights(decay: float, lags: Tensor) -> Tensor:
    """Return `decay ** lags`, with a floor. Products of smaller weights are subnormal, which is slow on a CPU."""
    return (lags * math.log(max(decay, 1e-30))).clamp(_MIN_LOG_WEIGHT, 0.0).exp()


def compute_running_sums(
    values: Tensor, decay: float, pooled_mask: Tensor, reset_mask: Tensor, previous: Tensor | None = None
) -> Tensor:
    """Return the sum of `values` up to each token, in which each older token counts `decay` times less.

    Args:
        values: (b, t, c).
        decay: A factor from 0 to 1.
        pooled_mask: (b, t). Other tokens add nothing and cause no decay.
        reset_mask: (b, t), the tokens before which the sum is cleared.
        previous: (b, c), the sum before the first token.

    Returns:
        (b, t, c).
    """
    values = torch.where(pooled_mask[..., None], values, 0.0)
    if values.shape[1] == 1:
        factor = torch.where(pooled_mask, decay, 1.0) * ~reset_mask
        return values if previous is None else torch.addcmul(values, factor[..., None], previous[:, None])
    chunks = []
    for start in range(0, values.shape[1], _CHUNK_LENGTH):
        span = slice(start, start + _CHUNK_LENGTH)
        count, segment = pooled_mask[:, span, None].cumsum(1), reset_mask[:, span, None].cumsum(1)
        sums = (compute_decay_weights(decay, count - count.mT) * (segment == segment.mT)).tril() @ values[:, span]
        if previous is not None:
            sums = sums + compute_decay_weights(decay, count) * (segment == 0) * previous[:, None]
        previous = sums[:, -1]
        chunks.append(sums)
    return torch.cat(chunks, dim=1)
