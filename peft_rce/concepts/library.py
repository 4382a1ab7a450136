"""The library, as an immutable value: a change returns a new library, so an admitted concept is never modified."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from ..routing.exclusion import Negatives
from ..routing.format_1 import Covariance, LinearProbes
from ..routing.keys import RoutingKeys
from ..routing.space import KeySpace
from ..routing.tournament import compute_mean_direction
from ..routing.view_gates import PoolingSpec
from .concept import Concept, KeyGate, merge_indices
from .facts import FactTable

logger = logging.getLogger(__name__)

FACTS = "facts"
"""Stands for the fact table in `Concept.supersedes`, whose values are then the `uid`s of its keys."""
MAX_REPLACED = 16
MAX_EVENTS = 4096
MAX_NAME = 200


@dataclass(frozen=True)
class Layout:
    """How a library attaches to its model.

    Attributes:
        hidden_size: The model's hidden size.
        rank: The rank of new concepts. A joined library can contain concepts of other ranks.
        target_layers: The indices of the decoder layers whose inputs concepts edit.
        views: What a learned gate and format-1 concepts read.
        gate_width: The hidden size of a learned gate, or None if concepts are routed by keys.
    """

    hidden_size: int
    rank: int
    target_layers: tuple[int, ...]
    views: tuple[PoolingSpec, ...]
    gate_width: int | None = None

    @property
    def view_size(self) -> int:
        return self.hidden_size * len(self.views)

    def get_view_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes, by stored name, of the tensors of one concept that a view gate weights."""
        s, d, r, f = len(self.target_layers), self.hidden_size, self.rank, self.view_size
        shapes = {"read": (s, d, r), "bias": (s, r), "write": (s, r, d), "moments": (2, s, d)}
        if self.gate_width is not None:
            return shapes | {"key": (self.gate_width + 1,)}
        return shapes | {"centre": (f,), "detectors": (2, f + 1), "inputs": (f,), "error": (f,)}

    def describe_mismatch(self, other: "Layout") -> str | None:
        """Return the first difference that keeps the concepts of `other` out of this layout, or None."""
        for name, expected in vars(self).items():
            if (actual := getattr(other, name)) != expected and (name != "rank" or self.gate_width is not None):
                return f"it has {name} {actual}, but {name} {expected} is expected"
        return None


EventKind = Literal["spawn", "admit", "reject", "merge", "prune", "full", "add", "remove", "supersede"]


