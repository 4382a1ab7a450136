"""Readers for delimited text and Excel workbooks."""

import csv
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from .columns import normalize_name
from .errors import DataError
from .records import MAX_ROW_CHARACTERS, ReaderOptions, Record, TableCells, get_format, read_lines

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

HEADER_SEARCH_LINES = 20
DELIMITERS = ",;\t|"
MAX_WORKBOOK_BYTES = 256_000_000

_LABEL = re.compile(r"[\w-]{1,20}", re.ASCII)
_NumberedRow = tuple[int, Sequence[object]]


def read_delimited(path: Path, known_names: Collection[str], options: ReaderOptions) -> Iterator[Record]:
    """Read a CSV or TSV file.

    Args:
        path: The file.
        known_names: The normalized column names by which the header is recognized.
        options: The settings of a data card.

    Raises:
        DataError: If the header or the quoting is ambiguous, or a row is malformed.
    """
    lines = islice(read_lines(path), options.skipped_line_count, None)
    top_lines = list(islice(lines, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top_lines):
        return
    start = 0
    if options.column_names is None:
        start = _find_header_line(top_lines, known_names, str(path), options)
    first_line = top_lines[start]
    delimiter = options.delimiter or _detect_delimiter(first_line, "\t" if get_format(path.name) == ".tsv" else ",")
    # A leading space is part of a completion, unless the header shows that one follows every delimiter.
    is_spaced = options.column_names is None and first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    numbered_lines = enumerate(chain(top_lines[start:], lines), options.skipped_line_count + start + 1)
    rows = _parse_rows(numbered_lines, path, delimiter, is_spaced=is_spaced, is_quoted=options.is_quoted)
    if options.column_names is not None:
        rows = chain([(0, options.column_names)], rows)
    yield from _create_records(rows, f"{path}:", known_names, f"put quotes around a cell that contains {delimiter!r}")


def read_workbook(path: Path, known_names: Collection[str], options: ReaderOptions) -> Iterator[Record]:
    """Read one sheet of an Excel workbook.

    Args:
        path: The `.xlsx` file.
        known_names: The normalized column names by which the header and the sheet are recognized.
        options: `subset` names the sheet. Among several sheets with a header, `split` does.

    Raises:
        DataError: If the workbook is unreadable or too large, or the sheet or its header is ambiguous.
    """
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
        sheet = _select_sheet(sheets, path, known_names, options.split)
        start = _find_header(_get_top_rows(sheet), known_names, str(path), 1)
        yield from _create_records(islice(enumerate(_read_cells(sheet), 1), start, None), f"{path}:", known_names, "")


def _select_sheet(
    sheets: list["CalamineSheet"], path: Path, known_names: Collection[str], split: str
) -> "CalamineSheet":
    candidates = [
        sheet for sheet in sheets if any(_count_names(row, known_names) for row in _get_top_rows(sheet))
    ] or sheets
    candidates = [sheet for sheet in candidates if normalize_name(sheet.name) == normalize_name(split)] or candidates
    if len(candidates) > 1:
        listing = ", ".join(repr(sheet.name) for sheet in candidates)
        raise DataError(f"{path} has several sheets with data: {listing}; select one with --subset")
    return candidates[0]


def _read_cells(sheet: "CalamineSheet") -> Iterator[list[object]]:
    for row in sheet.iter_rows(preserve_errors=True):
        yield [_format_cell(cell) for cell in row]


def _format_cell(cell: object) -> object:
    """Format a number with Excel's 15 significant digits. An error value is kept, so that using it fails."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    return cell


def _get_top_rows(sheet: "CalamineSheet") -> list[list[str]]:
    row_count = HEADER_SEARCH_LINES + (sheet.start or (0, 0))[0]
    return [[str(cell) for cell in row] for row in islice(_read_cells(sheet), row_count)]


def _detect_delimiter(line: str, default: str) -> str:
    return default if default == "\t" and default in line else max(default + DELIMITERS, key=line.count)


def _find_header_line(lines: list[str], known_names: Collection[str], location: str, options: ReaderOptions) -> int:
    def split_line(line: str, delimiters: str) -> list[str]:
        return re.split(f"[{re.escape(delimiters)}]", line.replace('"', ""))

    header = next(
        (line for line in lines if _count_names(split_line(line, options.delimiter or DELIMITERS), known_names)), ""
    )
    delimiter = options.delimiter or _detect_delimiter(header, ",")
    return _find_header(
        [split_line(line, delimiter) for line in lines], known_names, location, options.skipped_line_count + 1
    )


def _count_names(row: Sequence[str], known_names: Collection[str]) -> int:
    return len({normalize_name(cell) for cell in row}.intersection(known_names))


def _count_values(row: Sequence[object]) -> int:
    return sum(bool(str(cell).strip()) for cell in row)


def _find_header(rows: list[list[str]], known_names: Collection[str], location: str, first_number: int) -> int:
    """Return the index of the first row with a known column name, or else of the first row that is not blank.

    A data row can contain a word such as "text", so the rows above the header must be distinguishable from data.
    """
    index = next((index for index, row in enumerate(rows) if _count_names(row, known_names)), None)
    if index is None:
        return next((index for index, row in enumerate(rows) if _count_values(row)), 0)
    name_count, cell_count = _count_names(rows[index], known_names), _count_values(rows[index])
    full_rows = [
        row_index
        for row_index, row in enumerate(rows[:index])
        if _count_values(row) >= cell_count and not row[0].startswith(("#", "sep="))
    ]
    if not full_rows:
        return index
    is_separated = not _count_values(rows[index - 1])
    is_sentence = len(full_rows) == 1 and cell_count > 1 and all(cell[:1] == " " for cell in rows[full_rows[0]][1:])
    if name_count >= min(2, cell_count) and (is_separated or is_sentence):
        return index
    raise DataError(
        f"{location}:{first_number + index}: this line contains a column name, but line {first_number + full_rows[0]} "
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
    reader = csv.reader(
        record_lines(),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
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
    rows: Iterator[_NumberedRow], prefix: str, known_names: Collection[str], hint: str
) -> Iterator[Record]:
    """Yield a record for each row after the first, which is the header."""
    header_number, header_cells = next(rows)
    header = [str(cell).strip() for cell in header_cells]
    columns = [name for name in header if name]
    if len(set(columns)) < len(columns):
        raise DataError(f"{prefix}{header_number}: the header names a column twice: {', '.join(columns)}")
    top_rows = list(islice(rows, HEADER_SEARCH_LINES))
    if header_number > 0 and (label := _find_label_in_header(header, [row for _, row in top_rows], known_names)):
        raise DataError(
            f"{prefix}{header_number}: {label!r} resembles the values below it, so this line may be data; "
            "add a header such as prompt,completion"
        )
    for number, row in chain(top_rows, rows):
        if _count_values(row[len(header) :]):
            raise DataError(f"{prefix}{number}: {len(row)} cells under {len(header)} columns; {hint}")
        if _count_values(row) and [str(cell).strip() for cell in row] != header:
            pairs = zip_longest(header, row, fillvalue="")
            yield Record(f"{prefix}{number}", TableCells((name, cell) for name, cell in pairs if name))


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
