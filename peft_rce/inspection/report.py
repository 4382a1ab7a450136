"""The contents of a library, as plain data."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..concepts.concept import Concept
from ..concepts.library import Event, Library
from ..concepts.serialization import AdapterError
from ..data import MAX_LENGTH, Rows, Source, read_rows
from ..loading import ModelSource
from ..sharing.card import get_hub_id
from ..sharing.files import AdapterLocation, SavedAdapter, raise_as_adapter_error
from ..tuner.config import RCEConfig
from ..tuner.model import concepts_of
from ..utils.json_types import JSONObject
from ..utils.location import Name
from ..utils.progress import Progress, ignore_progress
from ..utils.validation import require_at_least
from .activity import MAX_TRACED_ROWS, Activity, trace_tasks
from .overlap import compute_overlaps

Tasks = Mapping[str, Rows | Source]

_SIZE_CHANGES = {"admit": 1, "add": 1, "merge": -1, "prune": -1, "remove": -1}


@dataclass(frozen=True)
class SizedEvent(Event):
    """An event, with the size of the library just after it."""

    size: int

    @property
    def size_before(self) -> int:
        return max(self.size - _SIZE_CHANGES.get(self.kind, 0), 0)


@dataclass(frozen=True)
class ConceptReport:
    """The record of a `Concept`, without its tensors, and its nearest neighbor."""

    id: str
    name: str | None
    parents: list[str]
    replaces: list[str]
    is_merged: bool
    provisional: bool
    born: int
    steps: int
    rows: int
    usage: float
    gain: float
    cost: float
    label_count: int
    edits_prompt: bool
    rank: int
    keys: int
    """The number of its active keys. A format-1 concept, or one under a learned gate, has none."""
    superseded_keys: int
    """The number of its keys that later concepts have superseded."""
    nearest: str | None
    """The other concept that it overlaps most."""
    overlap: float | None
    """Its overlap with `nearest`."""

    @property
    def label(self) -> str:
        return self.name or self.id


@dataclass(frozen=True)
class FactReport:
    """The id of a fact, and the numbers of its prompts and keys. An adapter stores none of its text."""

    id: str
    phrasings: int
    keys: int


@dataclass(frozen=True)
class LibraryReport:
    """The description of a library. `width` is the hidden size, and `sites` are the indices of the target layers."""

    name: str
    base_model: str | None
    rank: int
    width: int
    sites: list[int]
    steps: int
    max_concepts: int
    description_length: float
    """The sum of the concepts' costs, in nats."""
    concepts: list[ConceptReport]
    departed: dict[str, str]
    """The reason for the absence of each parent that is not in the library."""
    overlap: list[list[float]]
    """The overlap of each pair, in the order of `concepts`."""
    events: list[SizedEvent]
    facts: list[FactReport]
    encoder: str | None
    """The Hub id of the sentence encoder or the name of its directory, or None if the library has none."""
    encoder_revision: str | None
    strictness: float
    negative_count: int
    """The number of saved vectors of negative prompts. One prompt can have several."""
    activity: Activity | None = None

    def to_dict(self) -> JSONObject:
        """Return the report as `peft-rce inspect --json` prints it."""
        return asdict(self)


def inspect_adapter(
    adapter: Name,
    tasks: Tasks | None = None,
    *,
    model: Name | None = None,
    limit: int = MAX_TRACED_ROWS,
    max_length: int = MAX_LENGTH,
    progress: Progress = ignore_progress,
) -> LibraryReport:
    """Describe a saved adapter. Its base model is loaded only to trace `tasks`.

    Args:
        adapter: A directory or a Hub id.
        tasks: Any source of `read_rows` for each task, by name. Without it, the report has no `activity`.
        model: The base model. The default is the one in the adapter's config.
        limit: The maximum number of rows to trace for each task. They are evenly spaced.
        max_length: The maximum number of tokens of a row, unless the model's context is shorter.
        progress: Called after each traced row.

    Raises:
        AdapterError: If `adapter` is missing, corrupt, or not an RCE adapter.
        DataError: If the data of a task is malformed.
    """
    rows = _read_tasks(tasks, limit, max_length)
    with raise_as_adapter_error(f"inspect {adapter}"):
        location = AdapterLocation.from_name(adapter)
        saved = SavedAdapter.from_location(location)
        name = location.name if location.is_remote else Path(os.path.abspath(location.name)).name
        report = describe_library(saved.library, saved.config, name)
    if not rows:
        return report
    source = ModelSource.from_names(model, adapter)
    tokenizer, peft_model = source.load_tokenizer(), source.load_model()
    if concepts_of(peft_model).library.ids != saved.library.ids:
        raise AdapterError(f"{adapter} was saved again while it was being read; try again")
    return replace(report, activity=trace_tasks(peft_model, tokenizer, rows, limit, max_length, progress))


