"""The scores that `peft-rce eval` reports for data files. The command imports this module when it runs."""

import gc
import logging
from dataclasses import asdict, dataclass
from typing import Any

from .. import evaluation
from ..data import Rows, Turns
from ..evaluation import ErrorRates, Scores, StrictnessRecommendation, measure_drift
from ..evaluation.comparison import Comparison, compare_scores
from ..evaluation.error_rates import STRICTNESS_GRID, ErrorCounter, require_confirmed_keys
from ..loading import ModelSource
from ..utils.json_types import JSONObject
from ..utils.progress import Progress, add_stage_suffix
from .console import escape_line, format_count, format_percent, print_json, print_table, stdout
from .options import ScoringOptions

logger = logging.getLogger(__name__)

_MAX_PRINTED_ROWS = 5
_RATE_HEADINGS = ["wrong answer, %", "wrong", "no answer, %", "unanswered"]


@dataclass
class _FileResult:
    rows: Rows
    scores: Scores
    comparison: Comparison | None = None


class ScoreReport:
    """Loads the model of `source` once, and measures its accuracy, its drift and the errors of its library."""

    def __init__(
        self,
        source: ModelSource,
        datasets: list[Rows],
        unanswerable: dict[str, list[Turns]],
        options: ScoringOptions,
        progress: Progress,
        *,
        has_grid: bool,
    ) -> None:
        model, tokenizer = source.load_for_inference(options.strictness)
        concepts = getattr(model, "concepts", None)
        if concepts is None and (has_grid or unanswerable):
            option = "--recommend-strictness" if has_grid else "--unanswerable"
            raise ValueError(f"{option} needs an RCE adapter, but got {options.adapter}")
        if concepts is not None and has_grid:
            require_confirmed_keys(concepts)
            if not unanswerable:
                logger.warning("without --unanswerable, the recommended strictness does not account for near misses")
        self._settings: dict[str, Any] = {"limit": options.limit, "batch_size": options.batch_size}
        drift_text = options.drift_text
        self._drift = measure_drift(model, tokenizer, drift_text, progress=progress).nats if drift_text else None
        self._files = [
            _FileResult(rows, evaluation.exact_match(model, tokenizer, rows, progress=progress, **self._settings))
            for rows in datasets
        ]
        for note in (note for file in self._files for note in file.scores.notes):
            logger.warning(note)
        # The errors of each file at the current strictness, and then at each value of the grid.
        self._errors: list[tuple[str, list[ErrorRates]]] = []
        if concepts is not None:
            values = [concepts.strictness, *(STRICTNESS_GRID if has_grid else ())]
            counter = ErrorCounter(model, tokenizer, values, progress=progress, **self._settings)
            self._errors += [(file.rows.name, counter.count_answerable(file.rows, file.scores)) for file in self._files]
            self._errors += [(name, counter.count_unanswerable(prompts)) for name, prompts in unanswerable.items()]

    def add_baseline(self, source: ModelSource, progress: Progress) -> None:
        """Compare the scores of each file with those of the model of `source`."""
        # Release the first model, since two may not fit in memory.
        gc.collect()
        (model, tokenizer), progress = source.load_for_inference(), add_stage_suffix(progress, "baseline")
        for file in self._files:
            scores = evaluation.exact_match(model, tokenizer, file.rows, progress=progress, **self._settings)
            file.comparison = compare_scores(file.scores, scores, file.rows, self._settings["limit"])

    def list_failures(self, max_drop: float | None, min_accuracy: float | None) -> list[str]:
        """Return a message for each threshold that a file violates."""
        failures = []
        for file in self._files:
            name, accuracy, count = file.rows.name, file.scores.accuracy, file.scores.count
            if min_accuracy is not None and accuracy < min_accuracy:
                failures.append(f"{name}: accuracy {accuracy:.6g} is below --min-accuracy {min_accuracy}")
            regressed_count = file.comparison.regressed_count if file.comparison else 0
            if max_drop is not None and regressed_count / count > max_drop:
                failures.append(f"{name}: {regressed_count} of {count} rows regressed, above --max-drop {max_drop}")
        return failures

    def print_json(self, failures: list[str]) -> None:
        scores = Scores(
            rows=[row for file in self._files for row in file.scores.rows],
            notes=[note for file in self._files for note in file.scores.notes],
        )
        files: list[dict[str, Any]] = [
            {"data": file.rows.name, "accuracy": file.scores.accuracy, "count": file.scores.count}
            | (asdict(file.comparison) if file.comparison else {})
            | (self._errors[index][1][0].to_dict() if self._errors else {})
            for index, file in enumerate(self._files)
        ]
        report: JSONObject = {"accuracy": scores.accuracy, "count": scores.count, "drift": self._drift}
        report |= {"files": files, "failures": failures}
        if self._errors:
            total, *grid = self._sum_errors()
            report |= total.to_dict() | {"routed_unanswerable": total.routed_unanswerable}
            if grid:
                report["recommended_strictness"] = StrictnessRecommendation(grid).strictness
                report["strictness_grid"] = [rates.to_dict() for rates in grid]
        print_json(report | asdict(scores))

    def print_text(self) -> None:
        rows, has_baseline = list(map(_format_summary, self._files)), self._files[0].comparison is not None
        if len(rows) == 1 and not has_baseline:
            _, percent, correct = rows[0]
            stdout.print(f"Exact match: {percent}% ({correct})")
        else:
            print_table(["data", "exact match, %", "correct", *has_baseline * ["baseline, %", "change, points"]], rows)
        if self._drift is not None:
            stdout.print(f"Drift: {self._drift:.4f} nats")
        for file in self._files:
            name = escape_line(file.rows.name)
            if file.comparison:
                _print_changed_rows(name, file.comparison)
            else:
                _print_mistakes("first mistakes" if len(rows) == 1 else f"first mistakes in {name}", file.scores)
        if self._errors:
            self._print_errors()

    def _sum_errors(self) -> list[ErrorRates]:
        return [sum(others, first) for first, *others in zip(*(errors for _, errors in self._errors), strict=True)]

    def _print_errors(self) -> None:
        total, *grid = self._sum_errors()
        rows = [[escape_line(name), *_format_rates(errors[0])] for name, errors in self._errors]
        rows += [["total", *_format_rates(total)]] if len(rows) > 1 else []
        print_table([f"at strictness {total.strictness:g}", *_RATE_HEADINGS], rows)
        prompts = total.routed_unanswerable[:_MAX_PRINTED_ROWS]
        rows = [[repr(prompt if isinstance(prompt, str) else prompt[-1]["content"])] for prompt in prompts]
        print_table(["first unanswerable prompts that were routed"], rows)
        if grid:
            rows = [[f"{rates.strictness:.2f}", *_format_rates(rates)] for rates in grid]
            print_table(["strictness", *_RATE_HEADINGS], rows)
            strictness = StrictnessRecommendation(grid).strictness
            stdout.print(f"Recommended strictness: {strictness:g}. `peft-rce concepts set-strictness` saves it.")


