"""What a library does with its format-1 concepts. `routing/format_1.py` has their gate."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..routing import format_1
from ..routing.format_1 import Covariance, Discriminant, LinearProbes, Prototypes
from .concept import Concept, KeyGate
from .edit import Edit
from .library import Layout, Library

MAX_COVARIANCE_RANK = 512


def _get_probes(concepts: Sequence[Concept]) -> dict[str, LinearProbes]:
    return {concept.id: concept.gate for concept in concepts if isinstance(concept.gate, LinearProbes)}


def create_discriminant(library: Library, top_k: int, device: torch.device) -> Discriminant | None:
    """Return the gate of the format-1 concepts, or None if there are none."""
    if not (probes := list(_get_probes(library.concepts).values())) or library.covariance is None:
        return None
    return Discriminant.from_probes(probes, library.covariance, len(library.layout.views), top_k, device)


def create_prototypes(library: Library, device: torch.device) -> Prototypes | None:
    """Return what decides between keyed and format-1 concepts, or None unless the library has both."""
    if not 0 < len(rivals := _get_probes(library.concepts)) < len(library):
        return None
    directions = torch.stack(list(map(library.compute_prototype, library.concepts)))
    by_concept = (c.gate.format_1_margins if isinstance(c.gate, KeyGate) else {} for c in library.concepts)
    margins = torch.tensor([[own.get(id, 0.0) for id in rivals] for own in by_concept])
    probed = directions[[id in rivals for id in library.ids]]
    return Prototypes(probed.to(device), directions.to(device), margins.to(device))


def fit_margins(library: Library, child: Concept, get_contents: Callable[[str], Tensor], prompt_count: int) -> Concept:
    """Return `child` with the advantage by which it wins its prompts from each format-1 concept.

    `get_contents(id)` returns the features (p, f) of those of its `prompt_count` prompts that concept `id` accepts.
    """
    assert isinstance(child.gate, KeyGate)
    margins = {}
    for id in _get_probes(library.concepts):
        difference = library.compute_prototype(library.get_concept(id)) - library.compute_prototype(child)
        margins[id] = format_1.fit_margin(get_contents(id) @ difference, prompt_count)
    return replace(child, gate=replace(child.gate, format_1_margins=margins))


def find_duplicates(library: Library) -> list[tuple[str, str]]:
    """Return the pairs of ids of format-1 concepts whose mean prompts are equal up to their errors."""
    if len(probes := _get_probes(library.concepts)) < 2 or library.covariance is None:
        return []
    ids = list(probes)
    return [(ids[i], ids[j]) for i, j in format_1.find_duplicate_probes(list(probes.values()), library.covariance)]


def join_covariances(library: Library, incoming: Library, new_concepts: Sequence[Concept]) -> Library:
    """Return `library` with the covariance of `incoming` pooled into its own, for the sake of `new_concepts`."""
    if incoming.covariance is None or not (count := len(_get_probes(new_concepts))):
        return library
    parts = [(float(count), incoming.covariance)]
    parts += [] if library.covariance is None else [(library.covariance_count, library.covariance)]
    covariance = format_1.average_covariances(parts, MAX_COVARIANCE_RANK)
    return replace(library, covariance=covariance, covariance_count=library.covariance_count + count)


def create_random_library(layout: Layout, seed: int) -> Library:
    """Return one random concept that is always active. A view gate can express that without a key space."""
    generator, size = torch.Generator().manual_seed(seed), layout.view_size
    samples = {name: torch.randn(shape, generator=generator) for name, shape in layout.get_view_shapes().items()}
    edit = Edit(samples["read"] / layout.hidden_size**0.5, samples["bias"], samples["write"] / layout.rank)
    moments = torch.stack([torch.zeros_like(samples["moments"][0]), torch.ones_like(samples["moments"][0])])
    if layout.gate_width is not None:
        return Library(layout, (Concept(edit, samples["key"], moments),))
    detectors = functional.pad(torch.zeros(2, size), (0, 1), value=1.0)
    concept = Concept(edit, LinearProbes(torch.zeros(size), detectors, samples["inputs"], torch.zeros(size)), moments)
    covariance = Covariance(torch.zeros(1, size), torch.ones(size))
    return Library(layout, (concept,), covariance=covariance, covariance_count=1.0)
