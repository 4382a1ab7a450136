"""Measures one training pass, without reading from the device."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..concepts.confirmation import REQUEST_WINDOW
from ..concepts.forward import LibraryForward
from ..data import IGNORE_INDEX
from ..routing.classifier import MAX_LABEL_LENGTH
from ..routing.pooling import normalize_states
from ..routing.tokens import TokenBatch
from ..routing.view_gates import pool_views
from ..utils.transfer import upload_tensor
from .examples import TrainingExample, select_evenly
from .losses import compute_entropy, compute_failure_score, compute_kl_and_gradient
from .prompts import pool_sequences
from .runner import ForwardFactory, Runner, pad_sequences
from .samples import Role, clear_unused_suffixes, compute_auxiliary_samples, list_positive_samples
from .statistics import COMPLETION_SAMPLE_LENGTH, COPIED_ID, BatchStatistics, Column, StatisticsPlan

_MAX_SCORED_POSITIONS = 16


class _Positions(NamedTuple):
    """Some positions of each example, flattened: the coordinates in (b, t), the example, and the rank within it."""

    coordinates: tuple[Tensor, Tensor]
    examples: Tensor
    ranks: Tensor
    example_count: int

    @classmethod
    def from_columns(cls, rows: Sequence[int], columns: Sequence[NDArray], device: torch.device) -> "_Positions":
        entries = [
            (row, column, number, rank)
            for number, (row, own) in enumerate(zip(rows, columns, strict=True))
            for rank, column in enumerate(select_evenly(own, _MAX_SCORED_POSITIONS).tolist())
        ]
        batch_indices, positions, examples, ranks = upload_tensor(entries, device).view(-1, 4).unbind(1)
        return cls((batch_indices, positions), examples, ranks, len(rows))

    def scatter_values(self, values: Tensor, padding: float) -> Tensor:
        """Return `values` (positions,) as (e, _MAX_SCORED_POSITIONS)."""
        padded = torch.full((self.example_count, _MAX_SCORED_POSITIONS), padding, device=self.examples.device)
        return padded.index_put((self.examples, self.ranks), values.to(padded))

    def sum_values(self, values: Tensor) -> Tensor:
        return self.scatter_values(values, 0.0).sum(1)

    def average_values(self, values: Tensor) -> Tensor:
        return self.sum_values(values) / self.sum_values(torch.ones_like(values))


class StatisticsCollector:
    """Created from the forward pass, and completed by the gradient that reaches the last hidden state."""

    def __init__(
        self,
        runner: Runner,
        plan: StatisticsPlan,
        forward: LibraryForward,
        examples: Sequence[TrainingExample],
        inputs: dict[str, Any] | None,
        last_hidden_state: Tensor,
        logits: Tensor | None = None,
    ) -> None:
        """Measure the examples of one pass.

        Args:
            runner: Runs the auxiliary passes.
            plan: What to measure.
            forward: The finished pass.
            examples: Its examples.
            inputs: The arguments that repeat the pass, or None if it continued a KV cache.
            last_hidden_state: (b, t, d).
            logits: (label count, vocabulary size), if the `lm_head` has run at the labeled positions already.
        """
        self._runner, self._plan, self._forward, self._examples = runner, plan, forward, examples
        self._device = forward.batch.attention_mask.device
        self._own_gradient: Tensor | None = None
        self._constraint: tuple[_Positions, Tensor] | None = None
        self.statistics = BatchStatistics.create_empty(forward.library, self._device)
        if not examples:
            return
        self._head, self._hidden = runner.get_lm_head(), last_hidden_state.to(self._device)
        self._scored = scored = self._select_positions([example.labeled for example in examples])
        self._targets = _create_targets(forward.batch)
        if logits is None or forward.batch.shift_labels is None:
            log_probs = self._head.compute_log_probs(self._hidden[scored.coordinates])
        else:
            is_labeled = forward.batch.shift_labels != IGNORE_INDEX
            rows = is_labeled.flatten().cumsum(0).view_as(is_labeled)[scored.coordinates] - 1
            log_probs = self._head.normalize_logits(logits[rows.to(logits.device)])
        self._values = values = torch.full((len(examples), len(Column)), torch.nan, device=self._device)
        values[:, Column.LOSS], values[:, Column.PREFERENCE] = self._compute_losses(log_probs), 1.0
        if forward.candidate_weights is not None:
            values[:, Column.ACTIVITY] = scored.average_values(forward.candidate_weights.detach()[scored.coordinates])
        if plan.has_failure_score:
            scores = scored.scatter_values(compute_failure_score(log_probs), torch.nan)
            values[:, Column.FAILURE_SCORE] = scores.nanquantile(0.5, dim=1, interpolation="lower")
        records = upload_tensor([(e.digest, len(e.labeled), e.trigger) for e in examples], self._device)
        features, view_features = (t.new_zeros(len(examples), t.shape[1]) for t in self.statistics[2:4])
        tokens = upload_tensor([_list_tokens(example) for example in examples], self._device)
        label_ids = [(e.completion_ids + [-1] * MAX_LABEL_LENGTH)[:MAX_LABEL_LENGTH] for e in examples]
        head_rows = self._head.get_centered_rows(upload_tensor(label_ids, self._head.weight.device)).to(self._device)
        self.statistics = BatchStatistics(
            records, values, features, view_features, *self.statistics[4:-2], tokens, head_rows
        )
        if plan.reference is not None and inputs is not None:
            self._compare_libraries(inputs, plan.reference, log_probs)
        del log_probs
        with torch.autocast(self._device.type, enabled=False):
            self._collect_states()
        self._collect_samples(self._measure_invariance())

    def complete_gradient(self, gradient: Tensor) -> Tensor:
        """Read the trainer's gradient at the last hidden state, and return it with that of the KL constraint."""
        if self._own_gradient is None:
            return gradient
        # Any loss of log-probabilities scales an example's own gradient, whose factor is the trainer's weight.
        own = self._own_gradient.to(self._device)
        projection = (gradient.to(self._device)[self._scored.coordinates].float() * own).sum(1)
        self._values[:, Column.PREFERENCE] = torch.where(self._scored.sum_values(projection) >= 0, 1.0, -1.0)
        if self._constraint is None:
            return gradient
        positions, constraint_gradient = self._constraint
        weight = projection.abs().sum() / own.square().sum().clamp(min=1e-20)
        added = (weight * constraint_gradient.to(self._device)).to(gradient)
        return gradient.index_put(
            tuple(part.to(gradient.device) for part in positions.coordinates), added, accumulate=True
        )

    def _select_positions(self, offsets: Sequence[NDArray]) -> _Positions:
        columns = [example.positions[own] for example, own in zip(self._examples, offsets, strict=True)]
        return _Positions.from_columns([example.batch_index for example in self._examples], columns, self._device)

    def _compute_losses(self, log_probs: Tensor) -> Tensor:
        """Without labels the next token can be unknown, and the loss that the model expects replaces the actual one."""
        targets = self._targets[self._scored.coordinates].to(log_probs.device)
        losses = _compute_token_losses(log_probs, targets)
        if self._forward.batch.shift_labels is None:
            losses = torch.where(targets >= 0, losses, compute_entropy(log_probs))
        return self._scored.average_values(losses)

    def _compare_libraries(self, inputs: dict[str, Any], reference: ForwardFactory, log_probs: Tensor) -> None:
        head, index, forward = self._head, self._scored.coordinates, self._forward
        first_target = forward.library.layout.target_layers[0]
        cached = {layer: forward.states[layer] for layer in forward.read_layers if layer <= first_target}

        def run_library(create_forward: ForwardFactory) -> Tensor:
            return self._runner.compute_last_hidden_state(inputs, create_forward, cached).to(self._device)

        reference_hidden = run_library(reference)
        self._values[:, Column.REFERENCE_LOSS] = self._compute_losses(head.compute_log_probs(reference_hidden[index]))
        targets = self._targets[index].to(log_probs.device)[:, None]
        minus_one = -torch.ones_like(log_probs[:, :1])
        self._own_gradient = head.backpropagate_gradient(
            log_probs.exp().scatter_add_(1, targets.clamp(min=0), minus_one).mul_(targets >= 0)
        )
        if self._plan.merged is not None:
            merged_log_probs = head.compute_log_probs(run_library(self._plan.merged)[index])
            self._values[:, Column.MERGED_LOSS] = self._compute_losses(merged_log_probs)
        if self._plan.kl_multiplier is not None:
            self._constrain_kl(reference_hidden, self._plan.kl_multiplier)

    def _constrain_kl(self, reference_hidden: Tensor, multiplier: float) -> None:
        """Eq. 11, on the tokens that the model predicted without the candidate. A new task is about the others."""
        # A candidate with keys applies from the start of the completion, and one under a learned gate everywhere.
        has_keys = self._forward.library.space is not None
        positions = self._select_positions([numpy.arange(e.start * has_keys, e.end) for e in self._examples])
        reference = self._head.compute_log_probs(reference_hidden[positions.coordinates])
        is_known = reference.argmax(1).to(self._device) == self._targets[positions.coordinates]
        kl, gradient = compute_kl_and_gradient(
            self._head.compute_log_probs(self._hidden[positions.coordinates]), reference
        )
        known_counts = positions.sum_values(is_known)
        self._values[:, Column.KL] = positions.sum_values(kl.to(self._device) * is_known) / known_counts
        weights = (
            is_known * (multiplier * self.statistics.records[:, 1] / known_counts.clamp(min=1))[positions.examples]
        )
        self._constraint = positions, self._head.backpropagate_gradient(gradient * weights[:, None].to(gradient))

    def _collect_states(self) -> None:
        forward, examples = self._forward, self._examples
        layout, found = forward.library.layout, {}

        def get_states(layer: int) -> Tensor:
            return forward.states[layer].to(self._device)

        if self.statistics.view_features.shape[1]:
            states = [normalize_states(get_states(view.layer)) for view in layout.views]
            index = self._select_positions([numpy.array([_get_feature_offset(e)]) for e in examples]).coordinates
            found["view_features"] = pool_views(states, layout.views, forward.batch)[0][index].flatten(1)
        if self._plan.has_spawn_states:
            index = self._select_positions([numpy.arange(min(1, e.end - 1), e.end) for e in examples]).coordinates
            found["spawn_states"] = normalize_states(get_states(layout.target_layers[0])[index])
        if forward.keeps_target_states:
            sample = normalize_states(
                torch.stack([get_states(i)[self._scored.coordinates] for i in layout.target_layers])
            )
            found["layer_moments"] = torch.stack([sample.mean(1), sample.square().mean(1)])[None]
        self.statistics = self.statistics._replace(**found)

    def _collect_samples(self, transformed: list[tuple[TrainingExample, list[int], int]]) -> None:
        forward, runner, examples = self._forward, self._runner, self._examples
        if forward.pooled is None or (space := forward.library.space) is None:
            return
        own = [(e, *sample) for e in examples for sample in list_positive_samples(e, runner.tokenizer)]
        locations = [(e.batch_index, int(e.positions[_get_feature_offset(e)])) for e in examples]
        locations += [(example.batch_index, int(example.positions[offset])) for example, offset, _ in own]
        packed = forward.pooled.features.select_rows(upload_tensor(locations, self._device).unbind(1)).pack_vectors()
        features, records = compute_auxiliary_samples(
            runner, forward.library, examples, self._plan.auxiliary, self._plan.step
        )
        # Keys must accept the transformed prompts too, so these count as prompts of their own.
        prompts = [(example, input_ids[: start + 1]) for example, input_ids, start in transformed if example.prompt]
        for (example, _), pooled in zip(
            prompts, pool_sequences(runner, forward.library, [p for _, p in prompts]), strict=True
        ):
            record = list_positive_samples(example, None)[0][1]
            features.append(pooled.features.select_rows(slice(-1, None)).pack_vectors())
            records.append(record._replace(role=Role.TRANSFORMED, digest=record.digest // 2 + self._plan.step))
        records = [record for *_, record in own] + records
        samples = torch.cat([packed[len(examples) :], *(part.to(self._device) for part in features)])
        self.statistics = self.statistics._replace(
            features=packed[: len(examples)],
            sample_records=upload_tensor(records, self._device),
            sample_features=clear_unused_suffixes(samples, records, space),
        )

    def _measure_invariance(self) -> list[tuple[TrainingExample, list[int], int]]:
        """Return each transformed example with its tokens and the offset that predicts its completion."""
        plan, runner, numbers, transformed = self._plan, self._runner, [], []
        if plan.invariance is None or plan.reference is None or plan.candidate is None:
            return []
        for number, example in enumerate(self._examples):
            if min(example.input_ids) >= 0:
                rng, input_ids = random.Random(example.digest + plan.step), example.input_ids[: example.end + 1]
                input_ids, start = plan.invariance.transform_example(input_ids, max(example.start, 1), rng)
                if start + 1 < len(input_ids) <= runner.context_length:
                    numbers.append(number)
                    transformed.append((example, input_ids, start))
        if not transformed:
            return []
        inputs = {name: tensor.to(self._device) for name, tensor in pad_sequences([t[1] for t in transformed]).items()}
        columns = [numpy.arange(start, len(input_ids) - 1) for _, input_ids, start in transformed]
        positions = _Positions.from_columns(range(len(transformed)), columns, self._device)
        next_ids = inputs["input_ids"].roll(-1, dims=1)
        starts = torch.tensor([[start] for *_, start in transformed], device=self._device)
        labels = torch.where(torch.arange(next_ids.shape[1], device=self._device) >= starts, next_ids, IGNORE_INDEX)

        def compute_losses(create_forward: ForwardFactory) -> Tensor:
            hidden = runner.compute_last_hidden_state(
                inputs, lambda b: create_forward(b._replace(shift_labels=labels)), {}
            )
            log_probs = self._head.compute_log_probs(hidden.to(self._device)[positions.coordinates])
            return positions.average_values(_compute_token_losses(log_probs, next_ids[positions.coordinates]))

        self._values[numbers, Column.TRANSFORMED_GAIN] = compute_losses(plan.reference) - compute_losses(plan.candidate)
        return transformed


def _list_tokens(example: TrainingExample) -> list[int]:
    """Return a row of `BatchStatistics.tokens`."""
    prompt, known = (
        [] if example.prompt is None else example.prompt.input_ids[-REQUEST_WINDOW:],
        set(example.input_ids[: example.start + 1]),
    )
    sample = select_evenly(numpy.array(example.completion_ids), COMPLETION_SAMPLE_LENGTH).tolist()
    completion = [COPIED_ID if id in known else id for id in sample]
    return (
        prompt
        + [-1] * (REQUEST_WINDOW - len(prompt))
        + completion
        + [-1] * (COMPLETION_SAMPLE_LENGTH - len(completion))
    )


def _get_feature_offset(example: TrainingExample) -> int:
    """Return the offset that represents an example: the end of its prompt, or the middle of unlabeled text."""
    return example.start or example.end // 2


def _create_targets(batch: TokenBatch) -> Tensor:
    """Return the label of each position, or else the next token of its sequence, or else a negative number."""
    next_ids = torch.where(batch.content_mask, batch.input_ids, IGNORE_INDEX).roll(-1, dims=1)
    next_ids[:, -1] = IGNORE_INDEX
    labels = batch.shift_labels
    return next_ids if labels is None else torch.where(labels == IGNORE_INDEX, next_ids, labels)


def _compute_token_losses(log_probs: Tensor, targets: Tensor) -> Tensor:
    return -log_probs.gather(1, targets.to(log_probs.device).clamp(min=0)[:, None])[:, 0]
