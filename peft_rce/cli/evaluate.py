"""`peft-rce eval`."""

from typing import Annotated

from typer import BadParameter, Exit, Option

from ..data import Columns, read_prompts
from .benchmark import BenchmarkName, BenchmarkOptions, score_benchmark
from .console import escape_line, show_progress, stderr
from .options import DataOptions, ScoringOptions, validate_fraction


def evaluate_model(
    *,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Rows to score (repeatable) or a benchmark's data: a file, directory or Hub id."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="ADAPTER", help="Also score this adapter or model, and list the rows that changed.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="FRACTION", callback=validate_fraction, help="Fail if more of a file regresses.")
    ] = None,
    min_accuracy: Annotated[
        float | None, Option(metavar="FRACTION", callback=validate_fraction, help="Fail if a file scores lower.")
    ] = None,
    unanswerable: Annotated[
        str | None, Option(metavar="FILE", help="Prompts that the library must not answer, such as near misses.")
    ] = None,
    recommend_strictness: Annotated[
        bool, Option("--recommend-strictness", help="Measure the errors at each strictness, and recommend one.")
    ] = False,
    scoring: ScoringOptions,
    reader: DataOptions,
    benchmark: Annotated[BenchmarkName | None, Option(help="Score a benchmark, from the Hub or from --data.")] = None,
    benchmark_options: BenchmarkOptions,
) -> None:
    """Score an adapter or a model on your rows, or on a benchmark.

    One of your rows is correct when greedy decoding produces its completion and then stops.
    """
    if benchmark:
        if data and len(data) > 1:
            raise BadParameter("a benchmark reads one path", param_hint="--data")
        _reject_options("a benchmark has its own columns", **{k: v for k, v in vars(reader).items() if "column" in k})
        _reject_options(
            "it cannot be combined with --benchmark",
            baseline=baseline,
            max_drop=max_drop,
            min_accuracy=min_accuracy,
            unanswerable=unanswerable,
            recommend_strictness=recommend_strictness,
        )
        score_benchmark(benchmark, data[0] if data else None, reader, scoring, benchmark_options)
        return
    if not data:
        raise BadParameter("give --data or --benchmark")
    _reject_options("it needs --benchmark", **vars(benchmark_options))
    if baseline is None:
        _reject_options("it needs --baseline", max_drop=max_drop)
    datasets = [reader.read_rows(path, scoring.split) for path in data]
    is_chat = all(rows.chat for rows in datasets)
    prompts = {} if unanswerable is None else {unanswerable: read_prompts(unanswerable, Columns(chat=is_chat))}

    from ..loading import ModelSource, is_adapter
    from .score_report import ScoreReport

    with show_progress() as progress:
        source, baseline_source = ModelSource.from_model_or_adapter(scoring.adapter, scoring.model), None
        if baseline is not None:
            base = scoring.model if is_adapter(baseline) else None
            baseline_source = ModelSource.from_model_or_adapter(baseline, base)
        source.warn_on_chat_mismatch(is_chat=is_chat)
        report = ScoreReport(source, datasets, prompts, scoring, progress, has_grid=recommend_strictness)
        if baseline_source:
            report.add_baseline(baseline_source, progress)
    failures = report.list_failures(max_drop, min_accuracy)
    if scoring.as_json:
        report.print_json(failures)
    else:
        report.print_text()
    if failures:
        stderr.print(escape_line(f"error: {'; '.join(failures)}"))
        raise Exit(1)


def _reject_options(reason: str, **values: object) -> None:
    """Raise a usage error for the first of the options in `values` that was given."""
    for name, value in values.items():
        if value is not False and value not in (None, []):
            raise BadParameter(reason, param_hint=f"--{name.replace('_', '-')}")
