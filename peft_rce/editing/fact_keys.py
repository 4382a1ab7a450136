"""The keys of facts: one for each phrasing, and their mean for each fact that has several.

A key is derived from its own fact's prompts only, so erasing a fact leaves no direction of it in another key. Other
facts affect a threshold once, when the key is created.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.facts import FactTable, create_uids
from ..concepts.library import Library
from ..evolution.clustering import group_indices
from ..evolution.negatives import read_requests
from ..evolution.prompts import PromptParts, pool_sequences, replace_request
from ..modeling.runner import DecoderRunner
from ..routing.conditions import add_turn_conditions, compute_embedding_thresholds
from ..routing.features import Requests
from ..routing.keys import (
    MAX_SUFFIX_THRESHOLD,
    NO_THRESHOLD,
    THRESHOLD_NAMES,
    VECTOR_NAMES,
    RoutingKeys,
    Trigger,
    find_identical_keys,
)
from ..utils.progress import Progress
from .fact_rows import Phrasing

_NEIGHBOR_COUNT = 3
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.58, 0.97
_PHRASING_FRACTION, _MEAN_FRACTION = 0.43, 0.09
"""A threshold is this fraction of the way from the similarity of the nearest unrelated prompts to 1."""
_COHESION_WEIGHT, _MIN_MEAN_THRESHOLD = 0.75, 0.26
_CONFIRMED_SLACK = 0.15
"""A key only nominates a request that the sentence encoder then confirms, so its threshold is lower by this much."""
_NEAR_COPY_THRESHOLD = 0.94
"""Where a fact has a mean, the key of one phrasing accepts only near copies."""
_MAX_REQUESTS, _REQUEST_BUDGET, _MAX_SCORE_ELEMENTS = 48, 768, 2**24
_HOLD_SLACK = {Trigger.REPLY: 16, Trigger.SUFFIX: 1, Trigger.ANYWHERE: 6}
"""Added to the answer's length, for the tokens between the one at which a key accepts and the end of the prompt."""


def _get_trigger(parts: PromptParts) -> Trigger:
    return Trigger.REPLY if parts.is_chat else Trigger.SUFFIX if parts.closing else Trigger.ANYWHERE


def create_phrasing_keys(
    runner: DecoderRunner, library: Library, phrasings: Sequence[Phrasing], progress: Progress
) -> tuple[RoutingKeys, Requests]:
    """Return keys without `threshold`, `hold` and `group`, and their requests. A known prompt keeps its `uid`."""
    space = library.space
    assert space is not None
    rows, prompts = [], [phrasing.routed_ids for phrasing in phrasings]
    for features, _, _ in pool_sequences(runner, library, prompts):
        rows.append(features.select_rows(-1).pack_vectors().half())
        progress("computing keys", len(rows), len(phrasings))
    features = space.unpack_features(torch.stack(rows).cpu())
    vectors, embeddings = (
        features.get_key_vectors(),
        None if space.encoder is None else runner.encode_prompts(space, prompts),
    )
    trigger = torch.tensor([int(_get_trigger(phrasing.parts)) for phrasing in phrasings])
    # A suffix nearly identifies the last token, so it is stored only where the key needs it.
    vectors |= {"content": features.rare, "suffix": vectors["suffix"] * (trigger == Trigger.SUFFIX)[:, None]}
    vectors |= {} if embeddings is None else {"embedding": embeddings[:, 0]}
    uids = dict(zip(map(tuple, prompts), create_uids(len(prompts)).tolist(), strict=True))
    keys = RoutingKeys.from_columns(
        **vectors,
        suffix_threshold=torch.where(trigger == Trigger.SUFFIX, MAX_SUFFIX_THRESHOLD, NO_THRESHOLD),
        trigger=trigger,
        uid=torch.tensor([uids[tuple(prompt)] for prompt in prompts]),
        is_narrow=torch.ones_like(trigger),
    )
    for index, stored in [] if library.facts is None else find_identical_keys(keys, library.facts.keys):
        keys.uid[index] = library.facts.keys.uid[stored]  # type: ignore[union-attr]
    turn_lengths = torch.tensor([float(len(phrasing.parts.request)) for phrasing in phrasings])
    is_dependent = torch.tensor([phrasing.parts.is_dependent for phrasing in phrasings])
    requests = Requests(features, trigger == Trigger.REPLY, embeddings)
    return add_turn_conditions(keys, turn_lengths, is_dependent), requests


