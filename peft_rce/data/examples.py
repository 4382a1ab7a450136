"""Conversion of rows to a data set of token sequences."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast, overload

from .encoding import IGNORE_INDEX, TokenSequence, encode_completion
from .errors import DataError, ReasonCounter
from .rows import Row, Rows, read_rows
from .sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_LENGTH = 1024
_FIELDS = ("input_ids", "labels", "rejected_input_ids", "rejected_labels")


class Example(TypedDict):
    """Labels are aligned with the ids, as transformers expects, and are -100 where nothing is trained."""

    input_ids: list[int]
    labels: list[int]
    rejected_input_ids: NotRequired[list[int]]
    rejected_labels: NotRequired[list[int]]


class Examples(Sequence[Example]):
    """Encoded rows. The tokens are stored in an unnamed temporary file, with 32 bytes of memory per example.

    Attributes:
        notes: Rows that were dropped, truncated or split because of their length.
        token_count: The number of tokens, without the rejected completions.
        trained_token_count: The number of those that have a label.
        has_rejected: Whether any example has a rejected completion.
        fingerprint: A hash of every token and label, in order. It is not keyed, so it must not be saved.
    """

    def __init__(self, examples: Iterable[Example], notes: ReasonCounter) -> None:
        import numpy as np

        self.notes = notes
        self.token_count = self.trained_token_count = 0
        self.has_rejected = False
        self._ends = array("q", [0])
        digest = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for example in examples:
                self.token_count += len(example["labels"])
                self.trained_token_count += sum(label != IGNORE_INDEX for label in example["labels"])
                self.has_rejected |= "rejected_input_ids" in example
                for field in _FIELDS:
                    values = np.asarray(example.get(field, ()), dtype=np.int32)
                    file.write(values.tobytes())
                    digest.update(values.tobytes() + b"|")
                    self._ends.append(self._ends[-1] + len(values))
            file.flush()
            self._values = np.memmap(file, dtype=np.int32, mode="r") if self.token_count else np.empty(0, np.int32)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) // len(_FIELDS)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        first_field = range(len(self))[index] * len(_FIELDS)
        ranges = zip(_FIELDS, pairwise(self._ends[first_field : first_field + len(_FIELDS) + 1]), strict=True)
        return cast(Example, {field: self._values[start:end].tolist() for field, (start, end) in ranges if end > start})


def encode_rows(rows: Rows | Source, tokenizer: "PreTrainedTokenizerBase", *, max_length: int = MAX_LENGTH) -> Examples:
    """Tokenize rows into a map-style data set of `input_ids` and `labels`.

    Args:
        rows: Rows, or any source of `read_rows`.
        tokenizer: The model's tokenizer.
        max_length: The maximum number of tokens in an example. Unlabeled text is split into windows. Any other row is
            truncated, and dropped if none of its completion remains.

    Raises:
        DataError: If the chat template rejects a row, or if no row remains.
    """
    if max_length < 2:
        raise DataError(f"`max_length` must be at least 2, but got {max_length}")
    rows, notes = read_rows(rows), ReasonCounter()
    examples = Examples(
        (example for row in rows for example in _create_examples(row, tokenizer, max_length, notes)), notes
    )
    if not examples:
        raise DataError("; ".join([f"{rows.name} has no row left", *notes.lines(), "raise --max-length"]))
    return examples


def encode_row(
    row: Row, tokenizer: "PreTrainedTokenizerBase", *, rejected: bool = False, max_length: int | None = None
) -> list[TokenSequence]:
    """Return the untruncated sequences of the chosen or the `rejected` completion, as `encode_completion` does."""
    completion = row.rejected if rejected else row.completion
    try:
        return [] if completion is None else list(encode_completion(row, completion, tokenizer, max_length))
    except DataError as error:
        raise DataError(f"{row.origin}: {error}") from error


def _create_examples(
    row: Row, tokenizer: "PreTrainedTokenizerBase", max_length: int, notes: ReasonCounter
) -> Iterator[Example]:
    sequences = encode_row(row, tokenizer, max_length=max_length)
    is_too_long = any(len(sequence.labels) > max_length for sequence in sequences)
    if not row.prompt:
        if is_too_long:
            notes.add_row(f"split into windows of {max_length} tokens", row.origin)
        yield from _split_windows(sequences[0], max_length)
        return
    examples = [example for sequence in sequences if (example := truncate_sequence(sequence, max_length))]
    if not examples:
        notes.add_row(f"dropped: the prompt alone reaches the limit of {max_length} tokens", row.origin)
        return
    if is_too_long:
        notes.add_row(f"truncated at {max_length} tokens, before the end of the completion", row.origin)
    for sequence in encode_row(row, tokenizer, rejected=True, max_length=max_length)[-1:]:
        if rejected := truncate_sequence(sequence, max_length):
            examples[-1]["rejected_input_ids"] = rejected["input_ids"]
            examples[-1]["rejected_labels"] = rejected["labels"]
    yield from examples


def truncate_sequence(sequence: TokenSequence, max_length: int) -> Example | None:
    labels = sequence.labels[:max_length]
    return Example(input_ids=sequence.ids[:max_length], labels=labels) if set(labels) - {IGNORE_INDEX} else None


def _split_windows(sequence: TokenSequence, max_length: int) -> Iterator[Example]:
    """Windows overlap by one token, so that every token after the first is predicted once."""
    ids = sequence.ids
    for start in range(0, len(ids) - 1, max_length - 1):
        end = start + max_length
        yield Example(input_ids=ids[start:end], labels=[IGNORE_INDEX, *sequence.labels[start + 1 : end]])
