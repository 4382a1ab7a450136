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
    count, segment = pooled_mask[..., None].cumsum(1), reset_mask[..., None].cumsum(1)
    sums = _scan_values(values, decay, count, segment)
    if previous is None:
        return sums
    return torch.addcmul(sums, compute_decay_weights(decay, count) * (segment == 0), previous[:, None])


def _scan_values(values: Tensor, decay: float, count: Tensor, segment: Tensor) -> Tensor:
    """Sum within chunks and then across them, so that the number of kernels barely depends on the length.

    `count` and `segment` (..., t, 1) are the numbers of pooled tokens and of resets so far.
    """
    length = values.shape[-2]
    if length <= _CHUNK_LENGTH:
        return (compute_decay_weights(decay, count - count.mT) * (segment == segment.mT)).tril() @ values
    values, count, segment = (
        functional.pad(tensor, (0, 0, 0, -length % _CHUNK_LENGTH)).unflatten(-2, (-1, _CHUNK_LENGTH))
        for tensor in (values, count, segment)
    )
    sums = _scan_values(values, decay, count, segment)
    end_sums, end_count, end_segment = (tensor[:, :-1, -1] for tensor in (sums, count, segment))
    factors = compute_decay_weights(decay, count[:, 1:] - end_count[:, :, None])
    factors = factors * (segment[:, 1:] == end_segment[:, :, None])
    sums[:, 1:].addcmul_(factors, _scan_values(end_sums, decay, end_count, end_segment)[:, :, None])
    return sums.flatten(1, 2)[:, :length]