class GenericRequests:
    """The features of built-in requests in the templates of new prompts, which show what a template contributes."""

    def __init__(self, runner: DecoderRunner, library: Library, phrasings: Sequence[Phrasing], uids: Tensor) -> None:
        assert runner.tokenizer is not None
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
        self._features = {uid: features[template] for uid, template in zip(uids.tolist(), templates, strict=True)}

    def find_nearest(self, contents: Tensor, uids: Tensor) -> Tensor:
        """Return the largest cosines (m, _NEIGHBOR_COUNT) with the requests in the templates of phrasings `uids`."""
        pairs = zip(functional.normalize(contents.float()), uids.tolist(), strict=True)
        return torch.stack([(self._features[uid] @ content).topk(_NEIGHBOR_COUNT).values for content, uid in pairs])


def fit_thresholds(
    keys: RoutingKeys, table: FactTable | None, generic: GenericRequests, device: torch.device
) -> RoutingKeys:
    """Return new phrasing keys, whose `group` is set, with their thresholds.

    A key that is near the keys of other facts shares words with many prompts, so it needs a higher threshold.
    """
    others = keys if table is None else RoutingKeys.concatenate([table.keys.select_rows(table.phrasing_mask), keys])
    contents, groups, crowding = (
        functional.normalize(others.content.to(device, torch.float32)),
        others.group.to(device),
        [],
    )
    tensors = contents[-len(keys) :], groups[-len(keys) :], generic.find_nearest(keys.content, keys.uid).to(device)
    chunk_length = max(_MAX_SCORE_ELEMENTS // len(others), 1)
    for content, group, requests in zip(*(tensor.split(chunk_length) for tensor in tensors), strict=True):
        similarities = (content @ contents.T).masked_fill_(group[:, None] == groups, -1.0)
        crowding.append(torch.cat([similarities, requests], dim=1).topk(_NEIGHBOR_COUNT).values.mean(1))
    threshold = torch.cat(crowding).cpu().lerp(torch.ones(()), _PHRASING_FRACTION).clamp(_MIN_THRESHOLD, _MAX_THRESHOLD)
    threshold = threshold - _CONFIRMED_SLACK * keys.is_confirmed
    prompt_counts = torch.stack([others.group, others.uid]).unique(dim=1)[0].bincount()[keys.group]
    embedding_threshold = torch.where(prompt_counts > 1, _NEAR_COPY_THRESHOLD, compute_embedding_thresholds(keys))
    return replace(keys, threshold=threshold, embedding_threshold=embedding_threshold)


def merge_keys(
    table: FactTable | None, new_keys: RoutingKeys, answer_lengths: Tensor, generic: GenericRequests
) -> RoutingKeys:
    """Return the stored keys, followed by `new_keys` and by the new means.

    A key that is replaced passes its thresholds on, so that a correction reaches the prompts that had the old answer
    and no prompt of an erased fact. `answer_lengths` (fact count,) is 0 for a fact that does not change.
    """
    stored = new_keys.select_rows(slice(0)) if table is None else table.keys
    keys = _replace_keys(stored, new_keys, keeps_thresholds=True)
    # Keys of format 2 have other features, so they keep their own mean.
    means = _create_mean_keys(
        keys.select_rows((answer_lengths[keys.group] > 0) & (keys.count == 1) & keys.whole.any(1)), new_keys, generic
    )
    keys = _replace_keys(keys, means, keeps_thresholds=False)
    slack = torch.tensor([_HOLD_SLACK[trigger] for trigger in Trigger])
    lengths = answer_lengths[keys.group]
    return replace(keys, hold=torch.where(lengths > 0, lengths + slack[keys.trigger], keys.hold))


def _replace_keys(stored: RoutingKeys, new_keys: RoutingKeys, *, keeps_thresholds: bool) -> RoutingKeys:
    """Append `new_keys`, each in place of the stored key of the same fact and prompt, or of that fact's mean."""

    def identify_keys(keys: RoutingKeys) -> list[tuple[int, ...]]:
        columns = keys.group, keys.uid, keys.trigger, (keys.count == 1) | keys.whole.any(1)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    candidates = torch.isin(stored.group, new_keys.group).nonzero()[:, 0]
    positions = dict(zip(identify_keys(stored.select_rows(candidates)), candidates.tolist(), strict=True))
    thresholds, is_kept = (
        {name: getattr(new_keys, name).clone() for name in THRESHOLD_NAMES},
        torch.ones(len(stored), dtype=torch.bool),
    )
    for index, identity in enumerate(identify_keys(new_keys)):
        if (position := positions.get(identity)) is not None:
            is_kept[position] = False
            for name, values in thresholds.items():
                old = getattr(stored, name)[position]
                values[index] = old if keeps_thresholds and old > NO_THRESHOLD else values[index].maximum(old)
    return RoutingKeys.concatenate([stored.select_rows(is_kept), replace(new_keys, **thresholds)])


def _create_mean_keys(keys: RoutingKeys, new_keys: RoutingKeys, generic: GenericRequests) -> RoutingKeys:
    """Return a mean for each fact and trigger that has several of the phrasing `keys`, of which one is new.

    The mean of dissimilar phrasings accepts whatever is nearer than generic requests are. With similar phrasings it
    accepts about as much as one of them does. A key that can accept at any token gets no lower threshold.
    """
    kinds, new_uids = list(zip(keys.group.tolist(), keys.trigger.tolist(), strict=True)), set(new_keys.uid.tolist())
    clusters = [
        c for c in group_indices(range(len(keys)), kinds.__getitem__) if len(c) > 1 and int(keys.uid[c[-1]]) in new_uids
    ]
    latest = keys.select_rows(torch.tensor([indices[-1] for indices in clusters], dtype=torch.long))
    if not clusters:
        return latest
    columns: dict[str, list[Tensor]] = defaultdict(list)
    for indices in clusters:
        for name in VECTOR_NAMES:
            columns[name].append(getattr(keys, name)[indices].float().mean(0))
        content, is_confirmed = keys.content[indices].float(), keys.embedding[indices].any(1).all()
        columns["embedding"][-1] *= is_confirmed
        columns["cohesion"].append(functional.cosine_similarity(content, content.sum(0) - content).min().clamp(min=0))
        columns["strictest"].append(keys.threshold[indices].max())
        for name in ("previous", "whole"):
            threshold, length = getattr(keys, f"{name}_threshold")[indices].min(), columns[name][-1].norm()
            columns[f"{name}_threshold"].append(
                threshold * length ** (2 if name == "previous" else 1) if threshold > NO_THRESHOLD else threshold
            )
    tensors = {name: torch.stack(values) for name, values in columns.items()}
    threshold = generic.find_nearest(tensors["content"], latest.uid).mean(1).lerp(torch.ones(()), _MEAN_FRACTION)
    threshold = threshold.maximum(_COHESION_WEIGHT * tensors.pop("cohesion").square()).clamp(min=_MIN_MEAN_THRESHOLD)
    threshold = threshold - _CONFIRMED_SLACK * tensors["embedding"].any(1)
    means = RoutingKeys.from_columns(
        threshold=torch.where(latest.trigger == Trigger.ANYWHERE, tensors.pop("strictest"), threshold),
        count=torch.tensor([len(indices) for indices in clusters]),
        **{name: getattr(latest, name) for name in ("suffix_threshold", "trigger", "group", "is_narrow")},
        **tensors,
    )
    return replace(means, embedding_threshold=compute_embedding_thresholds(means))
