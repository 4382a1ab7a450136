"""Adding and correcting facts: keys, then vectors, then a verification of every row with the real router."""

import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase

from ..concepts.device import use_plain_tensors
from ..concepts.facts import FactTable
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..data import Columns, Rows, Source, encode_prompt, read_prompts, read_rows
from ..evolution.engine import EvolutionEngine
from ..evolution.negatives import add_key_space, read_requests, sample_passage
from ..evolution.prompts import replace_request
from ..modeling.runner import DecoderRunner
from ..routing.tokens import TokenBatch
from ..utils.distributed import run_locally
from ..utils.progress import Progress, add_stage_suffix
from .fact_keys import update_keys
from .fact_rows import FactUpdate, encode_phrasings, group_phrasings, validate_rows
from .fact_training import FactSequence, FactTrainer
from .fact_verification import RowOutcome, verify_rows

logger = logging.getLogger(__name__)

_LAYER_DEPTHS = (0.93, 0.87, 0.8, 0.73)
_MAX_TRAINED_PHRASINGS, _CONTEXT_COUNT, _SHORT_ANSWER_TOKENS = 8, 3, 10
_CORRECTION_TOKENS = 32
"""A short answer costs little, so its correction is trained in as many contexts as have this many answer tokens."""
_PASSAGE_TOKENS, _EARLY_TOKENS = 12, 2
_MAX_LOGGED_ROWS = 20


class AddedFacts(list[str]):
    """The ids of the facts that `add_facts` added or corrected, in the order of their first rows.

    Attributes:
        not_learned: A message for each row whose prompt does not give the answer under greedy decoding.
        collisions: A message for each row that conflicts with another row, fact, concept or negative prompt.
        learned_count: The number of distinct rows whose prompt gives the answer.
    """

    def __init__(
        self, ids: Iterable[str] = (), not_learned: Iterable[str] = (), collisions: Iterable[str] = ()
    ) -> None:
        super().__init__(ids)
        self.not_learned, self.collisions = list(not_learned), list(collisions)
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
        negative_ids = [encode_prompt(prompt, tokenizer)[-runner.context_length :] for prompt in prompts]
        runner.tokenizer = tokenizer
        library = add_key_space(engine.library, runner)
        assert library.space is not None
        phrasings = encode_phrasings(rows, library.space, tokenizer, runner.context_length)
        updates, collisions = group_phrasings(phrasings, library.facts)
        table, start_positions = _create_table(runner, library, updates, negative_ids, progress)
        library, outcomes = _learn_answers(
            engine, runner, replace(library, facts=table), updates, start_positions, progress
        )
        engine.finish_candidate()
        engine.set_library(replace(engine.library, space=library.space, facts=library.facts))
    result = AddedFacts(
        (update.id for update in updates),
        (
            f"{o.phrasing.origin}: the model does not give the answer of fact {o.fact_id!r}"
            for o in outcomes
            if not o.is_correct
        ),
        collisions + [outcome.collision for outcome in outcomes if outcome.collision],
    )
    result.learned_count = sum(outcome.is_correct for outcome in outcomes)
    for messages in (result.not_learned, result.collisions):
        for message in messages[:_MAX_LOGGED_ROWS]:
            logger.warning("%s", message)
        if len(messages) > _MAX_LOGGED_ROWS:
            logger.warning("and %d more rows", len(messages) - _MAX_LOGGED_ROWS)
    return result


def _select_layers(runner: DecoderRunner, library: Library) -> tuple[int, ...]:
    """Return distinct late layers, none of which is below the layer at which the route is known."""
    lowest = LibraryForward(library, TokenBatch.from_input_ids(torch.zeros(1, 1, dtype=torch.long))).routing_layer
    layers = [layer_count := len(runner.decoder.layers)]
    for depth in _LAYER_DEPTHS:
        layers.append(max(min(round(depth * layer_count), layers[-1] - 1), lowest))
    return tuple(sorted(set(layers[1:])))


