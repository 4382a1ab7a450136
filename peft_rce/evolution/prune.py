"""Supersession and pruning. Disuse removes nothing unless the paper's rule is enabled, since a task may pause."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..concepts.library import Concept, KeyGate, Library
from ..routing.keys import RoutingKeys
from .key_fitting import MIN_GROUP_SIZE

USAGE_DECAY = 0.99
_NOISE_FACTOR, _VARIANCE_TOLERANCE, _ROUNDING_TOLERANCE = 1.3, 0.05, 2e-3


def have_same_prompts(first: RoutingKeys, second: RoutingKeys) -> Tensor:
    """Return (len(first), len(second)), which is True where two keys average the same distribution of prompts.

    Similarity is not enough: the means must be equal up to sampling error in every feature, or the prompts identical.
    """
    first_count, second_count = first.count[:, None].float(), second.count.float()
    is_same = (first_count >= MIN_GROUP_SIZE) & (second_count >= MIN_GROUP_SIZE)
    for name in ("content", "prefix", "suffix"):
        means: list[Tensor] = [getattr(keys, name).float() for keys in (first, second)]
        # The mean of unit vectors is shorter than 1 by their variance.
        first_variance, second_variance = ((1 - mean.square().sum(1)).clamp(min=0) for mean in means)
        noise = first_variance[:, None] / (first_count - 1).clamp(min=1) + second_variance / (second_count - 1).clamp(
            min=1
        )
        tolerance = _VARIANCE_TOLERANCE * first_variance[:, None].minimum(second_variance) + _ROUNDING_TOLERANCE
        is_same &= torch.cdist(means[0], means[1]).square() <= _NOISE_FACTOR * noise + tolerance
    return (is_same | (first.digest[:, None] == second.digest)) & (first.trigger[:, None] == second.trigger)


def find_superseded_keys(library: Library, prototypes: RoutingKeys, digests: Collection[int]) -> dict[str, set[int]]:
    """Return, by concept id, the active keys whose prompts have been trained on again.

    Args:
        library: The library without the candidate.
        prototypes: Means of subsets of the new prompts.
        digests: The digest of every new prompt.
    """
    superseded, all_digests = {}, torch.tensor(list(digests), dtype=torch.long)
    for concept in library.concepts:
        if not isinstance(concept.gate, KeyGate):
            continue
        keys = concept.gate.keys
        is_active = torch.zeros(len(keys), dtype=torch.bool).index_fill(0, library.get_active_keys(concept), True)
        is_same = have_same_prompts(keys, prototypes).any(1) | torch.isin(keys.digest, all_digests)
        is_gone, is_single, in_group = is_same | ~is_active, keys.count == 1, keys.group[:, None] == keys.group
        # The mean of a few prompts is superseded with the last of them, and an outlier's key with its group's mean.
        is_same |= (in_group & is_gone & is_single).sum(1) >= keys.count
        is_same |= (in_group & is_gone & (keys.count >= MIN_GROUP_SIZE)).any(1)
        if indices := (is_same & is_active).nonzero().flatten().tolist():
            superseded[concept.id] = set(indices)
    return superseded


def update_usage(library: Library, steps: int, fractions: Mapping[str, float]) -> Library:
    """Return the library with each concept's moving average of its fraction of examples, `steps` steps later."""
    decay = USAGE_DECAY**steps
    stored = (replace(c, usage=decay * c.usage + (1 - decay) * fractions.get(c.id, 0.0)) for c in library.stored)
    return replace(library, stored=tuple(stored))


def find_least_used(concepts: Collection[Concept], kept_count: int) -> list[Concept]:
    """Return the concepts to prune so that `kept_count` remain (Algorithm 1, line 14)."""
    return sorted(concepts, key=lambda concept: concept.usage)[: max(len(concepts) - kept_count, 0)]
