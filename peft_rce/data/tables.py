"""Readers for delimited text and Excel workbooks."""

import csv
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Final

from .columns import normalize_name
from .errors import DataError
from .number_formats import read_displayed_rows
from .records import MAX_ROW_CHARACTERS, ReaderOptions, Record, TableCells, get_format, read_lines

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

HEADER_SEARCH_LINES = 20
DELIMITERS = ",;\t|"
MAX_WORKBOOK_BYTES = 256_000_000

_LABEL = re.compile(r"[\w-]{1,20}", re.ASCII)
_QUOTED = re.compile(r'"([^"]*)"')
# A `#` on its own is the name of an index column.
_COMMENT = re.compile(r"#.|//|sep=")
_NumberedRow = tuple[int, Sequence[object]]


def read_delimited(path: Path, options: ReaderOptions) -> Iterator[Record]:
    """Yield the records of a CSV or TSV file. An ambiguous header or quote raises `DataError`."""
    lines = islice(read_lines(path), options.skipped_line_count, None)
    top_lines = list(islice(lines, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top_lines):
        return
    start = _find_header_line(top_lines, path, options) if options.column_names is None else 0
    first_line = top_lines[start]
    delimiter = options.delimiter or _detect_delimiter(first_line, "\t" if get_format(path.name) == ".tsv" else ",")
    # A leading space is part of a completion, unless the header shows that one follows every delimiter.
    is_spaced = options.column_names is None and first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    numbered_lines = enumerate(chain(top_lines[start:], lines), options.skipped_line_count + start + 1)
    rows = _parse_rows(numbered_lines, path, delimiter, is_spaced=is_spaced, is_quoted=options.is_quoted)
    if options.column_names is not None:
        rows = chain([(0, options.column_names)], rows)
    yield from _create_records(rows, path, options.known_names, f"put quotes around a cell that contains {delimiter!r}")


def read_workbook(path: Path, options: ReaderOptions) -> Iterator[Record]:
    """Yield the records of one sheet of an Excel workbook. An ambiguous sheet or header raises `DataError`."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise DataError(f"{path} is larger than {MAX_WORKBOOK_BYTES:,} bytes uncompressed; export it as CSV")
        with CalamineWorkbook.from_path(path) as workbook:
            visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if options.subset is not None and options.subset not in workbook.sheet_names:
                raise DataError(f"{path} has no sheet {options.subset!r}; it has {', '.join(workbook.sheet_names)}")
            sheet_names = [options.subset] if options.subset else visible
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in sheet_names]
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    if sheets := [sheet for sheet in sheets if sheet.start is not None]:
        sheet = _select_sheet(sheets, path, options)
        start = _select_header(top_rows := _get_top_rows(sheet), options.known_names)
        _require_titles(top_rows[: start + 1], options.known_names, path, 1)
        rows = islice(enumerate(read_displayed_rows(path, sheet), 1), start, None)
        yield from _create_records(rows, path, options.known_names, "")


def _select_sheet(sheets: list["CalamineSheet"], path: Path, options: ReaderOptions) -> "CalamineSheet":
    tables = [sheet for sheet in sheets if any(_find_names(row, options.known_names) for row in _get_top_rows(sheet))]
    sheets = tables or sheets
    sheets = [sheet for sheet in sheets if normalize_name(sheet.name) == normalize_name(options.split)] or sheets
    if len(sheets) > 1:
        listing = ", ".join(repr(sheet.name) for sheet in sheets)
        raise DataError(f"{path} has several sheets with data: {listing}; select one with --subset")
    return sheets[0]


def _get_top_rows(sheet: "CalamineSheet") -> list[list[str]]:
    row_count = HEADER_SEARCH_LINES + (sheet.start or (0, 0))[0]
    return [[str(cell) for cell in row] for row in islice(sheet.iter_rows(), row_count)]


def _detect_delimiter(line: str, default: str) -> str:
    return default if default == "\t" and default in line else max(default + DELIMITERS, key=line.count)


def _find_header_line(lines: list[str], path: Path, options: ReaderOptions) -> int:
    def split_line(line: str, delimiter: str) -> list[str]:
        return _QUOTED.sub(lambda match: match[1].replace(delimiter, " "), line).replace('"', "").split(delimiter)

    # A title can have another delimiter than the header, and the lines of a quoted cell are no rows.
    rows = [split_line(line, options.delimiter or _detect_delimiter(line, ",")) for line in lines]
    first = next((index for index, row in enumerate(rows) if _find_names(row, options.known_names)), 0)
    end = next((index + 1 for index in range(first, len(lines)) if lines[index].count('"') % 2), None)
    index = _select_header(rows[:end], options.known_names)
    delimiter = options.delimiter or _detect_delimiter(lines[index], ",")
    rows = [split_line(line, delimiter) for line in lines[: index + 1]]
    _require_titles(rows, options.known_names, path, options.skipped_line_count + 1)
    return index


def _find_names(row: Sequence[str], known_names: Collection[str]) -> set[str]:
    return {normalize_name(cell) for cell in row}.intersection(known_names)


def _count_values(row: Sequence[object]) -> int:
    return sum(bool(str(cell).strip()) for cell in row)


def _select_header(rows: list[list[str]], known_names: Collection[str]) -> int:
    """Return the index of the first row with column names that is no title, or else of the first that is not blank.

    A row is a title if a later one has a pair of names and it does not, or if another header follows before any data.
    """
    indices = [index for index, row in enumerate(rows) if _find_names(row, known_names)]
    if not indices:
        return next((index for index, row in enumerate(rows) if _count_values(row)), 0)
    selected = indices[0]
    for index in indices[1:]:
        previous_names, names = (_find_names(rows[i], known_names) for i in (selected, index))
        cell_count = _count_values(rows[index])
        is_next_row = not any(_may_be_data(row, cell_count) for row in rows[selected + 1 : index])
        if len(names) > 1:
            is_header = len(previous_names) == 1 or is_next_row
        else:
            is_title = not _may_be_data(rows[selected], cell_count) or previous_names == names
            is_header = len(previous_names) == 1 and is_next_row and is_title
        selected = index if is_header else selected
    return selected


def _may_be_data(row: Sequence[str], cell_count: int) -> bool:
    return _count_values(row) >= cell_count and not _COMMENT.match(row[0])


def _require_titles(rows: list[list[str]], known_names: Collection[str], path: Path, first_number: int) -> None:
    """Raise `DataError` if the last of `rows`, which is the header, may be a data row with a word such as "text"."""
    index, names, cell_count = len(rows) - 1, _find_names(rows[-1], known_names), _count_values(rows[-1])
    is_complete = len(names) >= min(2, cell_count)
    full_rows = [
        row_index
        for row_index, row in enumerate(rows[:index])
        if _may_be_data(row, cell_count) and not (is_complete and names <= _find_names(row, known_names))
    ]
    if not full_rows:
        return
    is_separated = not _count_values(rows[index - 1])
    is_sentence = len(full_rows) == 1 and cell_count > 1 and all(cell[:1] == " " for cell in rows[full_rows[0]][1:])
    if is_complete and (is_separated or is_sentence):
        return
    raise DataError(
        f"{path}:{first_number + index}: this line contains a column name, but line {first_number + full_rows[0]} "
        "has as many cells, so the header is ambiguous; make the header the first line, or name its columns with "
        "--prompt-column and --completion-column"
    )


def _parse_rows(
    numbered_lines: Iterable[tuple[int, str]], path: Path, delimiter: str, *, is_spaced: bool, is_quoted: bool
) -> Iterator[_NumberedRow]:
    row_lines: list[tuple[int, str]] = []

    def record_lines() -> Iterator[str]:
        for number, line in numbered_lines:
            row_lines.append((number, line))
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    quoting: Final = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=is_spaced, quoting=quoting, strict=True)
    hint = 'enclose a cell that starts with a quote in quotes, and write each quote inside it as ""'
    column_count = 0
    try:
        for row in reader:
            (number, first_line), (last_number, last_line) = row_lines[0], row_lines[-1]
            column_count = column_count or len(row)
            # Prose contains commas but rarely tabs, so lines with a tab for each column are rows of their own.
            are_rows = all(
                line.count("\t") == column_count - 1 > 0 and line[0] != "\t" for line in (first_line, last_line)
            )
            if delimiter == "\t" and last_number > number and are_rows:
                raise DataError(f"{path}:{number}: a quote joins the rows on lines {number} to {last_number}; {hint}")
            row_lines.clear()
            yield number, row
    except csv.Error as error:
        raise DataError(f"{path}:{row_lines[0][0]}: invalid CSV: {error}; {hint}") from error


def _create_records(
    rows: Iterator[_NumberedRow], path: Path, known_names: Collection[str], hint: str
) -> Iterator[Record]:
    """Yield a record for each row after the first, which is the header."""
    header_number, header_cells = next(rows)
    header = [str(cell).strip() for cell in header_cells]
    columns = [name for name in header if name]
    if len(set(columns)) < len(columns):
        raise DataError(f"{path}:{header_number}: the header names a column twice: {', '.join(columns)}")
    top_rows = list(islice(rows, HEADER_SEARCH_LINES))
    if header_number > 0 and (label := _find_label_in_header(header, [row for _, row in top_rows], known_names)):
        raise DataError(
            f"{path}:{header_number}: {label!r} resembles the values below it, so this line may be data; "
            "add a header such as prompt,completion"
        )
    for number, row in chain(top_rows, rows):
        if _count_values(row[len(header) :]):
            raise DataError(f"{path}:{number}: {len(row)} cells under {len(header)} columns; {hint}")
        if _count_values(row) and [str(cell).strip() for cell in row] != header:
            pairs = zip_longest(header, row, fillvalue="")
            yield Record(f"{path}:{number}", TableCells((name, cell) for name, cell in pairs if name))


def _find_label_in_header(header: list[str], rows: list[Sequence[object]], known_names: Collection[str]) -> str | None:
    """Return the only known column name of `header` if it may be the class label of a data row, such as "text"."""
    indices = [index for index, name in enumerate(header) if normalize_name(name) in known_names]
    if len(indices) != 1 or _count_values(header) < 2:
        return None
    [index] = indices
    stripped_rows = ([str(cell).strip() for cell in row] for row in rows)
    values = [row[index] for row in stripped_rows if len(row) > index and row != header and row[index]]
    are_labels = bool(values) and all(_LABEL.fullmatch(value) for value in values)
    return header[index] if header[index] in values or (are_labels and any(" " in name for name in header)) else None
