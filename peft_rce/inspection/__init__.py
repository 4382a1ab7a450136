"""Inspection of a library: a report as data or as a page, the route of a prompt, and a plot of a stream's accuracy.

report = inspect_adapter("travel", tasks={"banking": "banking.jsonl"})
write_page(report, "travel.html")
"""

from .accuracy import plot_streams, read_stream_results, render_accuracy_svg
from .activity import Activity, TaskActivity, TracedRow
from .explanation import Explanation, RouteCandidate, explain_prompt
from .page import render_page, write_page
from .report import ConceptReport, FactReport, LibraryReport, inspect_adapter, inspect_model

__all__ = [
    "Activity",
    "ConceptReport",
    "Explanation",
    "FactReport",
    "LibraryReport",
    "RouteCandidate",
    "TaskActivity",
    "TracedRow",
    "explain_prompt",
    "inspect_adapter",
    "inspect_model",
    "plot_streams",
    "read_stream_results",
    "render_accuracy_svg",
    "render_page",
    "write_page",
]
