"""Shapes: which columns are used, and what each row becomes."""

import json
from dataclasses import replace

import pytest

from peft_rce.data import Columns, DataError, read_prompts, read_rows
from peft_rce.data.messages import create_message
from peft_rce.data.tasks import TASK_NAMES, make_task

SYSTEM, USER, YES, NO = (
    create_message("system", "s"),
    create_message("user", "q"),
    create_message("assistant", "yes"),
    create_message("assistant", "no"),
)
SHAREGPT = [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}, {"from": "gpt", "value": "yes"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "q", "completion": "yes", "id": 1}, ("q", "yes", None)),
        ({"prompt": [USER], "completion": [YES]}, ([USER], [YES], None)),
        ({"system": "s", "prompt": "q", "completion": "yes"}, ([SYSTEM, USER], [YES], None)),
        ({"messages": [USER, NO, USER, YES, USER]}, ([USER], [NO, USER, YES], None)),
        ({"messages": [NO, USER, YES]}, ([NO, USER], [YES], None)),
        ({"messages": json.dumps([USER, YES]), "prompt": "q"}, ([USER], [YES], None)),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, YES]}, ([USER], [YES], None)),
        ({"conversations": SHAREGPT}, ([SYSTEM, USER], [YES], None)),
        ({"instruction": "q", "input": "", "output": "yes", "text": "q yes"}, ([USER], [YES], None)),
        (
            {"instruction": "a", "input": "b", "output": "yes", "system": "s", "history": [["q", "no"]]},
            ([SYSTEM, USER, NO, create_message("user", "a\n\nb")], [YES], None),
        ),
        ({"Question": "q", "Answer": "yes"}, ([USER], [YES], None)),
        ({"input": "q", "output": "yes"}, ([USER], [YES], None)),
        ({"text": "words"}, ("", "words", None)),
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, ("q", "yes", "no")),
        ({"chosen": "Say: yes", "rejected": "Say: yet"}, ("Say:", " yes", " yet")),
        ({"prompt": "q", "chosen": [USER, YES], "rejected": [USER, NO]}, ([USER], [YES], [NO])),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, ([USER], [YES], [NO])),
        ({"conversations": SHAREGPT[:2], "chosen": SHAREGPT[2], "rejected": NO}, ([SYSTEM, USER], [YES], [NO])),
    ],
)
def test_each_shape_is_converted_to_a_row(record, expected):
    [row] = read_rows([record])
    assert (row.prompt, row.completion, row.rejected) == expected


def test_an_optional_column_counts_when_the_first_row_lacks_it():
    rows = read_rows([{"instruction": "a", "output": "b"}, {"instruction": "a", "input": "c", "output": "b", "id": 1}])
    assert [row.prompt[0]["content"] for row in rows] == ["a", "a\n\nc"]
    assert str(rows.mapping) == "Alpaca: prompt = 'instruction', completion = 'output', input = 'input'; unused: id"


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [
        ({"prompt": "a", "completion": "b", "question": "c", "answer": "d"}, {}, "can be read as prompt and comp"),
        ({"prompt": "a", "completion": "b", "messages": [USER, YES]}, {}, "and as messages"),
        ({"question": "a", "answer": "b", "response": "c"}, {}, "could each be the completion"),
        ({"text": "a", "label": 0}, {}, "cannot determine"),
        ({"prompt": "a", "completion": "b", "label": "sport"}, {}, "must be true or false, not 'sport'"),
        ({"q": "a", "r": "b"}, {"prompt": "q", "completion": "s"}, r"no completion column 's' among \['q', 'r'\]"),
        ({"q": "a"}, {"prompt": "q", "completion": "q"}, "two parts"),
        ({"q": "a"}, {"prompt": "q", "text": "q"}, "must be the only named column"),
        ({"messages": [{"content": "a"}]}, {}, "message 1 of 'messages' has no role"),
        ({"messages": [create_message("wizard", "a")]}, {}, "message 1 of 'messages' has the role 'wizard'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "not text"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, {}, "pairs"),
        ({"prompt": "a", "chosen": "b", "rejected": [NO]}, {}, "both be text or both be messages"),
    ],
)
def test_an_ambiguous_or_malformed_record_is_an_error(record, columns, message):
    with pytest.raises(DataError, match="row 1: .*" + message):
        read_rows([record], Columns(**columns))


