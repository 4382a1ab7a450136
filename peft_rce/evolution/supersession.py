"""Which older keys a training run supersedes: those whose prompts it has trained on again, in the same context."""

import torch
from torch import Tensor

from ..concepts.concept import KeyGate
from ..concepts.library import FACTS, Library
from ..routing.features import Requests
from ..routing.keys import IDENTITY_SIMILARITY, RoutingKeys, Trigger, concatenate_rows, find_identical_keys
from .clustering import MIN_GROUP_SIZE

_NOISE_FACTOR, _VARIANCE_TOLERANCE, _ROUNDING_TOLERANCE = 1.3, 0.05, 2e-3
_NAMES = ("content", "prefix", "suffix", "system", "previous")


def have_same_prompts(first: RoutingKeys, second: RoutingKeys) -> Tensor:
    """Return (len(first), len(second)), which is True where two keys average the same distribution of prompts.

    Similarity is not enough: the means must be equal up to sampling error in every feature, or the prompts identical.
    """
    first_count, second_count = first.count[:, None].float(), second.count.float()
    is_same = (first_count >= MIN_GROUP_SIZE) & (second_count >= MIN_GROUP_SIZE)
    for name in _NAMES:
        means = concatenate_rows([getattr(first, name), getattr(second, name)]).float().split([len(first), len(second)])
        # The mean of unit vectors is shorter than 1 by their variance.
        first_variance, second_variance = ((1 - mean.square().sum(1)).clamp(min=0) for mean in means)
        noise = first_variance[:, None] / (first_count - 1).clamp(min=1) + second_variance / (second_count - 1).clamp(
            min=1
        )
        tolerance = _VARIANCE_TOLERANCE * first_variance[:, None].minimum(second_variance) + _ROUNDING_TOLERANCE
        is_same &= torch.cdist(*means).square() <= _NOISE_FACTOR * noise + tolerance
    for row, column in find_identical_keys(first, second):
        is_same[row, column] = True
    return is_same & (first.trigger[:, None] == second.trigger)


def _create_prompt_keys(prompts: Requests, content: Tensor, trigger: Tensor) -> RoutingKeys:
    return RoutingKeys.from_columns(**prompts.features.get_key_vectors() | {"content": content}, trigger=trigger)


def _are_means_of(keys: RoutingKeys, prompts: Requests) -> Tensor:
    """Return (m,), True for each key of a few prompts that are all among `prompts`, which are found one by one."""
    names = [name for name in (*_NAMES[:2], *_NAMES[3:], "whole") if getattr(keys, name).shape[1]]
    vectors = [getattr(keys, name).float() for name in names]
    means, points = torch.cat(vectors, dim=1), torch.cat([getattr(prompts.features, name) for name in names], dim=1)
    residual, is_used = means * keys.count[:, None], torch.zeros(len(keys), len(points), dtype=torch.bool)
    for found_count in range(min(int(keys.count.max()), MIN_GROUP_SIZE - 1)):
        nearest = (residual @ points.T).masked_fill(is_used, -torch.inf).argmax(1, keepdim=True)
        residual -= points[nearest[:, 0]] * (found_count < keys.count[:, None])
        is_used.scatter_(1, nearest, True)
    parts = zip(residual.split([vector.shape[1] for vector in vectors], dim=1), vectors, strict=True)
    errors = torch.stack([part.square().sum(1) * vector.any(1) for part, vector in parts]).amax(0)
    return errors <= 2 * (1 - IDENTITY_SIMILARITY) * keys.count


def find_superseded_keys(library: Library, prototypes: RoutingKeys, prompts: Requests) -> dict[str, set[int]]:
    """Return what `Concept.supersedes` gets: the active keys whose prompts have been trained on again.

    Args:
        library: The library without the candidate.
        prototypes: Means of subsets of the new prompts.
        prompts: The new prompts, on the CPU.
    """
    superseded = {}
    for concept in library.concepts:
        if not isinstance(concept.gate, KeyGate):
            continue
        keys = concept.gate.keys
        is_active = torch.zeros(len(keys), dtype=torch.bool).index_fill(0, library.get_active_keys(concept), True)
        is_same = have_same_prompts(keys, prototypes).any(1) | _are_means_of(keys, prompts)
        is_gone, is_single, in_group = is_same | ~is_active, keys.count == 1, keys.group[:, None] == keys.group
        # The mean of a few prompts is superseded with the last of them, and an anchor with its group's mean.
        is_same |= (in_group & is_gone & is_single).sum(1) >= keys.count
        is_same |= (in_group & is_gone & (keys.count >= MIN_GROUP_SIZE)).any(1)
        if indices := (is_same & is_active).nonzero().flatten().tolist():
            superseded[concept.id] = set(indices)
    if library.facts is not None:
        keys = library.facts.keys.select_rows(library.facts.phrasing_mask)
        for trigger in keys.trigger.unique():
            triggers = torch.where(prompts.reply_mask, int(Trigger.REPLY), trigger.clamp(min=int(Trigger.SUFFIX)))
            pairs = find_identical_keys(keys, _create_prompt_keys(prompts, prompts.features.rare, triggers))
            if pairs:
                superseded.setdefault(FACTS, set()).update(keys.uid[[row for row, _ in pairs]].tolist())
    return superseded
