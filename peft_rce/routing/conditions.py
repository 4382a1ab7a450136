"""The thresholds that the keys of concepts and of facts derive in the same way from their own prompts."""

import torch
from torch import Tensor

from .keys import NO_THRESHOLD, RoutingKeys, Trigger

_SINGLE_THRESHOLD, _ANYWHERE_THRESHOLD = 0.66, 0.8
"""A key that is compared with every prefix of a text has more chances of a false match."""
_COHESION_WEIGHT, _MEAN_OFFSET = 0.5, -0.05
_PREVIOUS_FRACTION = 0.85
_MIN_LONG_TURN_LENGTH, _REWORDED_TOKENS = 20, 4


def compute_embedding_thresholds(keys: RoutingKeys) -> Tensor:
    """Return the least encoder score (m,) of `keys`. That of a mean is higher if its prompts are similar."""
    single = torch.where(keys.trigger == Trigger.ANYWHERE, _ANYWHERE_THRESHOLD, _SINGLE_THRESHOLD)
    return torch.where(keys.count > 1, _COHESION_WEIGHT * keys.embedding.float().norm(dim=1) + _MEAN_OFFSET, single)


def add_turn_conditions(keys: RoutingKeys, turn_lengths: Tensor, is_dependent: Tensor) -> RoutingKeys:
    """Return `keys` with the thresholds on the previous turn and on the whole turn.

    Args:
        keys: New keys.
        turn_lengths: (m,), the mean token count of their turns. A request that ends like a long turn may differ from
            it in a few tokens only, so that a shared ending does not make two questions alike.
        is_dependent: (m,), True where the turn means nothing without the previous one.
    """
    previous_length, whole_length = (vector.float().norm(dim=1) for vector in (keys.previous, keys.whole))
    is_long = (turn_lengths > _MIN_LONG_TURN_LENGTH) & (keys.is_narrow > 0)
    return keys.raise_thresholds(
        previous_threshold=torch.where(is_dependent, _PREVIOUS_FRACTION * previous_length.square(), NO_THRESHOLD),
        whole_threshold=torch.where(is_long, whole_length * (1 - _REWORDED_TOKENS / turn_lengths), NO_THRESHOLD),
    )