def test_column_options_resolve_ambiguous_columns():
    [row] = read_rows([{"text": "a", "label": 0}], Columns(prompt="text", completion="label"))
    assert (row.prompt, row.completion) == ("a", "0")
    [row] = read_rows([{"prompt": "q", "completion": "yes", "label": 0}], Columns(ignore=("label",), chat=True))
    assert (row.prompt, row.completion) == ([USER], [YES])


def test_false_labels_and_blanks_are_dropped_and_counted():
    records = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False, "FALSE", 0, "1")]
    rows = read_rows([*records, {"prompt": "a", "completion": " "}])
    assert [row.origin for row in rows] == ["row 1", "row 5"]
    assert rows.dropped.lines() == [
        "3 rows dropped: the label is false (first: row 2)",
        "1 row dropped: no completion (first: row 6)",
    ]
    with pytest.raises(DataError, match="no usable rows; 1 row dropped: no completion"):
        read_rows([{"messages": [USER]}])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "completion": "yes"},
        {"messages": [USER, YES]},
        {"instruction": "q", "output": "yes"},
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"text": "words"},
    ],
)
def test_id_is_read_in_every_shape_and_changes_nothing_else(record):
    values = [7, 7.0, "007", "7.0", 1.5, " ", None, float("nan"), [1]]
    rows = list(read_rows([record | {"ID": value} for value in values]))
    [plain] = read_rows([record])
    assert [row.id for row in rows] == ["7", "7", "007", "7.0", "1.5", None, None, None, None]
    assert all(replace(row, id=None, origin=plain.origin) == plain for row in rows)
    assert [row.id for row in read_rows([record | {"id": 7}], Columns(ignore=("id",)))] == [None]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("q", "q"),
        ([SYSTEM, USER], [SYSTEM, USER]),
        ({"prompt": "q", "id": 1}, "q"),
        ({"text": "q", "label": "sport"}, "q"),
        ({"prompt": "q", "system": "s"}, [SYSTEM, USER]),
        ({"Question": "q"}, [USER]),
        ({"instruction": "a", "input": "b"}, [create_message("user", "a\n\nb")]),
        ({"messages": [USER]}, [USER]),
        ({"messages": [USER, NO, USER, YES]}, [USER, NO, USER]),
        ({"prompt": "q", "completion": None}, "q"),
        ({"prompt": "q", "completion": [YES]}, [USER]),
        ({"question": "q", "answer": "yes"}, [USER]),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, [USER]),
    ],
)
def test_read_prompts_needs_no_completion(record, expected):
    assert read_prompts([record]) == [expected]


def test_read_prompts_from_files(tmp_path):
    files = {"a.txt": "one\n\ntwo\n", "a.csv": "prompt\none\ntwo\n", "a.json": '["one", " ", "two"]'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert read_prompts(tmp_path / name) == ["one", "two"]
    assert read_prompts([{"body": "one"}], Columns(prompt="body")) == ["one"]
    assert read_prompts(read_rows([{"prompt": "one", "completion": "b"}])) == ["one"]
    with pytest.raises(DataError, match=r"row 1: none of the columns \['body'\] is a prompt"):
        read_prompts([{"body": "one"}])
    with pytest.raises(DataError, match="has no prompts"):
        read_prompts([" "])


@pytest.mark.parametrize("name", TASK_NAMES)
def test_built_in_tasks_are_seeded_and_hold_out_their_tests(name):
    task = make_task(name)
    assert len({row["prompt"] for row in task.train + task.test}) == len(read_rows(task.train + task.test)) == 448
    assert task == make_task(name) != make_task(name, seed=1)
    with pytest.raises(DataError, match="cannot be split"):
        make_task(name, train_rows=10_000)
