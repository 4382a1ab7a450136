"""Sources of records: a file, a directory, a Hub id, or rows in memory."""

import csv
import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import DataError
from .files import read_json_document, read_json_lines, read_plain_text
from .records import ReaderOptions, Record, get_format
from .tables import read_delimited, read_workbook

if TYPE_CHECKING:
    from datasets import BuilderConfig, Dataset, IterableDataset

logger = logging.getLogger(__name__)
# A source is read repeatedly.
_warn_once = cache(logger.warning)

Source = str | os.PathLike[str] | Iterable[Mapping[str, object]]
RecordFactory = Callable[[], Iterator[Record]]

READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_document,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
    ".txt": read_plain_text,
}

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ARGUMENT_PATH = re.compile(r"\.(tool_calls|function_call|value|content)(\.function)?\.(arguments|parameters|args)\.")
_NULL_ARGUMENT_WARNING = (
    "%s: %s is null or absent, which Parquet and Arrow store alike, so all such tool-call arguments are omitted; "
    "to train null arguments, store the arguments as JSON strings or use JSON Lines"
)
_SUFFIXES = (*READERS, ".parquet")
_UNSUPPORTED_CSV_OPTIONS = {"comment", "doublequote", "escapechar", "nrows", "quotechar", "skipfooter", "usecols"}


def is_data_file_name(text: str) -> bool:
    """Return whether `text` names a data file rather than a prompt. A name without spaces need not exist."""
    return get_format(text) in _SUFFIXES and (len(text.split()) == 1 or os.path.isfile(os.path.expanduser(text)))


def is_hub_id(text: str) -> bool:
    """Return whether `text` has the form of the id of a Hub data set, and not that of a data file."""
    return _HUB_ID.fullmatch(text) is not None and get_format(text) not in _SUFFIXES


def open_source(source: Source | Iterable[str], options: ReaderOptions) -> tuple[str, RecordFactory]:
    """Return the name of `source` in messages, and a function that returns a new iterator over its records."""
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping):
            raise DataError(f"expected rows, got a mapping with the keys {list(source)}; pass one split or a list")
        rows = list(source) if isinstance(source, Iterator) else source
        return "the data", lambda: enumerate_records(rows, "row")
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_file():
        return name, _open_file(path, options)
    if name and (path.is_dir() or (isinstance(source, str) and is_hub_id(name))):
        with _translate_errors(name):
            return name, _open_dataset(str(path) if path.is_dir() else name, options)
    raise DataError(f"no such file: {name}")


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Raise `DataError` for the errors of Arrow, fsspec and the HTTP client, which share no base class."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"cannot read {name}: {error}") from error


def enumerate_records(rows: Iterable[object], label: str) -> Iterator[Record]:
    """Yield `rows` as records whose origin is `label` and the row number."""
    features, is_reported = getattr(rows, "features", None), False
    for number, row in enumerate(rows, 1):
        if features and isinstance(row, Mapping):
            paths: list[str] = []
            row = {name: _remove_null_fields(value, features.get(name), name, paths) for name, value in row.items()}
            if not is_reported and (path := next(filter(_ARGUMENT_PATH.search, paths), None)):
                is_reported = True
                _warn_once(_NULL_ARGUMENT_WARNING, f"{label} {number}", path)
        yield Record(f"{label} {number}", row)


def _remove_null_fields(value: object, feature: object, path: str, removed_paths: list[str]) -> object:
    """Arrow gives every object in a column the union of their keys, and fills the absent ones with null."""
    if isinstance(value, dict) and isinstance(feature, dict):
        removed_paths += [f"{path}.{key}" for key, item in value.items() if item is None]
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: _remove_null_fields(item, feature.get(key), f"{path}.{key}", removed_paths) for key, item in items}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_remove_null_fields(item, feature.feature, path, removed_paths) for item in value]
    return value


def _open_file(path: Path, options: ReaderOptions) -> RecordFactory:
    suffix = get_format(path.name)
    if suffix not in _SUFFIXES:
        raise DataError(f"{path}: unknown file format; save it as one of {', '.join(_SUFFIXES)}")
    return lambda: READERS[suffix](path, options) if suffix in READERS else read_parquet(path)


def read_parquet(path: Path, columns: Collection[str] = ()) -> Iterator[Record]:
    """Yield the records of a Parquet file, with only `columns` if any are given, or raise `DataError`."""
    from datasets import IterableDataset

    with _translate_errors(str(path)):
        rows = IterableDataset.from_parquet(glob.escape(str(path)))
        yield from enumerate_records(select_columns(rows, columns), f"{path} row")


def select_columns(rows: "Dataset | IterableDataset", columns: Collection[str]) -> "Dataset | IterableDataset":
    """Return `rows` with only those of `columns` that it has, if any, so that images in others are not decoded."""
    names = [name for name in rows.column_names or () if name in columns]
    return rows.select_columns(names) if names else rows


def _open_dataset(name: str, options: ReaderOptions) -> RecordFactory:
    import datasets

    if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        rows = _select_split(saved, options.split, name) if isinstance(saved, Mapping) else saved
        return lambda: enumerate_records(rows, f"{name} row")
    config = datasets.load_dataset_builder(name, options.subset).config
    files = _select_split(config.data_files, options.split, name) if config.data_files else []
    if files and all(get_format(file) in READERS for file in files) and getattr(config, "sample_by", "line") == "line":
        # The readers of this package keep values verbatim.
        file_options = _apply_data_card(config, replace(options, subset=None), name)
        paths = datasets.DownloadManager().download(list(files))
        readers = [_open_file(Path(path), file_options) for path in paths]
        return lambda: chain.from_iterable(read_records() for read_records in readers)
    rows = datasets.load_dataset(name, options.subset, split=options.split)
    return lambda: enumerate_records(rows, f"{name} row")


def _apply_data_card(config: "BuilderConfig", options: ReaderOptions, name: str) -> ReaderOptions:
    """Return `options` with the parsing settings of a data card."""
    card = {field.name: value for field in fields(config) if (value := getattr(config, field.name)) != field.default}
    column_names, header = card.get("column_names") or card.get("names"), card.get("header", "infer")
    delimiter, skipped_line_count = card.get("delimiter") or card.get("sep"), card.get("skiprows", 0)
    is_supported = {
        **dict.fromkeys(_UNSUPPORTED_CSV_OPTIONS & set(card), False),
        "header": header == "infer" or isinstance(header, int) or (header is None and bool(column_names)),
        "skiprows": isinstance(skipped_line_count, int),
        "sep": delimiter is None or len(delimiter) == 1,
    }
    if unsupported := sorted(key for key, supported in is_supported.items() if not supported):
        raise DataError(
            f"the data card of {name} has an unsupported value for {', '.join(unsupported)}; load the data set with "
            "`datasets.load_dataset` and export it as JSON Lines"
        )
    if isinstance(header, int):
        # `names` replaces the header line.
        skipped_line_count += header + bool(column_names)
    return replace(
        options,
        field=card.get("field"),
        column_names=tuple(map(str, column_names)) if column_names else None,
        delimiter=delimiter,
        skipped_line_count=skipped_line_count,
        is_quoted=card.get("quoting") != csv.QUOTE_NONE,
    )


def _select_split[Split](splits: Mapping[str, Split], split: str, name: str) -> Split:
    if split not in splits:
        raise DataError(f"{name} has no split {split!r}; it has {', '.join(map(str, splits))}")
    return splits[split]
