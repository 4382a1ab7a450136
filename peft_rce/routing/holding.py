"""How far a route extends from the token at which a key accepts: forward through the reply, and back over the turn."""

import torch
from torch import Tensor

from .keys import Trigger

HOLD_STATE_SIZE = 3 * len(Trigger)
PROMPT_WEIGHT = 0.4
"""The gate of a concept on the prompt that it edits. A gate of 1 makes short training runs less accurate."""
_SCORE_UNIT, _AGING = 2**12, 16
"""A similarity of 1 as an integer score, and what a held route's score loses with each token."""
_MIN_SCORE, _SEGMENT_STRIDE = -(2**20), 2**40


def hold_routes(
    targets: Tensor,
    holds: Tensor,
    similarity: Tensor,
    accepts: Tensor,
    releases: Tensor,
    attention_mask: Tensor,
    previous: Tensor | None,
) -> Tensor:
    """Carry accepted routes forward, separately in each channel, until they expire or are released.

    While a route is held, every acceptance extends the hold, but only a nearer key replaces the route. A weak match
    inside a reply therefore cannot take it over.

    Args:
        targets: (b, t), the route that each token would select.
        holds: (b, t), the number of tokens for which it would apply, including its own.
        similarity: (b, t), the cosine of its key.
        accepts: (b, t, channels), where a key accepts.
        releases: (b, t), where every held route ends.
        attention_mask: (b, t). Padding does not count toward a hold.
        previous: (b, 3 * channels), the result for the token before the first.

    Returns:
        (b, t, 3 * channels): the held route, its remaining token count and its score.
    """
    previous = targets.new_zeros(len(targets), 3 * accepts.shape[-1]) if previous is None else previous.long()
    previous_targets, previous_remaining, previous_score = previous[:, None].chunk(3, dim=-1)
    clock, releases = attention_mask.cumsum(1)[..., None], releases[..., None]

    def find_running_maximum(first: Tensor, values: Tensor, restarts: Tensor) -> tuple[Tensor, Tensor]:
        offsets = restarts.cumsum(1) * _SEGMENT_STRIDE
        maximum, index = torch.cat([first, values + offsets], dim=1).cummax(1)
        return maximum[:, 1:] - offsets, index[:, 1:]

    expiry, _ = find_running_maximum(previous_remaining, torch.where(accepts, holds[..., None] + clock, 0), releases)
    is_expired = torch.cat([previous_remaining, expiry[:, :-1]], dim=1) <= clock
    scores = torch.where(accepts, (similarity[..., None] * _SCORE_UNIT).long() + _AGING * clock, _MIN_SCORE)
    score, index = find_running_maximum(previous_score, scores, releases | (accepts & is_expired))
    held = torch.cat([previous_targets, targets[..., None].expand_as(accepts)], dim=1).gather(1, index)
    return torch.cat([held, (expiry - clock).clamp(min=0), (score - _AGING * clock).clamp(min=_MIN_SCORE + 1)], dim=-1)


def select_held_route(state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the route (...) of the first channel that `state` (..., HOLD_STATE_SIZE) holds, or -1, and its hold."""
    targets, remaining, _ = state.long().chunk(3, dim=-1)
    channel = (remaining > 0).int().argmax(-1, keepdim=True)
    target, hold = (tensor.gather(-1, channel)[..., 0] for tensor in (targets, remaining))
    return torch.where(hold > 0, target, -1), hold


def extend_over_turns(targets: Tensor, edits_prompt: Tensor, turn_start: Tensor, reply_start: Tensor) -> Tensor:
    """Return `targets` (b, t), in which a route also applies to the earlier tokens of its turn.

    Args:
        targets: (b, t), the held routes, or -1.
        edits_prompt: By target, whether its route is extended. The last entry is False, for -1.
        turn_start: (b, t), the token before the first one of each turn.
        reply_start: (b, t), where a chat turn ends even if no key accepts it.
    """
    length = targets.shape[1]
    columns = torch.arange(length, device=targets.device).expand_as(targets)
    ends = torch.where(turn_start | reply_start | (targets >= 0), columns, length - 1)
    following = targets.masked_fill(turn_start, -1).gather(1, ends.flip(1).cummin(1).values.flip(1))
    return torch.where((targets < 0) & edits_prompt[following], following, targets)
