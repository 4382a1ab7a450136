"""A report as one HTML file, without scripts or external resources."""

import os
from dataclasses import dataclass
from heapq import nlargest
from itertools import combinations
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from . import charts
from .activity import REUSE_THRESHOLD, TracedRow, TracedToken
from .drawing import escape_hidden_characters
from .output import FILE_MARKER, write_marked_file
from .report import LibraryReport

MAX_SHOWN_TOKENS = 160
MAX_TABLE_CONCEPTS = 16
"""The overlap of a larger library is drawn as a heat map."""
MAX_SHOWN_FACTS = 1000
_CLOSEST_PAIR_COUNT = 10


@dataclass(frozen=True)
class DisplayedToken:
    """A token of an excerpt, with its color."""

    token: TracedToken
    concept: str | None
    """The concept that determines its color."""
    starts_span: bool
    """Whether the token before it has another color."""


def render_page(report: LibraryReport) -> str:
    """Return `report` as the text of a self-contained HTML page."""
    numbers = {concept.id: number for number, concept in enumerate(report.concepts, 1)}
    pairs = combinations(range(len(report.concepts)), 2)
    environment = Environment(
        loader=PackageLoader("peft_rce.inspection"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "report": report,
        "numbers": numbers,
        "labels": {concept.id: concept.label for concept in report.concepts},
        "by_id": {concept.id: concept for concept in report.concepts},
        "charts": charts,
        "create_excerpt": create_excerpt,
    }
    return environment.get_template("page.html").render(
        marker=FILE_MARKER,
        lineage=_order_lineage(report),
        closest=nlargest(_CLOSEST_PAIR_COUNT, pairs, key=lambda pair: report.overlap[pair[0]][pair[1]]),
        has_overlap_table=len(report.concepts) <= MAX_TABLE_CONCEPTS,
        reuse_threshold=REUSE_THRESHOLD,
        shown_facts=report.facts[-MAX_SHOWN_FACTS:],
    )


def write_page(report: LibraryReport, file: str | os.PathLike[str]) -> Path:
    """Write a report as a self-contained HTML page.

    Args:
        report: The result of `inspect_adapter` or `inspect_model`.
        file: A new file, or one that this package wrote.

    Returns:
        The resolved path of `file`.

    Raises:
        OutputError: If `file` is not writable, or has other content.
    """
    return write_marked_file(file, render_page(report))


def _escape_value(value: object) -> object:
    """Escape the control characters of a template value. `Markup` is skipped, since it is built from escaped values."""
    return escape_hidden_characters(value) if type(value) is str else value


def _order_lineage(report: LibraryReport) -> list[str]:
    """Return the concept ids in order, with each absent parent before its first child."""
    rows = (
        id for concept in report.concepts for id in (*(p for p in concept.parents if p in report.departed), concept.id)
    )
    return list(dict.fromkeys(rows))


def create_excerpt(row: TracedRow, only: str | None = None) -> tuple[int, list[DisplayedToken], int]:
    """Select the tokens around the start of a row's completion.

    Args:
        row: The traced row.
        only: The only concept id to color. By default a token has the color of its highest gate.

    Returns:
        The number of omitted tokens before the excerpt, its tokens, and the number of omitted tokens after it.
    """
    completion_start = next(index for index, token in enumerate(row.tokens) if token.answer)
    start = max(min(completion_start - 3 * MAX_SHOWN_TOKENS // 4, len(row.tokens) - MAX_SHOWN_TOKENS), 0)
    items: list[DisplayedToken] = []
    for token in row.tokens[start : start + MAX_SHOWN_TOKENS]:
        if token.text:
            concept = next((id for id in token.gates if only in (None, id)), None)
            items.append(DisplayedToken(token, concept, starts_span=not items or items[-1].concept != concept))
    return start, items, max(len(row.tokens) - start - MAX_SHOWN_TOKENS, 0)
