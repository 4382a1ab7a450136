"""Joining libraries that were trained separately, and extracting concepts. Neither needs data or the model."""

import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from ..concepts.concept import Concept, KeyGate
from ..concepts.format_1 import join_covariances
from ..concepts.library import FACTS, MAX_NAME, Event, Layout, Library
from ..concepts.serialization import AdapterError
from ..evolution.config import EvolutionConfig
from ..evolution.merge import find_duplicates, merge_duplicates
from ..evolution.negative_prompts import apply_negatives
from ..evolution.supersession import have_same_prompts
from ..routing.exclusion import concatenate_negatives
from ..routing.space import KeySpace
from .fact_join import join_facts

logger = logging.getLogger(__name__)

_MAX_SPACE_DIFFERENCE = 0.3


def reject_learned_gate(layout: Layout) -> None:
    """Raise `AdapterError` if `layout` has a learned gate, which depends on all concepts of its library."""
    if layout.gate_width is not None:
        raise AdapterError(
            "a learned gate cannot be joined or split, and the config has gate='learned'; use gate='discriminant'"
        )


def _join_spaces(library: Library, incoming: Library) -> KeySpace | None:
    if library.space is None or incoming.space is None or not (library.has_keys and incoming.has_keys):
        return incoming.space if incoming.has_keys else library.space
    projection, other_projection = library.space.projection.float(), incoming.space.projection.float()
    is_comparable = projection.shape == other_projection.shape and library.space.layer == incoming.space.layer
    if not is_comparable or (projection - other_projection).norm() > _MAX_SPACE_DIFFERENCE * projection.norm():
        raise AdapterError(
            "its keys are in another feature space; train both libraries with the same tokenizer and chat template"
        )
    own, other = library.space, incoming.space
    if own.encoder and other.encoder and not own.encoder.is_equivalent(other.encoder):
        raise AdapterError(f"its keys need the sentence encoder {other.encoder.name}, and not {own.encoder.name}")
    default_system = other.default_system if own.default_system is None else own.default_system
    own = replace(own, encoder=own.encoder or other.encoder, default_system=default_system)
    return own.add_delimiters(other.formats, other.stop_ids)


def join_libraries(
    library: Library, incoming: Library, origin: str, *, restores_removed: bool = True
) -> tuple[Library, list[Event]]:
    """Return the three-way merge of two libraries, or `library` itself if `incoming` changes nothing.

    Each library records what it has removed, replaced and erased, which stands in for their common ancestor. `origin`
    names `incoming` in the events. With `restores_removed`, a concept that was removed from `library` is added again.
    """
    reject_learned_gate(library.layout)
    reject_learned_gate(incoming.layout)
    if mismatch := library.layout.describe_mismatch(incoming.layout):
        raise AdapterError(mismatch)
    space = _join_spaces(library, incoming)
    if removed_ids := [concept.id for concept in library.stored if concept.id in incoming.removed_ids]:
        logger.warning("%s has removed the concepts %s, so the result lacks them too", origin, ", ".join(removed_ids))
        library = library.undo_concepts(removed_ids, f"in {origin}")
    if not restores_removed:
        incoming = incoming.remove_concepts(library.removed_ids)
    library, incoming = apply_negatives(library, incoming), apply_negatives(incoming, library)
    known_ids = {id for concept in library.stored for id in (concept.id, *concept.replaces)}
    new_concepts = [concept for concept in incoming.concepts if concept.id not in known_ids]
    has_new_records = incoming.removed_ids - library.removed_ids or incoming.retired_revisions
    if not (new_concepts or has_new_records or incoming.facts or incoming.negatives):
        return library, []

    joined = replace(library, space=space, removed_ids=library.removed_ids | incoming.removed_ids)
    joined = join_covariances(joined, incoming, new_concepts)
    events = [Event("add", library.steps, concept.id, f"from {origin}") for concept in new_concepts]
    priority_ids = set(library.ids)
    for concept in new_concepts:
        earlier = [other for other in library.concepts if other.id in concept.replaces]
        inherited_name = next((other.name for other in earlier if other.name), None)
        priority_ids |= {concept.id} if inherited_name else set()
        name = inherited_name or "".join(filter(str.isprintable, concept.name or ""))[:MAX_NAME] or None
        joined = joined.add_concepts([replace(concept, name=name, run=0).replace_concepts(earlier)])
        events += [Event("prune", library.steps, other.id, f"{concept.id} replaces it") for other in earlier]
    joined = join_facts(joined, incoming, origin)
    negatives = incoming.negatives and replace(incoming.negatives, run=0 * incoming.negatives.run)
    joined = replace(joined, negatives=concatenate_negatives(library.negatives, negatives))
    return _make_names_unique(joined, priority_ids), events


