"""Conversion of one value of a record to text, a boolean, an id or a list."""

import ast
import json
import math
import numbers
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta

from .errors import DataError

_BOOLEANS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_INTEGRAL_DECIMAL = re.compile(r"-?\d+\.0")


@dataclass(frozen=True)
class UnreadableCell:
    """A workbook cell whose displayed text is unknown. It is an error only in a column that is trained."""

    value: object
    coordinate: str
    number_format: str

    def __str__(self) -> str:
        return str(self.value)


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_text(value: object, name: str) -> str:
    """Return a scalar `value` as text, or raise `DataError` that refers to it as `name`."""
    if is_missing(value):
        raise DataError(f"{name} has no value")
    if isinstance(value, UnreadableCell):
        raise DataError(
            f"{name} (cell {value.coordinate}) has the value {value} and the number format {value.number_format!r}, "
            "so its displayed text is unknown; save the sheet as CSV, which contains that text"
        )
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | numbers.Number | date | time | timedelta):
        raise DataError(f"{name} must be text, not {type(value).__name__}")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError as error:
        raise DataError(f"{name} contains half of a surrogate pair, which is not valid Unicode") from error


def parse_label(value: object, name: str) -> bool:
    """Return the boolean in a `label` column, or raise `DataError` that refers to the column as `name`."""
    label = _BOOLEANS.get(parse_text(value, name).strip().casefold())
    if label is None:
        raise DataError(
            f"{name} selects the rows to train on and must be true or false, not {str(value)[:40]!r}; "
            "if it means something else, pass it to --ignore-column"
        )
    return label


def parse_id(value: object, *, is_table_cell: bool) -> str | None:
    """Return the text of an `id` value, or None if it is blank or not a scalar.

    Spreadsheets and data frames store integers as floats, so 7.0 becomes "7" unless it is a string outside a table.
    """
    if is_missing(value) or isinstance(value, list | tuple | dict):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()
    return text.removesuffix(".0") if is_table_cell and _INTEGRAL_DECIMAL.fullmatch(text) else text or None


def parse_serialized(value: object, name: str) -> object:
    """Parse a string as JSON or as the Python literal that pandas exports. Any other `value` is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
        raise DataError(f"{name} is not valid JSON: {error}") from error


def parse_list(value: object, name: str) -> list[object]:
    """Return a list or a serialized list as a list, or raise `DataError` that refers to it as `name`."""
    items = parse_serialized(value, name)
    if not isinstance(items, list | tuple):
        raise DataError(f"{name} must be a list, not {'null' if items is None else type(items).__name__}")
    return list(items)
