"""Results go to stdout and everything else to stderr. No text is interpreted as markup or as a terminal escape."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..utils.json_types import JSONValue
from ..utils.progress import Progress

# C0 and C1 control characters, except for tabs and line breaks. A lone carriage return would overwrite its line.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that a terminal would execute replaced by its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


class _LiteralConsole(Console):
    """A console that prints every string literally, including the cells of a table."""

    def render_str(self, text: str, **kwargs: Any) -> Text:
        kwargs.update(markup=False, highlight=False, emoji=False)
        return super().render_str(escape_control_characters(text), **kwargs)


stdout = _LiteralConsole(soft_wrap=True)
stderr = _LiteralConsole(soft_wrap=True, stderr=True)


def is_first_process() -> bool:
    """Return whether this process prints. Under `accelerate launch`, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def escape_line(text: str) -> str:
    """Return `text` with its whitespace collapsed to spaces and its unprintable characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(text.split()))


def print_json(value: JSONValue) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: list[str], rows: list[list[str]], *, numbers: bool = True) -> None:
    """Print a table to stdout, unless `rows` is empty. With `numbers`, columns after the first are right-aligned."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # A file or a pipe has no width to fit.
    width = None if stdout.is_terminal else 1000
    _LiteralConsole(width=width).print(table)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` in percent with one decimal, or "" for None."""
    return "" if fraction is None else f"{100 * fraction:.1f}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process():
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            stderr.print(prefix + escape_line(record.getMessage()))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    package_logger, handler = logging.getLogger("peft_rce"), _StderrHandler()
    level = package_logger.level
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            # Offline, PEFT warns at every checkpoint that it may omit embeddings. `train` saves them explicitly.
            warnings.filterwarnings("ignore", "Could not find a config file")
            yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(level)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws a progress bar, or logs a line at each quarter if stderr is no terminal."""
    from rich import progress as bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if not stderr.is_terminal or not is_first_process():
        yield _log_quarters
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as display:
        bar = display.add_task("loading", total=None)

        def update_bar(stage: str, completed: int, total: int) -> None:
            stage = escape_line(stage)
            if stage != display.tasks[0].description or completed < display.tasks[0].completed:
                display.reset(bar, description=stage)
            display.update(bar, completed=completed, total=total)

        yield update_bar


def _log_quarters(stage: str, completed: int, total: int) -> None:
    if completed and 4 * completed // total > 4 * (completed - 1) // total and is_first_process():
        stderr.print(f"{escape_line(stage)}: {completed}/{total}")
