"""The readers of JSON and plain text.

The CSV and JSON loaders of `datasets` infer column types, which turns `007` into 7 and `NA` into a missing value, and
they keep no line numbers. These formats are therefore read with the standard library.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import DataError
from .records import ReaderOptions, Record, read_lines, read_text_start

MAX_JSON_CHARACTERS = 256_000_000


class _VerbatimFloat(float):
    """A JSON number that prints as it was written, so that `1.10` keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_JSON = json.JSONDecoder(parse_float=_VerbatimFloat, strict=False)
_TOKEN = re.compile(r"\S")
_WRAPPER_KEYS = {"data", "rows", "train"}


def _parse_json(text: str, start: int, path: Path, first_line: int = 1) -> tuple[object, int]:
    """Return the JSON value at `start` and the index of the next token."""
    try:
        value, end = _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        number = first_line + error.lineno - 1
        raise DataError(f"{path}:{number}: invalid JSON at column {error.colno}: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}:{first_line + text.count(chr(10), 0, start)}: unreadable JSON: {error}") from error
    return value, _skip_space(text, end)


def _skip_space(text: str, start: int) -> int:
    return token.start() if (token := _TOKEN.search(text, start)) else len(text)


def read_json_lines(path: Path, options: ReaderOptions) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if number == 1 and (options.field is not None or line.lstrip().startswith("[")):
            yield from read_json_document(path, options)
            return
        if line.strip():
            value, end = _parse_json(line.rstrip(), _skip_space(line, 0), path, number)
            if line[end:].strip():
                raise DataError(f"{path}:{number}: invalid JSON at column {end + 1}: a line must contain one object")
            yield Record(f"{path}:{number}", value)


def read_json_document(path: Path, options: ReaderOptions) -> Iterator[Record]:
    """Read an array of rows, concatenated rows, or an object that contains the array."""
    if len(text := read_text_start(path, MAX_JSON_CHARACTERS + 1)) > MAX_JSON_CHARACTERS:
        raise DataError(f"{path} is longer than {MAX_JSON_CHARACTERS:,} characters; convert it to JSON Lines")
    number, previous_start = 1, 0
    for start, value in _iterate_json_rows(text, path, options.field):
        number, previous_start = number + text.count("\n", previous_start, start), start
        yield Record(f"{path}:{number}", value)


def _iterate_json_rows(text: str, path: Path, field: str | None) -> Iterator[tuple[int, object]]:
    """Yield each row with its index in `text`."""
    start = _skip_space(text, 0)
    while start < len(text):
        value, end = _parse_json(text, start, path)
        key = field
        if key is None and isinstance(value, dict) and len(value) == 1:
            key = next((name for name in _WRAPPER_KEYS if isinstance(value.get(name), list)), None)
        if key is not None:
            if not isinstance(value, dict) or not isinstance(value.get(key), list):
                raise DataError(f"{path}: the data card's `field` is {key!r}, but the file has no such array")
            value, start = value[key], _find_member(text, start, key, path)
        if isinstance(value, list):
            # The array is valid. A second pass finds the index of each item.
            for item in value:
                start = _skip_space(text, start + 1)
                yield start, item
                start = _parse_json(text, start, path)[1]
        else:
            yield start, value
        start = end


def _find_member(text: str, index: int, key: str, path: Path) -> int:
    """Return the index of the value of `key` in the valid JSON object at `index`."""
    while True:
        name, colon_index = _parse_json(text, _skip_space(text, index + 1), path)
        index = _skip_space(text, colon_index + 1)
        if name == key:
            return index
        index = _parse_json(text, index, path)[1]


def read_plain_text(path: Path, options: ReaderOptions) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield Record(f"{path}:{number}", {"text": line.strip()})
