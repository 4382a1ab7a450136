"""One crystallization: select the concepts, fit, distill, and measure."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..concepts.concept import Concept, KeyGate
from ..concepts.library import Library
from ..data import MAX_LENGTH, Example, Examples, Rows, Source, encode_rows, read_rows
from ..evolution.negatives import create_generic_sequences
from ..evolution.planning import create_forward_without_classifiers
from ..modeling.context import AuxiliaryForward, run_auxiliary
from ..tuner.model import concepts_of, find_layer
from ..utils.location import Name
from ..utils.progress import Progress
from .distill import distill_modules
from .examples import (
    Batch,
    Split,
    cache_student_states,
    create_batches,
    generate_negatives,
    record_teacher,
    select_targets,
    shuffle_examples,
    take_examples,
)
from .existing import ExistingLora, check_compatibility, get_active_lora, load_saved_lora
from .export import Crystal
from .fit import Regression, fit_modules
from .lora import Lora, add_loras, get_max_rank, move_lora, scale_lora
from .partial_forward import PartialForward
from .report import CrystalReport, Gap, measure_gap, pool_gaps
from .selection import ConceptSelector, format_concept
from .settings import CrystalSettings
from .target_modules import find_target_modules

logger = logging.getLogger(__name__)

Data = Source | Rows

SAMPLE_TOKENS = 2048
"""A single concept is first fitted on this many of its tokens, and on a sample of the generic text."""
_SAMPLE_GENERIC_TOKENS, _SAMPLE_GENERIC_HELD_OUT_TOKENS = 1024, 256
CLOSE_KL = 0.02
"""A closed-form fit below this KL is not distilled."""
_GENERIC_LENGTH = 256


class _MeasuredChange(NamedTuple):
    """A change, its gaps by concept id with that of the replay rows under None, and its gap on generic text."""

    change: Lora
    gaps: dict[str | None, Gap]
    generic_gap: Gap

    @property
    def max_kl(self) -> float:
        return max(gap.kl for gap in self.gaps.values())

    def is_close(self, settings: CrystalSettings) -> bool:
        """Return whether distillation is unnecessary. A low mean KL can hide a wrong token in a memorized row."""
        is_inside = settings.epsilon is None or 2 * self.generic_gap.kl <= settings.epsilon
        has_memorized = all(gap.held_out or gap.agreement == 1 for gap in self.gaps.values())
        return is_inside and has_memorized and self.max_kl <= min(CLOSE_KL, settings.max_kl)


def _describe_omitted_facts(library: Library) -> list[str]:
    """Return a note with the number of facts. Their ids are users' text, and the notes go into the model card."""
    if library.facts is None:
        return []
    subject = "1 fact is" if len(library.facts) == 1 else f"{len(library.facts)} facts are"
    return [f"{subject} left out, because a LoRA has no keys to select a fact by; see `peft-rce facts list`"]


