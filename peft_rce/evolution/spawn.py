"""Spawning (4.2): when the examples of a step call for a new candidate, and what it starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, quantiles
from typing import NamedTuple

import torch
from torch import Tensor

from ..concepts.edit import Edit
from ..concepts.library import Library
from .candidate import CANDIDATE_PREFIX, CandidateParameters
from .config import EvolutionConfig
from .generator import generate_basis, propose_bases, select_best_basis
from .mdl import compute_description_length, compute_reconstruction_gain, passes_mdl_test
from .parents import Lineage
from .step import ExampleSummary, StepSummary

_WINDOW_LENGTH, _MIN_HISTORY_LENGTH, _HISTORY_LENGTH = 6, 16, 48
_LOSS_FACTOR, _LOSS_MARGIN = 1.5, 0.5


def detect_failure(examples: Sequence[ExampleSummary], config: EvolutionConfig) -> tuple[bool, str]:
    """Return whether the model fails on `examples`, and a description of the metric."""
    if config.spawn_on == "never":
        return False, 'spawn_on is "never"'
    if config.spawn_on == "entropy":
        score = median(example.failure_score for example in examples)
        return score > config.spawn_score, f"the failure score is {score:.3g}, against {config.spawn_score:g}"
    loss = fmean(example.loss for example in examples)
    return loss > config.spawn_loss, f"the loss is {loss:.3g}, against a spawn_loss of {config.spawn_loss:g}"


@dataclass
class ChangeDetector:
    """The usual losses and inputs of a candidate's examples. Examples far from either belong to another task.

    Attributes:
        count: The number of inputs so far.
        centroid: Their mean, on the model's device.
        scatter: Their summed squared distance from it.
        losses: The latest losses.
    """

    count: int = 0
    centroid: Tensor | None = None
    scatter: Tensor | None = None
    losses: list[float] = field(default_factory=list)

    def add_examples(self, losses: Sequence[float], inputs: Tensor) -> None:
        self.losses = [*self.losses, *losses][-max(_HISTORY_LENGTH, len(losses)) :]
        previous = inputs[0] if self.centroid is None else self.centroid
        self.count += len(inputs)
        self.centroid = previous + (inputs - previous).sum(0) / self.count
        self.scatter = ((inputs - previous) * (inputs - self.centroid)).sum() + (
            0 if self.scatter is None else self.scatter
        )

    def measure_shift(self, inputs: Tensor) -> Tensor:
        """Return the squared distance of the mean of `inputs` (e, c) from the centroid, in variances."""
        if self.centroid is None or self.scatter is None:
            return inputs.new_zeros(())
        variance = (self.scatter / self.count).maximum(1e-3 * self.centroid.square().sum())
        return (inputs.mean(0) - self.centroid).square().sum() / variance

    def detect_change(self, losses: Sequence[float], input_shift: float) -> str | None:
        """Return why examples with these losses and this result of `measure_shift` are of another task, or None."""
        if self.count < _MIN_HISTORY_LENGTH or len(self.losses) < _MIN_HISTORY_LENGTH:
            return None
        # A small batch is evaluated together with the examples just before it. Quantiles keep a few hard examples
        # from signaling a change when they are new, and from hiding one when they are old.
        split = len(self.losses) - max(_WINDOW_LENGTH - len(losses), 0)
        usual, recent = self.losses[:split], sorted([*self.losses[split:], *losses])
        if recent[len(recent) // 3] > _LOSS_FACTOR * quantiles(usual, n=10, method="inclusive")[-1] + _LOSS_MARGIN:
            return f"the loss jumped from {fmean(usual):.2f} to {fmean(recent):.2f}"
        return "the inputs changed" if input_shift > 1 + 8 / len(losses) else None


class Spawn(NamedTuple):
    """The start of a candidate.

    Attributes:
        weights: All trainable weights.
        parents: The ids of the concepts that it starts from.
        pooled_state: (d,), the input of the generator.
        reconstruction_gain: The paper's ΔL.
        edits_prompt: Whether it starts from a concept that edits its prompt.
    """

    weights: dict[str, Tensor]
    parents: tuple[str, ...]
    pooled_state: Tensor
    reconstruction_gain: float
    edits_prompt: bool


def create_spawn(
    parameters: CandidateParameters, library: Library, step: StepSummary, lineage: Lineage
) -> Spawn | None:
    """Return the start of a candidate for the examples of `step`, or None if it fails the reconstruction test."""
    config, states = parameters.config, step.statistics.spawn_states.nan_to_num().cpu()
    pooled_state, generator = states.mean(0).nan_to_num(), torch.Generator().manual_seed(config.seed + library.steps)
    weights = {name: weight.cpu() for name, weight in parameters.copy_weights().items()}
    weights |= {name: w for name, w in parameters.create_initial_weights().items() if name.startswith(CANDIDATE_PREFIX)}

    basis, reconstruction_gain = weights["candidate_read"], 0.0
    if config.generator:
        raw = generate_basis(weights, pooled_state)
        proposals = (propose_bases(raw, config.candidates, config.candidate_noise, generator) for _ in basis)
        basis = torch.stack([select_best_basis(bases, states) for bases in proposals])
    edit = Edit.from_basis(basis)
    if config.admission == "reconstruction":
        reconstruction_gain = compute_reconstruction_gain(basis[0], states).item()
        if not passes_mdl_test(reconstruction_gain, compute_description_length(edit, 1.0), config.mdl_weight):
            return None
    if not config.tied:
        edit = Edit(basis * parameters.get_read_scale(basis), edit.bias, torch.zeros_like(edit.write))

    if lineage.edit is not None:
        # The directions that a parent of a lower rank lacks start as those of a new candidate.
        rest = slice(lineage.edit.rank, None)
        edit = Edit.concatenate([lineage.edit, Edit(edit.read[..., rest], edit.bias[..., rest], edit.write[:, rest])])
    if lineage.parents or config.generator:
        weights |= parameters.invert_edit(edit, weights, pooled_state)
    device = parameters.reference_parameter.device
    weights = {name: weight.to(device) for name, weight in weights.items()}
    return Spawn(weights, lineage.parents, pooled_state.to(device), reconstruction_gain, lineage.edits_prompt)
