"""What one training pass shows about its examples, as tensors on the model's device."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..concepts.confirmation import REQUEST_WINDOW
from ..concepts.library import Library
from ..routing.classifier import MAX_LABEL_LENGTH
from .invariance import Invariance
from .runner import ForwardFactory
from .samples import AuxiliaryPlan, SampleRecord

COMPLETION_SAMPLE_LENGTH = 16
COPIED_ID = -2


class Column(IntEnum):
    """The columns of `BatchStatistics.values`. Losses are in nats per token, and NaN where they were not measured."""

    LOSS = 0
    FAILURE_SCORE = 1
    ACTIVITY = 2
    """The candidate's mean weight on the completion."""
    REFERENCE_LOSS = 3
    """Without the candidate."""
    MERGED_LOSS = 4
    """Without the candidate, and with the merge that is being tested."""
    TRANSFORMED_GAIN = 5
    KL = 6
    PREFERENCE = 7
    """1 if the trainer makes the example more likely, and -1 if it makes it less likely, as DPO and GRPO can."""


class BatchStatistics(NamedTuple):
    """Statistics of e examples and p samples. Batches and ranks are combined by concatenation.

    Attributes:
        records: (e, 3), the digest of each example, its number of labels and its trigger.
        values: (e, len(Column)).
        features: (e, 4f + 5g) at the end of the prompt, or (e, 0) under a learned gate.
        view_features: (e, v * d) if the library has a view gate, and otherwise (e, 0).
        sample_records: (p, fields of `SampleRecord`).
        sample_features: (p, 4f + 5g).
        spawn_states: (any, d), normalized states at the first target layer, if a spawn reads them.
        layer_moments: (0 or 1, 2, s, d), the mean and the mean square of the states at the target layers.
        tokens: (e, REQUEST_WINDOW + COMPLETION_SAMPLE_LENGTH), the end of each prompt and some tokens of its
            completion, both padded with -1. A token of the completion that the prompt has too is `COPIED_ID`.
        head_rows: (e, MAX_LABEL_LENGTH, d), as in `fit_classifier`, for the first tokens of each completion.
    """

    records: Tensor
    values: Tensor
    features: Tensor
    view_features: Tensor
    sample_records: Tensor
    sample_features: Tensor
    spawn_states: Tensor
    layer_moments: Tensor
    tokens: Tensor
    head_rows: Tensor

    @classmethod
    def create_empty(cls, library: Library, device: torch.device) -> "BatchStatistics":
        layout, space = library.layout, library.space
        feature_size = 0 if space is None else sum(space.feature_sizes)
        return cls(
            torch.zeros(0, 3, dtype=torch.long, device=device),
            torch.zeros(0, len(Column), device=device),
            torch.zeros(0, feature_size, device=device),
            torch.zeros(0, layout.view_size * library.has_view_gate, device=device),
            torch.zeros(0, len(SampleRecord._fields), dtype=torch.long, device=device),
            torch.zeros(0, feature_size, device=device),
            torch.zeros(0, layout.hidden_size, device=device),
            torch.zeros(0, 2, len(layout.target_layers), layout.hidden_size, device=device),
            torch.zeros(0, REQUEST_WINDOW + COMPLETION_SAMPLE_LENGTH, dtype=torch.long, device=device),
            torch.zeros(0, MAX_LABEL_LENGTH, layout.hidden_size, device=device),
        )


@dataclass(frozen=True)
class StatisticsPlan:
    """What a step measures besides its loss. Each further pass costs up to a third of a step, so they are rationed.

    Attributes:
        step: The library's optimizer step count, which seeds the augmentations.
        has_failure_score: Whether Eq. 2 is computed.
        has_spawn_states: Whether `BatchStatistics.spawn_states` is filled.
        auxiliary: The sequences for fitting keys.
        reference: Creates the pass without the candidate.
        merged: Creates the pass with the merge that is being tested.
        candidate: Creates the pass with the candidate, for transformed examples.
        invariance: The user's transformations.
        kl_multiplier: The multiplier of Eq. 11, or None if it is disabled.
    """

    step: int
    has_failure_score: bool
    has_spawn_states: bool
    auxiliary: AuxiliaryPlan
    reference: ForwardFactory | None = None
    merged: ForwardFactory | None = None
    candidate: ForwardFactory | None = None
    invariance: Invariance | None = None
    kl_multiplier: float | None = None
