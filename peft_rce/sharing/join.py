"""Joining libraries that were trained separately, and extracting concepts. Neither needs data or the model."""

import logging
from collections.abc import Collection
from dataclasses import replace

from ..concepts.facts import FactTable, concatenate_facts
from ..concepts.library import MAX_NAME, Concept, Event, Layout, Library
from ..concepts.serialization import MAX_COVARIANCE_RANK, AdapterError
from ..evolution.config import EvolutionConfig
from ..evolution.merge import find_duplicates, merge_duplicates
from ..routing.moments import average_covariances
from ..routing.space import KeySpace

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
    projection, other = library.space.projection.float(), incoming.space.projection.float()
    is_comparable = projection.shape == other.shape and library.space.layer == incoming.space.layer
    if not is_comparable or (projection - other).norm() > _MAX_SPACE_DIFFERENCE * projection.norm():
        raise AdapterError(
            "its keys are in another feature space; train both libraries with the same tokenizer and chat template"
        )
    return library.space.add_delimiters(incoming.space.formats, incoming.space.stop_ids)


def _warn_of_replaced_facts(facts: FactTable | None, incoming: FactTable, origin: str) -> None:
    if facts is None:
        return
    shared_ids = (id for id in incoming.ids if id in facts.indices)
    if ids := [
        id for id in shared_ids if not facts.vectors[facts.indices[id]].equal(incoming.vectors[incoming.indices[id]])
    ]:
        logger.warning("%s replaces %d facts that have the same id, such as %r", origin, len(ids), ids[0])


def join_libraries(library: Library, incoming: Library, origin: str) -> tuple[Library, list[Event]]:
    """Return `library` with the concepts that it has never contained and with the facts of `incoming`.

    A fact of `incoming` replaces one with the same id. If nothing is new, the result is `library` itself.

    Args:
        library: The library to extend.
        incoming: The library to add.
        origin: Names `incoming` in the returned events.

    Raises:
        AdapterError: If the layouts or the key spaces differ, or either library has a learned gate.
    """
    reject_learned_gate(library.layout)
    reject_learned_gate(incoming.layout)
    if mismatch := library.layout.describe_mismatch(incoming.layout):
        raise AdapterError(mismatch)
    known_ids = {id for concept in library.stored for id in (concept.id, *concept.replaces)}
    new_concepts = [concept for concept in incoming.concepts if concept.id not in known_ids]
    if not new_concepts and incoming.facts is None:
        return library, []

    joined = replace(library, space=_join_spaces(library, incoming))
    if incoming.facts is not None:
        _warn_of_replaced_facts(library.facts, incoming.facts, origin)
        kept_facts = library.facts and library.facts.remove_facts(incoming.facts.ids)
        joined = replace(joined, facts=concatenate_facts(kept_facts, incoming.facts))
    if incoming.covariance is not None and (count := sum(not concept.key_count for concept in new_concepts)):
        parts = [(float(count), incoming.covariance)]
        parts += [] if library.covariance is None else [(library.covariance_count, library.covariance)]
        covariance = average_covariances(parts, MAX_COVARIANCE_RANK)
        joined = replace(joined, covariance=covariance, covariance_count=library.covariance_count + count)
    events = [Event("add", library.steps, concept.id, f"from {origin}") for concept in new_concepts]
    priority_ids = set(library.ids)
    for concept in new_concepts:
        earlier = [other for other in library.concepts if other.id in concept.replaces]
        inherited_name = next((other.name for other in earlier if other.name), None)
        priority_ids |= {concept.id} if inherited_name else set()
        name = inherited_name or "".join(filter(str.isprintable, concept.name or ""))[:MAX_NAME] or None
        joined = joined.add_concepts([replace(concept, name=name, run=0).replace_concepts(earlier)])
        events += [Event("prune", library.steps, other.id, f"{concept.id} replaces it") for other in earlier]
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
    if pairs := find_duplicates(library):
        logger.warning(
            "the router cannot distinguish these concepts, so either may apply: %s; remove one of each pair",
            ", ".join(" and ".join(_describe_concept(library.get_concept(id)) for id in pair) for pair in pairs),
        )
    return library, events


def _describe_concept(concept: Concept) -> str:
    return f"{concept.id} ({concept.name})" if concept.name else concept.id


def select_concepts(library: Library, ids: Collection[str]) -> Library:
    """Return a library of some concepts, with their part of the history and without facts."""
    reject_learned_gate(library.layout)
    selected = library.remove_concepts({concept.id for concept in library.stored}.difference(ids))
    events = tuple(event for event in library.events if event.concept in ids)
    count = float(sum(not concept.key_count for concept in selected.concepts))
    return replace(selected, facts=None, events=events, covariance_count=count, final_run=selected.latest_run)