@dataclass(frozen=True)
class Event:
    """A change to the library, at its optimizer step count `step`."""

    kind: EventKind
    step: int
    concept: str | None
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.kind}{f' {self.concept}' if self.concept else ''}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Library:
    """Concepts and facts, on the CPU in the precision that is saved.

    Attributes:
        layout: How the library attaches to its model.
        stored: The concepts, oldest first, including those that were replaced and are kept for `rollback`.
        facts: None without facts.
        space: The space of all keys, or None before the first training step.
        covariance: Pooled over the format-1 concepts.
        covariance_count: The number of concepts in `covariance`.
        events: The latest `MAX_EVENTS` changes.
        steps: The number of optimizer steps so far.
        final_run: The latest run that cannot be undone, because concepts that it replaced are no longer stored.
        previous_weights: The weights that all concepts share, such as a learned gate, before the latest run.
        run_count: The number of the latest training run, whether or not it added a concept.
        negatives: The requests that new keys must not accept, or None.
        removed_ids: The concepts that were removed, which `combine` does not take from another version.
        retired_revisions: The numbers in `FactTable.revisions` of erased facts and of replaced answers.
        concepts: The stored concepts that have not been replaced.
        superseded: By concept id, the indices of its inactive keys.
        cache: Tensors that are derived from the fields, by purpose and device.
    """

    layout: Layout
    stored: tuple[Concept, ...] = ()
    facts: FactTable | None = None
    space: KeySpace | None = None
    covariance: Covariance | None = None
    covariance_count: float = 0.0
    events: tuple[Event, ...] = ()
    steps: int = 0
    final_run: int = 0
    previous_weights: Mapping[str, Tensor] = field(default_factory=dict)
    run_count: int = 0
    negatives: Negatives | None = None
    removed_ids: frozenset[str] = frozenset()
    retired_revisions: frozenset[int] = frozenset()
    concepts: tuple[Concept, ...] = field(init=False, repr=False)
    superseded: dict[str, set[int]] = field(init=False, repr=False)
    cache: dict[object, object] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        superseded = merge_indices([concept.supersedes for concept in self.stored])
        replaced = {id for concept in self.stored for id in concept.replaces}
        concepts = [c for c in self.stored if c.id not in replaced or len(superseded.get(c.id, ())) < c.key_count]
        object.__setattr__(self, "superseded", superseded)
        object.__setattr__(self, "concepts", tuple(concepts))

    def __len__(self) -> int:
        return len(self.concepts)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(concept.id for concept in self.concepts)

    @property
    def version(self) -> tuple[str, ...]:
        """Equal for two libraries that compute the same, and empty if the library changes no output."""
        return self.ids if self.facts is None else (*self.ids, self.facts.version)

    @property
    def has_keys(self) -> bool:
        return self.facts is not None or self.negatives is not None or any(concept.key_count for concept in self.stored)

    @property
    def has_view_gate(self) -> bool:
        return self.layout.gate_width is not None or any(not concept.key_count for concept in self.concepts)

    @property
    def edits_prompts(self) -> bool:
        return any(concept.edits_prompt for concept in self.concepts)

    @property
    def latest_run(self) -> int:
        return max([self.final_run, self.run_count, *(concept.run for concept in self.stored)])

    def get_concept(self, key: str) -> Concept:
        """Return the concept whose id or name is `key`, or raise `KeyError`."""
        for concept in self.concepts:
            if key is not None and key in (concept.id, concept.name):
                return concept
        known = ", ".join(f"{c.id} ({c.name})" if c.name else c.id for c in self.concepts)
        raise KeyError(f"unknown concept {key!r}; the library contains {known or 'none'}")

    def get_active_keys(self, concept: Concept) -> Tensor:
        """Return the indices of the keys of `concept` that no other concept has superseded."""
        inactive = self.superseded.get(concept.id, ())
        return torch.tensor([index for index in range(concept.key_count) if index not in inactive], dtype=torch.long)

    def select_active_keys(self, concept: Concept) -> RoutingKeys:
        assert isinstance(concept.gate, KeyGate)
        return concept.gate.keys.select_rows(self.get_active_keys(concept))

    def compute_prototype(self, concept: Concept) -> Tensor:
        """Return the direction (f,) in the key space of the mean prompt of a concept without a learned gate."""
        if isinstance(concept.gate, KeyGate):
            return compute_mean_direction(concept.gate.keys)
        assert self.space is not None and isinstance(concept.gate, LinearProbes)
        return concept.gate.compute_prototype(self.layout.views, self.space)

    def add_concepts(self, concepts: Sequence[Concept]) -> "Library":
        removed_ids = self.removed_ids.difference(concept.id for concept in concepts)
        return replace(self, stored=(*self.stored, *concepts), removed_ids=removed_ids)

    def erase_facts(self, fact_ids: Collection[str]) -> "Library":
        """Return the library without these facts, in which no other fact takes their prompts."""
        if not fact_ids:
            return self
        assert self.facts is not None and self.space is not None
        erased, facts = self.facts.keys.select_rows(self.facts.find_keys(fact_ids)), self.facts.remove_facts(fact_ids)
        retired = self.facts.revisions[[self.facts.indices[id] for id in fact_ids], 0].tolist()
        facts = facts and facts.exclude_erased(erased, self.space.short_size)
        library = replace(self, facts=facts, retired_revisions=self.retired_revisions.union(retired))
        return library.reactivate_fact_keys(
            set(erased.uid.tolist()).difference(facts.keys.uid.tolist() if facts else ())
        )

    def reactivate_fact_keys(self, uids: Collection[int]) -> "Library":
        """Return the library in which no concept supersedes the keys of facts that have these `uid`s."""
        stored = []
        for concept in self.stored:
            supersedes = {
                **concept.supersedes,
                FACTS: tuple(u for u in concept.supersedes.get(FACTS, ()) if u not in uids),
            }
            stored.append(
                replace(concept, supersedes={id: keys for id, keys in supersedes.items() if keys or id != FACTS})
            )
        return replace(self, stored=tuple(stored))

    def remove_concepts(self, ids: Collection[str]) -> "Library":
        """Return the library without `ids`. The keys and the stored concepts that they superseded apply again."""
        stored = tuple(concept for concept in self.stored if concept.id not in ids)
        if any(isinstance(concept.gate, LinearProbes) for concept in stored):
            return replace(self, stored=stored)
        return replace(self, stored=stored, covariance=None, covariance_count=0.0)

    def update_concept(self, updated: Concept) -> "Library":
        return replace(self, stored=tuple(updated if c.id == updated.id else c for c in self.stored))

    def finalize_concepts(self) -> "Library":
        if not any(concept.provisional for concept in self.stored):
            return self
        return replace(self, stored=tuple(replace(concept, provisional=False) for concept in self.stored))

    def rename_concept(self, key: str, name: str | None) -> "Library":
        """Return the library in which concept `key` has `name`. Raise `ValueError` if that is invalid or taken."""
        concept = self.get_concept(key)
        if name is not None and not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME):
            raise ValueError(f"a name is 1 to {MAX_NAME} printable characters, not {name!r}")
        if owners := [c.id for c in self.concepts if name is not None and name in (c.id, c.name) and c is not concept]:
            raise ValueError(f"{name!r} already stands for concept {owners[0]}")
        return self.update_concept(replace(concept, name=name))

    def undo_concepts(self, ids: Collection[str], reason: str) -> "Library":
        """Return `remove_concepts(ids)` with events for the concepts that leave and for those that return."""
        library = replace(self.remove_concepts(ids).finalize_concepts(), removed_ids=self.removed_ids.union(ids))
        for concept in self.concepts:
            if concept.id in ids and concept.replaces and all(c.id not in concept.replaces for c in self.stored):
                logger.warning(
                    "the concepts that %s replaced are not stored, so their requests lose their answers", concept.id
                )
        events = [Event("remove", self.steps, id, reason) for id in self.ids if id in ids]
        for concept in [concept for concept in library.concepts if concept.id not in self.ids]:
            events.append(Event("add", self.steps, concept.id, "the concept that replaced it was removed"))
            if any(other.name == concept.name and other.id != concept.id for other in library.concepts):
                library = library.update_concept(replace(concept, name=None))
        return library.append_events(*events)

    def undo_run(self) -> "Library":
        """Return the library before the latest run, whose shared weights are this one's `previous_weights`."""
        if (run := self.latest_run) <= self.final_run:
            raise ValueError(
                f"there is no training run to roll back: a library keeps {MAX_REPLACED} replaced concepts, and "
                "does not record the runs of concepts that were joined, exported or saved in format 1"
            )
        if not (ids := [concept.id for concept in self.stored if concept.run == run]):
            logger.warning("the latest training run left no concept in the library, so its rollback changes no answer")
        return replace(
            self.undo_concepts(ids, "by a rollback"),
            previous_weights={},
            final_run=run - 1 if self.previous_weights else self.final_run,
            run_count=run - 1,
            negatives=self.negatives and self.negatives.select_rows(self.negatives.run != run),
        )

    def drop_replaced(self) -> "Library":
        """Return the library with `MAX_REPLACED` replaced concepts at most, besides those that `remove` restores."""
        hidden = [concept for concept in self.stored if concept.id not in self.ids]
        indirect = {id for concept in hidden for id in concept.replaces}
        if not (dropped := [c.id for c in hidden if c.id in indirect][: max(len(hidden) - MAX_REPLACED, 0)]):
            return self
        runs = (min(c.run for c in self.stored if id in c.replaces) for id in dropped)
        return replace(self.remove_concepts(dropped), final_run=max(self.final_run, *runs))

    def append_events(self, *events: Event) -> "Library":
        return self.update_history(events=(*self.events, *events)[-MAX_EVENTS:], steps=self.steps)

    def update_history(self, *, events: tuple[Event, ...], steps: int) -> "Library":
        """Return the library with another history. It computes the same, so it shares the cache."""
        library = replace(self, events=events, steps=steps)
        object.__setattr__(library, "cache", self.cache)
        return library
