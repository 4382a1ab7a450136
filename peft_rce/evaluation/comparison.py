"""Compare the scores of an adapter with those of a baseline, row by row."""

from dataclasses import dataclass
from itertools import islice
from typing import Literal

from ..data import Row, Rows
from .exact_match import Scores

Change = Literal["regressed", "fixed", "still wrong"]


@dataclass(frozen=True)
class ChangedRow:
    """A row on which the adapter and the baseline predict different completions."""

    row: int
    """The number of the row among the scored rows of its file, starting at 1."""
    change: Change
    prompt: str | None
    """The prompt, or the last turn before the completion. It is None if the scorer skipped rows of the file."""
    target: str
    baseline_prediction: str | None
    prediction: str | None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_scores`."""

    baseline_accuracy: float
    drop: float
    """The baseline's accuracy minus the adapter's. It is negative for an improvement."""
    regressed_count: int
    fixed_count: int
    changed: list[ChangedRow]


def _get_last_prompt(row: Row) -> str:
    if isinstance(row.prompt, list) and isinstance(row.completion, list):
        return (row.prompt + row.completion)[-2]["content"]
    return str(row.prompt)


def compare_scores(scores: Scores, baseline_scores: Scores, rows: Rows, limit: int | None = None) -> Comparison:
    """Compare two results of `exact_match` on `rows` with `limit`. Raise `ValueError` if they scored other rows."""
    targets, baseline_targets = ([row.target for row in result.rows] for result in (scores, baseline_scores))
    if targets != baseline_targets or scores.notes != baseline_scores.notes:
        raise ValueError(
            f"the adapter scored {scores.count} rows of {rows.name} and the baseline {baseline_scores.count}, and they "
            "are not the same rows; remove those that exceed the context length of either model"
        )
    prompts: list[str | None] = [_get_last_prompt(row) for row in islice(rows, limit)]
    if len(prompts) != scores.count:
        prompts = [None] * scores.count
    changed = []
    for number, (prompt, old, new) in enumerate(zip(prompts, baseline_scores.rows, scores.rows, strict=True), 1):
        if old != new:
            change: Change = "regressed" if old.correct else "fixed" if new.correct else "still wrong"
            changed.append(ChangedRow(number, change, prompt, new.target, old.prediction, new.prediction))
    regressed_count, fixed_count = (sum(row.change == change for row in changed) for change in ("regressed", "fixed"))
    drop = (regressed_count - fixed_count) / scores.count
    return Comparison(baseline_scores.accuracy, drop, regressed_count, fixed_count, changed)
