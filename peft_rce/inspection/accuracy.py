"""The accuracy matrices of a stream as one SVG image."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from rich.cells import cell_len
from rich.color import blend_rgb
from rich.color_triplet import ColorTriplet
from rich.text import Text

from ..evaluation import StreamResult
from ..utils.location import Name
from .output import escape_hidden_characters, render_template, write_marked_file

_CHARACTER_WIDTH = 7
_MAX_NAME_COLUMNS = 24
_MIN_COLOR, _MAX_COLOR = ColorTriplet(238, 244, 251), ColorTriplet(8, 69, 148)


def render_accuracy_svg(results: Mapping[str, StreamResult]) -> str:
    """Return the SVG of `plot_streams`."""
    names = [_truncate_text(task, _MAX_NAME_COLUMNS) for task in _get_shared_tasks(results)]
    return render_template(
        "accuracy.svg",
        results=results,
        names=names,
        label_width=_CHARACTER_WIDTH * max(map(cell_len, names)),
        format_metrics=_format_metrics,
        get_cell_color=lambda fraction: blend_rgb(_MIN_COLOR, _MAX_COLOR, fraction).hex,
        truncate_text=_truncate_text,
    )


def plot_streams(results: Mapping[str, StreamResult], file: Name) -> Path:
    """Write an SVG image with the accuracy matrix of each method on one color scale, and return its resolved path.

    Args:
        results: The result of `run_stream` for each method. All must have the same tasks in the same order.
        file: A new file, or one that this package wrote.

    Raises:
        ValueError: If `results` is empty, or has different tasks or a malformed matrix.
        OutputError: If `file` is not writable, or has other content.
    """
    return write_marked_file(file, render_accuracy_svg(results))


def read_stream_results(file: Name) -> dict[str, StreamResult]:
    """Return the results by method in the saved output of `peft-rce stream --json`, or raise `ValueError`."""
    content = Path(file).expanduser().read_bytes()
    try:
        saved = json.loads(content)
        return {
            method: StreamResult(**{field.name: result[field.name] for field in fields(StreamResult)})
            for method, result in {saved["method"]: saved, **saved["baselines"]}.items()
        }
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not the output of `peft-rce stream --json`: {error!r}") from error


def _get_shared_tasks(results: Mapping[str, StreamResult]) -> list[str]:
    """Validate `results`, and return their common tasks."""
    if not results:
        raise ValueError("`results` is empty, so there is no result to draw")
    tasks = next(iter(results.values())).tasks
    for method, result in results.items():
        if result.tasks != tasks:
            raise ValueError(f"{method} has the tasks {result.tasks}, and the first method has {tasks}")
        if not tasks or [len(row) for row in result.matrix] != [len(tasks)] * len(tasks):
            raise ValueError(f"the matrix of {method} must have a row and a column for each of {len(tasks)} tasks")
        if not all(score is None or 0 <= score <= 1 for row in result.matrix for score in row):
            raise ValueError(f"the matrix of {method} must contain fractions from 0 to 1")
        if all(score is None for score in result.matrix[-1]):
            raise ValueError(f"the matrix of {method} has no score after the last task")
    return tasks


def _format_metrics(result: StreamResult) -> str:
    drift = "" if result.drift is None else f", drift {result.drift:z.2f} nats"
    return f"final mean {100 * result.final_mean:.1f}, forgetting {100 * result.forgetting:z.1f}{drift}"


def _truncate_text(text: str, width: int) -> str:
    line = Text(" ".join(escape_hidden_characters(text).split()))
    line.truncate(width, overflow="ellipsis")
    return line.plain