def _create_table(
    runner: DecoderRunner,
    library: Library,
    updates: Sequence[FactUpdate],
    negative_prompts: Sequence[list[int]],
    progress: Progress,
) -> tuple[FactTable, dict[int, int]]:
    """Return the facts with the keys of `updates` but untrained, and by row index where each row's fact starts."""
    table = library.facts
    ids = (*(table.ids if table else ()), *(update.id for update in updates if not update.is_correction))
    indices, answer_lengths = {id: index for index, id in enumerate(ids)}, torch.zeros(len(ids), dtype=torch.long)
    answer_lengths[[indices[u.id] for u in updates]] = torch.tensor([len(u.latest.answer_ids) for u in updates])
    pairs = [(phrasing, indices[update.id]) for update in updates for phrasing in update.phrasings.values()]
    phrasings, groups = zip(*sorted(pairs, key=lambda pair: pair[0].row_index), strict=True)
    keys, positions = update_keys(runner, library, phrasings, groups, answer_lengths, negative_prompts, progress)
    start_positions = {phrasing.row_index: position for phrasing, position in zip(phrasings, positions, strict=True)}

    layers = _select_layers(runner, library) if table is None else table.layers
    vectors = torch.zeros(len(ids), len(layers), library.layout.hidden_size, dtype=torch.float16)
    if table is not None:
        vectors[: len(table)] = table.vectors
    return FactTable(ids, layers, vectors, keys), start_positions


def _learn_answers(
    engine: EvolutionEngine,
    runner: DecoderRunner,
    library: Library,
    updates: Sequence[FactUpdate],
    start_positions: Mapping[int, int],
    progress: Progress,
) -> tuple[Library, list[RowOutcome]]:
    """Train and verify `updates`. A fact that fails on a row is trained again, on its own prompts alone."""
    sequences = {update.id: _create_sequences(runner, update, start_positions) for update in updates}
    library = _train_vectors(runner, library, sequences, progress)
    outcomes = verify_rows(engine, runner, library, updates, progress)
    if failed_ids := {o.fact_id for o in outcomes.values() if not o.is_correct and o.collision is None}:
        failed, progress = (
            [update for update in updates if update.id in failed_ids],
            add_stage_suffix(progress, "again"),
        )
        sequences = {}
        for update in failed:
            phrasings = sorted(update.phrasings.values(), key=lambda phrasing: outcomes[phrasing.row_index].is_correct)
            sequences[update.id] = [
                FactSequence(phrasing.prompt_ids, update.latest.answer_ids, start_positions[phrasing.row_index])
                for phrasing in phrasings[: 4 * _MAX_TRAINED_PHRASINGS]
            ]
        library = _train_vectors(runner, library, sequences, progress)
        outcomes |= verify_rows(engine, runner, library, failed, progress)
    return library, [outcomes[row_index] for row_index in sorted(outcomes)]


def _train_vectors(
    runner: DecoderRunner, library: Library, sequences: Mapping[str, Sequence[FactSequence]], progress: Progress
) -> Library:
    """Return `library` with new vectors for the facts whose ids are the keys of `sequences`."""
    table = library.facts
    assert table is not None
    vectors, indices = table.vectors.clone(), torch.tensor([table.indices[fact_id] for fact_id in sequences])
    progress("training facts", completed := 0, len(sequences))
    for numbers, trained in FactTrainer(runner, library, table.layers).train_facts(list(sequences.values())):
        vectors[indices[numbers]] = trained
        progress("training facts", completed := completed + len(numbers), len(sequences))
    return replace(library, facts=replace(table, vectors=vectors))


def _create_sequences(
    runner: DecoderRunner, update: FactUpdate, start_positions: Mapping[int, int]
) -> list[FactSequence]:
    """Return the fact's own prompts, and other contexts if its answer must not depend on the words of those.

    A correction must also follow the earlier phrasings, whose text is not stored. A long answer or a chat reply tends
    to be copied from its context, which differs under another system prompt. A cloze prompt, which has no closing
    delimiter, can follow any text, and its key can accept some tokens early.
    """
    assert runner.tokenizer is not None
    latest, rng = update.latest, random.Random(0)
    phrasings = list(update.phrasings.values())[-_MAX_TRAINED_PHRASINGS:]
    sequences = [FactSequence(p.prompt_ids, latest.answer_ids, start_positions[p.row_index]) for p in phrasings]
    is_contextual = update.is_correction or latest.parts.is_chat or len(latest.answer_ids) > _SHORT_ANSWER_TOKENS
    is_cloze = not latest.parts.closing
    count = max(_CONTEXT_COUNT - len(sequences), 1) if is_contextual or is_cloze else 0
    if update.is_correction:
        count = max(count, _CORRECTION_TOKENS // len(latest.answer_ids))
    for index in range(count):
        if is_cloze:
            prompt = sample_passage(runner, rng)[:_PASSAGE_TOKENS]
        else:
            prompt = replace_request(latest.parts, rng.choice(read_requests()), runner.tokenizer)
        prompt = prompt[len(latest.answer_ids) - runner.context_length :]
        early_token_count = _EARLY_TOKENS if is_cloze and index % 2 == 0 else 0
        sequences.append(FactSequence(prompt, latest.answer_ids, max(len(prompt) - 1 - early_token_count, 0)))
    return sequences
