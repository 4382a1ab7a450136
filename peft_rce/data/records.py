"""The types and the line reader that all file readers share."""

import gzip
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from .errors import DataError

MAX_ROW_CHARACTERS = 4_000_000


class Record(NamedTuple):
    """The location of a row for error messages, and its unvalidated content: usually a mapping from column names."""

    origin: str
    values: object


class TableCells(dict[str, object]):
    """The values of a row in a format without nested types, where a string may serialize a list or a number."""


@dataclass(frozen=True)
class ReaderOptions:
    """Settings from the caller and, after `subset`, from a data card. In a workbook, `subset` or `split` is a sheet."""

    known_names: Collection[str]
    """The normalized column names by which the header of a table is recognized."""
    split: str = "train"
    subset: str | None = None
    field: str | None = None
    """The member of a JSON document that contains the rows."""
    column_names: tuple[str, ...] | None = None
    """Those of a table that has no header."""
    delimiter: str | None = None
    skipped_line_count: int = 0
    is_quoted: bool = True


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 file, which may be gzipped. An error in reading it becomes `DataError`."""
    open_file: Callable[..., IO[str]] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        context = error.object[max(error.start - 20, 0) : error.end]
        raise DataError(f"{path}: this is not UTF-8 text, at {context!r}; save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise DataError(f"{path}:{number}: the line is longer than {MAX_ROW_CHARACTERS:,} characters")
            if number == 1 and "\0" in line:
                raise DataError(f"{path}:1: the line contains a NUL character; save the file as UTF-8")
            yield line


def read_text_start(path: Path, max_length: int) -> str:
    with open_text(path) as file:
        return file.read(max_length)


def get_format(name: str) -> str:
    """Return the suffix that selects the reader of the file `name`, ignoring a final `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def get_stem(path: Path) -> str:
    """Return the name of a directory, or that of a file without its suffix and a final `.gz`."""
    return Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.name
