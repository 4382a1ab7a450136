"""Exact match: a row is correct if greedy decoding returns its completion and then a stop token.

If the most likely token is correct at every position of the completion, greedy decoding returns the completion. One
teacher-forced forward pass therefore scores nearly every row. Decoding is needed only to report a wrong prediction,
and when the model may be producing the expected text with a different tokenization.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data import IGNORE_INDEX, Collator, DataError, Example, ReasonCounter, Row, Rows, Source, read_rows
from ..data.examples import encode_row
from ..data.templates import get_chat_template
from ..loading import get_context_length
from ..utils.batching import batch_by_length
from ..utils.progress import Progress, ignore_progress
from ..utils.validation import require_at_least
from .generation import decode_continuation, generate_greedy, get_stop_token_ids, use_evaluation_mode

EXTRA_TOKENS = 16
"""The number of tokens beyond the length of the target for which a wrong prediction is decoded."""
_CHUNK_ROWS = 2048
MAX_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Prediction:
    """The result of one row."""

    prediction: str | None
    """None for a wrong row that was not decoded."""
    target: str
    correct: bool


@dataclass(frozen=True)
class Scores:
    """The result of `exact_match`."""

    rows: list[Prediction]
    """The predictions, in file order."""
    notes: list[str]
    """The counts of dropped rows, by reason."""

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def accuracy(self) -> float:
        return sum(row.correct for row in self.rows) / self.count


@dataclass(frozen=True)
class EncodedRow:
    prompt: list[int]
    completion: list[int]
    """Ends with the stop token."""
    target: str
    chat: bool


def exact_match(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Source | Rows,
    *,
    limit: int | None = None,
    batch_size: int = 32,
    predictions: bool = True,
    progress: Progress = ignore_progress,
) -> Scores:
    """Score a model by exact match. In a conversation, the last assistant turn is scored.

    Args:
        model: The model.
        tokenizer: The model's tokenizer.
        data: Rows, or any source of `read_rows`.
        limit: The number of rows to score, from the start. By default all rows are scored.
        batch_size: The maximum number of rows in a forward pass.
        predictions: Whether to decode wrong predictions. The scores are the same without them, and are faster.
        progress: The progress callback.

    Returns:
        The prediction for each row, and notes on the rows that were dropped.

    Raises:
        ValueError: If `batch_size` or `limit` is less than 1.
        DataError: If a row is unlabeled text, or no row can be scored.
    """
    require_at_least("batch_size", batch_size, 1)
    require_at_least("limit", limit, 1)
    rows, skipped = read_rows(data), ReasonCounter()
    total = min(len(rows), limit or len(rows))
    scored: list[Prediction] = []
    progress("scoring", 0, total)
    for chunk in batched(encode_scored_rows(model, tokenizer, rows, limit, skipped), _CHUNK_ROWS):
        by_index: dict[int, Prediction] = {}
        for index, prediction in score_rows(model, tokenizer, chunk, batch_size, predictions):
            by_index[index] = prediction
            progress("scoring", len(scored) + len(by_index), total - skipped.counts.total())
        scored += [by_index[index] for index in range(len(chunk))]
    return Scores(scored, rows.dropped.lines() + skipped.lines())


def encode_scored_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Rows, limit: int | None, skipped: ReasonCounter
) -> Iterator[EncodedRow]:
    """Yield those of the first `limit` rows that fit in the context, and raise `DataError` if none does."""
    context_length = get_context_length(model.config)
    for row in islice(rows, limit):
        if not row.prompt:
            raise DataError(f"{row.origin}: exact match needs a prompt and a completion, and this is unlabeled text")
        encoded = _encode_last_completion(row, tokenizer)
        if context_length and len(encoded.prompt) + len(encoded.completion) > context_length:
            skipped.add_row(f"dropped: longer than the model's context of {context_length} tokens", row.origin)
        else:
            yield encoded
    if skipped.counts.total() == min(len(rows), limit or len(rows)):
        raise DataError("; ".join([f"{rows.name} has no row to score", *skipped.lines()]))


def _encode_last_completion(row: Row, tokenizer: PreTrainedTokenizerBase) -> EncodedRow:
    if isinstance(row.prompt, list) and isinstance(row.completion, list):
        row = replace(row, prompt=row.prompt + row.completion[:-1], completion=row.completion[-1:])
    [sequence] = encode_row(row, tokenizer)
    start = len(sequence.labels) - sequence.labels[::-1].index(IGNORE_INDEX)
    prompt_ids, completion_ids = sequence.ids[:start], sequence.ids[start:]
    if isinstance(row.completion, str):
        return EncodedRow(prompt_ids, completion_ids, row.completion, chat=False)
    template, target = get_chat_template(tokenizer), row.completion[-1]["content"]
    # Generation stops at the template's stop token, before the EOS token that training appends.
    if completion_ids[-2:-1] == [template.stop_token_id]:
        completion_ids.pop()
    if row.completion[-1].get("tool_calls"):
        target = template.extract_content(decode_continuation(tokenizer, prompt_ids, completion_ids[:-1]))
    return EncodedRow(prompt_ids, completion_ids, target, chat=True)


def score_rows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[EncodedRow],
    batch_size: int,
    predictions: bool,
) -> Iterator[tuple[int, Prediction]]:
    """Yield the index and the prediction of each row, in any order."""
    token_limits: dict[int, int] = {}
    lengths = [len(row.prompt) + len(row.completion) for row in rows]
    for batch in batch_by_length(lengths, max_tokens=MAX_BATCH_TOKENS, max_size=batch_size):
        predicted = _predict_tokens(model, tokenizer, [rows[index] for index in batch])
        for index, predicted_ids in zip(batch, predicted, strict=True):
            row = rows[index]
            stop_ids = get_stop_token_ids(model, tokenizer, chat=row.chat)
            if predicted_ids[:-1] == row.completion[:-1] and predicted_ids[-1] in stop_ids:
                yield index, Prediction(row.target, row.target, correct=True)
            elif (max_length := _get_retokenized_length(tokenizer, row, predicted_ids)) or predictions:
                token_limits[index] = (max_length or len(row.completion)) + EXTRA_TOKENS
            else:
                yield index, Prediction(None, row.target, correct=False)
    for batch in _batch_prompts(rows, token_limits, batch_size, get_context_length(model.config)):
        stop_ids = get_stop_token_ids(model, tokenizer, chat=any(rows[index].chat for index in batch))
        prompts, max_new_tokens = [rows[index].prompt for index in batch], max(token_limits[index] for index in batch)
        for index, ids in zip(batch, generate_greedy(model, prompts, stop_ids, max_new_tokens), strict=True):
            yield index, _create_prediction(tokenizer, rows[index], ids[: token_limits[index]], stop_ids)


def _batch_prompts(
    rows: Sequence[EncodedRow], token_limits: dict[int, int], batch_size: int, context_length: int | None
) -> Iterator[list[int]]:
    """Yield batches of the row indices in `token_limits`, in which padding takes no context that a row needs."""
    indices = list(token_limits)
    lengths = [len(rows[index].prompt) for index in indices]
    for positions in batch_by_length(lengths, max_tokens=MAX_BATCH_TOKENS, max_size=batch_size):
        batch = [indices[position] for position in positions]
        if context_length and lengths[positions[0]] + max(token_limits[index] for index in batch) > context_length:
            yield from ([index] for index in batch)
        else:
            yield batch


def _predict_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, encoded_rows: list[EncodedRow]
) -> list[list[int]]:
    """Return the most likely token at each position of each completion, under teacher forcing."""
    examples = [
        Example(input_ids=row.prompt + row.completion, labels=[IGNORE_INDEX] * len(row.prompt) + row.completion)
        for row in encoded_rows
    ]
    batch = {name: tensor.to(model.device) for name, tensor in Collator(tokenizer)(examples).items()}
    label_mask = batch["labels"][:, 1:] != IGNORE_INDEX
    # `lm_head` is a large fraction of a small model, so it runs only at labeled positions. Positions count from
    # the end, because prompt tuning prepends virtual tokens.
    positions = label_mask.any(dim=0).nonzero().squeeze(1) - label_mask.shape[1]
    with use_evaluation_mode(model):
        inputs = {name: batch[name][:, :-1] for name in ("input_ids", "attention_mask")}
        predicted_ids = model(**inputs, logits_to_keep=positions, use_cache=False).logits.argmax(dim=-1)
    if predicted_ids.shape[1] != len(positions):
        predicted_ids = predicted_ids[:, positions]
    return [row[mask].tolist() for row, mask in zip(predicted_ids, label_mask[:, positions], strict=True)]


def _get_retokenized_length(tokenizer: PreTrainedTokenizerBase, encoded: EncodedRow, predicted_ids: list[int]) -> int:
    """Return the completion's maximum token count if the first wrong token matches its text, and otherwise 0."""
    mismatch_index = next(index for index, token in enumerate(encoded.completion) if token != predicted_ids[index])
    expected = decode_continuation(tokenizer, encoded.prompt, encoded.completion)
    # A token that contains part of a character decodes to the replacement character.
    predicted = decode_continuation(tokenizer, encoded.prompt, predicted_ids[: mismatch_index + 1])
    complete = predicted.rstrip("\N{REPLACEMENT CHARACTER}")
    is_prefix = expected.startswith(complete) and (
        complete == predicted or not expected[len(complete) : len(complete) + 1].isascii()
    )
    return len(expected.encode()) if is_prefix else 0


def _create_prediction(
    tokenizer: PreTrainedTokenizerBase, encoded: EncodedRow, continuation: list[int], stop_ids: set[int]
) -> Prediction:
    has_stopped = continuation[-1] in stop_ids
    text = decode_continuation(tokenizer, encoded.prompt, continuation[:-1] if has_stopped else continuation)
    if has_stopped and text == decode_continuation(tokenizer, encoded.prompt, encoded.completion[:-1]):
        return Prediction(encoded.target, encoded.target, correct=True)
    text = get_chat_template(tokenizer).extract_content(text) if encoded.chat else text
    return Prediction(text, encoded.target, correct=False)
