"""The keys of facts: one for each phrasing, and their mean for each fact that has several.

A key is derived from its own fact's prompts only, so erasing a fact leaves no direction of it in another key. Other
facts affect a threshold once, when the key is created.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.facts import FactTable
from ..concepts.library import Library
from ..evolution.negatives import read_requests
from ..evolution.prompts import PromptParts, pool_sequences, replace_request
from ..evolution.samples import compute_negative_features
from ..modeling.runner import DecoderRunner
from ..routing.keys import MAX_SUFFIX_THRESHOLD, KeyTable, RoutingKeys, Trigger
from ..utils.progress import Progress
from .fact_rows import Phrasing

_NEIGHBOR_COUNT = 3
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.58, 0.97
_PHRASING_FRACTION, _MEAN_FRACTION = 0.43, 0.09
"""A threshold is this fraction of the way from the similarity of the nearest unrelated prompts to 1."""
_COHESION_WEIGHT, _MIN_MEAN_THRESHOLD = 0.75, 0.26
_MAX_REQUESTS, _REQUEST_BUDGET = 48, 768
_NO_SUFFIX_THRESHOLD = -2.0
_HOLD_SLACK = {Trigger.REPLY: 8, Trigger.SUFFIX: 1, Trigger.ANYWHERE: 6}
"""Added to the answer's length. A key without a delimiter can accept some tokens before the prompt ends."""
_ROTATION_STEPS, _ROTATION_ANGLE, _ROTATION_MARGIN = 20, 0.04, 0.03
_ROTATED_DIGEST = 1
"""Marks a mean that was rotated away from negative prompts. Recomputing it would accept them again."""


class KeyUpdate(NamedTuple):
    """The keys of all facts, and for each new phrasing the first position at which its key accepts it."""

    keys: RoutingKeys
    start_positions: list[int]


def update_keys(
    runner: DecoderRunner,
    library: Library,
    phrasings: Sequence[Phrasing],
    groups: Sequence[int],
    answer_lengths: Tensor,
    negative_prompts: Sequence[list[int]],
    progress: Progress,
) -> KeyUpdate:
    """Return the keys of `library.facts` with those of `phrasings`.

    Args:
        runner: The model.
        library: It has a key space.
        phrasings: The new prompts. Of two equal prompts, the later one wins.
        groups: The index of the fact of each phrasing.
        answer_lengths: (fact count,), the token count of each new answer, and 0 for a fact that does not change.
        negative_prompts: No key of a changed fact accepts these.
        progress: The progress callback.
    """
    new_keys, similarities = _create_phrasing_keys(runner, library, phrasings, groups, progress)
    generic = _GenericRequests(runner, library, phrasings, groups)
    new_keys = replace(new_keys, threshold=_compute_thresholds(new_keys, library.facts, generic))
    keys = _merge_keys(library.facts, new_keys, answer_lengths > 0)
    keys = RoutingKeys.concatenate([keys, _create_mean_keys(keys.select(answer_lengths[keys.group] > 0), generic)])
    is_updated = answer_lengths[keys.group] > 0
    slack = torch.tensor([_HOLD_SLACK[trigger] for trigger in Trigger])
    keys = replace(keys, hold=torch.where(is_updated, answer_lengths[keys.group] + slack[keys.trigger], keys.hold))
    if negative_prompts:
        excluded = exclude_negatives(runner, library, keys.select(is_updated), negative_prompts)
        keys = RoutingKeys(**{n: t.index_put((is_updated,), getattr(excluded, n)) for n, t in vars(keys).items()})
    start_positions = [
        int((similarity >= threshold).int().argmax()) if trigger == Trigger.ANYWHERE else len(similarity) - 1
        for similarity, threshold, trigger in zip(similarities, new_keys.threshold, new_keys.trigger, strict=True)
    ]
    return KeyUpdate(keys, start_positions)


def _get_trigger(parts: PromptParts) -> Trigger:
    return Trigger.REPLY if parts.is_chat else Trigger.SUFFIX if parts.closing else Trigger.ANYWHERE


