"""File formats: each produces the same rows, and an error names the file and the line."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from datetime import date, datetime

import openpyxl
import pytest
from datasets import Dataset, DatasetDict

from peft_rce.data import Columns, DataError, files, read_rows, records, tables

PAIRS = [
    ('Café, or "tea";\nSay:', " café"),
    ("Nothing:", "null"),
    ("Missing:", "NA"),
    ("Agent:", "007"),
    ("Price:", "1.10"),
]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def format_table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def read_pairs(source, *args, **kwargs):
    return [(row.prompt, row.completion) for row in read_rows(source, *args, **kwargs)]


def write_file(directory, name, content):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


EQUIVALENT_FILES = {
    "plain.jsonl": JSON_LINES,
    "windows.JSONL": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": JSON_LINES,
    "wrapped.json": json.dumps({"data": RECORDS}),
    "plain.csv": format_table(),
    "excel.csv": "\ufeff" + format_table(delimiter=";", lineterminator="\n").replace("\n", "\r\n"),
    "mac.csv": format_table(lineterminator="\n").replace("\n", "\r"),
    "tabs.tsv": format_table(delimiter="\t"),
    "titled.csv": "Export of May, final\n\n" + format_table() + ",\n,\n",
    "sentence.csv": "Export of May, final\n" + format_table(),
    "name-title.csv": "Messages\n" + format_table(),
    "padded-title.csv": "Text,\nexported in May,\n" + format_table(),
    "names-title.csv": "Question,Answer\n\n" + format_table(),
    "sentence-title.csv": "Export: id, question, answer\n" + format_table(delimiter=";"),
    "repeated-title.csv": "Export,completion,prompt\n" + format_table(),
    "comment.csv": "# prompt, completion\n" + format_table(),
    "comments.tsv": "# columns: id, prompt, completion\n// text\n" + format_table(delimiter="\t"),
    "hinted.csv": "sep=;\n" + format_table(delimiter=";"),
    "headings.csv": format_table(header=(" Prompt", "COMPLETION ")),
    "indexed.csv": format_table(
        [(index, *pair, "") for index, pair in enumerate(PAIRS)], ("", "prompt", "completion", "")
    ),
    "joined.csv": format_table(PAIRS[:2]) + format_table(PAIRS[2:]),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_file_format_preserves_the_values(tmp_path, name):
    assert read_pairs(write_file(tmp_path, name, EQUIVALENT_FILES[name])) == PAIRS


def test_rows_in_memory_and_in_arrow(tmp_path):
    dataset = Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "rows[1].parquet")
    DatasetDict(test=dataset).save_to_disk(tmp_path / "saved")
    for source in (RECORDS, iter(RECORDS), dataset, tmp_path / "rows[1].parquet"):
        assert read_pairs(source) == PAIRS
    assert read_pairs(tmp_path / "saved", split="test") == PAIRS
    with pytest.raises(DataError, match="no split 'train'; it has test"):
        read_rows(tmp_path / "saved")


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def write_data_card(directory, name, content, **settings):
    write_file(directory, name, content)
    card = {"configs": [{"config_name": "default", "data_files": name, **settings}]}
    write_file(directory, "README.md", f"---\n{json.dumps(card)}\n---\n")
    return directory


def test_a_dataset_directory_keeps_values_verbatim(dataset_directory):
    write_file(dataset_directory, "train.csv", format_table(PAIRS[3:]))
    write_file(dataset_directory, "test.csv", format_table(PAIRS[:3]))
    assert read_pairs(dataset_directory) == PAIRS[3:]
    assert read_pairs(dataset_directory, split="test") == PAIRS[:3]


NAMES = ["prompt", "completion"]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.json", json.dumps({"data": [{"text": "items"}], "items": RECORDS}), {"field": "items"}),
        ("a.csv", format_table(PAIRS[1:], PAIRS[0]), {"names": NAMES}),
        ("a.csv", format_table(PAIRS[1:], PAIRS[0], delimiter=":"), {"column_names": NAMES, "sep": ":"}),
        ("a.csv", format_table(header=("a", "b")), {"names": NAMES, "header": 0}),
        ("a.csv", "text,text\n" + format_table(), {"skiprows": 1}),
    ],
    ids=["field", "names", "sep", "header", "skiprows"],
)
def test_data_card_settings_are_applied(dataset_directory, name, content, settings):
    assert read_pairs(write_data_card(dataset_directory, name, content, **settings)) == PAIRS


def test_data_card_disables_quoting(dataset_directory):
    write_data_card(dataset_directory, "a.tsv", 'prompt\tcompletion\n"a\tb\nc"\td\n', quoting=csv.QUOTE_NONE)
    assert read_pairs(dataset_directory) == [('"a', "b"), ('c"', "d")]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.json", json.dumps({"data": RECORDS}), {"field": "items"}, "`field` is 'items'"),
        ("a.csv", format_table(), {"comment": "#"}, "unsupported value for comment"),
    ],
    ids=["field", "comment"],
)
def test_inapplicable_data_card_setting_is_an_error(dataset_directory, name, content, settings, message):
    with pytest.raises(DataError, match=message):
        read_rows(write_data_card(dataset_directory, name, content, **settings))


def write_workbook(directory, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(directory / "a.xlsx")
    return directory / "a.xlsx"


def test_workbook_cells_are_read_as_text(tmp_path):
    typed_rows = [(7.0, "a", 42), (None, "b", 0.1 + 0.2), (None, "c", date(2024, 2, 1)), (None, "d", True)]
    rows = [(), ("Messages",), ("id", *NAMES), *typed_rows, (), *[(None, *pair) for pair in PAIRS]]
    path = write_workbook(tmp_path, notes=[("Read this first",)], data=rows)
    assert read_pairs(path) == [("a", "42"), ("b", "0.3"), ("c", "2024-02-01"), ("d", "true"), *PAIRS]
    assert [(row.origin, row.id) for row in read_rows(path)][:2] == [(f"{path}:4", "7"), (f"{path}:5", None)]


def write_formatted_workbook(directory, value, number_format):
    """The table starts at B3, and its last column is unused."""
    workbook = openpyxl.Workbook()
    for row in [(), (), (None, *NAMES, "created"), (None, "a", value, date(2024, 2, 1))]:
        workbook.active.append(row)
    workbook.active["C4"].number_format, workbook.active["D4"].number_format = number_format, "d mmm"
    workbook.save(directory / "a.xlsx")
    return directory / "a.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.15, "0%", "15%"),
        (0.1235, "0.0%", "12.4%"),
        (15, '0"%"', "15%"),
        (7, "000", "007"),
        (2.675, "0.00", "2.68"),
        (0.999, "0.00", "1.00"),
        (-0.001, "0.00", "0.00"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (1234.5, "#,##0\\ [$€-407];[Red]\\-#,##0\\ [$€-407]", "1,235 €"),
        (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.00"),
        (datetime(2024, 2, 1, 9, 5), "YYYY-MM-DD h:mm:ss", "2024-02-01 9:05:00"),
        (123456789012, "General", "123456789012"),
        (datetime(2024, 2, 1, 14, 20, 5), "yyyy\\-mm\\-dd hh:mm", "2024-02-01 14:20"),
    ],
)
def test_workbook_cell_is_read_as_displayed(tmp_path, value, number_format, expected):
    assert read_pairs(write_formatted_workbook(tmp_path, value, number_format)) == [("a", expected)]


@pytest.mark.parametrize(
    ("value", "number_format"),
    [(date(2024, 2, 1), "mm-dd-yy"), (1.5, "# ?/?"), (-5, "0;(0)"), (1e6, "0.0,,"), (12345, "0.00E+00")],
)
def test_workbook_cell_with_another_format_is_an_error(tmp_path, value, number_format):
    with pytest.raises(DataError, match=r"xlsx:4: 'completion' \(cell C4\) .* number format"):
        read_rows(write_formatted_workbook(tmp_path, value, number_format))


def test_workbook_sheet_selection(tmp_path):
    path = write_workbook(tmp_path, May=[NAMES, ("a", "b")], Test=[NAMES, ("c", "d")])
    assert read_pairs(path, subset="May") == [("a", "b")]
    assert read_pairs(path, split="test") == [("c", "d")]
    with pytest.raises(DataError, match="several sheets with data: 'May', 'Test'"):
        read_rows(path)
    with pytest.raises(DataError, match="no sheet 'June'"):
        read_rows(path, subset="June")


def test_workbook_error_cell_and_size_limit(tmp_path, monkeypatch):
    path = write_workbook(tmp_path, data=[NAMES, ("a", "#N/A")])
    with pytest.raises(DataError, match="xlsx:2: 'completion' must be text, not CellError"):
        read_rows(path)
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(DataError, match="larger than 100 bytes"):
        read_rows(path)


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_serialized_messages_in_cells_are_messages(tmp_path, serialize):
    prompt, completion = [{"role": "user", "content": "a"}], [{"role": "assistant", "content": "b"}]
    text_pair = ('{"role": "admin"}', '[{"content": 1}]')
    rows = [(serialize(prompt), serialize(completion)), ("a", serialize(completion)), text_pair]
    assert read_pairs(write_file(tmp_path, "a.csv", format_table(rows))) == [*[(prompt, completion)] * 2, text_pair]


def test_a_float_id_in_a_table_is_an_integer(tmp_path):
    path = write_file(tmp_path, "a.csv", "id,prompt,completion\n7.0,a,b\n007,a,b\n,a,b\n")
    assert [row.id for row in read_rows(path)] == ["7", "007", None]


def test_json_numbers_and_booleans_are_read_verbatim(tmp_path):
    lines = "".join(f'{{"prompt": "x", "completion": {value}}}\n' for value in ("1.10", "1e3", "0", "false"))
    assert [completion for _, completion in read_pairs(write_file(tmp_path, "a.jsonl", lines))] == [
        "1.10",
        "1e3",
        "0",
        "false",
    ]


def test_a_space_after_every_delimiter_is_not_data(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.csv", 'prompt, completion\na, "b, c"\nd, e\n')) == [
        ("a", "b, c"),
        ("d", "e"),
    ]


def test_named_columns_find_the_header_under_a_title(tmp_path):
    path = write_file(tmp_path, "a.csv", "Titel\nFrage;Antwort\nja, oder?;nein\n")
    assert read_pairs(path, Columns(prompt="frage", completion="Antwort")) == [("ja, oder?", "nein")]


def test_a_text_column_beside_other_columns_is_a_header(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.csv", "Ticket number,text\n1,It is late\n")) == [("", "It is late")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Text\n\nid,text\n1,Late\n", [("", "Late")]),
        ("Text\ntext\nquestion\n", [("", "question")]),
        ('text\n"question, answer"\n"a\ninput,output\n"\n', [("", "question, answer"), ("", "a\ninput,output\n")]),
        ("#,prompt,completion\n1,text,a\n2,input,output\n", [("text", "a"), ("input", "output")]),
    ],
)
def test_column_names_in_titles_and_in_data_are_no_header(tmp_path, content, expected):
    assert read_pairs(write_file(tmp_path, "a.csv", content)) == expected


def test_a_text_file_has_one_row_per_line(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.txt", "one\n\n two\n")) == [("", "one"), ("", "two")]


@pytest.mark.parametrize("seed", range(20))
def test_random_text_round_trips_through_every_format(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [*"ab0,;|\t\n\"'\\[]{} é漢\u2028\x85", "null", "prompt"]
    cells = ["".join(rng.choices(pieces, k=rng.randrange(8))) + "x" for _ in range(12)]
    expected = list(zip(cells[::2], cells[1::2], strict=True))
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in expected]
    contents = {
        "a.csv": format_table(expected, delimiter=rng.choice(tables.DELIMITERS)),
        "a.json": json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=False),
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in rows),
    }
    for name, content in contents.items():
        assert read_pairs(write_file(tmp_path, name, content)) == expected


VALID_LINE = '{"prompt": "a", "completion": "b"}'
MALFORMED_FILES = {
    "truncated.jsonl": (f'{VALID_LINE}\n\n{{"prompt": "a', ":3: invalid JSON"),
    "two.jsonl": (f"{VALID_LINE}\n{VALID_LINE} {VALID_LINE}", ":2: invalid JSON .* one object"),
    "null.jsonl": (f'{VALID_LINE}\n{{"prompt": "a", "completion": null}}', ":2: 'completion' has no value"),
    "nested.jsonl": ('{"prompt": "a", "completion": [1]}', ":1: message 1 of 'completion'"),
    "lacking.jsonl": (f'{VALID_LINE}\n{{"prompt": "a"}}', r":2: cannot determine .*\['prompt'\]"),
    "mixed.jsonl": (
        f'{VALID_LINE}\n{{"text": "a"}}',
        ":2: this row is text, but earlier rows are prompt and completion",
    ),
    "scalar.jsonl": (f"{VALID_LINE}\n3", ":2: a row must be an object"),
    "surrogate.jsonl": ('{"prompt": "\\ud83d", "completion": "b"}', ":1: 'prompt' contains half of a surrogate"),
    "deep.jsonl": ('{"a":' * 100_000, ":1: unreadable JSON"),
    "null.json": (f'[\n{VALID_LINE},\n\n{{"prompt": null,\n"completion": "b"}}]', ":4: 'prompt' has no value"),
    "comma.json": (f"[\n{VALID_LINE}\n{VALID_LINE}]", ":3: invalid JSON"),
    "wide.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', ":4: 3 cells under 2 columns"),
    "quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', ":3: invalid CSV"),
    "twice.csv": ("prompt,completion,prompt\na,b,c\n", ":1: the header names a column twice"),
    "latin.csv": ("prompt,completion\na,b\ncafé,d\n".encode("latin-1"), ": this is not UTF-8 .*caf"),
    "wide-characters.csv": (format_table().encode("utf-16"), ": this is not UTF-8"),
    "truncated.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-20], ": Compressed file ended"),
    "corrupt.jsonl.gz": (gzip.compress(b"")[:10] + b"\xff" * 20, ": Error -3 while decompressing"),
    "empty.csv": ("", " has no usable rows"),
    "header.csv": ("prompt,completion\n", " has no usable rows"),
    "broken.parquet": ("not parquet", ": "),
    "book.xlsx": ("", ": File is not a zip file"),
    "book.docx": ("", ": unknown file format"),
    "headerless.csv": ("Ring Odile,call\nMessage Tobin,text\nDial Ansa,call\n", ":2: .* the header is ambiguous"),
    "label-first.csv": (
        "Message Tobin,text\nRing Odile,call\nPing Ansa,text\n",
        ":1: 'text' resembles the values below",
    ),
    "label-once.csv": ("Message Tobin,text\nRing Odile,call\n", ":1: 'text' resembles the values below"),
    "glossary.csv": ("word,opposite\nquestion,answer\nup,down\n", ":2: .* the header is ambiguous"),
    "two-headers.csv": ("Input,Output\nprompt,completion\na,b\n", ":2: .* the header is ambiguous"),
    "list.csv": ("call\ntext\nemail\n", ":2: .* the header is ambiguous"),
    "stray.tsv": ('prompt\tcompletion\n"Late\ta\nLost\tb\n27"\tc\n', ":2: a quote joins the rows on lines 2 to 4"),
    "stray-last.tsv": ('prompt\tcompletion\na\t"Late\nb\t27"\n', ":2: a quote joins the rows on lines 2 to 3"),
    "messages.csv": (format_table([('[{"role": "user", "content": "a', "b")]), ":2: 'prompt' is not valid JSON"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_a_malformed_file_reports_its_line_and_cause(tmp_path, name):
    content, message = MALFORMED_FILES[name]
    with pytest.raises(DataError, match=name + message):
        read_rows(write_file(tmp_path, name, content))


@pytest.mark.parametrize("name", ["train.jsonl", "data/train.jsonl", "./data", ""])
def test_a_missing_file_is_not_treated_as_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="no such file"):
        read_rows(name)


def test_size_limits(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"a\.txt:2: the line is longer than 4,000,000"):
        read_rows(write_file(tmp_path, "a.txt", "a\n" + "b" * (records.MAX_ROW_CHARACTERS + 1)))
    monkeypatch.setattr(files, "MAX_JSON_CHARACTERS", 100)
    with pytest.raises(DataError, match="convert it to JSON Lines"):
        read_rows(write_file(tmp_path, "a.json", json.dumps(RECORDS, indent=1)))


def test_a_file_is_streamed(tmp_path):
    path = write_file(tmp_path, "a.jsonl", (json.dumps({"prompt": "a" * 4000, "completion": "b"}) + "\n") * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
