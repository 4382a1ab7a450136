"""The accuracy matrices of a stream as one SVG image."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from xml.etree.ElementTree import Element

from ..evaluation import StreamResult
from .drawing import add_element, count_columns, create_canvas, serialize_svg, truncate_text
from .output import FILE_MARKER, write_marked_file

_CELL_WIDTH, _CELL_HEIGHT = 46, 30
_MARGIN, _GAP, _HEADING_HEIGHT, _FOOTER_HEIGHT = 20, 32, 48, 40
_CHARACTER_WIDTH = 7
_MAX_NAME_COLUMNS = 24
_MIN_PANEL_WIDTH = 276
_MAX_ROW_WIDTH = 1000
_TEXT_COLOR, _MUTED_TEXT_COLOR, _BORDER_COLOR = "#1f2328", "#59636e", "#d1d9e0"
_MIN_RGB, _MAX_RGB = (238, 244, 251), (8, 69, 148)
_WHITE_TEXT_THRESHOLD = 0.67


def render_accuracy_svg(results: Mapping[str, StreamResult]) -> str:
    """Return the SVG of `plot_streams`. It has a background, because an image cannot read the page's color scheme."""
    names = [truncate_text(task, _MAX_NAME_COLUMNS) for task in _get_shared_tasks(results)]
    label_width = _CHARACTER_WIDTH * max(map(count_columns, names))
    left = _MARGIN + max(label_width, 90) + 10
    panel_width = max(len(names) * _CELL_WIDTH, _MIN_PANEL_WIDTH) + _GAP
    # The names under the columns are rotated by 30 degrees.
    panel_height = _HEADING_HEIGHT + len(names) * _CELL_HEIGHT + label_width // 2 + 28
    column_count = min(max(_MAX_ROW_WIDTH // panel_width, 2), len(results))
    width = left + column_count * panel_width - _GAP + _MARGIN
    height = _MARGIN + math.ceil(len(results) / column_count) * panel_height + _FOOTER_HEIGHT

    summary = "; ".join(f"{method}: {_format_metrics(result)}" for method, result in results.items())
    font: dict[str, str | float] = {"font_family": "Helvetica, Arial, sans-serif", "font_size": 12, "fill": _TEXT_COLOR}
    svg = create_canvas(width, height, f"Accuracy matrix. {summary}", xmlns="http://www.w3.org/2000/svg", **font)
    add_element(
        svg, "rect", x=0.5, y=0.5, width=width - 1, height=height - 1, rx=8, fill="#ffffff", stroke=_BORDER_COLOR
    )
    for index, (method, result) in enumerate(results.items()):
        row, column = divmod(index, column_count)
        panel = add_element(
            svg, "g", transform=f"translate({left + column * panel_width} {_MARGIN + row * panel_height})"
        )
        _draw_matrix(panel, method, result, names)
        if column == 0:
            _draw_row_names(panel, names)
    for line, text in enumerate(
        ("Exact match in percent on the task under each column.", "An empty cell was not scored.")
    ):
        add_element(svg, "text", text, x=_MARGIN, y=height - _FOOTER_HEIGHT + 8 + 16 * line, fill=_MUTED_TEXT_COLOR)
    return f"{FILE_MARKER}\n{serialize_svg(svg)}\n"


def plot_streams(results: Mapping[str, StreamResult], file: str | os.PathLike[str]) -> Path:
    """Write an SVG image with the accuracy matrix of each method, on one color scale.

    Args:
        results: The result of `run_stream` for each method. All must have the same tasks in the same order.
        file: A new file, or one that this package wrote.

    Returns:
        The resolved path of `file`.

    Raises:
        ValueError: If `results` is empty, or has different tasks or a malformed matrix.
        OutputError: If `file` is not writable, or has other content.
    """
    return write_marked_file(file, render_accuracy_svg(results))


def read_stream_results(file: str | os.PathLike[str]) -> dict[str, StreamResult]:
    """Read the saved output of `peft-rce stream --json`.

    Args:
        file: The JSON file.

    Returns:
        The results of the method and of its baselines, by name.

    Raises:
        ValueError: If `file` has other content.
    """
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


def _draw_matrix(panel: Element, method: str, result: StreamResult, names: list[str]) -> None:
    add_element(panel, "text", truncate_text(method, 30), y=14, font_size=16, font_weight="bold")
    add_element(panel, "text", _format_metrics(result), y=34, fill=_MUTED_TEXT_COLOR)
    for row, scores in enumerate(result.matrix):
        for column, score in enumerate(scores):
            x, y = column * _CELL_WIDTH, _HEADING_HEIGHT + row * _CELL_HEIGHT
            box = {"x": x + 1, "y": y + 1, "width": _CELL_WIDTH - 2, "height": _CELL_HEIGHT - 2, "rx": 3}
            if score is not None:
                fill, text_color = _get_cell_colors(score)
                add_element(panel, "rect", None, fill=fill, **box)
                add_element(
                    panel,
                    "text",
                    f"{100 * score:.1f}",
                    x=x + _CELL_WIDTH / 2,
                    y=y + 19,
                    fill=text_color,
                    text_anchor="middle",
                )
            elif column <= row:
                add_element(panel, "rect", None, fill="none", stroke=_BORDER_COLOR, stroke_dasharray="3 2", **box)
    label_y = _HEADING_HEIGHT + len(names) * _CELL_HEIGHT + 14
    for column, name in enumerate(names):
        transform = f"translate({(column + 0.6) * _CELL_WIDTH:.0f} {label_y}) rotate(-30)"
        add_element(panel, "text", name, transform=transform, text_anchor="end")


def _get_cell_colors(fraction: float) -> tuple[str, str]:
    """Return the fill color and the text color of a cell with a value from 0 to 1."""
    fill = "".join(f"{round(low + (high - low) * fraction):02x}" for low, high in zip(_MIN_RGB, _MAX_RGB, strict=True))
    return f"#{fill}", "#ffffff" if fraction >= _WHITE_TEXT_THRESHOLD else "#000000"


def _draw_row_names(panel: Element, names: list[str]) -> None:
    add_element(panel, "text", "after training on", x=-10, y=34, fill=_MUTED_TEXT_COLOR, text_anchor="end")
    for row, name in enumerate(names):
        add_element(panel, "text", name, x=-10, y=_HEADING_HEIGHT + row * _CELL_HEIGHT + 19, text_anchor="end")
