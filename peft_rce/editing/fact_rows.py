"""Rows as phrasings of facts: their tokens, and the fact to which each belongs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..concepts.facts import MAX_FACT_ID_LENGTH, MAX_FACT_KEYS, FactTable, check_fact_count, create_uids
from ..data import IGNORE_INDEX, DataError, Row, Rows
from ..data.end_tokens import find_end_token_replacements
from ..data.examples import encode_row
from ..evolution.prompts import PromptParts, split_prompt
from ..modeling.runner import DecoderRunner
from ..routing.space import KeySpace

MAX_ANSWER_TOKENS = 256
MAX_ROW_TOKENS = 4096
_MAX_TRAILER_LENGTH = 12


class Phrasing(NamedTuple):
    """One row. `answer_ids` end with a stop token, and `parts` are those of the last user turn of `routed_ids`.

    `routed_ids` are `prompt_ids` without what a chat template writes after the start of the reply.
    """

    row_index: int
    origin: str
    id: str | None
    prompt_ids: list[int]
    answer_ids: list[int]
    routed_ids: list[int]
    parts: PromptParts


@dataclass
class FactUpdate:
    """The rows of one call that belong to one fact.

    Attributes:
        id: The fact's id.
        is_correction: Whether the library has the fact already.
        latest: The last row, whose answer the fact gets.
        phrasings: The last row of each prompt, by the `uid` of its key.
        row_indices: All of its rows.
        has_unseen_phrasings: Whether the fact has earlier prompts that these rows do not repeat.
    """

    id: str
    is_correction: bool
    latest: Phrasing
    phrasings: dict[int, Phrasing] = field(default_factory=dict)
    row_indices: list[int] = field(default_factory=list)
    has_unseen_phrasings: bool = False


def validate_rows(rows: Rows, table: FactTable | None) -> None:
    """Raise `ValueError` for rows that cannot be facts or that are too many. Nothing is tokenized."""
    if len(rows) > MAX_FACT_KEYS:
        raise DataError(f"{rows.name} has {len(rows)} rows, but a library has at most {MAX_FACT_KEYS} phrasings")
    ids, prompts = set(() if table is None else table.ids), set()
    for row in rows:
        if not row.prompt:
            raise DataError(f"{row.origin}: a fact needs a prompt and a completion, but this row is unlabeled text")
        if row.id is None:
            prompts.add(hash(row.prompt if isinstance(row.prompt, str) else repr(row.prompt)))
        elif len(row.id) > MAX_FACT_ID_LENGTH or not row.id.isprintable():
            raise DataError(f"{row.origin}: a fact id must be 1 to {MAX_FACT_ID_LENGTH} printable characters")
        else:
            ids.add(row.id)
    check_fact_count(max(len(ids), len(prompts)), len(rows))


def _encode_phrasing(
    row_index: int, row: Row, space: KeySpace, tokenizer: PreTrainedTokenizerBase, end_tokens: Mapping[int, int]
) -> Phrasing:
    """Return the tokens of `row`. In a conversation, the last assistant turn is the answer to all that precedes it."""
    sequence = encode_row(row, tokenizer)[-1]
    start = max(index for index, label in enumerate(sequence.labels) if label == IGNORE_INDEX) + 1
    prompt_ids, answer_ids = sequence.ids[:start], [end_tokens.get(id, id) for id in sequence.ids[start:]]
    # The router releases a route at the first stop token, so nothing after it can be learned.
    length = next((index + 1 for index, id in enumerate(answer_ids) if id in space.stop_ids), len(answer_ids))
    ends = range(start, max(start - _MAX_TRAILER_LENGTH, 0), -1) if isinstance(row.prompt, list) else ()
    routed_ids = next(
        (prompt_ids[:end] for end in ends if split_prompt(prompt_ids[:end], space, None).is_chat), prompt_ids
    )
    parts = split_prompt(routed_ids, space, tokenizer)
    return Phrasing(row_index, row.origin, row.id, prompt_ids, answer_ids[:length], routed_ids, parts)


def encode_phrasings(rows: Iterable[Row], space: KeySpace, runner: DecoderRunner) -> list[Phrasing]:
    """Return the tokens of `rows`, or raise `DataError` for the first row that is too long."""
    tokenizer = runner.tokenizer
    assert tokenizer is not None
    phrasings, max_length = [], min(runner.context_length, MAX_ROW_TOKENS)
    end_tokens = find_end_token_replacements(runner.decoder.model, tokenizer)
    for row_index, row in enumerate(rows):
        phrasings.append(phrasing := _encode_phrasing(row_index, row, space, tokenizer, end_tokens))
        if (length := len(phrasing.answer_ids)) > MAX_ANSWER_TOKENS:
            raise DataError(
                f"{row.origin}: the answer of a fact has at most {MAX_ANSWER_TOKENS} tokens, but got {length}"
            )
        if (length := length + len(phrasing.prompt_ids)) > max_length:
            raise DataError(f"{row.origin}: a fact has at most {max_length} tokens with its prompt, but got {length}")
    return phrasings


def find_prompt_owners(table: FactTable | None, uids: Sequence[int]) -> dict[int, list[str]]:
    """Return, by `uid`, the ids of the facts that have that prompt. The last one answers it."""
    owners: dict[int, list[str]] = defaultdict(list)
    if table is not None:
        is_found = torch.isin(table.keys.uid, torch.tensor(uids, dtype=torch.long))
        found = table.keys.select_rows(is_found & table.phrasing_mask)
        for uid, index in zip(found.uid.tolist(), found.group.tolist(), strict=True):
            owners[uid].append(table.ids[index])
    return owners


def group_phrasings(
    phrasings: Sequence[Phrasing], uids: Sequence[int], table: FactTable | None
) -> tuple[list[FactUpdate], list[str]]:
    """Return the update of each fact in the order of its first row, and the rows that contradict each other."""
    owners = {uid: ids[-1] for uid, ids in find_prompt_owners(table, uids).items()}
    updates: dict[str, FactUpdate] = {}
    collisions = []
    for phrasing, uid in zip(phrasings, uids, strict=True):
        fact_id = phrasing.id or owners.get(uid) or f"fact-{int(create_uids()):016x}"
        if (owner := owners.get(uid, fact_id)) != fact_id:
            collisions.append(f"{phrasing.origin}: fact {fact_id!r} takes over this prompt from fact {owner!r}")
        owners[uid] = fact_id
        is_correction = table is not None and fact_id in table.indices
        update = updates.setdefault(fact_id, FactUpdate(fact_id, is_correction, phrasing))
        if update.latest.answer_ids != phrasing.answer_ids:
            collisions.append(
                f"{phrasing.origin}: the answer of fact {fact_id!r} differs from that of {update.latest.origin}, "
                "and replaces it"
            )
        update.latest = update.phrasings[uid] = phrasing
        update.row_indices.append(phrasing.row_index)
    for update in updates.values():
        if table is not None and update.is_correction:
            stored = table.keys.uid[table.find_keys([update.id]) & table.phrasing_mask]
            update.has_unseen_phrasings = not update.phrasings.keys() >= set(stored.tolist())
    return list(updates.values()), collisions
