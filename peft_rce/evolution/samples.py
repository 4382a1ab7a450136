"""The pooled features from which keys are fitted, and the bounded buffer that stores them during training."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.library import Library
from ..routing.keys import Trigger
from ..routing.space import KeySpace
from ..utils.transfer import upload_tensor
from .examples import TrainingExample, select_evenly
from .negatives import sample_negative_prompt, sample_passage
from .prompts import augment_prompt, compute_digest, pool_sequences
from .runner import Runner

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FOLD_COUNT = 4
MAX_LABELS = 512
_TEXT_STRIDE, _MAX_TEXT_SAMPLES, _FIRST_TEXT_OFFSET = 8, 24, 3
_MAX_ONE_TOKEN_EXAMPLE_LENGTH = 32
_MAX_AUGMENTED_EXAMPLES = 64
_PREAMBLE_LENGTHS = (8, 32)
_PASSAGE_STRIDE = 2
_VALUE, _MAX_VALUE_TOKENS = re.compile(r"[$€£¥]\s?\d|\b\d+(\s?([^\W\d]|[%€])|[:-]\d)|\w@\w"), 16
_SPARE_ROW_COUNT = 128


class Role(IntEnum):
    POSITIVE = 0
    """The end of a training prompt, or a token of unlabeled training text."""
    FIRST_TOKEN = 1
    """The first token of a short sequence, which is a prompt only if it determines the rest."""
    AUGMENTED = 2
    NEGATIVE_PROMPT = 3
    """The end of an unrelated request."""
    NEGATIVE_TEXT = 4
    TRANSFORMED = 5
    """The end of a prompt that one of the user's transformations changed."""


CAPACITIES = {
    Role.POSITIVE: 2048,
    Role.FIRST_TOKEN: 256,
    Role.AUGMENTED: 256,
    Role.NEGATIVE_PROMPT: 128,
    Role.NEGATIVE_TEXT: 512,
    Role.TRANSFORMED: 128,
}


class SampleRecord(NamedTuple):
    """What is known about one sample besides its features.

    Attributes:
        role: A value of `Role`.
        trigger: A value of `Trigger`.
        source: The digest of the example.
        digest: The digest of the current turn's prompt.
        group: Equal for equal completions.
        hold: The number of tokens for which a key should hold the route.
        fold: The part of the cross-validation that holds the sample out.
        turn_length: The token count of the request.
        completion_length: The token count of the completion.
        is_dependent: As in `PromptParts`.
        has_closing: Whether a delimiter marks the end of the prompt.
        has_value: Whether the completion begins with text that has a price, a quantity, a time or an email address.
    """

    role: int
    trigger: int
    source: int
    digest: int = 0
    group: int = 0
    hold: int = 0
    fold: int = 0
    turn_length: int = 0
    completion_length: int = 0
    is_dependent: int = 0
    has_closing: int = 0
    has_value: int = 0


def clear_unused_suffixes(packed: Tensor, records: Sequence[SampleRecord], space: KeySpace) -> Tensor:
    """Return `packed` with zeros for the suffixes that no key needs, because a suffix nearly identifies one token."""
    negative_roles = (Role.NEGATIVE_PROMPT, Role.NEGATIVE_TEXT)
    is_used = upload_tensor([[r.trigger == Trigger.SUFFIX or r.role in negative_roles] for r in records], packed.device)
    features = space.unpack_features(packed)
    return features._replace(suffix=features.suffix * is_used).pack_vectors()