class CrystallizationJob:
    """The teachers' outputs, which any number of LoRAs share. The arguments are those of `crystallize`.

    The teacher of a concept is the routed model. The student is the base model with the initial LoRA and a change, and
    its teacher on the replay rows and on generic text is the same model without the change.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        tokenizer: PreTrainedTokenizerBase,
        replay: Data | None,
        into: Name | Crystal | None,
        names: Sequence[str] | None,
        generic: Data | None,
        settings: CrystalSettings | None,
        progress: Progress,
    ) -> None:
        self.settings, self.concepts = settings or CrystalSettings(), concepts_of(model)
        if self.concepts.runner.is_sharded:
            raise ValueError("a sharded model cannot be crystallized; save the adapter, and load it in one process")
        if find_layer(model)[1].disable_adapters:
            raise ValueError("the model's adapters are disabled, so it has no concepts to crystallize")
        # A module's output reaches the input of the next layer. Layer 0 takes over an edit of its own input.
        start_layer = max(self.concepts.library.layout.target_layers[0] - 1, 0)
        self.forward = forward = PartialForward(self.concepts.runner, start_layer)
        self.kept_layers = range(start_layer + 1, len(forward.layers) + 1)
        self.underlying = get_active_lora(forward.model, getattr(forward.model, "peft_config", {}))
        self.initial = self._load_initial_lora(into)
        self.lm_head, self.teacher_lm_head = (forward.get_lm_head(x.lora) for x in (self.initial, self.underlying))
        requested = self._resolve_concepts(names)
        self.notes = _describe_omitted_facts(self.concepts.library)
        examples = self._encode_data(data, tokenizer, MAX_LENGTH)
        self.replay: Split | None = None
        if replay is not None:
            self.replay = self._split_examples(self._encode_data(replay, tokenizer, MAX_LENGTH), "`replay`")
        elif self.initial.lora:
            self.notes.append("with no replay rows, nothing protects or measures what the earlier LoRA does")
        self.generic = self._split_examples(self._encode_generic(generic, tokenizer), "`generic`")
        with forward.enable_adapters(False):
            self.modules = find_target_modules(forward, max((e.input_ids for e in self.generic.examples), key=len))
        self.selector = ConceptSelector(
            self.concepts, requested, self.initial.concepts, examples, self._run_teacher, self.settings
        )
        self._route_examples(min(SAMPLE_TOKENS, self.settings.max_tokens), progress)
        self.selection = self.selector.select_concepts()
        with forward.enable_adapters(False), forward.apply_lora(self.initial.lora):
            for batch in create_batches(self.replay.examples if self.replay else []):
                record_teacher(forward, batch, self.lm_head, self.kept_layers)
                for example in batch:
                    select_targets(example, example.label_mask)

    def _load_initial_lora(self, into: Name | Crystal | None) -> ExistingLora:
        if duplicates := [id for id in self.underlying.concepts if id in self.concepts]:
            raise ValueError(
                f"the model applies concept {duplicates[0]} and its crystal at once; remove the concept, or the LoRA"
            )
        if isinstance(into, Crystal):
            check_compatibility(into.lora, self.forward.model, "the crystal in `into`")
            return ExistingLora(into.lora, into.concepts)
        return self.underlying if into is None else load_saved_lora(into, self.forward.model)

    def _resolve_concepts(self, names: Sequence[str] | None) -> list[Concept] | None:
        if not len(self.concepts):
            reasons = [self.concepts.summary(), *_describe_omitted_facts(self.concepts.library)]
            raise ValueError(f"nothing to crystallize: {'; '.join(reasons)}")
        if names is None:
            return None
        concepts = list(dict.fromkeys(self.concepts[name] for name in ([names] if isinstance(names, str) else names)))
        if not concepts:
            raise ValueError("`concepts` is empty; name some, or pass None for those that `data` uses")
        if duplicates := [concept for concept in concepts if concept.id in self.initial.concepts]:
            raise ValueError(f"the LoRA already contains {format_concept(duplicates[0])}, which would be applied twice")
        return concepts

    def _encode_data(self, data: Data, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Examples:
        if tokenizer.vocab_size > (vocab_size := self.forward.runner.vocab_size):
            raise ValueError(f"`tokenizer` has {len(tokenizer)} tokens, but the model's `vocab_size` is {vocab_size}")
        rows = read_rows(data)
        examples = encode_rows(rows, tokenizer, max_length=min(max_length, self.forward.runner.context_length))
        # Only the counts: a note with a row's origin would put the path of the data into the model card.
        for tally in (rows.dropped, examples.notes):
            self.notes += [f"{count} rows: {reason}" for reason, count in tally.counts.items()]
        return examples

    def _encode_generic(self, generic: Data | None, tokenizer: PreTrainedTokenizerBase) -> Sequence[Example]:
        if generic is not None:
            return self._encode_data(generic, tokenizer, _GENERIC_LENGTH)
        sequences = create_generic_sequences(tokenizer, self.forward.runner.context_length)
        return [Example(input_ids=input_ids, labels=input_ids) for input_ids in sequences]

    def _split_examples(self, encoded: Sequence[Example], description: str) -> Split:
        examples = take_examples(shuffle_examples(encoded, self.settings.seed), self.settings.max_tokens)
        return Split.from_examples(examples, description)

    def _run_teacher(self, batch: Batch) -> None:
        record_teacher(self.forward, batch, self.teacher_lm_head, self.kept_layers)

    def _route_examples(self, token_count: int, progress: Progress) -> None:
        with self.forward.enable_adapters(True):
            self.selector.route_examples(token_count, progress)

    def create_crystal(self, concept_id: str | None, progress: Progress) -> Crystal:
        """Return the LoRA of one concept of `selection.splits`, or with None that of the whole selection."""
        concepts, splits = self._get_concepts(concept_id)
        is_single_task = len(splits) == 1 and self.initial is self.underlying and self.replay is None
        if is_single_task and all(split.is_held_out for split in splits.values()):
            crystal = self._fit_crystal(concepts, splits, progress, is_sample=True)
            if crystal is not None:
                return crystal
        self._route_examples(self.settings.max_tokens, progress)
        if concept_id is None:
            self.selection = self.selector.select_concepts()
        crystal = self._fit_crystal(*self._get_concepts(concept_id), progress, is_sample=False)
        assert crystal is not None
        return crystal

    def _get_concepts(self, concept_id: str | None) -> tuple[list[Concept], dict[str, Split]]:
        """Concepts that are only mixed into the examples of others belong to every LoRA."""
        ids = list(self.selection.splits) if concept_id is None else [concept_id]
        concepts = [c for c in self.selection.concepts if c.id in ids or c.id not in self.selection.splits]
        return concepts, {id: self.selector.create_split(self.concepts[id]) for id in ids}

    def _fit_crystal(
        self, concepts: Sequence[Concept], splits: dict[str, Split], progress: Progress, *, is_sample: bool
    ) -> Crystal | None:
        """With `is_sample`, skip distillation, and return None unless the closed-form fit is close."""
        forward, settings = self.forward, self.settings
        groups = [split.fitted for split in splits.values()]
        task_examples = [example for group in groups for example in group]
        generic = self.generic
        if is_sample:
            generic = Split(
                take_examples(iter(generic.fitted), _SAMPLE_GENERIC_TOKENS),
                take_examples(iter(generic.evaluated), _SAMPLE_GENERIC_HELD_OUT_TOKENS),
            )
        negatives = generate_negatives(generic.fitted, task_examples, random.Random(settings.seed))
        protected = list(islice(negatives, 0 if settings.epsilon is None else len(generic.fitted)))
        if self.replay is not None and settings.epsilon is not None:
            groups.append(self.replay.fitted)
        # Undoing another LoRA on the concepts' examples takes as much rank again.
        rank = sum(concept.edit.rank for concept in concepts) * (1 if self.initial is self.underlying else 2)
        with forward.enable_adapters(False), forward.apply_lora(self.initial.lora):
            for batch in create_batches(generic.evaluated, min_fill=0.6):
                record_teacher(forward, batch, self.lm_head)
            cache_student_states(forward, protected)
            if self.initial is not self.underlying:
                cache_student_states(forward, [example for split in splits.values() for example in split.examples])
            regressions = fit_modules(forward, self.modules, groups, protected, min(rank, settings.max_rank), progress)
            fitted = {name: regression.compute_factors() for name, regression in regressions.items()}
            result = self._measure_change(fitted, splits, generic)
            if not result.is_close(settings):
                if is_sample:
                    return None
                examples = [example for group in groups for example in group]
                distilled = distill_modules(forward, self.lm_head, regressions, examples, negatives, settings, progress)
                result = self._measure_change(self._limit_change(distilled), splits, generic)
                if result.change is not distilled:
                    # Distillation did not reach the trust region, and the scaled fit can then be the closer one.
                    scaled_fit = self._measure_change(self._limit_change(fitted), splits, generic)
                    result = min(result, scaled_fit, key=lambda measured: measured.max_kl)
        lora = add_loras(self.initial.lora, move_lora(result.change, "cpu"))
        report = self._create_report(concepts, lora, regressions, result, self._measure_classifiers(splits))
        return Crystal.from_model(lora, (*self.initial.concepts, *report.concepts), report, forward.model)

    def _measure_change(self, change: Lora, splits: dict[str, Split], generic: Split) -> _MeasuredChange:
        with self.forward.apply_lora(change):
            gaps: dict[str | None, Gap] = {id: measure_gap(self.forward, splits[id], self.lm_head) for id in splits}
            if self.replay is not None:
                gaps[None] = measure_gap(self.forward, self.replay, self.lm_head)
            generic_gap = measure_gap(self.forward, generic, self.lm_head)
        logger.debug("KL: %s; on generic text: %.4f", [round(gap.kl, 4) for gap in gaps.values()], generic_gap.kl)
        return _MeasuredChange(change, gaps, generic_gap)

    def _limit_change(self, change: Lora) -> Lora:
        """Scale `change` down until it is inside the trust region of Eq. 8."""
        while (epsilon := self.settings.epsilon) is not None:
            with self.forward.apply_lora(change):
                quadratic_form = 2 * measure_gap(self.forward, self.generic, self.lm_head).kl
            if not quadratic_form > epsilon:
                break
            logger.debug("the change uses %.3g of the trust region", quadratic_form / epsilon)
            change = scale_lora(change, 0.99 * (epsilon / quadratic_form) ** 0.5)
        return change

    def _measure_drift(self, lora: Lora) -> Gap:
        """Return the gap from the base model, and not from the initial LoRA, on held-out generic text."""
        forward, examples = self.forward, [replace(example) for example in self.generic.evaluated]
        with forward.enable_adapters(False):
            lm_head = forward.get_lm_head({})
            for batch in create_batches(examples):
                record_teacher(forward, batch, lm_head)
            with forward.apply_lora(lora):
                cache_student_states(forward, examples)
                return measure_gap(forward, Split(self.generic.fitted, examples), self.lm_head)

    def _measure_classifiers(self, splits: dict[str, Split]) -> dict[str | None, float]:
        """Return, for each concept with a classifier of labels, the KL from the routed model to its edit alone."""
        gates, engine = {id: self.concepts[id].gate for id in splits}, self.concepts.adapter.engine
        ids = [id for id, gate in gates.items() if isinstance(gate, KeyGate) and gate.classifier]
        auxiliary = AuxiliaryForward(partial(create_forward_without_classifiers, engine.parameters, engine.library))
        with self.forward.enable_adapters(True), run_auxiliary(auxiliary):
            return {id: measure_gap(self.forward, splits[id], self.teacher_lm_head, is_cached=False).kl for id in ids}

    def _create_report(
        self,
        concepts: Sequence[Concept],
        lora: Lora,
        regressions: dict[str, Regression],
        result: _MeasuredChange,
        classifier_kls: dict[str | None, float],
    ) -> CrystalReport:
        _, gaps, generic_gap = result
        drift, max_kl = self._measure_drift(lora) if self.initial.lora else generic_gap, self.settings.max_kl
        by_concept = {id: gap for id, gap in gaps.items() if id is not None}
        subjects = {id: "the replay" if id is None else format_concept(self.concepts[id]) for id in gaps}
        layers_prefix = self.forward.module_names[self.forward.layers] + "."
        notes = [f"{subjects[id]} is evaluated on its fitted rows" for id, gap in gaps.items() if not gap.held_out]
        notes += [
            f"{subjects[id]} has a classifier of labels, which a LoRA cannot contain, so its KL of {kl:.3f} is allowed "
            "besides `max_kl`; score the crystal on test rows, where it can be less accurate than this report shows"
            for id, kl in classifier_kls.items()
        ]
        notes += [
            f"the earlier LoRA changes {name}, which some servers reject"
            for name in lora
            if not name.startswith(layers_prefix)
        ]
        return CrystalReport(
            concepts=[concept.id for concept in concepts],
            gap=pool_gaps(list(by_concept.values())),
            by_concept=by_concept,
            replay=gaps.get(None),
            drift=drift.loss_change,
            drift_kl=drift.kl,
            trust_region=2 * generic_gap.kl,
            epsilon=self.settings.epsilon,
            rank=get_max_rank(lora),
            rank_needed=max(regression.required_rank for regression in regressions.values()),
            losses=[
                f"{subjects[id]} has a KL of {gap.kl:.3f}, above `max_kl` ({max_kl:g}), and agrees on "
                f"{gap.agreement:.0%} of rows"
                for id, gap in gaps.items()
                if not gap.kl <= max_kl + classifier_kls.get(id, 0.0)
            ],
            notes=self.selection.notes + self.notes + notes,
        )
