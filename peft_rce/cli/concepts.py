"""`peft-rce concepts`. Each command validates `--out` before it imports torch, which takes seconds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from ..utils.output import require_empty_directory
from . import options
from .console import escape_line, format_count, stdout

if TYPE_CHECKING:
    from ..concepts.library import Library
    from ..sharing.updates import AdapterUpdate


def rename_concept(
    adapter: options.Adapter,
    concept: Annotated[str, Argument(metavar="CONCEPT", help="Its id or its current name.")],
    name: Annotated[str, Argument(metavar="NAME", help="1 to 200 printable characters.")],
    out: options.Out,
) -> None:
    """Give a concept another name."""
    original = open_adapter(adapter, out)
    updated = original.rename_concept(concept, name)
    save_update(updated, out, [f"Renamed concept {original.library.get_concept(concept).id} to {name}."])


def remove_concepts(
    adapter: options.Adapter,
    concepts: Annotated[list[str], Argument(metavar="CONCEPT...", help="Ids or names.")],
    out: options.Out,
) -> None:
    """Remove concepts. Those that they replaced apply again."""
    original = open_adapter(adapter, out)
    updated = original.remove_concepts(concepts)
    save_update(updated, out, _describe_changes(original.library, updated.library))


def roll_back_run(adapter: options.Adapter, out: options.Out) -> None:
    """Undo the latest training run. Facts are not affected."""
    original = open_adapter(adapter, out)
    updated = original.undo_run()
    save_update(updated, out, _describe_changes(original.library, updated.library))


def set_strictness(
    adapter: options.Adapter,
    strictness: Annotated[float, Argument(metavar="FRACTION", callback=options.validate_fraction, help="From 0 to 1.")],
    out: options.Out,
) -> None:
    """Save another strictness. A higher value rejects more near misses and more rephrasings."""
    original = open_adapter(adapter, out)
    change = f"Changed the strictness from {original.saved.config.strictness:g} to {strictness:g}."
    save_update(original.set_strictness(strictness), out, [change])


def open_adapter(adapter: str, out: Path) -> "AdapterUpdate":
    """Check that `out` is empty, and read the saved `adapter` without its base model."""
    require_empty_directory(out.expanduser())

    from ..sharing.updates import AdapterUpdate

    return AdapterUpdate.from_name(adapter)


def save_update(update: "AdapterUpdate", out: Path, changes: list[str]) -> None:
    update.save_adapter(out)
    print_changes(update.library, out, changes)


def print_changes(library: "Library", out: Path, changes: list[str]) -> None:
    """Print `changes`, and the size of the `library` that was saved to `out`."""
    contents = f"{format_count(len(library), 'concept')} and {format_count(len(library.facts or ()), 'fact')}"
    for line in (*changes, f"Saved {contents} to {out}."):
        stdout.print(escape_line(line))


def _describe_changes(before: "Library", after: "Library") -> list[str]:
    return [
        f"{verb} concept {concept.id}{f' ({concept.name})' if concept.name else ''}."
        for verb, library, other in (("Removed", before, after), ("Restored", after, before))
        for concept in library.concepts
        if concept.id not in other.ids
    ]


COMMANDS: options.Commands = {
    "rename": rename_concept,
    "remove": remove_concepts,
    "rollback": roll_back_run,
    "set-strictness": set_strictness,
}
