"""Adding and correcting facts: keys, then vectors, then a verification of every row with the real router."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..concepts.device import use_plain_tensors
from ..concepts.facts import FactTable, create_uids
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..data import Columns, Rows, Source, read_prompts, read_rows
from ..evolution.engine import EvolutionEngine
from ..evolution.negative_prompts import NegativePrompts, compute_negative_prompts, exclude_negatives
from ..evolution.negatives import add_key_space
from ..modeling.runner import DecoderRunner
from ..routing.keys import THRESHOLD_NAMES, RoutingKeys
from ..routing.tokens import TokenBatch
from ..utils.distributed import run_locally
from ..utils.progress import Progress, add_stage_suffix
from .fact_answers import AnswerLearner
from .fact_keys import GenericRequests, create_phrasing_keys, fit_thresholds, merge_keys
from .fact_rows import FactUpdate, encode_phrasings, group_phrasings, validate_rows
from .fact_training import FactTrainer
from .fact_verification import RowOutcome, describe_superseded, verify_rows

logger = logging.getLogger(__name__)

_LAYER_DEPTHS = (0.93, 0.87, 0.8, 0.73)
_MAX_LOGGED_ROWS = 20


class AddedFacts(list[str]):
    """The ids of the facts that `add_facts` added or corrected, in the order of their first rows.

    Attributes:
        not_learned: A message for each row whose prompt does not give the answer under greedy decoding. Its
            fact is left as it was, unless the row is in `collisions` too.
        failed_corrections: The ids of the existing facts that keep their earlier answer for that reason.
        superseded: A message for each earlier answer that a row replaces.
        collisions: A message for each row that conflicts with another row, fact, concept or negative prompt.
        learned_count: The number of distinct rows whose prompt gives the answer.
    """

    def __init__(
        self, ids: Iterable[str] = (), not_learned: Iterable[str] = (), collisions: Iterable[str] = ()
    ) -> None:
        super().__init__(ids)
        self.not_learned, self.collisions = list(not_learned), list(collisions)
        self.failed_corrections: list[str] = []
        self.superseded: list[str] = []
        self.learned_count = 0


def add_facts(
    engine: EvolutionEngine,
    runner: DecoderRunner,
    source: Source | Rows,
    tokenizer: PreTrainedTokenizerBase,
    negatives: Source | Rows | Iterable[str] | None,
    progress: Progress,
) -> AddedFacts:
    """Implement `RCEModel.add_facts`, which describes the arguments."""
    if engine.config.gate == "learned":
        raise ValueError("facts are routed by keys, so they need gate='discriminant', but got gate='learned'")
    if runner.is_sharded:
        raise ValueError("facts cannot be added to a model that FSDP has sharded; load the adapter in one process")
    with engine.isolate_thread(), run_locally(), use_plain_tensors(runner.device), runner.disable_concepts():
        validate_rows(rows := read_rows(source), engine.library.facts)
        prompts = [] if negatives is None else read_prompts(negatives, Columns(chat=rows.chat))
        runner.tokenizer = tokenizer
        library = add_key_space(engine.library, runner)
        assert library.space is not None
        phrasings = encode_phrasings(rows, library.space, runner)
        library = replace(library, space=runner.add_encoder(library.space, engine.config.encoder))
        keys, requests = create_phrasing_keys(runner, library, phrasings, progress)
        updates, collisions = group_phrasings(phrasings, keys.uid.tolist(), library.facts)
        generic = GenericRequests(runner, library, phrasings, keys.uid)
        negative_prompts = compute_negative_prompts(runner, library, prompts) if prompts else None
        builder = _TableBuilder.from_updates(runner, library, updates, keys, generic, negative_prompts)
        learner = AnswerLearner(FactTrainer(runner, library, builder.layers), progress)
        vectors, outcomes = _learn_and_verify(engine, builder, learner, updates)
        failed_ids = _find_failed_ids(outcomes)
        learned = [update for update in updates if update.id not in failed_ids]
        superseded = describe_superseded(library, learned, requests, engine.config.strictness)
        if learned:
            updated = builder.create_library(learned, vectors)
            engine.finish_candidate()
            engine.set_library(updated.finalize_concepts())
    result = AddedFacts(
        (update.id for update in learned),
        (
            f"{o.phrasing.origin}: the model does not give the answer of fact {o.fact_id!r}"
            + (", so that fact is left as it was" if o.fact_id in failed_ids else "")
            for o in outcomes
            if not o.is_correct
        ),
        collisions + [outcome.collision for outcome in outcomes if outcome.collision],
    )
    result.failed_corrections = [update.id for update in updates if update.is_correction and update.id in failed_ids]
    result.superseded = superseded
    result.learned_count = sum(outcome.is_correct and outcome.fact_id not in failed_ids for outcome in outcomes)
    for messages in (result.not_learned, result.collisions):
        for message in messages[:_MAX_LOGGED_ROWS]:
            logger.warning("%s", message)
        if len(messages) > _MAX_LOGGED_ROWS:
            logger.warning("and %d more rows", len(messages) - _MAX_LOGGED_ROWS)
    for message in result.superseded[:_MAX_LOGGED_ROWS]:
        logger.info("%s", message)
    return result


def _select_layers(runner: DecoderRunner, library: Library) -> tuple[int, ...]:
    """Return distinct late layers, none of which is below the layer at which the route is known."""
    lowest = LibraryForward(library, TokenBatch.from_input_ids(torch.zeros(1, 1, dtype=torch.long))).routing_layer
    layers = [layer_count := len(runner.decoder.layers)]
    for depth in _LAYER_DEPTHS:
        layers.append(max(min(round(depth * layer_count), layers[-1] - 1), lowest))
    return tuple(sorted(set(layers[1:])))


@dataclass(frozen=True)
class _TableBuilder:
    """Creates the library that has some of the updates of one call. `keys` has an entry for each row."""

    runner: DecoderRunner
    library: Library
    layers: tuple[int, ...]
    keys: RoutingKeys
    generic: GenericRequests
    negatives: NegativePrompts | None

    @classmethod
    def from_updates(
        cls,
        runner: DecoderRunner,
        library: Library,
        updates: Sequence[FactUpdate],
        keys: RoutingKeys,
        generic: GenericRequests,
        negatives: NegativePrompts | None,
    ) -> "_TableBuilder":
        indices, groups = _number_facts(library.facts, updates), dict[int, int]()
        for update in updates:
            groups |= dict.fromkeys(update.row_indices, indices[update.id])
        keys = replace(keys, group=torch.tensor([groups[row_index] for row_index in range(len(keys))]))
        layers = _select_layers(runner, library) if library.facts is None else library.facts.layers
        return cls(
            runner, library, layers, fit_thresholds(keys, library.facts, generic, runner.device), generic, negatives
        )

    def create_library(self, updates: Sequence[FactUpdate], vectors: Mapping[str, Tensor]) -> Library:
        table, indices = self.library.facts, _number_facts(self.library.facts, updates)
        numbers = torch.tensor([indices[update.id] for update in updates])
        answer_lengths = torch.zeros(len(indices), dtype=torch.long)
        answer_lengths[numbers] = torch.tensor([len(update.latest.answer_ids) for update in updates])
        pairs = sorted((p.row_index, indices[update.id]) for update in updates for p in update.phrasings.values())
        row_indices, groups = torch.tensor(pairs).unbind(1)
        new_keys = replace(self.keys.select_rows(row_indices), group=groups)
        keys = merge_keys(table, new_keys, answer_lengths, self.generic)
        is_updated = answer_lengths[keys.group] > 0
        excluded, library = exclude_negatives(
            self.runner, self.library, keys.select_rows(is_updated), self.negatives, is_fact=True
        )
        keys = replace(
            keys,
            **{name: getattr(keys, name).index_put((is_updated,), getattr(excluded, name)) for name in THRESHOLD_NAMES},
        )

        all_vectors = torch.zeros(len(indices), len(self.layers), library.layout.hidden_size, dtype=torch.float16)
        revisions, retired = torch.zeros(len(indices), 2, dtype=torch.long), library.retired_revisions
        revisions[numbers] = create_uids(len(updates), 2)
        if table is not None:
            corrected = numbers[numbers < len(table)]
            all_vectors[: len(table)], revisions[: len(table)] = table.vectors, table.revisions
            revisions[corrected, 1], retired = (
                create_uids(len(corrected)),
                retired.union(table.revisions[corrected, 1].tolist()),
            )
        all_vectors[numbers] = torch.stack([vectors[update.id] for update in updates])
        facts = FactTable(tuple(indices), self.layers, all_vectors, keys, revisions, table.saved_ids if table else {})
        return replace(library, facts=facts, retired_revisions=retired).reactivate_fact_keys(set(new_keys.uid.tolist()))


def _number_facts(table: FactTable | None, updates: Sequence[FactUpdate]) -> dict[str, int]:
    """Return the index of each id in the table that has `updates` too."""
    ids = (*(table.ids if table else ()), *(update.id for update in updates if not update.is_correction))
    return {id: index for index, id in enumerate(ids)}


def _find_failed_ids(outcomes: Iterable[RowOutcome]) -> set[str]:
    return {outcome.fact_id for outcome in outcomes if not outcome.is_correct and outcome.collision is None}


def _learn_and_verify(
    engine: EvolutionEngine, builder: _TableBuilder, learner: AnswerLearner, updates: Sequence[FactUpdate]
) -> tuple[dict[str, Tensor], list[RowOutcome]]:
    """Return the vectors by fact id, and the outcome of each row. A fact that fails on a row is trained again."""
    vectors = learner.learn_answers(updates)
    outcomes = verify_rows(engine, learner.trainer, builder.create_library(updates, vectors), updates, learner.progress)
    if failed_ids := _find_failed_ids(outcomes.values()):
        failed = [update for update in updates if update.id in failed_ids]
        retry = AnswerLearner(replace(learner.trainer, is_retry=True), add_stage_suffix(learner.progress, "again"))
        vectors |= retry.relearn_answers(failed, vectors, outcomes)
        outcomes |= verify_rows(engine, retry.trainer, builder.create_library(updates, vectors), failed, retry.progress)
    unreliable_ids = learner.find_unreliable_ids([update for update in updates if update.has_unseen_phrasings], vectors)
    outcomes |= {index: o._replace(is_correct=False) for index, o in outcomes.items() if o.fact_id in unreliable_ids}
    return vectors, [outcomes[row_index] for row_index in sorted(outcomes)]