def inspect_model(
    model: PeftModel | PreTrainedModel,
    tasks: Tasks | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    limit: int = MAX_TRACED_ROWS,
    max_length: int = MAX_LENGTH,
    progress: Progress = ignore_progress,
) -> LibraryReport:
    """Describe the active RCE adapter of a loaded model. The model is unchanged, so training can continue.

    The other arguments and the result are those of `inspect_adapter`.

    Raises:
        ValueError: If `tasks` is given without the model's `tokenizer`.
        DataError: If the data of a task is malformed.
    """
    concepts, rows = concepts_of(model), _read_tasks(tasks, limit, max_length)
    report = describe_library(concepts.library, concepts.adapter.config, "Concept library")
    if not rows:
        return report
    if tokenizer is None:
        raise ValueError("tracing `tasks` needs the model's tokenizer, but `tokenizer` is None")
    return replace(report, activity=trace_tasks(model, tokenizer, rows, limit, max_length, progress))


def describe_library(library: Library, config: RCEConfig, name: str) -> LibraryReport:
    """Return the report of `library` without any activity, under the title `name`."""
    # All down projections start from one basis and stay near it, so only the up projections distinguish concepts.
    matrix = compute_overlaps([concept.edit.write.mT for concept in library.concepts]).tolist()
    matrix = [[round(value, 4) for value in row] for row in matrix]
    concepts = [
        _describe_concept(library, concept, dict(zip(library.ids, row, strict=True)))
        for concept, row in zip(library.concepts, matrix, strict=True)
    ]
    base, encoder = config.base_model_name_or_path, library.space and library.space.encoder
    return LibraryReport(
        name=name,
        base_model=_get_short_name(base) if base else None,
        rank=library.layout.rank,
        width=library.layout.hidden_size,
        sites=list(library.layout.target_layers),
        steps=library.steps,
        max_concepts=config.max_concepts,
        description_length=sum(concept.cost for concept in concepts),
        concepts=concepts,
        departed=find_departed_parents(library),
        overlap=matrix,
        events=list_events(library),
        facts=describe_facts(library),
        encoder=_get_short_name(encoder.name) if encoder else None,
        encoder_revision=encoder.revision if encoder else None,
        strictness=config.strictness,
        negative_count=0 if library.negatives is None else len(library.negatives.run),
    )


def _get_short_name(model: str) -> str:
    return get_hub_id(model) or Path(model).name


def describe_facts(library: Library) -> list[FactReport]:
    """Return the facts of `library` in their stored order."""
    if (facts := library.facts) is None:
        return []
    key_counts = facts.keys.group.bincount(minlength=len(facts)).tolist()
    return [FactReport(*fields) for fields in zip(facts.ids, facts.phrasing_counts, key_counts, strict=True)]


def _describe_concept(library: Library, concept: Concept, overlap: dict[str, float]) -> ConceptReport:
    for metric in ("usage", "gain", "cost"):
        if not math.isfinite(value := getattr(concept, metric)):
            raise AdapterError(f"the {metric} of concept {concept.id} is {value}")
    nearest = max((id for id in overlap if id != concept.id), key=overlap.__getitem__, default=None)
    active_key_count = len(library.get_active_keys(concept))
    copied = {key.name: getattr(concept, key.name) for key in fields(ConceptReport) if hasattr(concept, key.name)}
    copied.update(parents=list(concept.parents), replaces=list(concept.replaces))
    return ConceptReport(
        **copied,
        rank=concept.edit.rank,
        keys=active_key_count,
        superseded_keys=concept.key_count - active_key_count,
        nearest=nearest,
        overlap=None if nearest is None else overlap[nearest],
    )


def _read_tasks(tasks: Tasks | None, limit: int, max_length: int) -> dict[str, Rows]:
    require_at_least("limit", limit, 1)
    require_at_least("max_length", max_length, 2)
    if tasks is not None and not isinstance(tasks, Mapping):
        raise TypeError(
            f"`tasks` must map names to data, as in {{'banking': 'banking.jsonl'}}, but got {type(tasks).__name__}"
        )
    return {name: read_rows(source) for name, source in (tasks or {}).items()}


def list_events(library: Library) -> list[SizedEvent]:
    """Return the events in order. Sizes are counted backward, because the oldest events may have been discarded."""
    events, size = [], len(library)
    for event in reversed(library.events):
        events.append(SizedEvent(**vars(event), size=size))
        size = events[-1].size_before
    return events[::-1]


def find_departed_parents(library: Library) -> dict[str, str]:
    """Return the reason for the absence of each parent that is not in `library`, by id."""
    reasons = {
        event.concept: f"{event.kind}d at step {event.step}: {event.reason}"
        for event in library.events
        if event.kind in ("prune", "remove")
    }
    reasons |= {id: f"replaced by {concept.id}" for concept in library.concepts for id in concept.replaces}
    current_ids = set(library.ids)
    parents = (id for concept in library.concepts for id in concept.parents if id not in current_ids)
    return {id: reasons.get(id, "not in this library") for id in parents}
