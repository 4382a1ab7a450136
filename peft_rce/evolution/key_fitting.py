"""Fitting a concept's keys and thresholds to the samples of its training run, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from ..routing.conditions import add_turn_conditions, compute_embedding_thresholds
from ..routing.features import Requests
from ..routing.keys import ANCHOR, MAX_SUFFIX_THRESHOLD, NO_THRESHOLD, RoutingKeys, Trigger
from ..routing.moments import compute_scatter
from ..routing.space import KeySpace
from ..routing.table import KeyTable
from ..routing.tournament import concatenate_choice_features
from .clustering import MIN_GROUP_SIZE, Cluster, group_indices
from .evidence import Width
from .samples import FOLD_COUNT, Role, SampleBuffer, SampleRecord

_MIN_SCATTER_SAMPLES = 32
_MAX_REPEATED_FIRST_TOKENS, _FIRST_TOKEN_CLOSENESS = 0.1, 0.95
_BALANCED_EXAMPLE_COUNT = 96
"""With this many examples, rejecting one of them costs as much as accepting an unrelated request."""
_TEMPLATE_WEIGHT = 16.0
"""Rejecting a prompt of a task costs at least this much, however few examples it has."""
_TEXT_COST, _INELIGIBLE_COST, _SMOOTHING = 50.0, 0.1, 0.03
_CHAT_COST = 8.0
"""Every request shares a chat template, so accepting an unrelated one costs more there than in a plain template."""
_MAX_GAP_FRACTION = 0.35
_MIN_NOMINATING_PROMPTS, _NOMINATION_THRESHOLD = 12, 0.25
_MEMBER_MARGIN, _EMBEDDING_MARGIN, _ANCHOR_CLOSENESS = 0.05, 0.02, 0.985


def find_positives(buffer: SampleBuffer, space: KeySpace, excluded_owners: set[str]) -> list[int]:
    """Return every positive sample, except those of `excluded_owners` unless no other remains."""
    positives = buffer.find_indices(Role.POSITIVE) + buffer.find_indices(Role.TRANSFORMED)
    if first_tokens := buffer.find_indices(Role.FIRST_TOKEN):
        content = space.unpack_features(buffer.features[first_tokens]).content
        is_repeated = (content @ content.T > 0.999).sum(1) > 1
        positives += first_tokens if is_repeated.float().mean() <= _MAX_REPEATED_FIRST_TOKENS else []
    return [index for index in positives if buffer.owners[index] not in excluded_owners] or positives


@dataclass(frozen=True)
class KeyFitter:
    """Fits keys of one `width` to the samples at `positives` in `buffer`."""

    buffer: SampleBuffer
    positives: list[int]
    space: KeySpace
    width: Width

    @property
    def records(self) -> list[SampleRecord]:
        return self.buffer.records

    def get_requests(self) -> Requests:
        """Return all samples of the buffer."""
        features = self.space.unpack_features(self.buffer.features[: len(self.records)])
        is_reply = [record.trigger == Trigger.REPLY for record in self.records]
        return Requests(features, torch.tensor(is_reply, device=features.content.device))

    def _create_membership(self, clusters: Sequence[Cluster]) -> Tensor:
        """Return (m, sample count), which is 1 where a sample is in a cluster."""
        membership = torch.zeros(len(clusters), len(self.records))
        rows = [number for number, cluster in enumerate(clusters) for _ in cluster.members]
        membership[rows, [index for cluster in clusters for index in cluster.members]] = 1.0
        return membership.to(self.buffer.features.device)

    def create_means(self, clusters: Sequence[Cluster]) -> RoutingKeys:
        """Return a key for each cluster, without a `threshold`."""
        membership, samples = self._create_membership(clusters), self.buffer.features[: len(self.records)]
        count = membership.sum(1)
        means = self.space.unpack_features(packed := membership @ samples / count[:, None])
        cosines = functional.normalize(means.suffix, dim=1) @ self.space.unpack_features(samples).suffix.T
        # The suffix must match about as well as it does for the key's own prompts, each compared with the others.
        length = means.suffix.norm(dim=1, keepdim=True) * count[:, None]
        held_out = (length * cosines - 1) / (length.square() - 2 * length * cosines + 1).clamp(min=1e-6).sqrt()
        mean = (membership * held_out).sum(1) / count
        std = ((membership * (held_out - mean[:, None]).square()).sum(1) / count).sqrt()
        suffix_threshold = torch.where(count > 1, mean - 3 * std - 0.1, 1.0).clamp(-1, MAX_SUFFIX_THRESHOLD)
        # A few prompts with different endings would otherwise accept any ending.
        floor = torch.where(count < MIN_GROUP_SIZE, MAX_SUFFIX_THRESHOLD * means.suffix.norm(dim=1), -1.0)
        suffix_threshold = suffix_threshold.maximum(floor)

        records = [[self.records[index] for index in cluster.members] for cluster in clusters]
        triggers = [members[0].trigger for members in records]
        holds = {
            t: max(self.records[i].hold for i in self.positives if self.records[i].trigger == t) for t in {*triggers}
        }
        trigger = torch.tensor(triggers)
        keys = RoutingKeys.from_columns(
            **self.space.unpack_features(packed.cpu()).get_key_vectors(),
            suffix_threshold=torch.where(trigger == Trigger.SUFFIX, suffix_threshold.cpu(), NO_THRESHOLD),
            trigger=trigger,
            hold=torch.tensor([holds[trigger] for trigger in triggers]),
            count=torch.tensor([len(cluster.members) for cluster in clusters]),
            group=torch.tensor([cluster.group for cluster in clusters]),
            is_narrow=torch.full_like(trigger, self.width == Width.MEMORIZED),
        )
        turn_lengths = torch.tensor([fmean(record.turn_length for record in members) for members in records])
        is_dependent = torch.tensor([all(record.is_dependent for record in members) for members in records])
        return add_turn_conditions(keys, turn_lengths, is_dependent)

    def create_anchors(self, clusters: Sequence[Cluster]) -> RoutingKeys:
        """Return keys that accept their own prompts only, and win them against every other kind of key."""
        keys = self.create_means(clusters)
        threshold = _ANCHOR_CLOSENESS * keys.content.float().norm(dim=1)
        return replace(keys, threshold=threshold, is_narrow=torch.full_like(keys.is_narrow, ANCHOR))

    def create_keys(self, clusters: Sequence[Cluster], embeddings: Tensor | None) -> RoutingKeys:
        """Return a key for each cluster. `embeddings` (sample count, e) are zero where they are not known."""
        keys, requests = self.create_means(clusters), self.get_requests()
        threshold, is_member = torch.zeros(len(keys)), self._create_membership(clusters).cpu() > 0
        for numbers in group_indices(range(len(keys)), keys.trigger.tolist().__getitem__):
            own = [clusters[number] for number in numbers]
            threshold[numbers] = self._fit_threshold(own, keys.select_rows(torch.tensor(numbers)), requests)
        is_first = torch.tensor([self.records[cluster.members[0]].role == Role.FIRST_TOKEN for cluster in clusters])
        keys = replace(
            keys, threshold=torch.where(is_first, _FIRST_TOKEN_CLOSENESS * keys.content.float().norm(dim=1), threshold)
        )
        if self.width != Width.MEMORIZED:
            sums = is_member.float() @ requests.features.balanced.cpu()
            return replace(keys, balanced=(sums / keys.count[:, None]).half())

        def find_member_minimum(values: Tensor) -> Tensor:
            return torch.where(is_member, values, torch.inf).amin(1)

        similarity = functional.normalize(keys.content.float()) @ requests.features.content.T.cpu()
        keys = replace(keys, threshold=keys.threshold.minimum(find_member_minimum(similarity) - _MEMBER_MARGIN))
        if embeddings is None:
            return keys
        is_known = (embeddings.any(1) | ~is_member).all(1, keepdim=True)
        keys = replace(keys, embedding=(is_member.float() @ embeddings / keys.count[:, None] * is_known).half())
        table = KeyTable.from_keys(keys, requests.reply_mask.device)
        embedding_threshold = compute_embedding_thresholds(keys)
        if table.is_confirmed:
            scores = table.score_embeddings(embeddings[:, None].to(table.bonus), table.score_keys(requests))[1]
            # No single key backs up a mean, so it accepts whatever scores as high as its own prompts.
            lowest = find_member_minimum(scores.T.cpu()) - _EMBEDDING_MARGIN
            embedding_threshold = lowest.where(keys.count > 1, embedding_threshold)
        # Past a small correction, the encoder decides, and the key only nominates.
        is_nominating = is_known[:, 0] & (keys.count > 1) & (len(self.positives) >= _MIN_NOMINATING_PROMPTS)
        threshold = keys.threshold.where(~is_nominating, keys.threshold.clamp(max=_NOMINATION_THRESHOLD))
        return replace(keys, threshold=threshold, embedding_threshold=embedding_threshold)

    def _fit_threshold(self, clusters: Sequence[Cluster], keys: RoutingKeys, requests: Requests) -> float:
        """Return the threshold that best separates held-out prompts of one trigger from negative examples."""
        records, content, trigger = self.records, requests.features.content, int(keys.trigger[0])
        own = [i for i in self.positives + self.buffer.find_indices(Role.AUGMENTED) if records[i].trigger == trigger]
        folds = torch.tensor([record.fold for record in records], device=content.device)
        membership, held_out = self._create_membership(clusters), torch.zeros(len(records), device=content.device)
        for fold in range(FOLD_COUNT):
            means = functional.normalize((membership * (folds != fold)) @ content, dim=1)
            held_out = torch.where(folds == fold, (content @ means.T).amax(1), held_out)

        scores = KeyTable.from_keys(keys, content.device).score_keys(requests)
        eligible, ineligible = (
            torch.where(scores.has_ending, scores.similarity, -1.0).amax(1),
            scores.similarity.amax(1),
        )
        grid = torch.linspace(0.05, 0.95, 91, device=content.device)

        def compute_acceptance(values: Tensor) -> Tensor:
            return torch.sigmoid((values[:, None] - grid) / _SMOOTHING).sum(0) / max(len(values), 1)

        example_count = len({records[index].source for index in own})
        cost = (example_count / _BALANCED_EXAMPLE_COUNT) ** 2 * (1 - compute_acceptance(held_out[own]))
        if self.width in (Width.LABELS, Width.TEMPLATE):
            added_weight = max(_TEMPLATE_WEIGHT - (example_count / _BALANCED_EXAMPLE_COUNT) ** 2, 0.0)
            cost += added_weight * (
                1 - compute_acceptance(held_out[[i for i in own if records[i].role != Role.AUGMENTED]])
            )
        prompts, text = (self.buffer.find_indices(role) for role in (Role.NEGATIVE_PROMPT, Role.NEGATIVE_TEXT))
        cost += (_CHAT_COST if trigger == Trigger.REPLY else 1.0) * compute_acceptance(eligible[prompts])
        cost += _TEXT_COST * compute_acceptance(eligible[text])
        cost += _INELIGIBLE_COST * compute_acceptance(ineligible[prompts + text])
        nearest_negative = torch.cat([ineligible[prompts + text], grid[:1]]).max()
        return torch.minimum(grid[cost.argmin()], nearest_negative.lerp(grid[-1], _MAX_GAP_FRACTION)).item()

    def compute_scatter(self, clusters: Sequence[Cluster]) -> Tensor:
        """Return the main directions in which prompts differ from the mean of their key."""
        samples = self.get_requests().features
        points = concatenate_choice_features(samples.balanced, samples.prefix)
        shared = [cluster for cluster in clusters if len(cluster.members) > 1]
        numbers = {self.records[index].digest: n for n, cluster in enumerate(shared) for index in cluster.members}
        own = [
            i for i in self.positives + self.buffer.find_indices(Role.AUGMENTED) if self.records[i].digest in numbers
        ]
        if len(numbers) < _MIN_SCATTER_SAMPLES or self.width == Width.MEMORIZED:
            return torch.zeros(0, points.shape[1], dtype=torch.float16)
        means = functional.normalize(self._create_membership(shared), p=1, dim=1) @ points
        return compute_scatter(points[own] - means[[numbers[self.records[index].digest] for index in own]]).half().cpu()
