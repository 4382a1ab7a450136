"""Pruning by usage. Disuse removes nothing unless the paper's rule is enabled, since a task may pause."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..concepts.concept import Concept
from ..concepts.library import Library

USAGE_DECAY = 0.99


def update_usage(library: Library, steps: int, fractions: Mapping[str, float]) -> Library:
    """Return the library with each concept's moving average of its fraction of examples, `steps` steps later."""
    decay = USAGE_DECAY**steps
    stored = (replace(c, usage=decay * c.usage + (1 - decay) * fractions.get(c.id, 0.0)) for c in library.stored)
    return replace(library, stored=tuple(stored))


def find_least_used(concepts: Collection[Concept], kept_count: int) -> list[Concept]:
    """Return the concepts to prune so that `kept_count` remain (Algorithm 1, line 14)."""
    return sorted(concepts, key=lambda concept: concept.usage)[: max(len(concepts) - kept_count, 0)]
