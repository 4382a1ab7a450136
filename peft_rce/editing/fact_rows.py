"""Rows as phrasings of facts: their tokens, and the fact to which each belongs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..concepts.facts import MAX_FACT_ID_LENGTH, MAX_FACT_KEYS, FactTable, check_fact_count
from ..data import IGNORE_INDEX, DataError, Row, Rows
from ..data.examples import encode_row
from ..evolution.prompts import PromptParts, compute_digest, split_prompt
from ..routing.space import KeySpace

MAX_ANSWER_TOKENS = 256
MAX_ROW_TOKENS = 4096


class Phrasing(NamedTuple):
    """One row. `answer_ids` end with a stop token, and `parts` are those of the last user turn of `prompt_ids`."""

    row_index: int
    origin: str
    id: str | None
    prompt_ids: list[int]
    answer_ids: list[int]
    parts: PromptParts

    @property
    def digest(self) -> int:
        return compute_digest(self.parts.input_ids)


@dataclass
class FactUpdate:
    """The rows of one call that belong to one fact.

    Attributes:
        id: The fact's id.
        is_correction: Whether the library has the fact already.
        latest: The last row, whose answer the fact gets.
        phrasings: The last row of each prompt, by digest.
    """

    id: str
    is_correction: bool
    latest: Phrasing
    phrasings: dict[int, Phrasing] = field(default_factory=dict)


def validate_rows(rows: Rows, table: FactTable | None) -> None:
    """Raise `ValueError` for rows that cannot be facts or that are too many. Nothing is tokenized."""
    if len(rows) > MAX_FACT_KEYS:
        raise DataError(f"{rows.name} has {len(rows)} rows, but a library has at most {MAX_FACT_KEYS} phrasings")
    ids, prompts = set(() if table is None else table.ids), set()
    for row in rows:
        if not row.prompt:
            raise DataError(f"{row.origin}: a fact needs a prompt and a completion, but this row is unlabeled text")
        if row.id is None:
            prompts.add(hash(row.prompt if isinstance(row.prompt, str) else repr(row.prompt[-1])))
        elif len(row.id) > MAX_FACT_ID_LENGTH or not row.id.isprintable():
            raise DataError(f"{row.origin}: a fact id must be 1 to {MAX_FACT_ID_LENGTH} printable characters")
        else:
            ids.add(row.id)
    check_fact_count(max(len(ids), len(prompts)), len(rows))


def encode_phrasing(row_index: int, row: Row, space: KeySpace, tokenizer: PreTrainedTokenizerBase) -> Phrasing:
    """Return the tokens of `row`. In a conversation, the last assistant turn is the answer to all that precedes it."""
    sequence = encode_row(row, tokenizer)[-1]
    start = max(index for index, label in enumerate(sequence.labels) if label == IGNORE_INDEX) + 1
    prompt_ids, answer_ids = sequence.ids[:start], sequence.ids[start:]
    # The router releases a route at the first stop token, so nothing after it can be learned.
    length = next((index + 1 for index, id in enumerate(answer_ids) if id in space.stop_ids), len(answer_ids))
    parts = split_prompt(prompt_ids, space, tokenizer)
    return Phrasing(row_index, row.origin, row.id, prompt_ids, answer_ids[:length], parts)


def encode_phrasings(
    rows: Iterable[Row], space: KeySpace, tokenizer: PreTrainedTokenizerBase, context_length: int
) -> list[Phrasing]:
    """Return the tokens of `rows`, or raise `DataError` for the first row that is too long."""
    phrasings, max_length = [], min(context_length, MAX_ROW_TOKENS)
    for row_index, row in enumerate(rows):
        phrasings.append(phrasing := encode_phrasing(row_index, row, space, tokenizer))
        if (length := len(phrasing.answer_ids)) > MAX_ANSWER_TOKENS:
            raise DataError(
                f"{row.origin}: the answer of a fact has at most {MAX_ANSWER_TOKENS} tokens, but got {length}"
            )
        if (length := length + len(phrasing.prompt_ids)) > max_length:
            raise DataError(f"{row.origin}: a fact has at most {max_length} tokens with its prompt, but got {length}")
    return phrasings


def find_prompt_owners(table: FactTable | None, digests: Sequence[int]) -> dict[int, list[str]]:
    """Return, by digest, the ids of the facts that have that prompt. The last one answers it."""
    owners: dict[int, list[str]] = defaultdict(list)
    if table is not None:
        is_found = torch.isin(table.keys.digest, torch.tensor(digests, dtype=torch.long))
        found = table.keys.select(is_found & table.phrasing_mask)
        for digest, index in zip(found.digest.tolist(), found.group.tolist(), strict=True):
            owners[digest].append(table.ids[index])
    return owners


def group_phrasings(phrasings: Sequence[Phrasing], table: FactTable | None) -> tuple[list[FactUpdate], list[str]]:
    """Return the update of each fact in the order of its first row, and the rows that contradict each other."""
    digests = [phrasing.digest for phrasing in phrasings]
    owners = {digest: ids[-1] for digest, ids in find_prompt_owners(table, digests).items()}
    updates: dict[str, FactUpdate] = {}
    collisions = []
    for phrasing, digest in zip(phrasings, digests, strict=True):
        fact_id = phrasing.id or owners.get(digest) or f"fact-{digest:016x}"
        if (owner := owners.get(digest, fact_id)) != fact_id:
            collisions.append(f"{phrasing.origin}: fact {fact_id!r} takes over this prompt from fact {owner!r}")
        owners[digest] = fact_id
        is_correction = table is not None and fact_id in table.indices
        update = updates.setdefault(fact_id, FactUpdate(fact_id, is_correction, phrasing))
        if update.latest.answer_ids != phrasing.answer_ids:
            collisions.append(
                f"{phrasing.origin}: the answer of fact {fact_id!r} differs from that of {update.latest.origin}, "
                "and replaces it"
            )
        update.latest = update.phrasings[digest] = phrasing
    return list(updates.values()), collisions
