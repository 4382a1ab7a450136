"""Learning the answers of facts, so that each holds on its own prompts and on others that its keys may accept."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..evolution.negatives import read_requests, sample_passage
from ..evolution.prompts import replace_request
from ..utils.progress import Progress, add_stage_suffix
from .fact_rows import FactUpdate
from .fact_training import FactSequence, FactTrainer
from .fact_verification import RowOutcome

_MAX_TRAINED_PHRASINGS, _CONTEXT_COUNT, _SHORT_ANSWER_TOKENS = 8, 3, 10
_CORRECTION_TOKENS = 32
"""A short answer costs little, so its correction is trained in as many contexts as have this many answer tokens."""
_PROBE_COUNT, _CORRECTION_PROBE_COUNT = 3, 16
_CORRECTION_REPAIR_ROUNDS = 3
_MAX_FAILED_FRACTION = 0.25
_PASSAGE_TOKENS, _EARLY_TOKENS, _MAX_CONTEXT_TOKENS = 12, 1, 96


@dataclass(frozen=True)
class AnswerLearner:
    """Chooses the sequences on which `trainer` trains and tests the vectors of facts."""

    trainer: FactTrainer
    progress: Progress
    _reliable: dict[str, Tensor] = field(default_factory=dict)
    """The vectors that have passed all their probes, by fact id."""

    def learn_answers(self, updates: Sequence[FactUpdate]) -> dict[str, Tensor]:
        """Return the vectors by fact id. A fact is trained further on the unseen contexts in which it fails.

        A correction must follow the earlier phrasings, whose text is not stored, so it is tested the most.
        """
        sequences = {}
        for update in updates:
            own = self._list_own_sequences(update)[-_MAX_TRAINED_PHRASINGS:]
            count = max(_CONTEXT_COUNT - len(own), 1) if update.latest.parts.closing else 1
            count *= self._is_contextual(update)
            count = max(count, update.has_unseen_phrasings * _CORRECTION_TOKENS // len(update.latest.answer_ids))
            sequences[update.id] = own + self._sample_contexts(update, count, 0)
        vectors = self._train_vectors(sequences, {}, self.progress)
        for round_index in range(_CORRECTION_REPAIR_ROUNDS):
            updates = [u for u in updates if u.has_unseen_phrasings or (round_index == 0 and u.latest.parts.is_chat)]
            failures = self._probe_vectors(updates, vectors, 1 + round_index)
            for update, failed in zip(updates, failures, strict=True):
                sequences[update.id] += failed[:_MAX_TRAINED_PHRASINGS]
            if updates := [update for update, failed in zip(updates, failures, strict=True) if failed]:
                selected = {update.id: sequences[update.id] for update in updates}
                vectors |= self._train_vectors(selected, vectors, add_stage_suffix(self.progress, "in other contexts"))
        return vectors

    def relearn_answers(
        self, updates: Sequence[FactUpdate], vectors: Mapping[str, Tensor], outcomes: Mapping[int, RowOutcome]
    ) -> dict[str, Tensor]:
        """Return `vectors` of `updates` after more training on their own prompts, as the router has routed them."""
        sequences = {}
        for update in updates:
            own = sorted((outcomes[p.row_index] for p in update.phrasings.values()), key=lambda o: o.is_correct)
            sequences[update.id] = [outcome.sequence for outcome in own[: 4 * _MAX_TRAINED_PHRASINGS]]
        return self._train_vectors(sequences, vectors, self.progress)

    def find_unreliable_ids(self, updates: Sequence[FactUpdate], vectors: Mapping[str, Tensor]) -> set[str]:
        """Return the corrections that fail in so many unseen contexts that they would garble earlier phrasings."""
        updates = [update for update in updates if self._reliable.get(update.id) is not vectors[update.id]]
        failures = self._probe_vectors(updates, vectors, 1 + _CORRECTION_REPAIR_ROUNDS)
        limit = _MAX_FAILED_FRACTION * _CORRECTION_PROBE_COUNT
        return {update.id for update, failed in zip(updates, failures, strict=True) if len(failed) > limit}

    def _probe_vectors(
        self, updates: Sequence[FactUpdate], vectors: Mapping[str, Tensor], seed: int
    ) -> list[list[FactSequence]]:
        """Return the unseen contexts in which each fact fails."""
        counts = (_CORRECTION_PROBE_COUNT if update.has_unseen_phrasings else _PROBE_COUNT for update in updates)
        probes = [self._sample_contexts(update, count, seed) for update, count in zip(updates, counts, strict=True)]
        failures = self.trainer.find_failures(probes, [vectors[update.id] for update in updates])
        self._reliable.update((u.id, vectors[u.id]) for u, failed in zip(updates, failures, strict=True) if not failed)
        return failures

    def _train_vectors(
        self, sequences: Mapping[str, Sequence[FactSequence]], initial: Mapping[str, Tensor], progress: Progress
    ) -> dict[str, Tensor]:
        ids, vectors = list(sequences), dict[str, Tensor]()
        progress("training facts", 0, len(ids))
        for numbers, trained in self.trainer.train_facts(list(sequences.values()), [initial.get(id) for id in ids]):
            vectors |= zip((ids[number] for number in numbers), trained, strict=True)
            progress("training facts", len(vectors), len(ids))
        return vectors

    def _list_own_sequences(self, update: FactUpdate) -> list[FactSequence]:
        answer_ids, phrasings = update.latest.answer_ids, update.phrasings.values()
        starts = [len(p.routed_ids) - 1 - _EARLY_TOKENS * (not p.parts.closing) for p in phrasings]
        return [FactSequence(p.prompt_ids, answer_ids, max(s, 0)) for p, s in zip(phrasings, starts, strict=True)]

    @staticmethod
    def _is_contextual(update: FactUpdate) -> bool:
        """A long answer or a chat reply tends to be copied from its context, and a cloze prompt can follow any text."""
        parts, length = update.latest.parts, len(update.latest.answer_ids)
        return update.is_correction or parts.is_chat or not parts.closing or length > _SHORT_ANSWER_TOKENS

    def _sample_contexts(self, update: FactUpdate, count: int, seed: int) -> list[FactSequence]:
        """Return the answer after unrelated requests, of which every other one follows the fact's own earlier turns.

        A `seed` gives every fact the same requests, which a batch then runs once.
        """
        runner, latest, sequences, rng = self.trainer.runner, update.latest, [], random.Random(seed)
        assert runner.tokenizer is not None
        parts, trailer = latest.parts, latest.prompt_ids[len(latest.routed_ids) :]
        context = latest.routed_ids[: -len(parts.request + parts.closing)]
        for index in range(count):
            if not parts.closing:
                prompt = sample_passage(runner, rng)[:_PASSAGE_TOKENS]
            else:
                has_context = index % 2 and len(context) <= _MAX_CONTEXT_TOKENS
                template = parts._replace(opening=context) if has_context else parts
                prompt = replace_request(template, rng.choice(read_requests()), runner.tokenizer)
            prompt = (prompt + trailer)[len(latest.answer_ids) - runner.context_length :]
            # The key of a cloze prompt can accept some tokens early.
            early_count = len(trailer) + _EARLY_TOKENS * (not parts.closing and index % 2 == 0)
            sequences.append(FactSequence(prompt, latest.answer_ids, max(len(prompt) - 1 - early_count, 0)))
        return sequences
