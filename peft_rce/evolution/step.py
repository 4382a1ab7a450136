"""The statistics of one optimizer step: combined over batches and ranks, and read back in one transfer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..concepts.confirmation import REQUEST_WINDOW
from ..concepts.device import get_router, get_view_indices
from ..concepts.library import Library
from ..routing.features import Requests
from ..routing.keys import Trigger
from ..routing.view_gates import ViewGate
from ..utils.distributed import gather_rows
from ..utils.transfer import read_tensors
from .samples import SampleRecord
from .statistics import BatchStatistics, Column

_ACTIVE_WEIGHT = 0.1


class ExampleSummary(NamedTuple):
    """One example. The fields after `trigger` are those of `Column`."""

    digest: int
    label_count: int
    trigger: int
    loss: float
    failure_score: float
    activity: float
    reference_loss: float
    merged_loss: float
    transformed_gain: float
    kl: float
    preference: float


@dataclass(frozen=True)
class StepSummary:
    """What the host knows about a step.

    Attributes:
        statistics: The tensors of all batches and ranks.
        examples: Those whose statistics are finite.
        active_ids: For each of them, the concepts that the library applies to it, strongest first.
        samples: The rows of `statistics.sample_features` that are finite, each with its record.
        has_finite_gradient: Whether the candidate's gradient is finite.
        input_shift: The squared distance of the step's mean input from the candidate's, in variances.
        tokens: For each of `examples`, the two parts of `statistics.tokens` without their padding.
        inputs: (e, c), the features in which a change of task shows.
        head_rows: For each of `examples`, its entry of `statistics.head_rows`.
    """

    statistics: BatchStatistics
    examples: list[ExampleSummary]
    active_ids: list[list[str]]
    samples: list[tuple[int, SampleRecord]]
    has_finite_gradient: bool
    input_shift: float
    tokens: list[tuple[list[int], list[int]]]
    inputs: Tensor
    head_rows: list[Tensor]


def combine_statistics(batches: Sequence[BatchStatistics]) -> BatchStatistics:
    """Concatenate the statistics of this rank's batches, and those of all other ranks."""
    return BatchStatistics(*gather_rows([torch.cat(tensors) for tensors in zip(*batches, strict=True)]))


def get_inputs(statistics: BatchStatistics, library: Library) -> Tensor:
    """Return the features (e, c) in which a change of task shows."""
    if library.space is None:
        return statistics.view_features.nan_to_num()
    features = library.space.unpack_features(statistics.features)
    return torch.cat([features.content, features.prefix, features.suffix, features.system], dim=1).nan_to_num()


def summarize_step(
    statistics: BatchStatistics, library: Library, view_gate: ViewGate | None, is_finite: Tensor, input_shift: Tensor
) -> StepSummary:
    """Route the step's examples through `library`, and read everything that decisions depend on."""
    is_valid = statistics.values[:, Column.LOSS].isfinite()
    is_valid &= statistics.features.isfinite().all(1) & statistics.view_features.isfinite().all(1)
    records, values, valid, active, sample_records, valid_samples, tokens, scalars = read_tensors(
        statistics.records,
        statistics.values,
        is_valid.int(),
        _find_active_concepts(statistics, library, view_gate),
        statistics.sample_records,
        statistics.sample_features.isfinite().all(1).int(),
        statistics.tokens,
        torch.stack([is_finite.to(statistics.values), input_shift.to(statistics.values)]),
    )
    kept, ids = numpy.flatnonzero(valid), library.ids
    return StepSummary(
        statistics,
        [ExampleSummary(*records[index].tolist(), *values[index].tolist()) for index in kept],
        [[ids[concept] for concept in active[index].tolist() if concept >= 0] for index in kept],
        [(row, SampleRecord(*sample_records[row].tolist())) for row in numpy.flatnonzero(valid_samples).tolist()],
        bool(scalars[0]),
        float(scalars[1]),
        [
            (prompt[prompt >= 0].tolist(), rest[rest != -1].tolist())
            for prompt, rest in zip(*numpy.hsplit(tokens[kept], [REQUEST_WINDOW]), strict=True)
        ],
        get_inputs(statistics, library),
        [statistics.head_rows[index] for index in kept.tolist()],
    )


def _find_active_concepts(statistics: BatchStatistics, library: Library, view_gate: ViewGate | None) -> Tensor:
    """Return (e, k), the indices of the concepts that apply at the end of each prompt, padded with -1."""
    device, view_weights = statistics.values.device, None
    active = torch.full((len(statistics.values), 1), -1, device=device)
    if view_gate is not None and statistics.view_features.shape[1]:
        view_weights = view_gate.compute_weights(view_gate.project_features(statistics.view_features)).to(device)
        weights, order = view_weights.topk(min(view_gate.top_k, view_weights.shape[1]))
        is_active = (weights > _ACTIVE_WEIGHT) & (weights.sum(1, keepdim=True) > 0.5)
        active = torch.where(is_active, get_view_indices(library, device)[order], -1)
    if library.space is None or (router := get_router(library, device)) is None:
        return active
    requests = Requests(library.space.unpack_features(statistics.features), statistics.records[:, 2] == Trigger.REPLY)
    index = router.estimate_concepts(requests, view_weights)
    keyed = torch.nn.functional.pad(router.targets[index][:, None], (0, active.shape[1] - 1), value=-1)
    return torch.where(index[:, None] >= 0, keyed, active)
