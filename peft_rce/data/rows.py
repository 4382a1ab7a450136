"""Conversion of records of any shape to rows, each of which is a prompt and a completion."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from .cells import is_missing, parse_id, parse_label, parse_text
from .columns import ColumnMapping, Columns, get_known_names, map_columns, normalize_name
from .errors import DataError, ReasonCounter
from .messages import (
    Message,
    Tool,
    create_message,
    is_serialized_messages,
    is_trained_message,
    parse_history,
    parse_messages,
    parse_tools,
    wrap_function,
)
from .records import ReaderOptions, TableCells
from .sources import Source, open_source
from .templates import get_common_prefix

Turns = str | list[Message]


@dataclass(frozen=True)
class Row:
    """One example as text. Its parts are all strings, or all messages, which are rendered with the chat template.

    Attributes:
        origin: The file and line, for error messages.
        prompt: The context. It is empty for unlabeled text.
        completion: The trained text: the whole string, or the assistant turns.
        rejected: The rejected completion of a preference pair.
        tools: Tool schemas for the chat template.
        id: The value of the `id` column. Training ignores it.
    """

    origin: str
    prompt: Turns
    completion: Turns
    rejected: Turns | None = None
    tools: list[Tool] | None = None
    id: str | None = None


class _UnusableRowError(Exception):
    """A well-formed row that has nothing to train on."""


class Rows:
    """The result of `read_rows`. Each iteration reads the source again, so memory does not grow with its size.

    Attributes:
        name: The name of the source in error messages.
        mapping: The column that supplies each part of a row.
        dropped: The counts of dropped rows, by reason.
        chat: Whether any row is a conversation.
    """

    mapping: ColumnMapping

    def __init__(self, source: Source, columns: Columns, split: str, subset: str | None) -> None:
        self.name, self._records = open_source(source, ReaderOptions(get_known_names(columns), split, subset))
        self._columns = columns
        self.dropped = ReasonCounter()
        self.chat = False
        self._count = 0
        for row in self._read_rows(self.dropped):
            self._count += 1
            self.chat |= not isinstance(row.prompt, str)
        if not self._count:
            raise DataError("; ".join([f"{self.name} has no usable rows", *self.dropped.lines()]))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return self._read_rows(ReasonCounter())

    def _read_rows(self, dropped: ReasonCounter) -> Iterator[Row]:
        get_mapping = lru_cache(lambda names: map_columns(names, self._columns))
        for origin, record in self._records():
            try:
                values = _require_mapping(record)
                mapping = self._check_shape(get_mapping(tuple(values)))
                yield _create_row(origin, _Cells(values, mapping, self._columns))
            except _UnusableRowError as reason:
                dropped.add_row(f"dropped: {reason}", origin)
            except DataError as error:
                raise DataError(f"{origin}: {error}") from error

    def _check_shape(self, mapping: ColumnMapping) -> ColumnMapping:
        """Optional columns may differ between rows, but the shape may not."""
        first = getattr(self, "mapping", mapping)
        if mapping.shape is not first.shape:
            raise DataError(f"this row is {mapping.shape.name}, but earlier rows are {first.shape.name}")
        self.mapping = max(first, mapping, key=lambda candidate: len(candidate.parts))
        return mapping


def read_rows(
    source: Source | Rows, columns: Columns | None = None, *, split: str = "train", subset: str | None = None
) -> Rows:
    """Validate every row of a source, and return the rows, which can be iterated repeatedly.

    Args:
        source: A file, a directory, a Hub data set id, a `Dataset` or a list of dicts. `Rows` are returned unchanged.
        columns: The columns to use. By default they are recognized by name.
        split: The split of a directory or a Hub data set.
        subset: The configuration of a directory or a Hub data set, or the sheet of a workbook.

    Raises:
        DataError: If a row is malformed, with its file and line, or if no row is usable.
    """
    return source if isinstance(source, Rows) else Rows(source, columns or Columns(), split, subset)


def read_prompts(source: Source | Rows | Iterable[str], columns: Columns | None = None) -> list[Turns]:
    """Return the prompts that are not blank, each a string or a list of messages as it would be in training.

    Args:
        source: A `.txt` file with one prompt per line, a list of strings, or any source of `read_rows`, in which the
            completion column is optional. A conversation's prompt is all of it except trailing assistant turns.
        columns: The columns to use. By default they are recognized by name.

    Raises:
        DataError: If a row is malformed, with its file and line, or if there is no prompt.
    """
    columns = columns or Columns()
    if isinstance(source, Rows):
        name, read_records, columns = source.name, source._records, source._columns
    else:
        name, read_records = open_source(source, ReaderOptions(get_known_names(columns)))
    get_mapping = lru_cache(lambda names: map_columns(names, columns, needs_completion=False))
    prompts = []
    for origin, record in read_records():
        try:
            is_prompt = isinstance(record, str | list)
            values = _require_mapping({columns.prompt or "prompt": record} if is_prompt else record)
            prompts.append(_create_prompt(_Cells(values, get_mapping(tuple(values)), columns)))
        except _UnusableRowError:
            continue
        except DataError as error:
            raise DataError(f"{origin}: {error}") from error
    if not prompts:
        raise DataError(f"{name} has no prompts")
    return prompts


def _require_mapping(values: object) -> Mapping[str, object]:
    if not isinstance(values, Mapping):
        raise DataError(f"a row must be an object with named columns, not {type(values).__name__}")
    return values


class _Cells:
    """The values of one record, indexed by part. Indexing returns a value and its name for error messages."""

    def __init__(self, values: Mapping[str, object], mapping: ColumnMapping, columns: Columns) -> None:
        self._values, self._parts, self._ignored = values, mapping.parts, columns.ignore
        self._is_table = isinstance(values, TableCells)
        self.is_chat = columns.chat or mapping.shape.chat or self.has_value("system")

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def __getitem__(self, part: str) -> tuple[object, str]:
        return self._values[self._parts[part]], repr(self._parts[part])

    def has_value(self, part: str) -> bool:
        value = self[part][0] if part in self else None
        return not is_missing(value) and (not isinstance(value, str | list) or len(value) > 0)

    def get_turns(self, part: str) -> Turns:
        value, name = self[part]
        # JSON has lists, so a string there is text, unless the prompt shows that the source serializes its messages.
        may_serialize = self._is_table or ("prompt" in self and is_serialized_messages(self["prompt"][0]))
        if isinstance(value, list | tuple | Mapping) or (may_serialize and is_serialized_messages(value)):
            return parse_messages(value, name)
        return parse_text(value, name)

    def get_tools(self) -> list[Tool] | None:
        tools = parse_tools(*self["tools"]) if self.has_value("tools") else []
        functions = parse_tools(*self["functions"]) if self.has_value("functions") else []
        return tools + [wrap_function(function) for function in functions] or None

    def get_id(self) -> str | None:
        if "id" in map(normalize_name, self._ignored):
            return None
        value = next((value for column, value in self._values.items() if normalize_name(column) == "id"), None)
        return parse_id(value, is_table_cell=self._is_table)


def _create_row(origin: str, cells: _Cells) -> Row:
    if "label" in cells and not parse_label(*cells["label"]):
        raise _UnusableRowError("the label is false")
    if "text" in cells:
        return Row(origin, "", _require_content(parse_text(*cells["text"]), "text"), id=cells.get_id())
    prompt, completion, rejected = _split_record(cells)
    _require_content(completion, "completion")
    prompt = _add_context(prompt, cells, is_chat=isinstance(completion, list))
    if isinstance(prompt, list):
        completion, rejected = _trim_completion(completion), None if rejected is None else _trim_completion(rejected)
    elif cells.get_tools():
        raise DataError(
            "`tools` is rendered by the chat template, which a string prompt does not use; pass --chat, or pass "
            "the column to --ignore-column"
        )
    return Row(origin, prompt, completion, rejected, cells.get_tools(), cells.get_id())


def _create_prompt(cells: _Cells) -> Turns:
    if "messages" in cells:
        messages = parse_messages(*cells["messages"])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return _add_context(messages, cells)
    if "text" in cells:
        return _add_context(parse_text(*cells["text"]), cells)
    if cells.has_value("completion") and cells.has_value("rejected"):
        prompt, completion, _ = _split_record(cells)
        return _add_context(prompt, cells, is_chat=isinstance(completion, list))
    is_chat = cells.has_value("completion") and isinstance(cells.get_turns("completion"), list)
    return _add_context(cells.get_turns("prompt") if "prompt" in cells else "", cells, is_chat=is_chat)


def _add_context(prompt: Turns, cells: _Cells, *, is_chat: bool = False) -> Turns:
    """Return `prompt` with the record's input, system prompt and history, as messages if the record is a chat."""
    if cells.has_value("input") and isinstance(prompt, str):
        prompt = "\n\n".join(filter(None, [prompt, parse_text(*cells["input"])]))
    _require_content(prompt, "prompt")
    if isinstance(prompt, str) and not (is_chat or cells.is_chat):
        return prompt
    messages = _wrap_text(prompt, "user")
    has_system = cells.has_value("system") and messages[0]["role"] != "system"
    system = [create_message("system", parse_text(*cells["system"]))] if has_system else []
    history = parse_history(*cells["history"]) if cells.has_value("history") else []
    return system + history + messages


