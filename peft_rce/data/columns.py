"""The mapping from the columns of a record to the parts of a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from .errors import DataError


@dataclass(frozen=True)
class Columns:
    """The columns to read. If none is named, they are recognized by their standard names.

    Args:
        prompt: The column of prompts.
        completion: The column of completions.
        rejected: The column of rejected completions.
        messages: The column of conversations. No other column may be named with it.
        text: The column of unlabeled text. No other column may be named with it.
        ignore: Columns to treat as absent.
        chat: Whether to render string prompts and completions with the chat template.
    """

    prompt: str | None = None
    completion: str | None = None
    rejected: str | None = None
    messages: str | None = None
    text: str | None = None
    ignore: tuple[str, ...] = ()
    chat: bool = False

    def get_named_parts(self) -> dict[str, str]:
        """Return the column name of each part that the user named."""
        parts = ("prompt", "completion", "rejected", "messages", "text")
        return {part: name for part in parts if (name := getattr(self, part)) is not None}


@dataclass(frozen=True)
class Shape:
    """A layout of rows. Each part lists the column names that may supply it."""

    name: str
    required: dict[str, tuple[str, ...]]
    optional: dict[str, tuple[str, ...]]
    chat: bool = False


@dataclass(frozen=True)
class ColumnMapping:
    """The shape of a record, the column that supplies each part, and the unused columns."""

    shape: Shape
    parts: dict[str, str]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        used = ", ".join(f"{part} = {column!r}" for part, column in self.parts.items())
        return f"{self.shape.name}: {used}" + (f"; unused: {', '.join(self.unused)}" if self.unused else "")


_COMMON_PARTS: dict[str, tuple[str, ...]] = {
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "functions": ("functions",),
    "label": ("label",),
}
_ALPACA_PARTS = {"input": ("input", "context"), "history": ("history",), **_COMMON_PARTS}
_QUESTION_PARTS = {"input": ("context",), **_COMMON_PARTS}
_PAIR = Shape("prompt and completion", {"prompt": ("prompt",), "completion": ("completion",)}, _COMMON_PARTS)
_MESSAGES = Shape("messages", {"messages": ("messages", "conversations", "conversation")}, _COMMON_PARTS, chat=True)
_TEXT = Shape("text", {"text": ("text",)}, {})
SHAPES = (
    _PAIR,
    _MESSAGES,
    Shape(
        "preference pairs",
        {"completion": ("chosen",), "rejected": ("rejected",)},
        {"prompt": ("prompt", "question", "instruction", "input", "conversations"), **_COMMON_PARTS},
    ),
    Shape("Alpaca", {"prompt": ("instruction",), "completion": ("output", "response")}, _ALPACA_PARTS, chat=True),
    Shape(
        "question and answer",
        {"prompt": ("question", "input", "prompt"), "completion": ("answer", "output", "response")},
        _QUESTION_PARTS,
        chat=True,
    ),
)
_PROMPT_SHAPES = (
    Shape("prompts", {"prompt": ("prompt",)}, _COMMON_PARTS),
    Shape("instructions", {"prompt": ("instruction",)}, _ALPACA_PARTS, chat=True),
    Shape("questions", {"prompt": ("question", "input")}, _QUESTION_PARTS, chat=True),
    _TEXT,
)
_COLUMN_HINT = "name them with --prompt-column and --completion-column, --messages-column or --text-column"


def normalize_name(name: object) -> str:
    """Return the form in which column names are compared."""
    return str(name).strip().casefold()


def get_known_names(columns: Columns) -> set[str]:
    """Return the names by which a header is recognized: the standard ones and those in `columns`."""
    standard = {name for shape in (*SHAPES, _TEXT) for names in shape.required.values() for name in names}
    return standard | {normalize_name(name) for name in columns.get_named_parts().values()}


def map_columns(column_names: Sequence[str], columns: Columns, *, needs_completion: bool = True) -> ColumnMapping:
    """Return the only mapping that is valid for a record with `column_names`, or raise `DataError`."""
    ignored = {normalize_name(name) for name in columns.ignore}
    usable = [column for column in column_names if normalize_name(column) not in ignored]
    if columns.get_named_parts():
        shape, parts = _match_named(usable, columns, needs_completion)
    else:
        shape, parts = _detect_shape(usable, needs_completion)
    return ColumnMapping(shape, parts, tuple(str(column) for column in column_names if column not in parts.values()))


def _match_parts(expected: dict[str, tuple[str, ...]], column_names: Sequence[str]) -> dict[str, str]:
    parts = {}
    for part, names in expected.items():
        matches = [column for column in column_names if normalize_name(column) in names]
        if len(matches) > 1:
            raise DataError(
                f"the columns {_format_names(matches)} could each be the {part}; drop one with --ignore-column"
            )
        if matches:
            parts[part] = matches[0]
    return parts


def _match_named(column_names: Sequence[str], columns: Columns, needs_completion: bool) -> tuple[Shape, dict[str, str]]:
    named = columns.get_named_parts()
    shape = _MESSAGES if "messages" in named else _TEXT if "text" in named else _PAIR
    if shape is not _PAIR and len(named) > 1:
        raise DataError(
            f"a {shape.name} column must be the only named column, but these were named: {', '.join(named)}"
        )
    if shape is _PAIR and not needs_completion:
        shape = _PROMPT_SHAPES[0]
    expected = shape.required | {part: (normalize_name(name),) for part, name in named.items()}
    parts = _match_parts(expected, column_names)
    for part, names in expected.items():
        if part not in parts:
            raise DataError(f"no {part} column {named.get(part, names[0])!r} among {_format_names(column_names)}")
    if len(set(parts.values())) < len(parts):
        raise DataError(f"one column cannot supply two parts: {parts}")
    remaining = [column for column in column_names if column not in parts.values()]
    return shape, parts | _match_parts(shape.optional, remaining)


def _detect_shape(column_names: Sequence[str], needs_completion: bool) -> tuple[Shape, dict[str, str]]:
    names, listing = set(map(normalize_name, column_names)), _format_names(column_names)
    shapes = [shape for shape in SHAPES if all(names.intersection(expected) for expected in shape.required.values())]
    used = [names.intersection(chain(*shape.required.values(), *shape.optional.values())) for shape in shapes]
    # Discard a shape whose columns are a strict subset of another's, as `input`/`output` is of Alpaca's.
    shapes = [shape for shape, own in zip(shapes, used, strict=True) if not any(own < other for other in used)]
    if len(shapes) > 1:
        options = " and as ".join(shape.name for shape in shapes)
        raise DataError(f"the columns {listing} can be read as {options}; {_COLUMN_HINT}")
    if not shapes and not needs_completion:
        shapes = [shape for shape in _PROMPT_SHAPES if names.intersection(*shape.required.values())]
        if not shapes:
            raise DataError(f"none of the columns {listing} is a prompt; name one `prompt` or `messages`")
    if not shapes:
        # Beside a label or half of a pair, `text` is as likely a prompt as unlabeled text.
        if names & (get_known_names(Columns()) | {"label"}) != {"text"}:
            raise DataError(f"cannot determine which of the columns {listing} to train on; {_COLUMN_HINT}")
        shapes = [_TEXT]
    return shapes[0], _match_parts(shapes[0].required | shapes[0].optional, column_names)


def _format_names(columns: Sequence[str]) -> str:
    listing = ", ".join(repr(str(column)[:40]) for column in columns[:12])
    return f"[{listing}{', ...' if len(columns) > 12 else ''}]"
