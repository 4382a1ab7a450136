"""Names for the concepts that a training run adds."""

from collections.abc import Collection, Sequence
from itertools import chain, count
from pathlib import Path

from ..concepts.concept import Concept
from ..concepts.library import MAX_NAME
from ..data import Rows
from ..data.records import get_stem
from ..tuner.concepts import Concepts


def validate_name(name: str) -> None:
    """Raise `ValueError` unless `name` is a valid concept name."""
    if not isinstance(name, str) or not name.strip() or name != sanitize_name(name):
        raise ValueError(f"`name` must be 1 to {MAX_NAME} printable characters and not blank, but got {name!r}")


def sanitize_name(text: str) -> str:
    """Return `text` as a valid concept name: unprintable characters are replaced, and it is truncated."""
    name = "".join(character if character.isprintable() else "_" for character in text[:MAX_NAME])
    return name if name.strip() else "_"


def get_default_name(rows: Rows) -> str | None:
    """Return the stem of the data file, or the name of the directory or Hub data set. Rows in memory have none."""
    path = Path(rows.name).expanduser()
    if not path.exists() and "/" not in rows.name:
        return None
    return sanitize_name(get_stem(path if path.is_file() else path.resolve()))


def find_learned_concepts(concepts: Concepts, initial_ids: Collection[str]) -> list[Concept]:
    """Return the concepts that are not in `initial_ids`, except for merges of concepts that are."""
    return [
        concept
        for concept in concepts
        if concept.id not in initial_ids
        and not (concept.is_merged and all(parent in initial_ids for parent in concept.parents))
    ]


def assign_names(concepts: Concepts, concept_ids: Sequence[str], name: str) -> None:
    """Name each of `concept_ids` with the first of `name`, `name-2`, `name-3`, ... that no other concept has."""
    for concept_id in concept_ids:
        concepts.rename(concept_id, None)
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    candidates = (name[: MAX_NAME - len(suffix)] + suffix for suffix in suffixes)
    for concept_id in concept_ids:
        concepts.rename(concept_id, next(candidate for candidate in candidates if candidate not in concepts))
