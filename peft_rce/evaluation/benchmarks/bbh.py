"""BIG-Bench Hard: 27 tasks, each with three few-shot examples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...data import DataError
from ...data.records import Record
from .harness import create_problems, get_task_manager
from .problems import LoadOptions, Suite
from .records import find_value, get_value, read_file, read_hub, resolve_local_path, select_text_columns

_COLUMNS = ("input", "target")


def load_bbh(options: LoadOptions) -> Suite:
    """Return the problems of the tasks in `options.subset`, or of all tasks, grouped by task."""
    variant = "cot_fewshot" if options.cot else "fewshot"
    directory, prefix = f"bbh/{variant}", f"bbh_{variant}_"
    all_names = [name.removeprefix(prefix) for name in get_task_manager(directory).all_subtasks]
    requested_names = sorted(set(options.subset.split(","))) if options.subset else []
    if unknown_names := set(requested_names) - set(all_names):
        raise DataError(f"bbh has no task {min(unknown_names)!r}; it has {', '.join(all_names)}")
    if path := resolve_local_path(options.data):
        tables = {name: _read_task(file) for name, file in _find_task_files(path, all_names, requested_names).items()}
    else:
        repo_id = options.data or "SaylorTwift/bbh"
        tables = {name: read_hub(repo_id, _COLUMNS, name=name, split="test") for name in requested_names or all_names}
    tasks = {name: select_text_columns(table, _COLUMNS, None) for name, table in tables.items()}
    # The limit takes rows round-robin, so that it does not select only the first task.
    round_robin = sorted((index, name) for name, records in tasks.items() for index in range(len(records)))
    row_counts = Counter(name for _, name in round_robin[: options.limit])
    template = "So the answer is {}." if options.cot else " {}"
    problems = [
        replace(problem, group=name)
        for name, records in tasks.items()
        for problem in create_problems(directory, prefix + name, records[: row_counts[name]], options, template)
    ]
    is_incomplete = path is not None and path.is_dir() and not requested_names and len(tasks) < len(all_names)
    return Suite(
        problems, [f"{path} contains only {len(tasks)} of the {len(all_names)} tasks"] if is_incomplete else []
    )


def _find_task_files(path: Path, all_names: list[str], requested_names: list[str]) -> dict[str, Path]:
    candidates = [path] if path.is_file() else sorted(path.rglob("*.json"))
    files = {file.stem: file for file in candidates if file.stem in (requested_names or all_names)}
    if missing_names := [name for name in requested_names if name not in files]:
        raise DataError(f"{path} has no {missing_names[0]}.json")
    if not files:
        raise DataError(f"{path} has no file of bbh, which is named for its task: {', '.join(all_names)}")
    return files


def _read_task(file: Path) -> Iterator[Record]:
    for record in read_file(file, ("examples", *_COLUMNS)):
        if find_value(record, "input") is not None:
            yield record
        elif isinstance(examples := get_value(record, "examples"), list):
            yield from (Record(f"{file} example {number}", row) for number, row in enumerate(examples, 1))
        else:
            raise DataError(f"{record.origin}: 'examples' must be a list, but got {examples!r:.60}")
