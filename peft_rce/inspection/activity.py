"""The gates of concepts on given data: by task, by row and by token."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import pairwise
from statistics import fmean

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..concepts.forward import LibraryForward
from ..data import IGNORE_INDEX, DataError, Example, ReasonCounter, Rows
from ..data.examples import encode_row, truncate_sequence
from ..evaluation.routes import route_sequences
from ..loading import get_context_length
from ..tuner.concepts import Concepts
from ..tuner.model import concepts_of
from ..utils.progress import Progress

MAX_TRACED_ROWS = 64
MAX_EXAMPLE_ROWS = 4
MAX_TOP_ROWS = 3
REUSE_THRESHOLD = 0.1
"""The mean gate on a task's completions from which a concept counts as used by that task."""

_MAX_CHARACTER_TOKENS = 4


@dataclass(frozen=True)
class TracedToken:
    """The text and the routing of one token."""

    text: str
    """Empty if the token starts a multi-token character, which is assigned to its last token."""
    answer: bool
    """Whether the token is part of the completion."""
    gates: dict[str, float]
    """The gates that are not zero, by concept id."""
    fact: str | None = None
    """The id of the fact that applies to the token."""


@dataclass(frozen=True)
class TracedRow:
    """The routing of one row of a task."""

    task: str
    origin: str
    shares: dict[str, float]
    """Each concept's mean gate at the positions that predict the completion, where it is not zero."""
    tokens: list[TracedToken]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


@dataclass(frozen=True)
class TaskActivity:
    """The routing of the traced rows of one task."""

    name: str
    rows: int
    """The number of traced rows."""
    shares: dict[str, float]
    """The mean of its rows' shares, largest first."""
    examples: list[TracedRow]
    notes: list[str]
    """The counts of dropped and truncated rows."""
    fact_share: float = 0.0
    """The mean fraction of a row's completion to which a fact applies."""

    @property
    def base_fraction(self) -> float:
        """The fraction of completion tokens to which no concept or fact applies."""
        return max(1 - sum(self.shares.values()) - self.fact_share, 0.0)


@dataclass(frozen=True)
class Activity:
    """The result of `trace_tasks`."""

    tasks: list[TaskActivity]
    reuse: dict[str, int]
    """The number of tasks that use each concept (section 8.3)."""
    top: dict[str, list[TracedRow]]
    """The rows with the highest mean gate of each concept, in descending order (appendix C)."""


def trace_tasks(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Mapping[str, Rows],
    limit: int,
    max_length: int,
    progress: Progress,
) -> Activity:
    """Record the gates on up to `limit` rows of each task. The model is unchanged."""
    concepts, max_length = concepts_of(model), min(max_length, get_context_length(model.config) or max_length)
    samples = {name: _sample_rows(rows, tokenizer, limit, max_length) for name, rows in tasks.items()}
    activities, top = [], {id: list[TracedRow]() for id in concepts.library.ids}
    for name, (sample, notes) in samples.items():
        rows = []
        for origin, example in sample:
            rows.append(_trace_row(concepts, tokenizer, name, origin, example))
            progress(f"tracing {name}", len(rows), len(sample))
        shares = _index_by_id(list(top), [fmean(row.shares.get(id, 0.0) for row in rows) for id in top])
        examples = [rows[index] for index in _sample_indices(len(rows), MAX_EXAMPLE_ROWS)]
        fact_share = round(fmean(map(_compute_fact_share, rows)), 4)
        activities.append(TaskActivity(name, len(rows), shares, examples, notes, fact_share))
        top = {id: _select_top_rows(earlier + rows, id) for id, earlier in top.items()}
    reuse = {id: sum(task.shares.get(id, 0.0) >= REUSE_THRESHOLD for task in activities) for id in top}
    return Activity(activities, reuse, top)


