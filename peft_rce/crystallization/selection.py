"""Which concepts are crystallized, and which examples are routed to each."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from ..concepts.concept import Concept
from ..data import Example
from ..tuner.concepts import Concepts
from ..utils.progress import Progress
from .examples import (
    MIN_EXAMPLE_COUNT,
    Batch,
    DistillationExample,
    Split,
    count_tokens,
    create_batches,
    select_targets,
    shuffle_examples,
    take_examples,
)
from .settings import CrystalSettings

_CHUNK_SIZE = 512
_MIN_SEEN_COUNT = 64
"""With fewer examples, a concept that has a tenth of the data could be missed."""
_MIN_GATE = 0.01
_FIRST_TOKEN_WEIGHT = 1e-4
"""Breaks a tie in favor of the concept that starts the completion."""


class Selection(NamedTuple):
    """The concepts to crystallize. One that is only mixed into the examples of others has no entry in `splits`."""

    concepts: list[Concept]
    splits: dict[str, Split]
    notes: list[str]


def format_concept(concept: Concept) -> str:
    return f"concept {concept.id} ({concept.name})" if concept.name else f"concept {concept.id}"


def _is_memorized(concept: Concept) -> bool:
    """Return whether `concept` has a key for each training example. Then one cannot be inferred from the others."""
    return 0 < concept.rows <= concept.key_count


class ConceptSelector:
    """Runs the routed model on shuffled examples, and stores a bounded number of them for each concept.

    `requested` is None for the concepts that the examples use. The initial LoRA already contains `excluded_ids`.
    """

    def __init__(
        self,
        concepts: Concepts,
        requested: Sequence[Concept] | None,
        excluded_ids: Collection[str],
        examples: Sequence[Example],
        run_teacher: Callable[[Batch], None],
        settings: CrystalSettings,
    ) -> None:
        self._concepts, self._requested, self._excluded_ids = concepts, requested, excluded_ids
        self._run_teacher, self._settings, self._ids = run_teacher, settings, concepts.library.ids
        self._remaining, self._total_count = shuffle_examples(examples, settings.seed), len(examples)
        self._examples: dict[str, list[DistillationExample]] = {id: [] for id in self._ids}
        self._usage, self._seen_count = torch.zeros(len(self._ids)), 0
        self._routed_counts: Counter[str] = Counter()

    def route_examples(self, token_count: int, progress: Progress) -> None:
        """Continue until each concept in use has `token_count` tokens, or the examples end."""
        while (
            not self._routed_counts
            or self._seen_count < _MIN_SEEN_COUNT
            or any(self._needs_examples(id, token_count) for id in self._get_used_ids())
        ):
            if not (chunk := take_examples(islice(self._remaining, _CHUNK_SIZE), token_count)):
                return
            top_ids: dict[DistillationExample, str] = {}
            for batch in create_batches(chunk):
                top_ids |= self._route_batch(batch)
                progress("routing", self._seen_count, self._total_count)
            for example in filter(top_ids.__contains__, chunk):
                self._routed_counts[id := top_ids[example]] += 1
                if self._needs_examples(id, self._settings.max_tokens):
                    self._examples[id].append(example)

    def _route_batch(self, batch: Batch) -> dict[DistillationExample, str]:
        """Return the concept with the largest mean gate on each completion, if any gate is open."""
        with self._concepts.trace() as trace:
            self._run_teacher(batch)
        has_keys, top_ids = torch.tensor([concept.key_count > 0 for concept in self._concepts]), {}
        for example, padded_gates in zip(batch, trace.gates.abs().float().cpu(), strict=True):
            gates = padded_gates[: len(example.input_ids)]
            select_targets(example, example.label_mask | (gates.amax(1) > _MIN_GATE))
            mean = gates[example.label_mask].mean(0)
            if mean.max() > _MIN_GATE:
                top_index = int((mean + _FIRST_TOKEN_WEIGHT * gates[example.label_mask][0]).argmax())
                # A keyed concept that takes a few tokens of another's examples cannot be learned from them.
                self._usage += mean * (~has_keys | (torch.arange(len(mean)) == top_index))
                top_ids[example] = self._ids[top_index]
        self._seen_count += len(batch)
        return top_ids

    def _needs_examples(self, id: str, token_count: int) -> bool:
        concept, examples = self._concepts[id], self._examples[id]
        token_count = token_count if self._settings.hold_out else self._settings.max_tokens
        min_count = max(concept.rows * _is_memorized(concept), MIN_EXAMPLE_COUNT)
        is_incomplete = len(examples) < min_count or count_tokens(examples) < token_count
        is_requested = self._requested is None or concept in self._requested
        return is_incomplete and is_requested and id not in self._excluded_ids

    def _get_used_ids(self) -> list[str]:
        if self._requested is not None:
            return [concept.id for concept in self._requested]
        threshold = self._settings.min_usage * self._usage.max()
        return [id for id, usage in zip(self._ids, self._usage, strict=True) if usage > 0 and usage >= threshold]

    def create_split(self, concept: Concept) -> Split:
        """Return the examples of `concept` that have been routed so far."""
        hold_out = self._settings.hold_out and not _is_memorized(concept)
        description = f"the data of {format_concept(concept)}"
        return Split.from_examples(self._examples[concept.id].copy(), description, hold_out=hold_out)

    def select_concepts(self) -> Selection:
        """Return the selection for the examples that have been routed so far."""
        selected, notes = [], []
        for concept in (self._concepts[id] for id in self._get_used_ids()):
            if reason := self._get_exclusion_reason(concept):
                notes.append(f"{format_concept(concept)} is left out, because {reason}")
            else:
                selected.append(concept)
        if not selected:
            reason = "; ".join(notes) or f"none of the {self._seen_count} rows of `data` is routed to a concept"
            raise ValueError(f"nothing to crystallize: {reason}")
        fitted = [concept for concept in selected if len(self._examples[concept.id]) >= MIN_EXAMPLE_COUNT]
        fitted = fitted or [max(selected, key=lambda concept: len(self._examples[concept.id]))]
        # Keys select one concept at a time, so the LoRA contains a keyed concept only if it is fitted on its examples.
        for concept in [concept for concept in selected if concept.key_count and concept not in fitted]:
            if self._requested is not None:
                fitted.append(concept)
            else:
                selected.remove(concept)
                reason = f"fewer than {MIN_EXAMPLE_COUNT} rows are routed to it"
                notes.append(f"{format_concept(concept)} is left out, because {reason}")
        splits = {concept.id: self.create_split(concept) for concept in fitted}
        if count := self._seen_count - sum(self._routed_counts[id] for id in splits):
            reason = "they are routed to other concepts, facts or nothing"
            notes.append(f"{count} of {self._seen_count} rows are left out, because {reason}")
        return Selection(selected, splits, notes)

    def _get_exclusion_reason(self, concept: Concept) -> str | None:
        age, min_steps = max(concept.steps, self._concepts.library.steps - concept.born), self._settings.min_steps
        if self._requested is not None and not self._usage[self._ids.index(concept.id)]:
            raise ValueError(f"none of the {self._seen_count} rows of `data` is routed to {format_concept(concept)}")
        if concept.id in self._excluded_ids:
            return "the LoRA already contains it"
        if self._requested is None and age < min_steps:
            return f"its age of {age} steps is below `min_steps` ({min_steps}); name it to crystallize it"
        return None
