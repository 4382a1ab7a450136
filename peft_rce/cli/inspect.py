"""`peft-rce inspect`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..data import MAX_LENGTH
from ..data.records import get_stem
from . import options
from .console import escape_line, format_count, format_percent, print_json, print_table, show_progress, stderr, stdout
from .facts import print_facts
from .prompts import print_mechanisms

if TYPE_CHECKING:
    from ..inspection import Activity, LibraryReport

logger = logging.getLogger(__name__)

_SPLITS = {"train", "test", "validation", "dev"}
_MAX_PRINTED_SHARES = 3
_MAX_PRINTED_CHARACTERS = 100
_MAX_PRINTED_FACTS = 20
_MAX_PRINTED_EVENTS = 10


def inspect_library(
    *,
    adapter: options.Adapter,
    as_json: options.Json = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained page.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="FILE", help="Trace the concepts on this task's rows. May be repeated.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Rows to trace, spread over each task.")] = 64,
    max_length: options.MaxLength = MAX_LENGTH,
    model: options.BaseOverride = None,
    split: options.Split = "test",
    reader: options.TrainingDataOptions,
) -> None:
    """Show what a library has learned.

    The base model is loaded only with --data.
    """
    tasks = {name: reader.read_rows(file, split) for name, file in _get_task_names(data or []).items()}

    from ..inspection import inspect_adapter, write_page
    from ..inspection.output import require_replaceable
    from ..loading import ModelSource

    if html:
        require_replaceable(html)
    with show_progress() as progress:
        report = inspect_adapter(adapter, tasks, model=model, limit=limit, max_length=max_length, progress=progress)
    if report.activity:
        ModelSource.from_names(model, adapter).warn_on_chat_mismatch(is_chat=any(rows.chat for rows in tasks.values()))
        for note in (note for task in report.activity.tasks for note in task.notes):
            logger.warning(note)
    if html:
        write_page(report, html)
        stderr.print(f"Wrote {escape_line(str(html))}")
    if as_json:
        print_json(report.to_dict())
        return
    _print_library(report)
    if report.facts:
        print_facts(report.facts[-_MAX_PRINTED_FACTS:])
    if len(report.facts) > _MAX_PRINTED_FACTS:
        stdout.print(f"These are the last {_MAX_PRINTED_FACTS} facts, and `peft-rce facts list` prints all.")
    if report.activity and (report.concepts or report.facts):
        _print_activity(report.activity, {concept.id: escape_line(concept.label) for concept in report.concepts})


def _get_task_names(files: list[str]) -> dict[str, str]:
    """Map a short name to each file: its stem, or its directory for a `test.jsonl`. Collisions keep the path."""
    paths = [Path(os.path.abspath(os.path.expanduser(file))) for file in files]
    if repeated := [file for file, path in zip(files, paths, strict=True) if paths.count(path) > 1]:
        raise ValueError(f"--data names {repeated[0]} twice")
    stems = map(get_stem, paths)
    names = [path.parent.name if stem in _SPLITS else stem for path, stem in zip(paths, stems, strict=True)]
    has_collision = len(set(names)) < len(names)
    return dict(zip(files if has_collision else names, files, strict=True))


def _print_library(report: "LibraryReport") -> None:
    count, base = len(report.concepts), f" for {escape_line(report.base_model)}" if report.base_model else ""
    facts = f" and {format_count(len(report.facts), 'fact')}" if report.facts else ""
    stdout.print(f"{format_count(count, 'concept')}{facts}{base}, after {report.steps} steps.")
    if report.encoder:
        revision = f" (revision {report.encoder_revision})" if report.encoder_revision else ""
        stdout.print(escape_line(f"Sentence encoder: {report.encoder}{revision}, at strictness {report.strictness:g}."))
    if report.negative_count:
        stdout.print(f"Negatives are saved as {format_count(report.negative_count, 'vector')}.")
    if not count:
        for event in report.events[-1:]:
            stdout.print(f"The last event was at step {event.step}: {event.kind}: {escape_line(event.reason)}")
        return
    stdout.print(f"Description length: {report.description_length:.1f} nats.")
    has_names = any(concept.name for concept in report.concepts)
    rows = [
        [
            escape_line(concept.id) + ("*" if concept.provisional else ""),
            *([escape_line(concept.name or "")] if has_names else []),
            escape_line(" ".join(concept.parents)),
            str(concept.keys) + (f" of {concept.keys + concept.superseded_keys}" if concept.superseded_keys else ""),
            str(concept.rows),
            f"{concept.usage:.0%}",
            f"{concept.gain:.1f}",
            f"{concept.cost:.1f}",
            "" if concept.overlap is None else f"{concept.overlap:.2f}",
        ]
        for concept in report.concepts
    ]
    headings = ["parents", "keys", "rows", "usage", "gain", "cost", "overlap"]
    print_table(["concept", *(["name"] if has_names else []), *headings], rows)
    for concept in report.concepts:
        print_mechanisms(f"Concept {concept.label}", concept.label_count, concept.edits_prompt)
    if any(concept.provisional for concept in report.concepts):
        stdout.print("* Provisional: saved while it was in training. It applies like any other concept.")
    ids = {concept.id for concept in report.concepts}
    for event in [e for e in report.events if e.kind == "supersede" and e.concept in ids][-_MAX_PRINTED_EVENTS:]:
        stdout.print(escape_line(f"Superseded at step {event.step} by concept {event.concept}: {event.reason}"))


def _print_activity(activity: "Activity", labels: dict[str, str]) -> None:
    rows = []
    for task in activity.tasks:
        largest = [f"{labels[id]} {format_percent(share)}" for id, share in task.shares.items()][:_MAX_PRINTED_SHARES]
        largest += [f"facts {format_percent(task.fact_share)}"] if task.fact_share else []
        rows.append([escape_line(task.name), str(task.rows), format_percent(task.base_fraction), ", ".join(largest)])
    print_table(["task", "rows", "base model, %", "largest shares, %"], rows, numbers=False)
    rows = [
        [labels[id], str(activity.reuse[id]), _truncate_middle(top[0].text)] for id, top in activity.top.items() if top
    ]
    print_table(["concept", "tasks served", "top example"], rows, numbers=False)


def _truncate_middle(text: str) -> str:
    """Return the start of an example and its end, which contains the completion."""
    text, half = escape_line(text), _MAX_PRINTED_CHARACTERS // 2
    return text if len(text) <= _MAX_PRINTED_CHARACTERS else f"{text[:half]}...{text[-half:]}"
