"""Transferring concepts between adapters: `add`, `export` and `combine`."""

import json
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from peft import PeftConfig

from ..concepts.library import Event, Library
from ..concepts.serialization import Fingerprint, check_base
from ..utils.location import Name, Token
from ..utils.output import RECORD_NAME, require_empty_directory
from .card import CARD_NAME, Card
from .files import TOKENIZER_FILES, AdapterLocation, SavedAdapter, raise_as_adapter_error
from .join import finish_join, join_libraries, reject_learned_gate, select_concepts
from .staging import stage_files


def add_adapter(
    library: Library, fingerprint: Fingerprint, config: PeftConfig, location: AdapterLocation
) -> tuple[Library, list[Event]]:
    """Return `library` joined with a saved adapter, or itself if nothing is new, and the events of the join."""
    joined, events = _join_location(library, fingerprint, config, location, restores_removed=True)
    if joined is library:
        return library, []
    joined, merges = finish_join(joined, config)
    return joined, events + merges


def _join_location(
    library: Library, fingerprint: Fingerprint, config: PeftConfig, location: AdapterLocation, *, restores_removed: bool
) -> tuple[Library, list[Event]]:
    saved = SavedAdapter.from_location(location)
    if config.check_base:
        check_base(saved.fingerprint, fingerprint)
    saved.require_only_concepts()
    # Events are shared with the library, so they never name a local path.
    origin = location.name if location.is_remote else "a directory"
    return join_libraries(library, saved.library, origin, restores_removed=restores_removed)


def export_concepts(saved: SavedAdapter, ids: Collection[str], out: Name) -> Path:
    """Write the concepts `ids` of `saved` as a new adapter in the directory `out`, and return its path."""
    write_adapter(replace(saved, library=select_concepts(saved.library, ids)), out)
    return Path(out).expanduser()


def combine(adapters: Sequence[Name], out: Name, *, max_concepts: int | None = None, token: Token = None) -> Library:
    """Join saved adapters into a new one in the directory `out`, and return its library. The base model is not loaded.

    Args:
        adapters: Directories or Hub ids. The result has the config, the tokenizer and the history of the first.
        out: A new or empty directory.
        max_concepts: The capacity of the result, in place of the first adapter's.
        token: The Hub token, for private repositories.

    Raises:
        AdapterError: If an adapter cannot be read or is incompatible with the first. Nothing is written.
        ValueError: If `adapters` is empty, or `out` is not.
    """
    if isinstance(adapters, str | Path) or not (adapters := list(adapters)):
        raise ValueError(f"`adapters` must be a list of one or more directories or Hub ids, but got {adapters!r}")
    require_empty_directory(Path(out).expanduser())
    with raise_as_adapter_error(f"combine {adapters[0]}"):
        locations = [AdapterLocation.from_name(adapters[0], token=token)]
        first = SavedAdapter.from_location(locations[0])
        reject_learned_gate(first.library.layout)
        first.require_only_concepts()
    capacity = first.config.max_concepts if max_concepts is None else max_concepts
    config, library = replace(first.config, max_concepts=capacity, saved_sizes=None), first.library
    for name in adapters[1:]:
        with raise_as_adapter_error(f"combine {name} with {adapters[0]}"):
            locations.append(AdapterLocation.from_name(name, token=token))
            library, events = _join_location(library, first.fingerprint, config, locations[-1], restores_removed=False)
            library = library.append_events(*events)
    library, merges = finish_join(library, config)
    library = library.append_events(*merges)

    is_chat = all(location.read_json(RECORD_NAME).get("chat") is True for location in locations)
    write_adapter(
        replace(first, config=config, library=library), out, tokenizer_source=locations[0], is_chat=is_chat or None
    )
    return library


def write_adapter(
    saved: SavedAdapter,
    out: Name,
    *,
    tokenizer_source: AdapterLocation | None = None,
    is_chat: bool | None = None,
    card: Card | None = None,
) -> None:
    """Write `saved` atomically to the empty directory `out`, with `card` extended by a description of its library."""
    card = (card or Card()).describe_libraries({"": saved.library}, saved.config.base_model_name_or_path)
    with stage_files(Path(out).expanduser(), overwrite=False) as directory:
        saved.write_files(directory)
        card.write_file(directory / CARD_NAME)
        for path in filter(None, map(tokenizer_source.find_file, TOKENIZER_FILES) if tokenizer_source else ()):
            shutil.copyfile(path, directory / path.name)
        if is_chat is not None:
            write_chat_flag(directory, is_chat)


def write_chat_flag(directory: Path, is_chat: bool) -> None:
    """Record whether prompts belong in the chat template, for `ModelSource.is_trained_on_chat`."""
    (directory / RECORD_NAME).write_text(json.dumps({"chat": is_chat}) + "\n", encoding="utf-8")