def _make_names_unique(library: Library, priority_ids: Collection[str]) -> Library:
    """Code may already use the names of `priority_ids`, so the other concepts are renamed in a conflict."""
    used_names = set(library.ids)
    for concept in sorted(library.concepts, key=lambda concept: concept.id not in priority_ids):
        if concept.name is None or concept.name == concept.id:
            continue
        name, attempt = concept.name, 0
        while name in used_names:
            attempt += 1
            suffix = f"-{concept.id}" + (f"-{attempt}" if attempt > 1 else "")
            name = concept.name[: MAX_NAME - len(suffix)] + suffix
        used_names.add(name)
        if attempt:
            logger.warning("the name %r is already in use, so concept %s is named %r", concept.name, concept.id, name)
            library = library.update_concept(replace(concept, name=name))
    return library


def finish_join(library: Library, config: EvolutionConfig) -> tuple[Library, list[Event]]:
    """Merge equivalent duplicates after the last join. Raise `AdapterError` if `max_concepts` is exceeded."""
    library = library.finalize_concepts()
    library, events = merge_duplicates(library) if config.merge_interval else (library, [])
    if len(library) > config.max_concepts:
        raise AdapterError(
            f"the joined library would contain {len(library)} concepts, and max_concepts is {config.max_concepts}; "
            "raise max_concepts or remove a concept"
        )
    for first, second in [tuple(map(library.get_concept, pair)) for pair in find_duplicates(library)]:
        names = _describe_concept(first), _describe_concept(second)
        if not first.key_count:
            logger.warning("the router cannot distinguish %s and %s, so either may apply; remove one of them", *names)
            continue
        logger.warning("%s and %s have the same prompts, which the second answers unless it is removed", *names)
        assert isinstance(first.gate, KeyGate) and isinstance(second.gate, KeyGate)
        is_same = have_same_prompts(first.gate.keys, second.gate.keys).any(1)
        indices = torch.isin(first.gate.keys.group, first.gate.keys.group[is_same]).nonzero()[:, 0].tolist()
        second = library.get_concept(second.id)
        library = library.update_concept(replace(second, supersedes={**second.supersedes, first.id: tuple(indices)}))
        events.append(
            Event("supersede", library.steps, second.id, f"it takes over {len(indices)} keys of concept {first.id}")
        )
    return library, events


def _describe_concept(concept: Concept) -> str:
    return f"{concept.id} ({concept.name})" if concept.name else concept.id


def select_concepts(library: Library, ids: Collection[str]) -> Library:
    """Return a library of some concepts, with their part of the history and without facts or negatives."""
    reject_learned_gate(library.layout)
    selected = library.remove_concepts({concept.id for concept in library.stored}.difference(ids))
    events = tuple(event for event in library.events if event.concept in ids)
    count = float(sum(not concept.key_count for concept in selected.concepts))
    selected = selected.reactivate_fact_keys(library.superseded.get(FACTS, ()))
    selected = replace(selected, facts=None, negatives=None, removed_ids=frozenset(), retired_revisions=frozenset())
    for concept in selected.stored:
        if isinstance(gate := concept.gate, KeyGate):
            # A veto is the vector of a negative.
            selected = selected.update_concept(replace(concept, gate=replace(gate, vetoes=gate.vetoes[:0])))
    return replace(selected, events=events, covariance_count=count, final_run=selected.latest_run)
