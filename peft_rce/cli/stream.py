"""`peft-rce stream`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..data import MAX_LENGTH
from . import options
from .console import escape_line, format_percent, print_json, print_table, show_progress, stderr, stdout

if TYPE_CHECKING:
    from ..evaluation import StreamResult


def measure_stream(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="One subdirectory per task, each with a train and a test file.")
    ],
    model: options.Model,
    method: Annotated[options.Method, Option(help="The tuner to measure.")] = "rce",
    baseline: Annotated[
        list[options.Method] | None, Option(help="Also run this tuner, with its defaults. May be repeated.")
    ] = None,
    order: Annotated[
        str | None, Option(metavar="A,B,...", help="The tasks to run, in this order.  [default: all, by name]")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Score only the diagonal and the last row of the matrix.")] = False,
    limit: options.Limit = None,
    drift_text: options.DriftText = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the adapters, as DIR/METHOD/TASK, and resume from them.")
    ] = None,
    as_json: options.Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE.svg", help="Also draw the accuracy matrices.")] = None,
    epochs: Annotated[float, Option(metavar="N", help="Passes over each task.")] = 1,
    batch_size: options.BatchSize = 8,
    learning_rate: options.LearningRate = 1e-3,
    max_length: options.MaxLength = MAX_LENGTH,
    seed: options.Seed = 0,
    overrides: options.Overrides = None,
) -> None:
    """Learn tasks one after another, and measure what is kept.

    Prints the accuracy matrix, the final mean, the forgetting and the drift.
    """
    if plot and plot.suffix.lower() != ".svg":
        raise ValueError(f"--plot draws SVG, so its file must end in .svg, not {plot.name!r}")

    from ..evaluation import read_stream, run_stream
    from ..inspection import plot_streams
    from ..inspection.output import require_replaceable
    from ..training import TrainingSettings

    if plot:
        require_replaceable(plot)
    tasks = read_stream(directory, [name.strip() for name in order.split(",")] if order else None)
    settings = TrainingSettings(
        epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, max_length=max_length, seed=seed
    )
    configs = {
        name: options.create_config(name, overrides if name == method else None) for name in (method, *(baseline or ()))
    }
    with show_progress() as progress:
        results: dict[str, StreamResult] = {
            name: run_stream(
                model,
                tasks,
                config=config,
                settings=settings,
                full_matrix=not quick,
                limit=limit,
                drift_text=drift_text,
                out=out and out / name,
                progress=progress,
            )
            for name, config in configs.items()
        }
    if as_json:
        baselines = {name: result.to_dict() for name, result in results.items() if name != method}
        print_json({"method": method, **results[method].to_dict(), "baselines": baselines})
    else:
        print_streams(results)
    # This comes last, so that a failure to write does not lose the metrics.
    if plot:
        plot_streams(results, plot)
        stderr.print(f"Wrote {escape_line(str(plot))}")


def print_streams(results: Mapping[str, "StreamResult"]) -> None:
    """Print the accuracy matrix of each method in `results`, and a table of their metrics."""
    for name, result in results.items():
        stdout.print(f"{name}: exact match in percent")
        rows = [
            [escape_line(task), *map(format_percent, row)]
            for task, row in zip(result.tasks, result.matrix, strict=True)
        ]
        print_table(["after training on", *map(escape_line, result.tasks)], rows)
    rows = [
        [
            name,
            format_percent(result.final_mean),
            format_percent(result.forgetting),
            "not measured" if result.drift is None else f"{result.drift:.4f}",
        ]
        for name, result in results.items()
    ]
    print_table(["method", "final mean, %", "forgetting, points", "drift, nats"], rows)