def _format_summary(file: _FileResult) -> list[str]:
    correct = f"{sum(row.correct for row in file.scores.rows)} of {file.scores.count}"
    cells = [escape_line(file.rows.name), format_percent(file.scores.accuracy), correct]
    if comparison := file.comparison:
        cells += [format_percent(comparison.baseline_accuracy), f"{-100 * comparison.drop:+z.1f}"]
    return cells


def _format_rates(rates: ErrorRates) -> list[str]:
    request_count = rates.answerable_count + rates.unanswerable_count
    wrong = [format_percent(rates.wrong_answer_rate), f"{rates.wrong_count} of {request_count}"]
    unanswered = [format_percent(rates.no_answer_rate), f"{rates.unanswered_count} of {rates.answerable_count}"]
    return wrong + (unanswered if rates.answerable_count else ["", ""])


def _print_mistakes(heading: str, scores: Scores) -> None:
    mistakes = [(number, row) for number, row in enumerate(scores.rows, 1) if not row.correct][:_MAX_PRINTED_ROWS]
    cells = [[str(number), repr(row.target), repr(row.prediction)] for number, row in mistakes]
    print_table([heading, "target", "prediction"], cells, numbers=False)


def _print_changed_rows(name: str, comparison: Comparison) -> None:
    counts = f"{comparison.regressed_count} regressed, {comparison.fixed_count} fixed"
    stdout.print(f"{name}: {format_count(len(comparison.changed), 'row')} changed, {counts}")
    cells = [
        [str(row.row), row.change, *map(repr, (row.prompt or "", row.target, row.baseline_prediction, row.prediction))]
        for row in comparison.changed
    ]
    print_table(["row", "change", "prompt", "target", "baseline", "prediction"], cells, numbers=False)
