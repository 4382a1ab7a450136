"""Checking rows with the real router. Routing is causal, so one teacher-forced pass predicts greedy decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..concepts.device import get_router
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..data import IGNORE_INDEX
from ..evolution.engine import EvolutionEngine
from ..evolution.planning import create_inference_forward
from ..evolution.runner import pad_sequences
from ..routing.features import Requests
from ..routing.router import create_known_embedder
from ..routing.tokens import TokenBatch
from ..utils.progress import Progress
from .fact_rows import FactUpdate, Phrasing
from .fact_training import FactSequence, FactTrainer, compute_margins, create_shift_labels

_BATCH_TOKENS = 1024
_AUTOCAST_MARGIN = 1.0
"""A pass in bfloat16 verifies a token of a float32 model only if its logit leads by this much."""


class RowOutcome(NamedTuple):
    """Whether a row gets its answer, a message if its prompt is not routed to its fact, and where its route starts."""

    phrasing: Phrasing
    fact_id: str
    is_correct: bool
    collision: str | None
    sequence: FactSequence


def verify_rows(
    engine: EvolutionEngine, trainer: FactTrainer, library: Library, updates: Sequence[FactUpdate], progress: Progress
) -> dict[int, RowOutcome]:
    """Return the outcome of each phrasing of `updates` under `library`, by row index."""
    rows = [(phrasing, update) for update in updates for phrasing in update.phrasings.values()]
    rows.sort(key=lambda row: -len(row[0].prompt_ids) - len(row[1].latest.answer_ids))
    sequences = [FactSequence(p.prompt_ids, update.latest.answer_ids, len(p.prompt_ids) - 1) for p, update in rows]
    results: list[tuple[list[int], bool]] = []
    while (start := len(results)) < len(rows):
        size = max(_BATCH_TOKENS // len(sequences[start].prompt_ids + sequences[start].answer_ids), 1)
        results += _evaluate_sequences(engine, trainer, library, sequences[start : start + size])
        progress("verifying rows", len(results), len(rows))
    outcomes = {}
    for (phrasing, update), sequence, (targets, is_correct) in zip(rows, sequences, results, strict=True):
        collision = _describe_route(library, phrasing, update.id, targets[-1])
        routed = sequence if collision else sequence._replace(start_position=targets.index(targets[-1]))
        outcomes[phrasing.row_index] = RowOutcome(phrasing, update.id, is_correct, collision, routed)
    return outcomes


def describe_superseded(
    library: Library, updates: Sequence[FactUpdate], requests: Requests, strictness: float
) -> list[str]:
    """Return a message for each correction, and for each new prompt that a concept or another fact answered.

    `requests` has an entry for each row of the call.
    """
    messages = [f"{u.latest.origin}: the answer of fact {u.id!r} is replaced" for u in updates if u.is_correction]
    if not updates or (router := get_router(library, device := torch.device("cpu"))) is None:
        return messages
    rows = [(phrasing, update.id) for update in updates for phrasing in update.phrasings.values()]
    requests = requests.select_rows([phrasing.row_index for phrasing, _ in rows]).to(device)
    indices = router.match_requests(requests, None, create_known_embedder(requests), strictness).key_index
    for (phrasing, fact_id), index in zip(rows, indices.tolist(), strict=True):
        if index >= 0 and (owner := _describe_target(library, int(router.targets[index]))) != f"fact {fact_id!r}":
            messages.append(f"{phrasing.origin}: {owner} answered this prompt, which now gets fact {fact_id!r}")
    return messages


def _describe_target(library: Library, target: int) -> str:
    if target < len(library):
        return f"concept {library.ids[target]}"
    assert library.facts is not None
    return f"fact {library.facts.ids[target - len(library)]!r}"


def _describe_route(library: Library, phrasing: Phrasing, fact_id: str, target: int) -> str | None:
    if target < 0:
        return f"{phrasing.origin}: the key of fact {fact_id!r} does not accept its own prompt"
    if (owner := _describe_target(library, target)) == f"fact {fact_id!r}":
        return None
    return f"{phrasing.origin}: the prompt of fact {fact_id!r} is routed to {owner}"


def _evaluate_sequences(
    engine: EvolutionEngine, trainer: FactTrainer, library: Library, sequences: Sequence[FactSequence]
) -> list[tuple[list[int], bool]]:
    """Return, for each sequence, the router's target at each token of the prompt and whether the answer is greedy."""
    forwards: list[LibraryForward] = []

    def create_forward(batch: TokenBatch) -> LibraryForward:
        forwards.append(create_inference_forward(engine.parameters, library, batch))
        return forwards[-1]

    inputs = pad_sequences([sequence.prompt_ids + sequence.answer_ids[:-1] for sequence in sequences])
    with trainer.use_autocast(inputs):
        hidden_states = trainer.runner.compute_last_hidden_state(inputs | {"use_cache": False}, create_forward, {})
    labels = create_shift_labels(sequences, [0] * len(sequences)).to(hidden_states.device)
    label_mask, targets = labels != IGNORE_INDEX, forwards[-1].targets
    head, weight = trainer.heads
    _, margins = compute_margins(head, hidden_states[label_mask], labels[label_mask], weight)
    min_margin = 0.0 if weight is head.weight else _AUTOCAST_MARGIN
    assert targets is not None
    parts = zip(sequences, targets.tolist(), margins.cpu().split([len(s.answer_ids) for s in sequences]), strict=True)
    return [(row[: len(s.prompt_ids)], bool((margins > min_margin).all())) for s, row, margins in parts]