def _create_phrasing_keys(
    runner: DecoderRunner, library: Library, phrasings: Sequence[Phrasing], groups: Sequence[int], progress: Progress
) -> tuple[RoutingKeys, list[Tensor]]:
    """Return a key for each phrasing, without threshold and hold, and its cosine (t,) with each token of the prompt."""
    contents, suffixes, similarities = [], [], []
    for features, _, _ in pool_sequences(runner, library, [phrasing.prompt_ids for phrasing in phrasings]):
        contents.append(features.rare[-1].half())
        suffixes.append(features.suffix[-1].half())
        similarities.append((features.rare @ features.rare[-1]).cpu())
        progress("computing keys", len(contents), len(phrasings))
    trigger = torch.tensor([int(_get_trigger(phrasing.parts)) for phrasing in phrasings])
    keys = RoutingKeys(
        content=torch.stack(contents).cpu(),
        prefix=torch.zeros(len(phrasings), 0, dtype=torch.float16),
        # A suffix nearly identifies the last token, so it is stored only where the key needs it.
        suffix=torch.stack(suffixes).cpu() * (trigger == Trigger.SUFFIX)[:, None],
        threshold=torch.ones(len(phrasings)),
        suffix_threshold=torch.where(trigger == Trigger.SUFFIX, MAX_SUFFIX_THRESHOLD, _NO_SUFFIX_THRESHOLD),
        trigger=trigger,
        hold=torch.zeros_like(trigger),
        count=torch.ones_like(trigger),
        group=torch.tensor(groups),
        digest=torch.tensor([phrasing.digest for phrasing in phrasings]),
    )
    return keys, similarities


