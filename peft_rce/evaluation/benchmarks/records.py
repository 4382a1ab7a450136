"""The records of a benchmark, from a file, a directory or the Hub."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...data import DataError
from ...data.columns import normalize_name
from ...data.records import ReaderOptions, Record, get_format
from ...data.sources import READERS, enumerate_records, is_hub_id, read_parquet, select_columns

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


class TextRecord(NamedTuple):
    """A `Record` whose values are all strings that are not blank."""

    origin: str
    values: dict[str, str]


def resolve_local_path(data: str | None) -> Path | None:
    """Return the file or directory `data`, or None if it is unset or a Hub id. Otherwise raise `DataError`."""
    if data is None:
        return None
    path = Path(data).expanduser()
    if data and path.exists():
        return path
    # `data/bhb` has the form of a Hub id, but it is a mistyped path if the directory `data` exists.
    if is_hub_id(data) and not path.parent.is_dir():
        return None
    raise DataError(f"no such file or directory: {data}")


def read_file(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    """Return the records of the file `path`, which has some of `columns`, or raise `DataError`."""
    suffix = get_format(path.name)
    if suffix not in _TABLE_SUFFIXES:
        raise DataError(f"{path}: unknown file format; this benchmark reads {', '.join(_TABLE_SUFFIXES)}")
    if suffix == ".parquet":
        return read_parquet(path, columns)
    return READERS[suffix](path, ReaderOptions([normalize_name(column) for column in columns]))


def read_hub(repo_id: str, columns: Sequence[str], **kwargs: object) -> Iterator[Record]:
    """Return the `columns` of `datasets.load_dataset(repo_id, **kwargs)` as records, or raise `DataError`."""
    import datasets

    try:
        rows = datasets.load_dataset(repo_id, **kwargs)
    except Exception as error:  # The errors of Arrow, fsspec and the HTTP client share no base class.
        raise DataError(
            f"cannot read {repo_id} from the Hub: {error} (a gated data set needs its terms accepted and "
            "`hf auth login`; --data reads local files)"
        ) from error
    return enumerate_records(select_columns(rows, columns), f"{repo_id} row")


def read_table(data: str | None, repo_id: str, stem: str, columns: Sequence[str], **kwargs: object) -> Iterator[Record]:
    """Return the records of a benchmark that is one table, named `stem` in a directory and `repo_id` on the Hub."""
    if (path := resolve_local_path(data)) is None:
        return read_hub(data or repo_id, columns, **kwargs)
    pattern = re.compile(rf"{re.escape(stem)}(-00000-of-00001)?\..+")
    tables = (file for file in path.rglob("*") if get_format(file.name) in _TABLE_SUFFIXES)
    files = [path] if path.is_file() else sorted(file for file in tables if pattern.fullmatch(file.name))
    if len(files) != 1:
        listing = f"several: {', '.join(map(str, files))}" if files else "none"
        raise DataError(f"{path} must contain one table named {stem!r}, but contains {listing}; pass one to --data")
    return read_file(files[0], columns)


def select_text_columns(records: Iterable[Record], columns: Sequence[str], limit: int | None) -> list[TextRecord]:
    """Return the `columns` of the first `limit` records, or raise `DataError` if a value is missing or blank."""
    return [
        TextRecord(record.origin, {column: get_text(record, column) for column in columns})
        for record in islice(records, limit)
    ]


def get_text(record: Record, column: str) -> str:
    """Return the value of `column` as text, or raise `DataError` if it is missing or blank."""
    value = get_value(record, column)
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise DataError(f"{record.origin}: {column!r} must be text that is not blank, but got {value!r:.60}")
    return str(value)


def find_value(record: Record, column: str) -> object:
    return record.values.get(column) if isinstance(record.values, dict) else None


def get_value(record: Record, column: str) -> object:
    """Return the value of `column`, or raise `DataError` if `record` has no such column."""
    if not isinstance(record.values, dict):
        raise DataError(f"{record.origin}: expected an object with {column!r}, but got {record.values!r:.60}")
    if column not in record.values:
        raise DataError(f"{record.origin}: no column {column!r}; it has {', '.join(record.values) or 'none'}")
    return record.values[column]
