"""SCAN: translation of commands to action sequences, in the splits that test compositional generalization."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...data import DataError
from ...data.records import Record, get_format, read_lines
from .problems import REASONING_TRIGGER, LoadOptions, Problem, Question, Suite
from .records import read_file, read_hub, resolve_local_path, select_text_columns

SUBSETS = ("length", "addprim_jump", "addprim_turn_left", "simple")
_COLUMNS = ("commands", "actions")
_LINE = re.compile(r"IN: (.+) OUT: (.+)")
_MAX_ANSWER_TOKENS = 512
"""The longest answer has 48 actions, of up to 8 tokens each."""


def load_scan(options: LoadOptions) -> Suite:
    subset, split = options.subset or SUBSETS[0], options.split
    if path := resolve_local_path(options.data):
        name = f"tasks_{split}_{subset}.txt"
        if (file := path if path.is_file() else min(path.rglob(name), default=None)) is None:
            raise DataError(f"{path} has no {name}; choose another split with --subset, or pass a file to --data")
        table = _read_commands(file) if get_format(file.name) == ".txt" else read_file(file, _COLUMNS)
    elif options.data:
        table = read_hub(options.data, _COLUMNS, name=subset, split=split)
    else:
        # The main branch contains a loading script, which `datasets` does not run.
        files = {split: f"{subset}/{split}/*.parquet"}
        table = read_hub("scan-tasks/scan", _COLUMNS, revision="refs/convert/parquet", data_files=files, split=split)
    records = select_text_columns(table, _COLUMNS, options.limit)
    return Suite([Problem(origin, (_create_question(**values, cot=options.cot),)) for origin, values in records])


def _read_commands(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if match := _LINE.fullmatch(line.strip()):
            yield Record(f"{path}:{number}", dict(zip(_COLUMNS, match.groups(), strict=True)))
        elif line.strip():
            raise DataError(f"{path}:{number}: expected a line of the form 'IN: command OUT: actions'")


def _create_question(commands: str, actions: str, cot: bool) -> Question:
    target = " ".join(actions.split())
    return Question(
        prompt=f"IN: {commands}" + (f"\n{REASONING_TRIGGER}" if cot else " OUT:"),
        target=target,
        completion=f" {target}",
        extract_answer=lambda completion: " ".join(completion.strip().partition("\n")[0].split()) or None,
        stop_strings=("IN:",) if cot else ("\n", "IN:"),
        max_new_tokens=_MAX_ANSWER_TOKENS,
        answer_trigger="\nOUT:" if cot else None,
    )