def list_positive_samples(
    example: TrainingExample, tokenizer: "PreTrainedTokenizerBase | None"
) -> list[tuple[int, SampleRecord]]:
    """Return the offsets of `example` at which its concept's keys should accept, each with its record."""
    record = SampleRecord(
        Role.POSITIVE, example.trigger, example.digest, hold=example.hold, fold=example.digest % FOLD_COUNT
    )
    if (parts := example.prompt) is not None:
        digest, group = compute_digest(parts.input_ids), compute_digest(example.completion_ids)
        lengths = len(parts.request), example.end - example.start
        details = digest, group, record.hold, digest % FOLD_COUNT, *lengths, parts.is_dependent, bool(parts.closing)
        text = (
            tokenizer.decode([id for id in example.completion_ids[:_MAX_VALUE_TOKENS] if id >= 0])
            if tokenizer is not None
            else ""
        )
        return [(example.start, SampleRecord(*record[:3], *details, bool(_VALUE.search(text))))]
    offsets = numpy.arange(min(_FIRST_TEXT_OFFSET, example.end - 1), example.end, _TEXT_STRIDE)
    samples = []
    for offset in select_evenly(offsets, _MAX_TEXT_SAMPLES).tolist():
        digest = compute_digest([record.source, offset])
        samples.append((offset, record._replace(digest=digest, group=digest)))
    # A one-token prompt has the same labels as unlabeled text.
    if example.end <= _MAX_ONE_TOKEN_EXAMPLE_LENGTH and example.input_ids[0] != getattr(
        tokenizer, "bos_token_id", None
    ):
        samples.append((0, record._replace(role=Role.FIRST_TOKEN, digest=record.source, group=record.source)))
    return samples


class AuxiliaryPlan(NamedTuple):
    """The sequences that each example adds to the auxiliary forward pass."""

    augmented_count: int = 0
    negative_count: int = 0
    passage_count: int = 0


def compute_auxiliary_samples(
    runner: Runner, library: Library, examples: Sequence[TrainingExample], plan: AuxiliaryPlan, step: int
) -> tuple[list[Tensor], list[SampleRecord]]:
    """Return the features (p, 4f + 5g) and the records of augmented prompts and of negative examples."""
    assert library.space is not None
    jobs: list[tuple[list[int], SampleRecord]] = []
    for example in examples[:_MAX_AUGMENTED_EXAMPLES] if any(plan) else ():
        rng, parts, source = random.Random(example.digest + step), example.prompt, example.digest
        if parts is not None and min(parts.input_ids) >= 0:
            for _ in range(plan.augmented_count):
                preamble = sample_passage(runner, rng)[1:][-rng.randint(*_PREAMBLE_LENGTHS) :]
                input_ids = augment_prompt(parts, preamble, runner.tokenizer, rng)
                digest = compute_digest(parts.input_ids)
                jobs.append(
                    (input_ids, SampleRecord(Role.AUGMENTED, example.trigger, source, digest, fold=digest % FOLD_COUNT))
                )
            record = SampleRecord(Role.NEGATIVE_PROMPT, example.trigger, 0)
            jobs += [(sample_negative_prompt(parts, runner, rng), record) for _ in range(plan.negative_count)]
        if example.trigger != Trigger.REPLY:
            record = SampleRecord(Role.NEGATIVE_TEXT, Trigger.ANYWHERE, 0)
            jobs += [(sample_passage(runner, rng), record) for _ in range(plan.passage_count)]
    max_length = runner.context_length
    jobs = [(input_ids, record) for input_ids, record in jobs if 0 < len(input_ids) <= max_length]
    features, records = [], []
    for (_, record), pooled in zip(jobs, pool_sequences(runner, library, [ids for ids, _ in jobs]), strict=True):
        span = slice(None, None, _PASSAGE_STRIDE) if record.role == Role.NEGATIVE_TEXT else slice(-1, None)
        features.append(pooled.features.select_rows(span).pack_vectors())
        records += [record] * len(features[-1])
    return features, records


