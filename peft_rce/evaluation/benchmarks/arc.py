"""ARC-AGI-2, and the three distribution shifts of the paper's Table 2."""

import json
import random
import re
from collections.abc import Iterator
from itertools import chain, islice

from ...data import DataError, ReasonCounter
from ...data.grids import Grid, add_distractors, find_grids, permute_colours, rotate
from ...data.records import Record
from .problems import REASONING_TRIGGER, LoadOptions, Problem, Question, Suite
from .records import find_value, get_value, read_file, read_hub, resolve_local_path

SHIFTS = {"colour": permute_colours, "rotation": rotate, "distractor": add_distractors}
_SPLIT_DIRECTORIES = {"test": "evaluation", "train": "training"}
_FILE_COLUMNS, _HUB_COLUMNS = ("train", "test"), ("fewshots", "question")
_INSTRUCTION = "Each output grid follows from its input grid by the same rule."
_GRID = re.compile(r"^ *\d(?: ?\d)* *$(?:\n *\d(?: ?\d)* *$)*", re.MULTILINE)
_MAX_ANSWER_TOKENS = 1024
"""The largest grid is 30 lines of 30 digits."""

GridPair = tuple[Grid, Grid]


def load_arc(options: LoadOptions) -> Suite:
    """Return one problem for each ARC task, with a question for each of its test grids."""
    problems, notes = [], ReasonCounter()
    for record in islice(_read_tasks(options), options.limit):
        columns = _FILE_COLUMNS if find_value(record, "fewshots") is None else _HUB_COLUMNS
        examples, tests = (_parse_pairs(record, column) for column in columns)
        if options.shift:
            shifted = _apply_shift(examples + tests, options.shift, options.seed)
            if shifted == examples + tests:
                notes.add_row(f"not changed by the {options.shift} shift", record.origin)
            examples, tests = shifted[: len(examples)], shifted[len(examples) :]
        problems.append(Problem(record.origin, tuple(_create_question(examples, test, options.cot) for test in tests)))
    return Suite(problems, notes.lines(), attempts=2)


def _read_tasks(options: LoadOptions) -> Iterator[Record]:
    if (path := resolve_local_path(options.data)) is None:
        return read_hub(options.data or "arc-agi-community/arc-agi-2", _HUB_COLUMNS, split=options.split)
    name = _SPLIT_DIRECTORIES[options.split]
    listings = (sorted(directory.glob("*.json")) for directory in (path / "data" / name, path / name, path))
    if not (files := [path] if path.is_file() else next(filter(None, listings), [])):
        raise DataError(f"{path} has no ARC tasks: no .json files in it, in {name}/ or in data/{name}/")
    return chain.from_iterable(read_file(file, _FILE_COLUMNS + _HUB_COLUMNS) for file in files)


def _parse_pairs(record: Record, column: str) -> list[GridPair]:
    pairs = get_value(record, column)
    if not isinstance(pairs, list) or not pairs:
        raise DataError(f"{record.origin}: {column!r} must be a list of pairs of grids, but got {pairs!r:.60}")
    for number, pair in enumerate(pairs, 1):
        for key in ("input", "output"):
            if not isinstance(pair, dict) or not _is_grid(pair.get(key)):
                raise DataError(
                    f"{record.origin}: pair {number} of {column!r} needs an {key} of equally long rows of digits"
                )
    return [(pair["input"], pair["output"]) for pair in pairs]


def _is_grid(grid: object) -> bool:
    if not isinstance(grid, list) or not grid:
        return False
    is_rectangular = all(isinstance(row, list) and row and len(row) == len(grid[0]) for row in grid)
    return is_rectangular and all(type(value) is int and 0 <= value <= 9 for row in grid for value in row)


def _apply_shift(pairs: list[GridPair], shift: str, seed: int) -> list[GridPair]:
    # The inputs are the prompt and the outputs are the completion, so that only inputs get distractors.
    inputs, outputs = ("\n".join(map(json.dumps, grids)) for grids in zip(*pairs, strict=True))
    # The task is part of the seed, so that its shift does not depend on which other tasks are scored.
    inputs, outputs = SHIFTS[shift](inputs, outputs, random.Random(f"{seed} {inputs}"))
    return list(zip(find_grids(inputs), find_grids(outputs), strict=True))


def _format_grid(grid: Grid) -> str:
    return "\n".join("".join(map(str, row)) for row in grid)


def _create_question(examples: list[GridPair], test: GridPair, cot: bool) -> Question:
    trigger, target = "\nOutput:\n", _format_grid(test[1])
    parts = [f"Input:\n{_format_grid(source)}{trigger}{_format_grid(output)}" for source, output in examples]
    prompt = "\n\n".join([_INSTRUCTION, *parts, f"Input:\n{_format_grid(test[0])}"])
    return Question(
        prompt=prompt + (f"\n{REASONING_TRIGGER}" if cot else trigger),
        target=target,
        completion=target,
        extract_answer=_extract_grid,
        stop_strings=("Input:", "Output:"),
        max_new_tokens=_MAX_ANSWER_TOKENS,
        answer_trigger=trigger if cot else None,
    )


def _extract_grid(completion: str) -> str | None:
    if match := _GRID.search(completion):
        return match[0].replace(" ", "")
    return next(map(_format_grid, find_grids(re.sub(r"\s+", "", completion))), None)
