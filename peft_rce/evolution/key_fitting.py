"""Fitting a concept's keys and thresholds to the samples of its training run, in closed form."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..routing.keys import MAX_SUFFIX_THRESHOLD, KeyTable, RoutingKeys, Trigger, concatenate_choice_features
from ..routing.moments import compute_scatter
from ..routing.space import KeySpace
from .prompts import DIGEST_MODULUS
from .samples import Role, SampleBuffer, SampleRecord, unpack_features

MIN_GROUP_SIZE = 8
"""A completion with fewer prompts also gets a key for each prompt, because their mean generalizes poorly."""
_CLUSTERED_FRACTION = 0.5
"""The fraction of the remaining budget that is used when prompts are too many for a key each."""
_SPLIT_SIMILARITY = 0.4
_KMEANS_ITERATIONS = 8
_FOLD_COUNT = 4
_MIN_SCATTER_SAMPLES = 32
_MAX_REPEATED_FIRST_TOKENS = 0.1
_BALANCED_EXAMPLE_COUNT = 96
"""With this many examples, rejecting one of them costs as much as accepting an unrelated request."""
_TEXT_COST, _INELIGIBLE_COST, _SMOOTHING = 50.0, 0.1, 0.03
_CHAT_COST = 8.0
"""Every request shares a chat template, so accepting an unrelated one costs more there than in a plain template."""
_MAX_GAP_FRACTION = 0.35


@dataclass(frozen=True)
class Cluster:
    """The buffer indices of the samples that one key averages, and the number of their completion."""

    members: list[int]
    group: int


@dataclass(frozen=True)
class KeyFitter:
    """Fits keys to the samples at `positives` in `buffer`."""

    buffer: SampleBuffer
    positives: list[int]
    space: KeySpace

    @classmethod
    def from_buffer(cls, buffer: SampleBuffer, space: KeySpace, excluded_owners: set[str]) -> "KeyFitter":
        """Use every positive sample, except those of `excluded_owners` unless no other remains."""
        positives = buffer.find_indices(Role.POSITIVE) + buffer.find_indices(Role.TRANSFORMED)
        if first_tokens := buffer.find_indices(Role.FIRST_TOKEN):
            content = unpack_features(buffer.features[first_tokens], space).content
            is_repeated = (content @ content.T > 0.999).sum(1) > 1
            positives += first_tokens if is_repeated.float().mean() <= _MAX_REPEATED_FIRST_TOKENS else []
        return cls(buffer, [i for i in positives if buffer.owners[i] not in excluded_owners] or positives, space)

    @property
    def records(self) -> list[SampleRecord]:
        return self.buffer.records

    def find_clusters(self, max_keys: int) -> list[Cluster]:
        """Return one cluster for each frequent completion, and clusters for the other prompts within the budget."""
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in self.positives:
            groups[self.records[index].trigger, self.records[index].group].append(index)
        ordered = sorted(groups.values(), key=len, reverse=True)
        frequent = [members for members in ordered[: max_keys // 2] if len(members) >= MIN_GROUP_SIZE]
        parts = [part for members in frequent for part in self._split_distant(members)]
        parts = parts if len(parts) <= max_keys // 2 else frequent
        clusters = [Cluster(members, number) for number, members in enumerate(parts)]
        rare, budget = list(enumerate(ordered[len(frequent) :], len(parts))), max_keys - len(parts)
        means = [Cluster(members, number) for number, members in rare if len(members) > 1]
        singles = [Cluster([index], number) for number, members in rare for index in members]
        if len(means) + len(singles) <= budget:
            return clusters + means + singles
        by_trigger: dict[int, list[int]] = defaultdict(list)
        for single in singles:
            by_trigger[self.records[single.members[0]].trigger] += single.members
        for members in by_trigger.values():
            count = max(int(_CLUSTERED_FRACTION * budget * len(members) / len(singles)), 1)
            clusters += [Cluster(part, len(clusters) + n) for n, part in enumerate(self._run_kmeans(members, count))]
        return clusters

    def _run_kmeans(self, members: list[int], count: int) -> list[list[int]]:
        points = self.buffer.features[members]
        centroids = points[torch.linspace(0, len(points) - 1, count).long()]
        for _ in range(_KMEANS_ITERATIONS):
            assignment = (points @ functional.normalize(centroids, dim=1).T).argmax(1)
            centroids = functional.one_hot(assignment, count).T.float() @ points
        parts: dict[int, list[int]] = defaultdict(list)
        for index, number in zip(members, assignment.tolist(), strict=True):
            parts[number].append(index)
        return list(parts.values())

    def _split_distant(self, members: list[int]) -> list[list[int]]:
        """Split a completion whose prompts have different subjects or different templates."""
        halves = self._run_kmeans(members, 2) if len(members) >= 2 * MIN_GROUP_SIZE else []
        if len(halves) < 2 or min(map(len, halves)) < MIN_GROUP_SIZE // 2:
            return [members]
        first, second = (unpack_features(self.buffer.features[half].mean(0), self.space) for half in halves)
        names = ["content", "suffix"] if self.records[members[0]].trigger == Trigger.SUFFIX else ["content"]
        cosines = [functional.cosine_similarity(getattr(first, n), getattr(second, n), dim=0) for n in names]
        if torch.stack(cosines).min() >= _SPLIT_SIMILARITY:
            return [members]
        return [part for half in halves for part in self._split_distant(half)]

    def _create_membership(self, clusters: Sequence[Cluster]) -> Tensor:
        """Return (m, sample count), which is 1 where a sample is in a cluster."""
        membership = torch.zeros(len(clusters), len(self.records))
        rows = [number for number, cluster in enumerate(clusters) for _ in cluster.members]
        membership[rows, [index for cluster in clusters for index in cluster.members]] = 1.0
        return membership.to(self.buffer.features.device)

    def create_keys(self, clusters: Sequence[Cluster], thresholds: dict[int, float]) -> RoutingKeys:
        """Return a key for each cluster. `thresholds` has the acceptance threshold of each trigger."""
        membership, samples = self._create_membership(clusters), self.buffer.features[: len(self.records)]
        count = membership.sum(1)
        means = unpack_features(membership @ samples / count[:, None], self.space)
        cosines = functional.normalize(means.suffix, dim=1) @ unpack_features(samples, self.space).suffix.T
        # The suffix must match about as well as it does for the key's own prompts, each compared with the others.
        length = means.suffix.norm(dim=1, keepdim=True) * count[:, None]
        held_out = (length * cosines - 1) / (length.square() - 2 * length * cosines + 1).clamp(min=1e-6).sqrt()
        mean = (membership * held_out).sum(1) / count
        std = ((membership * (held_out - mean[:, None]).square()).sum(1) / count).sqrt()
        suffix_threshold = torch.where(count > 1, mean - 3 * std - 0.1, 1.0).clamp(-1, MAX_SUFFIX_THRESHOLD)

        records = [[self.records[index] for index in cluster.members] for cluster in clusters]
        triggers = [members[0].trigger for members in records]
        holds = {
            t: max(self.records[i].hold for i in self.positives if self.records[i].trigger == t) for t in {*triggers}
        }
        is_first_token = torch.tensor([members[0].role == Role.FIRST_TOKEN for members in records])
        trigger = torch.tensor(triggers)
        return RoutingKeys(
            content=means.content.half().cpu(),
            prefix=means.prefix.half().cpu(),
            suffix=means.suffix.half().cpu(),
            threshold=torch.where(is_first_token, 0.95, torch.tensor([thresholds[trigger] for trigger in triggers])),
            suffix_threshold=torch.where(trigger == Trigger.SUFFIX, suffix_threshold.cpu(), -2.0),
            trigger=trigger,
            hold=torch.tensor([holds[trigger] for trigger in triggers]),
            count=count.long().cpu(),
            group=torch.tensor([cluster.group for cluster in clusters]),
            digest=torch.tensor([sum(record.digest for record in members) % DIGEST_MODULUS for members in records]),
        )

    def fit_thresholds(self, clusters: Sequence[Cluster]) -> dict[int, float]:
        """Return, for each trigger, the threshold that best separates held-out prompts from negative examples."""
        by_trigger: dict[int, list[Cluster]] = defaultdict(list)
        for cluster in clusters:
            by_trigger[self.records[cluster.members[0]].trigger].append(cluster)
        return {trigger: self._fit_threshold(trigger, members) for trigger, members in by_trigger.items()}

    def _fit_threshold(self, trigger: int, clusters: Sequence[Cluster]) -> float:
        records, device = self.records, self.buffer.features.device
        samples = unpack_features(self.buffer.features[: len(records)], self.space)
        own = [i for i in self.positives + self.buffer.find_indices(Role.AUGMENTED) if records[i].trigger == trigger]
        sources = [record.source if trigger == Trigger.ANYWHERE else record.digest for record in records]
        folds = torch.tensor([source % _FOLD_COUNT for source in sources], device=device)
        membership, held_out = self._create_membership(clusters), torch.zeros(len(records), device=device)
        for fold in range(_FOLD_COUNT):
            keys = functional.normalize((membership * (folds != fold)) @ samples.content, dim=1)
            held_out = torch.where(folds == fold, (samples.content @ keys.T).amax(1), held_out)

        table = KeyTable.from_keys(self.create_keys(clusters, {trigger: 0.0}), device)
        is_reply = torch.tensor([record.trigger == Trigger.REPLY for record in records], device=device)
        similarity, is_eligible = table.score_keys(samples.content, samples.suffix, is_reply)
        eligible, ineligible = torch.where(is_eligible, similarity, -1.0).amax(1), similarity.amax(1)

        grid = torch.linspace(0.05, 0.95, 91, device=device)

        def compute_acceptance(values: Tensor) -> Tensor:
            return torch.sigmoid((values[:, None] - grid) / _SMOOTHING).sum(0) / max(len(values), 1)

        example_count = len({records[index].source for index in own})
        cost = (example_count / _BALANCED_EXAMPLE_COUNT) ** 2 * (1 - compute_acceptance(held_out[own]))
        prompts, text = (self.buffer.find_indices(role) for role in (Role.NEGATIVE_PROMPT, Role.NEGATIVE_TEXT))
        cost += (_CHAT_COST if trigger == Trigger.REPLY else 1.0) * compute_acceptance(eligible[prompts])
        cost += _TEXT_COST * compute_acceptance(eligible[text])
        cost += _INELIGIBLE_COST * compute_acceptance(ineligible[prompts + text])
        nearest_negative = torch.cat([ineligible[prompts + text], grid[:1]]).max()
        return torch.minimum(grid[cost.argmin()], nearest_negative.lerp(grid[-1], _MAX_GAP_FRACTION)).item()

    def compute_scatter(self, clusters: Sequence[Cluster]) -> Tensor:
        """Return the main directions in which prompts differ from the mean of their key."""
        samples = unpack_features(self.buffer.features[: len(self.records)], self.space)
        points = concatenate_choice_features(samples.content, samples.prefix)
        shared = [cluster for cluster in clusters if len(cluster.members) > 1]
        numbers = {self.records[index].digest: n for n, cluster in enumerate(shared) for index in cluster.members}
        own = [
            i for i in self.positives + self.buffer.find_indices(Role.AUGMENTED) if self.records[i].digest in numbers
        ]
        if len(numbers) < _MIN_SCATTER_SAMPLES:
            return torch.zeros(0, points.shape[1], dtype=torch.float16)
        means = functional.normalize(self._create_membership(shared), p=1, dim=1) @ points
        return compute_scatter(points[own] - means[[numbers[self.records[index].digest] for index in own]]).half().cpu()