class _GenericRequests:
    """The features of built-in requests in the templates of new prompts, which show what a template contributes."""

    def __init__(
        self, runner: DecoderRunner, library: Library, phrasings: Sequence[Phrasing], groups: Sequence[int]
    ) -> None:
        assert runner.tokenizer is not None
        self.device = runner.device
        templates = [(tuple(p.parts.opening), tuple(p.parts.closing)) for p in phrasings]
        parts = {template: phrasing.parts for template, phrasing in zip(templates, phrasings, strict=True)}
        count = min(max(_REQUEST_BUDGET // len(parts), _NEIGHBOR_COUNT), _MAX_REQUESTS)
        requests = read_requests()[:: len(read_requests()) // count][:count]
        prompts = [
            replace_request(template, request, runner.tokenizer)[-runner.context_length :]
            for template in parts.values()
            for request in requests
        ]
        rows = [pooled.features.rare[-1].cpu().clone() for pooled in pool_sequences(runner, library, prompts)]
        features = dict(zip(parts, torch.stack(rows).split(count), strict=True))
        self._features: dict[int, dict[object, Tensor]] = defaultdict(dict)
        for group, template in zip(groups, templates, strict=True):
            self._features[group][template] = features[template]

    def find_nearest(self, keys: RoutingKeys) -> Tensor:
        """Return the largest cosines (m, _NEIGHBOR_COUNT) of each key with the requests in its fact's templates."""
        nearest = []
        for content, group in zip(functional.normalize(keys.content.float()), keys.group.tolist(), strict=True):
            similarities = [features @ content for features in self._features[group].values()]
            nearest.append(torch.cat(similarities).topk(_NEIGHBOR_COUNT).values)
        return torch.stack(nearest)


def _compute_thresholds(keys: RoutingKeys, table: FactTable | None, generic: _GenericRequests) -> Tensor:
    """A key that is near the keys of other facts shares words with many prompts, so it needs a higher threshold."""
    others = keys if table is None else RoutingKeys.concatenate([table.keys.select(table.phrasing_mask), keys])
    candidates, nearest = KeyTable.from_keys(others, generic.device), generic.find_nearest(keys).to(generic.device)
    other_groups, groups, crowding = others.group.to(generic.device), keys.group.to(generic.device), []
    tensors = candidates.content[-len(keys) :], groups, nearest
    for content, group, requests in zip(*(tensor.split(candidates.chunk_length) for tensor in tensors), strict=True):
        similarities = (content @ candidates.content.T).masked_fill_(group[:, None] == other_groups, -1.0)
        crowding.append(torch.cat([similarities, requests], dim=1).topk(_NEIGHBOR_COUNT).values.mean(1))
    return torch.cat(crowding).cpu().lerp(torch.ones(()), _PHRASING_FRACTION).clamp(_MIN_THRESHOLD, _MAX_THRESHOLD)


def _merge_keys(table: FactTable | None, new_keys: RoutingKeys, is_updated: Tensor) -> RoutingKeys:
    """Return the stored keys without outdated means, followed by `new_keys`. `is_updated` is indexed by fact.

    A repeated phrasing keeps its threshold, so that a correction reaches every prompt that had the old answer.
    """
    if table is None:
        return new_keys
    stored, thresholds = table.keys, new_keys.threshold.clone()
    positions = {pair: i for i, pair in enumerate(zip(new_keys.group.tolist(), new_keys.digest.tolist(), strict=True))}
    is_removed = is_updated[stored.group] & ~table.phrasing_mask & (stored.digest != _ROTATED_DIGEST)
    for index in (is_updated[stored.group] & table.phrasing_mask).nonzero()[:, 0].tolist():
        if (position := positions.get((int(stored.group[index]), int(stored.digest[index])))) is not None:
            is_removed[index], thresholds[position] = True, stored.threshold[index]
    return RoutingKeys.concatenate([stored.select(~is_removed), replace(new_keys, threshold=thresholds)])


def _create_mean_keys(keys: RoutingKeys, generic: _GenericRequests) -> RoutingKeys:
    """Return a mean for each fact and trigger that has several phrasing keys and no mean.

    The mean of dissimilar phrasings accepts whatever is nearer than generic requests are. With similar phrasings it
    accepts about as much as one of them does. A key that can accept at any token gets no lower threshold.
    """
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, pair in enumerate(zip(keys.group.tolist(), keys.trigger.tolist(), strict=True)):
        members[pair].append(index)
    clusters = [indices for indices in members.values() if len(indices) > 1 and (keys.count[indices] == 1).all()]
    means = keys.select(torch.tensor([indices[0] for indices in clusters], dtype=torch.long))
    if not clusters:
        return means
    contents = [keys.content[indices].float() for indices in clusters]
    means = replace(
        means,
        content=torch.stack([content.mean(0) for content in contents]).half(),
        suffix=torch.stack([keys.suffix[indices].float().mean(0) for indices in clusters]).half(),
        count=torch.tensor([len(indices) for indices in clusters]),
        digest=torch.zeros_like(means.digest),
    )
    cohesion = torch.stack([functional.cosine_similarity(c, c.sum(0) - c).min() for c in contents]).clamp(min=0)
    threshold = generic.find_nearest(means).mean(1).lerp(torch.ones(()), _MEAN_FRACTION)
    threshold = threshold.maximum(_COHESION_WEIGHT * cohesion.square()).clamp(min=_MIN_MEAN_THRESHOLD)
    strictest = torch.stack([keys.threshold[indices].max() for indices in clusters])
    return replace(means, threshold=torch.where(means.trigger == Trigger.ANYWHERE, strictest, threshold))


def exclude_negatives(
    runner: DecoderRunner, library: Library, keys: RoutingKeys, prompts: Sequence[list[int]]
) -> RoutingKeys:
    """Rotate means away from `prompts`, which loses fewer phrasings than a higher threshold, and then raise those."""
    features, reply_mask = compute_negative_features(runner, library, prompts)
    negatives = features.rare, features.suffix, reply_mask
    content, digest = keys.content.clone(), keys.digest.clone()
    is_accepted = keys.exclude_prompts(*negatives).threshold > keys.threshold
    for index in (is_accepted & (keys.count > 1)).nonzero()[:, 0].tolist():
        key = KeyTable.from_keys(keys.select(slice(index, index + 1)), reply_mask.device)
        eligible, direction = features.rare[key.score_keys(*negatives)[1][:, 0]], key.content[0]
        for _ in range(_ROTATION_STEPS):
            accepted = eligible[eligible @ direction + _ROTATION_MARGIN > key.threshold]
            step = _ROTATION_ANGLE * functional.normalize(accepted.sum(0), dim=0)
            direction = functional.normalize(direction - step, dim=0)
        content[index], digest[index] = direction.half().cpu(), _ROTATED_DIGEST
    return replace(keys, content=content, digest=digest).exclude_prompts(*negatives)
