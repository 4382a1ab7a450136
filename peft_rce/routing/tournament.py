"""The choice among the keys of tasks, in which a new concept never changes the choice between older ones.

Each concept is a stage that challenges the older stages in a metric that was fixed when it was trained. The newest
stage that no older key beats wins.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .features import Requests
from .keys import RoutingKeys, Trigger
from .moments import apply_metric
from .table import RECENCY_BONUS, KeyMatch, KeyTable

_PREFIX_WEIGHT = 0.4
_MAX_RIVAL_KEYS, _MIN_RIVAL_SIMILARITY = 192, 0.3
"""Other stages are compared by their cosines, which keeps the cost linear in the number of concepts."""
_CONFLICT_SIMILARITIES, _CONTEXT_WEIGHTS = (0.75, 0.9), (0.3, 3.0)
"""The context decides between two tasks on the same inputs, and barely counts between tasks on other inputs."""
_UNKNOWN_CONTEXT_PENALTY = 0.06


class Stage(NamedTuple):
    """The active keys of one concept, their indices in the router, the scatter of its metric, and its vetoes."""

    keys: RoutingKeys
    indices: Tensor
    scatter: Tensor
    vetoes: Tensor


def concatenate_choice_features(turn: Tensor, prefix: Tensor) -> Tensor:
    """Return the vectors (..., f + g) by which the nearest of several accepting keys is chosen."""
    return torch.cat([turn, _PREFIX_WEIGHT * prefix], dim=-1)


def compute_mean_direction(keys: RoutingKeys) -> Tensor:
    """Return the direction (f,) of the mean of all prompts of `keys`."""
    return functional.normalize(keys.count.float() @ keys.content.float(), dim=0)


class _Rivals(NamedTuple):
    """One entry for each pair of a stage and an older key that it is compared with in its metric."""

    vectors: Tensor
    columns: Tensor
    stages: Tensor
    context_weights: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class Tournament:
    """The keys of all tasks.

    Attributes:
        table: The keys, by stage.
        stages: (m,), the stage of each key.
        vectors: (m, c), whose product with a request is its score in the metric of the key's stage. The request is
            `balanced` and `prefix`, followed by `content` and `prefix` if a stage or its rival is from format 2.
        rivals: The older keys that each stage must beat in its metric.
        is_distant: (n, n), True where the second stage is older than the first and has no rival of it.
        vetoes: (q, f + 1), directions with the cosines from which a stage accepts nothing.
        veto_stages: (q,).
    """

    table: KeyTable
    stages: Tensor
    vectors: Tensor
    rivals: _Rivals
    is_distant: Tensor
    vetoes: Tensor
    veto_stages: Tensor

    @classmethod
    def from_stages(cls, stages: Sequence[Stage], device: torch.device) -> "Tournament":
        keys, sizes = RoutingKeys.concatenate([s.keys for s in stages]), torch.tensor([len(s.keys) for s in stages])
        numbers = torch.arange(len(stages)).repeat_interleave(sizes)
        directions = torch.stack([compute_mean_direction(stage.keys) for stage in stages])
        balanced = functional.pad(keys.balanced, (0, keys.content.shape[1] - keys.balanced.shape[1]))
        points = [concatenate_choice_features(turn.float(), keys.prefix.float()) for turn in (balanced, keys.content)]
        width, lacks_balanced = points[0].shape[1], ~balanced.any(1)
        is_distant = torch.ones(len(stages), len(stages), dtype=torch.bool).tril(-1)
        is_unknown = (keys.trigger == Trigger.REPLY) & ~keys.system.any(1)
        vectors, rivals, own_columns = [], [], torch.arange(len(keys)).split(sizes.tolist())
        for number, stage in enumerate(stages):
            similarity, order = (directions[:number] @ directions[number]).sort(descending=True)
            has_room = sizes[order].cumsum(0) - sizes[order] < _MAX_RIVAL_KEYS
            is_distant[number, order] = ~has_room | (similarity < _MIN_RIVAL_SIMILARITY)
            columns = ((numbers < number) & ~is_distant[number, numbers]).nonzero()[:, 0]
            compared = torch.cat([own_columns[number], columns])
            part = int(lacks_balanced[compared].any())
            scaled = apply_metric(points[part][compared], stage.scatter)
            scaled = functional.pad(scaled, (part * width, (int(lacks_balanced.any()) - part) * width))
            low, high = _CONFLICT_SIMILARITIES
            conflict = ((directions[numbers[columns]] @ directions[number] - low) / (high - low)).clamp(0, 1)
            weights = _CONTEXT_WEIGHTS[0] + conflict * (_CONTEXT_WEIGHTS[1] - _CONTEXT_WEIGHTS[0])
            offsets = conflict * _CONTEXT_WEIGHTS[1] * _UNKNOWN_CONTEXT_PENALTY * is_unknown[columns] + RECENCY_BONUS
            vectors.append(scaled[: len(stage.keys)])
            rivals.append((scaled[len(stage.keys) :], columns, torch.full_like(columns, number), weights, offsets))
        indices = torch.cat([stage.indices for stage in stages])
        return cls(
            KeyTable.from_keys(replace(keys, balanced=balanced[:, :0]), device, indices=indices),
            numbers.to(device),
            torch.cat(vectors).to(device),
            _Rivals(*(torch.cat(tensors).to(device) for tensors in zip(*rivals, strict=True))),
            is_distant.to(device),
            torch.cat([stage.vetoes for stage in stages]).to(device, torch.float32),
            torch.cat([torch.full((len(stage.vetoes),), number) for number, stage in enumerate(stages)]).to(device),
        )

    def disable_keys(self, is_disabled: Tensor) -> "Tournament":
        return replace(self, table=self.table.disable_keys(is_disabled))

    def match_keys(self, requests: Requests) -> KeyMatch:
        """Return the winning key of each request."""
        return KeyMatch(*self.table.map_chunks(self._match_chunk, requests))

    def _match_chunk(self, requests: Requests) -> KeyMatch:
        table, rivals, stage_count = self.table, self.rivals, len(self.is_distant)
        scores = table.score_keys(requests)
        is_accepted, penalty = table.find_nominees(scores), scores.penalty
        features = requests.features
        query = concatenate_choice_features(features.balanced, features.prefix)
        if query.shape[1] < self.vectors.shape[1]:
            query = torch.cat([query, concatenate_choice_features(features.content, features.prefix)], dim=1)
        nearness = query @ self.vectors.T

        def find_stage_maximum(values: Tensor, stages: Tensor, minimum: float) -> Tensor:
            initial = values.new_full((len(values), stage_count), minimum)
            return initial.scatter_reduce(1, stages.expand_as(values), values, "amax")

        if len(self.vetoes):
            excess = features.content @ self.vetoes[:, :-1].T - self.vetoes[:, -1]
            is_accepted = is_accepted & (find_stage_maximum(excess, self.veto_stages, -1.0) < 0)[:, self.stages]
        rank = torch.where(is_accepted, nearness - penalty + table.bonus, -torch.inf)
        best = find_stage_maximum(rank, self.stages, -torch.inf)
        all_columns = torch.arange(len(self.stages), device=rank.device)
        columns = find_stage_maximum((rank == best[:, self.stages]) * all_columns, self.stages, 0)
        wins = best > -torch.inf
        if stage_count > 1:
            challengers = columns[:, rivals.stages]
            lead = query @ rivals.vectors.T - nearness.gather(1, challengers) - rivals.offsets
            lead = lead + rivals.context_weights * (penalty.gather(1, challengers) - penalty[:, rivals.columns])
            leads = find_stage_maximum(torch.where(is_accepted[:, rivals.columns], lead, -1.0), rivals.stages, -1.0)
            cosines = torch.where(is_accepted, scores.similarity - _CONTEXT_WEIGHTS[0] * penalty, -torch.inf)
            cosines = find_stage_maximum(cosines, self.stages, -torch.inf)
            distant = torch.where(self.is_distant, cosines[:, None], -torch.inf).amax(2)
            wins = wins & (leads <= 0) & (cosines >= distant)
        newest = (wins * torch.arange(1, stage_count + 1, device=rank.device)).argmax(1, keepdim=True)
        rank = torch.where(wins.any(1), 0.0, -torch.inf)
        return table.describe_choice(scores, columns.gather(1, newest)[:, 0], rank, torch.zeros_like(penalty))
