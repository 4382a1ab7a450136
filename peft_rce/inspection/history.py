"""The size of a library over training, and the removal of its concepts, from its events."""

from dataclasses import dataclass

from ..concepts.library import Event, Library

_SIZE_CHANGES = {"admit": 1, "add": 1, "merge": -1, "prune": -1, "remove": -1}


@dataclass(frozen=True)
class SizedEvent(Event):
    """An event, with the size of the library just after it."""

    size: int

    @property
    def size_before(self) -> int:
        return max(self.size - _SIZE_CHANGES.get(self.kind, 0), 0)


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
        str(event.concept): f"{event.kind}d at step {event.step}: {event.reason}"
        for event in library.events
        if event.kind in ("prune", "remove")
    }
    reasons |= {id: f"replaced by {concept.id}" for concept in library.concepts for id in concept.replaces}
    current_ids = set(library.ids)
    parents = (id for concept in library.concepts for id in concept.parents if id not in current_ids)
    return {id: reasons.get(id, "not in this library") for id in parents}
