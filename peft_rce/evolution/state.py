"""Everything that is known about the candidate in training, as running statistics of bounded size."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..concepts.library import Library
from ..utils.hashing import compute_keyed_hash
from .evidence import Width, choose_width
from .labels import select_repeated_labels
from .losses import update_kl_multiplier
from .mdl import RunningMean
from .merge import MergeSearch, merge_concepts
from .samples import Role, SampleBuffer, SampleRecord
from .spawn import ChangeDetector, Spawn
from .statistics import COPIED_ID
from .step import ExampleSummary, StepSummary

STATE_VERSION = 5
_MAX_SEEN_EXAMPLES = 2**17
_REPEAT_WEIGHT = 0.5
_ONSET_EXAMPLE_COUNT = 24
# The average covers about the last quarter of training, and at most this many steps.
_RECENCY, _MAX_AVERAGED_STEPS = 4, 64
_PLAIN_FIELDS = (
    *("born", "run", "parents", "pooled_state", "reconstruction_gain", "weights", "kl_multiplier", "average"),
    *("has_gradient", "has_moved", "peak_learning_rate", "steps", "overflow_count", "example_count", "total_count"),
    *("layer_moments", "moment_count", "edits_prompt", "is_supervised"),
)
_MEAN_FIELDS = ("activity", "first_gain", "repeated_gain", "plain_gain", "transformed_gain")


def _conceal_number(number: int) -> int:
    """Return a hash of a digest or a token id that can be saved, because no guess can be tested against it."""
    return int.from_bytes(compute_keyed_hash(str(number).encode())[:8]) >> 2


@dataclass
class CandidateState:
    """Tensors are on the model's device.

    Attributes:
        born: The library's optimizer step count at the spawn.
        run: The number of the training run.
        parents: The ids of the concepts that the candidate started from.
        pooled_state: (d,), the input of the generator.
        reconstruction_gain: The paper's ΔL at the spawn.
        weights: The trainable weights after the latest step.
        kl_multiplier: The multiplier of Eq. 11.
        buffer: The samples for the keys, or None under a learned gate.
        edits_prompt: As in `Concept`.
        average: The average of the latest weights, which the concept receives.
        has_gradient: Whether the optimizer has applied a gradient of the candidate.
        is_supervised: False once the trainer has made an example less likely.
        has_moved: Whether any step changed the weights.
        peak_learning_rate: The largest learning rate so far.
        steps: The optimizer steps so far.
        overflow_count: The number of consecutive latest steps whose gradient was not finite.
        example_count: The distinct examples so far.
        total_count: The examples so far, including repetitions.
        layer_moments: (2, s, d), the mean and the mean square of the states at the target layers.
        moment_count: The number of batches in `layer_moments`.
        seen: Keyed hashes of whole examples.
        detector: Detects a change of task.
        activity: The candidate's mean weight.
        first_gain: The nats that it saves on an example that it has not been trained on.
        repeated_gain: The same on examples that it has been trained on.
        plain_gain: The nats per token that it saves on the examples that were also transformed.
        transformed_gain: The same on their transformed copies.
        gains_by_concept: By concept id, the nats per token that it saves on the examples routed to that concept.
        merging: The search for concepts to merge.
    """

    born: int
    run: int
    parents: tuple[str, ...]
    pooled_state: Tensor
    reconstruction_gain: float
    weights: dict[str, Tensor]
    kl_multiplier: float
    buffer: SampleBuffer | None
    edits_prompt: bool
    average: dict[str, Tensor] | None = None
    has_gradient: bool = False
    is_supervised: bool = True
    has_moved: Tensor | bool = False
    peak_learning_rate: float = 0.0
    steps: int = 0
    overflow_count: int = 0
    example_count: int = 0
    total_count: int = 0
    layer_moments: Tensor | None = None
    moment_count: int = 0
    seen: set[int] = field(default_factory=set)
    detector: ChangeDetector = field(default_factory=ChangeDetector)
    activity: RunningMean = field(default_factory=RunningMean)
    first_gain: RunningMean = field(default_factory=RunningMean)
    repeated_gain: RunningMean = field(default_factory=RunningMean)
    plain_gain: RunningMean = field(default_factory=RunningMean)
    transformed_gain: RunningMean = field(default_factory=RunningMean)
    gains_by_concept: dict[str, RunningMean] = field(default_factory=dict)
    merging: MergeSearch = field(default_factory=MergeSearch)

    @classmethod
    def from_spawn(cls, spawn: Spawn, library: Library, run: int, kl_multiplier: float) -> "CandidateState":
        weights, parents, pooled_state, reconstruction_gain, edits_prompt = spawn
        buffer = None if library.space is None else SampleBuffer.from_space(library.space, pooled_state.device)
        return cls(
            library.steps, run, parents, pooled_state, reconstruction_gain, weights, kl_multiplier, buffer, edits_prompt
        )

    @property
    def has_measured_gain(self) -> bool:
        return bool(self.first_gain.count or self.repeated_gain.count)

    def estimate_gain(self, *, upper_bound: bool = False) -> float:
        """Return the nats saved on all examples. Memorized ones count for half, since facts can only be memorized."""
        parts = ((1.0, self.first_gain), (_REPEAT_WEIGHT, self.repeated_gain))
        gains = (weight * (mean.upper_bound if upper_bound else mean.value) for weight, mean in parts if mean.count)
        return self.example_count * max(gains, default=0.0)

    def add_step(self, step: StepSummary, kl_limit: float) -> None:
        self.steps += 1
        self.total_count += len(step.examples)
        self.detector.add_examples([example.loss for example in step.examples], step.inputs)
        examples = [example._replace(digest=_conceal_number(example.digest)) for example in step.examples]
        # An auxiliary sample has the source of its example, or 0.
        top_concepts = {e.digest: ids[0] for e, ids in zip(examples, step.active_ids, strict=True) if ids}
        new_digests = {example.digest for example in examples} - self.seen
        for example, active_ids in zip(examples, step.active_ids, strict=True):
            self._add_gain(example, top_concepts.get(example.digest), is_new=example.digest in new_digests)
            self.merging.add_example(active_ids, example.merged_loss - example.reference_loss)
        self.example_count += len(new_digests)
        self.seen.update(sorted(new_digests)[: _MAX_SEEN_EXAMPLES - len(self.seen)])
        if self.buffer is not None:
            own_roles, names = (Role.POSITIVE, Role.FIRST_TOKEN), ("source", "digest", "group")
            records = [
                (row, r._replace(**{n: _conceal_number(getattr(r, n)) for n in names})) for row, r in step.samples
            ]
            new = {record: row for row, record in records if record.role in own_roles and record.source in new_digests}
            samples = [(row, record) for record, row in new.items()]
            samples += [(row, record) for row, record in records if record.role not in own_roles]
            owned = [(row, record, top_concepts.get(record.source)) for row, record in samples]
            self.buffer.add_samples(step.statistics.sample_features, owned)
            for example, (prompt, completion) in zip(examples, step.tokens, strict=True):
                hashes = [0 if id == COPIED_ID else _conceal_number(id) for id in completion]
                self.buffer.add_tokens(example.digest, prompt, hashes)
            self.buffer.add_labels([e.digest for e in examples], [record for _, record in samples], step.head_rows)
        for moments in step.statistics.layer_moments.nan_to_num():
            self.moment_count += 1
            previous = moments if self.layer_moments is None else self.layer_moments
            self.layer_moments = torch.lerp(previous, moments, 1 / self.moment_count)
        if kls := [example.kl for example in step.examples if math.isfinite(example.kl)]:
            self.kl_multiplier = update_kl_multiplier(self.kl_multiplier, sum(kls) / len(kls), kl_limit)

    def choose_onset(self, step_example_count: int) -> None:
        """Once the first examples show that completions are built from their prompts, edit the prompts too."""
        if self.buffer is not None and self.total_count - step_example_count < _ONSET_EXAMPLE_COUNT <= self.total_count:
            self.edits_prompt |= choose_width(self.buffer, self.buffer.find_indices(Role.POSITIVE)) == Width.TEMPLATE

    def _add_gain(self, example: ExampleSummary, top_concept: str | None, *, is_new: bool) -> None:
        self.activity.add_value(example.activity)
        self.is_supervised &= example.preference > 0
        # Late steps say the most about the candidate as it is now.
        weight, gain = float(self.steps**2), (example.reference_loss - example.loss) * example.preference
        (self.first_gain if is_new else self.repeated_gain).add_value(gain * example.label_count, weight)
        if top_concept is not None:
            self.gains_by_concept.setdefault(top_concept, RunningMean()).add_value(gain, weight)
        if math.isfinite(example.transformed_gain) and example.preference > 0:
            self.plain_gain.add_value(gain, weight)
            self.transformed_gain.add_value(example.transformed_gain, weight)

    def update_weights(self, weights: dict[str, Tensor], learning_rate: float, *, averaged: bool) -> None:
        """Record the weights after a step.

        Training may end at any step, with weights that a high learning rate has left noisy. Their average has the
        effect of annealing, and gives way to the weights themselves as the rate decreases.
        """
        changes = [(weight != self.weights[name]).any() for name, weight in weights.items()]
        self.has_moved = torch.stack(changes).any() | self.has_moved
        self.weights, self.peak_learning_rate = weights, max(self.peak_learning_rate, learning_rate)
        if averaged:
            annealing = (1 - learning_rate / self.peak_learning_rate) ** 4 if self.peak_learning_rate else 0.0
            rate = min(max(_RECENCY / (self.steps + 1), 1 / _MAX_AVERAGED_STEPS, annealing), 1.0)
            self.average = {name: old.lerp(weights[name], rate) for name, old in (self.average or weights).items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and built-in types. Increment `STATE_VERSION` when its keys change."""
        buffer, merging = self.buffer, self.merging
        return {
            "version": STATE_VERSION,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            **{name: asdict(getattr(self, name)) for name in _MEAN_FIELDS},
            "seen": torch.tensor(sorted(self.seen), dtype=torch.long),
            "detector": dict(vars(self.detector)),
            "gains_by_concept": {id: asdict(mean) for id, mean in self.gains_by_concept.items()},
            "buffer": buffer
            and {
                "features": buffer.features[: len(buffer.records)].clone(),
                "records": [tuple(record) for record in buffer.records],
                "owners": buffer.owners,
                "counts": buffer.counts,
                "embeddings": {source: tensor.clone() for source, tensor in buffer.embeddings.items()},
                "completions": buffer.completions,
                "head_rows": select_repeated_labels(buffer),
            },
            "merging": {
                "counts": dict(merging.counts),
                "pair_counts": dict(merging.pair_counts),
                "tested": sorted(merging.tested),
                "proposal": merging.proposal,
                "synergy": asdict(merging.synergy),
            },
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], library: Library) -> "CandidateState":
        """Return the inverse of `state_dict`, for the `library` that the candidate was trained against."""
        buffer, stored = None, state["merging"]
        if saved := state["buffer"]:
            records = [SampleRecord(*record) for record in saved["records"]]
            buffer = SampleBuffer(saved["features"], records, saved["owners"], saved["counts"])
            buffer.embeddings = {source: tensor.cpu() for source, tensor in saved["embeddings"].items()}
            buffer.completions, buffer.head_rows = saved["completions"], saved["head_rows"]
        proposal = stored["proposal"]
        fields = {name: state[name] for name in _PLAIN_FIELDS}
        fields |= {name: RunningMean(**state[name]) for name in _MEAN_FIELDS}
        return cls(
            **fields,
            buffer=buffer,
            seen=set(state["seen"].tolist()),
            detector=ChangeDetector(**state["detector"]),
            gains_by_concept={id: RunningMean(**mean) for id, mean in state["gains_by_concept"].items()},
            merging=MergeSearch(
                Counter(stored["counts"]),
                Counter(stored["pair_counts"]),
                set(stored["tested"]),
                proposal,
                proposal and merge_concepts(library, *proposal)[0],
                RunningMean(**stored["synergy"]),
            ),
        )