@dataclass
class SampleBuffer:
    """At most `CAPACITIES` samples of each role. A full buffer keeps every completion represented.

    Attributes:
        features: (at least `len(records)`, 4f + 5g) on the model's device. Row i belongs to `records[i]`.
        records: The samples so far.
        owners: For each sample, the id of the concept that its example was routed to, or None.
        counts: By role, the number of samples that were offered.
        prompts: By source, the ids at the end of a prompt, for the sentence encoder. They are never saved.
        embeddings: By source, the embeddings (v, e) that have been needed so far.
        completions: By source, keyed hashes of some tokens of the completion, with 0 for one that the prompt has.
        head_rows: By group, an entry of `BatchStatistics.head_rows`.
    """

    features: Tensor
    records: list[SampleRecord]
    owners: list[str | None]
    counts: list[int]
    prompts: dict[int, list[int]] = field(default_factory=dict)
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    completions: dict[int, list[int]] = field(default_factory=dict)
    head_rows: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def from_space(cls, space: KeySpace, device: torch.device) -> "SampleBuffer":
        features = torch.zeros(0, sum(space.feature_sizes), device=device)
        return cls(features, [], [], [0] * len(Role))

    def find_indices(self, role: Role) -> list[int]:
        return [index for index, record in enumerate(self.records) if record.role == role]

    def add_samples(self, features: Tensor, samples: Sequence[tuple[int, SampleRecord, str | None]]) -> None:
        """Store rows of `features`. Each of `samples` is a row index, a record and an owner."""
        sources: dict[int, int] = {}
        slot: int | None
        slots = {role: self.find_indices(Role(role)) for role in {record.role for _, record, _ in samples}}
        group_sizes = Counter(self.records[index].group for index in slots.get(Role.POSITIVE, ()))
        for row, record, owner in samples:
            self.counts[record.role] += 1
            if len(slots[record.role]) < CAPACITIES[Role(record.role)]:
                slots[record.role].append(slot := len(self.records))
                self.records.append(record)
                self.owners.append(owner)
            elif (slot := self._choose_evicted(record, slots[record.role], group_sizes)) is not None:
                group_sizes[self.records[slot].group] -= record.role == Role.POSITIVE
                self.records[slot], self.owners[slot] = record, owner
            else:
                continue
            group_sizes[record.group] += record.role == Role.POSITIVE
            sources[slot] = row
        if (missing_count := len(self.records) - len(self.features)) > 0:
            self.features = functional.pad(self.features, (0, 0, 0, missing_count + _SPARE_ROW_COUNT))
        if sources:
            index = upload_tensor([list(sources), list(sources.values())], self.features.device)
            self.features[index[0]] = features.to(self.features.device)[index[1]]

    def add_tokens(self, source: int, prompt: list[int], completion: list[int]) -> None:
        """Store the tokens of one example, and forget those of evicted samples from time to time."""
        if len(self.completions) > 2 * sum(CAPACITIES.values()):
            sources = {record.source for record in self.records}
            for table in (self.prompts, self.embeddings, self.completions):
                for evicted in table.keys() - sources:
                    del table[evicted]
        self.completions[source] = completion
        if prompt:
            self.prompts[source] = prompt

    def add_labels(self, sources: Sequence[int], records: Sequence[SampleRecord], head_rows: Sequence[Tensor]) -> None:
        """Store the `head_rows` of each source under the group of its record, for the first `MAX_LABELS` groups."""
        by_source = dict(zip(sources, head_rows, strict=True))
        for record in records:
            is_new = record.group not in self.head_rows and len(self.head_rows) < MAX_LABELS
            if is_new and record.has_closing and record.source in by_source:
                self.head_rows[record.group] = by_source[record.source].clone()

    def _choose_evicted(self, record: SampleRecord, slots: list[int], group_sizes: Counter[int]) -> int | None:
        """Reservoir sampling, except that a rare completion takes a slot from a more frequent one."""
        rng = random.Random(self.counts[record.role])
        slot = rng.choice(slots)
        if record.role == Role.POSITIVE:
            own_size, other_size = group_sizes[record.group], group_sizes[self.records[slot].group]
            if other_size > own_size + 1:
                return slot
            if other_size < own_size:
                return None
        return slot if rng.random() < len(slots) / self.counts[record.role] else None