def _sample_indices(count: int, limit: int) -> list[int]:
    """Return up to `limit` evenly spaced indices, since the first rows of a sorted file are not representative."""
    sample_size = min(count, limit)
    return [index * count // sample_size for index in range(sample_size)]


def _sample_rows(
    rows: Rows, tokenizer: PreTrainedTokenizerBase, limit: int, max_length: int
) -> tuple[list[tuple[str, Example]], list[str]]:
    selected_indices, sample, notes = set(_sample_indices(len(rows), limit)), [], ReasonCounter()
    for index, row in enumerate(rows):
        if index not in selected_indices:
            continue
        tokens = encode_row(row, tokenizer)[-1]
        if (example := truncate_sequence(tokens, max_length)) is None:
            notes.add_row(f"dropped: the prompt alone reaches the limit of {max_length} tokens", row.origin)
            continue
        if len(tokens.ids) > max_length:
            notes.add_row(f"truncated at {max_length} tokens", row.origin)
        # A page may be shared, so it must not reveal local directories.
        sample.append((os.path.basename(row.origin), example))
    if not sample:
        raise DataError("; ".join([f"{rows.name} has no row left", *notes.lines()]))
    return sample, rows.dropped.lines() + notes.lines()


def _get_fact_ids(forward: LibraryForward) -> list[str | None]:
    """Return the id of the fact that applies to each token of one sequence."""
    library = forward.library
    if library.facts is None or forward.targets is None:
        return [None] * forward.batch.input_ids.shape[1]
    return [library.facts.ids[index] if index >= 0 else None for index in (forward.targets[0] - len(library)).tolist()]


def _index_by_id(ids: Sequence[str], values: list[float]) -> dict[str, float]:
    pairs = ((id, round(value, 4)) for id, value in zip(ids, values, strict=True) if value)
    return {id: value for id, value in sorted(pairs, key=lambda pair: -pair[1]) if value}


def _trace_row(
    concepts: Concepts, tokenizer: PreTrainedTokenizerBase, task: str, origin: str, example: Example
) -> TracedRow:
    forward, ids = route_sequences(concepts, [example["input_ids"]]), concepts.library.ids
    gates, answer_mask = forward.get_gates()[0].cpu(), [label != IGNORE_INDEX for label in example["labels"]]
    token_gates = [_index_by_id(ids, values) for values in gates.tolist()]
    texts = decode_tokens(example["input_ids"], tokenizer)
    tokens = list(map(TracedToken, texts, answer_mask, token_gates, _get_fact_ids(forward)))
    return TracedRow(task, origin, _index_by_id(ids, gates[:-1][answer_mask[1:]].mean(0).tolist()), tokens)


def _compute_fact_share(row: TracedRow) -> float:
    return fmean(token.fact is not None for token, following in pairwise(row.tokens) if following.answer)


def _select_top_rows(rows: list[TracedRow], concept_id: str) -> list[TracedRow]:
    def rank_row(row: TracedRow) -> tuple[float, float]:
        """Many rows have a share of exactly 1, so the mean gate over all tokens breaks ties."""
        mean_gate = fmean(token.gates.get(concept_id, 0.0) for token in row.tokens)
        return round(row.shares.get(concept_id, 0.0), 3), mean_gate

    return [row for row in nlargest(MAX_TOP_ROWS, rows, key=rank_row) if any(rank_row(row))]


def decode_tokens(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Yield the text of each token. Decoded alone, a token may lose its leading space or be an incomplete character."""

    def decode_range(first: int, end: int) -> str:
        return tokenizer.decode(ids[first:end], clean_up_tokenization_spaces=False)

    context_start = emitted_end = 0
    for end in range(1, len(ids) + 1):
        text = decode_range(context_start, end)
        if text.endswith("\ufffd") and end < len(ids) and end - emitted_end < _MAX_CHARACTER_TOKENS:
            yield ""
        else:
            yield text[len(decode_range(context_start, emitted_end)) :]
            context_start, emitted_end = emitted_end, end