def _split_record(cells: _Cells) -> tuple[Turns, Turns, Turns | None]:
    """Return the prompt, the completion and any rejected completion."""
    if "messages" in cells:
        messages = parse_messages(*cells["messages"])
        roles = [message["role"] for message in messages]
        # An assistant turn that opens the conversation has no prompt.
        start = next((index for index in range(1, len(roles)) if roles[index] == "assistant"), len(roles))
        return messages[:start], messages[start:], None
    completion = cells.get_turns("completion")
    rejected = cells.get_turns("rejected") if cells.has_value("rejected") else None
    if rejected is not None and type(rejected) is not type(completion):
        raise DataError("the chosen and the rejected completion must both be text or both be messages")
    if rejected == completion:
        raise _UnusableRowError("the chosen and the rejected completion are the same")
    # Preference pairs often repeat the prompt at the start of both completions, with or without a prompt column.
    prefix_length = _get_shared_prefix_length(completion, rejected) if rejected else 0
    if rejected and prefix_length and (isinstance(completion, list) or "prompt" not in cells):
        return completion[:prefix_length], completion[prefix_length:], rejected[prefix_length:]
    return cells.get_turns("prompt") if "prompt" in cells else "", completion, rejected


def _get_shared_prefix_length(chosen: Turns, rejected: Turns) -> int:
    """Return the length of the shared prefix, in whole words or in whole turns that leave each a completion."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        prefix = get_common_prefix(chosen, rejected)
        return max(prefix.rfind(" "), prefix.rfind("\n"), 0)
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    min_length = min(len(chosen), len(rejected))
    return next((index for index, (left, right) in enumerate(pairs) if left != right), min_length - 1)


def _require_content(value: Turns, name: str) -> Turns:
    if not (value.strip() if isinstance(value, str) else value):
        raise _UnusableRowError(f"no {name}")
    return value


def _wrap_text(value: Turns, role: str) -> list[Message]:
    return [create_message(role, value)] if isinstance(value, str) else value


def _trim_completion(completion: Turns) -> list[Message]:
    """Return the messages of `completion` up to its last trained turn."""
    messages = _wrap_text(completion, "assistant")
    indices = [index for index, message in enumerate(messages) if is_trained_message(message)]
    if not indices:
        raise _UnusableRowError("no completion")
    return messages[: indices[-1] + 1]
