"""A report as one HTML file, without scripts or external resources."""

import math
from collections import defaultdict
from heapq import nlargest
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ..utils.location import Name
from .activity import REUSE_THRESHOLD, TracedRow, TracedToken
from .output import render_template, write_marked_file
from .report import LibraryReport

MAX_SHOWN_TOKENS = 160
MAX_SHOWN_FACTS = 1000
_CLOSEST_PAIR_COUNT = 10
_COLOR_COUNT = 10
_OPACITY_LEVELS = 20


class DisplayedToken(NamedTuple):
    """A token of an excerpt, the concept that determines its color, and whether the previous token has another."""

    token: TracedToken
    concept: str | None
    starts_span: bool


def render_page(report: LibraryReport) -> str:
    """Return `report` as the text of a self-contained HTML page."""
    concepts = {concept.id: concept for concept in report.concepts}
    pairs = combinations(range(len(concepts)), 2)
    return render_template(
        "page.html",
        report=report,
        by_id=concepts,
        labels={id: concept.label for id, concept in concepts.items()},
        # Colors repeat, so the page also numbers the concepts.
        colors={id: f"c{index % _COLOR_COUNT}" for index, id in enumerate(concepts)},
        numbers={id: number for number, id in enumerate(concepts, 1)},
        lineage=_order_lineage(report),
        closest=nlargest(_CLOSEST_PAIR_COUNT, pairs, key=lambda pair: report.overlap[pair[0]][pair[1]]),
        reuse_threshold=REUSE_THRESHOLD,
        shown_facts=report.facts[-MAX_SHOWN_FACTS:],
        create_excerpt=create_excerpt,
        choose_ticks=_choose_ticks,
        group_cells=_group_cells,
    )


def write_page(report: LibraryReport, file: Name) -> Path:
    """Write `render_page(report)` and return the resolved path, or raise `OutputError` if `file` has other content."""
    return write_marked_file(file, render_page(report))


def _choose_ticks(first: int, last: int) -> range:
    """Return up to nine round numbers from `first` to `last`."""
    min_step = max((last - first) / 8, 1)
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    return range(math.ceil(first / step) * step, last + 1, step)


def _group_cells(matrix: list[list[float]]) -> dict[float, list[tuple[int, int]]]:
    """Return the columns and rows by rounded value. Cells of one opacity share a path, which keeps the page small."""
    cells = defaultdict(list)
    for row, values in enumerate(matrix):
        for column, value in enumerate(values):
            cells[round(value * _OPACITY_LEVELS) / _OPACITY_LEVELS].append((column, row))
    return cells


def _order_lineage(report: LibraryReport) -> list[str]:
    """Return the concept ids in order, with each absent parent before its first child."""
    rows = (
        id for concept in report.concepts for id in (*(p for p in concept.parents if p in report.departed), concept.id)
    )
    return list(dict.fromkeys(rows))


def create_excerpt(row: TracedRow, only: str | None = None) -> tuple[int, list[DisplayedToken], int]:
    """Return the tokens around the start of the completion, between the counts of those omitted on each side.

    A token has the color of its highest gate, or only that of the concept `only`.
    """
    completion_start = next(index for index, token in enumerate(row.tokens) if token.answer)
    start = max(min(completion_start - 3 * MAX_SHOWN_TOKENS // 4, len(row.tokens) - MAX_SHOWN_TOKENS), 0)
    items: list[DisplayedToken] = []
    for token in row.tokens[start : start + MAX_SHOWN_TOKENS]:
        if token.text:
            concept = next((id for id in token.gates if only in (None, id)), None)
            items.append(DisplayedToken(token, concept, starts_span=not items or items[-1].concept != concept))
    return start, items, max(len(row.tokens) - start - MAX_SHOWN_TOKENS, 0)
