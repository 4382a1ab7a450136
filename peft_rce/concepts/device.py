"""A library prepared for one device. Each part is built on first use and cached in the library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from ..routing.keys import KeyTable, RoutingKeys
from ..routing.moments import compute_choice_metric
from ..routing.router import Format1Prototypes, Router
from ..routing.space import Pooler
from ..routing.view_gates import Discriminant, LinearProbes
from .edit import Edit
from .library import Concept, KeyGate, Library

_MAX_SCATTER_WEIGHT = 512


def use_plain_tensors(device: torch.device) -> AbstractContextManager[object]:
    """Return a context for tensors that outlive the current call: no autocast, inference mode or gradients."""
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    for device_type in {"cpu", device.type}:
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


def _get_cached[Value](library: Library, name: str, device: torch.device, create: Callable[[], Value]) -> Value:
    if (name, device) not in library.cache:
        with use_plain_tensors(device):
            library.cache[name, device] = create()
    return cast(Value, library.cache[name, device])


def get_pooler(library: Library, device: torch.device) -> Pooler:
    space = library.space
    assert space is not None
    return _get_cached(library, "pooler", device, lambda: space.create_pooler(device))


def get_router(library: Library, device: torch.device) -> Router | None:
    """Return the router, or None if the library has no active key."""
    return _get_cached(library, "router", device, lambda: _create_router(library, device))


def get_view_indices(library: Library, device: torch.device) -> Tensor:
    """Return the indices of the concepts that a view gate weights."""
    indices = [index for index, concept in enumerate(library.concepts) if not concept.key_count]
    return _get_cached(library, "view indices", device, lambda: torch.tensor(indices, dtype=torch.long, device=device))


def get_discriminant(library: Library, top_k: int, device: torch.device) -> Discriminant | None:
    """Return the gate of the format-1 concepts, or None if there are none."""

    def create_discriminant() -> Discriminant | None:
        probes = [concept.gate for concept in library.concepts if isinstance(concept.gate, LinearProbes)]
        if not probes or library.covariance is None:
            return None
        return Discriminant.fit(probes, library.covariance, len(library.layout.views), top_k, device)

    return _get_cached(library, f"discriminant {top_k}", device, create_discriminant)


def get_stacked_edits(library: Library, device: torch.device) -> Edit:
    """Return the edits of all concepts with a leading axis n, padded to the largest rank.

    In memory both projections are (s, n, r, d), so that concatenating the concepts copies nothing.
    """

    def stack_edits() -> Edit:
        rank = max(concept.edit.rank for concept in library.concepts)
        tensors = zip(*(concept.edit.pad_rank(rank).tensors for concept in library.concepts), strict=True)
        reads, biases, writes = tensors
        stacks = (torch.stack(parts, dim=1).contiguous() for parts in ([read.mT for read in reads], biases, writes))
        read, bias, write = (stack.to(device, torch.float32).transpose(0, 1) for stack in stacks)
        return Edit(read.mT, bias, write)

    return _get_cached(library, "edits", device, stack_edits)


def get_fact_vectors(library: Library, device: torch.device) -> Tensor:
    facts = library.facts
    assert facts is not None
    return _get_cached(library, "fact vectors", device, lambda: facts.vectors.to(device))


@torch.compiler.assume_constant_result
def fill_cache(library: Library, top_k: int, device: torch.device) -> None:
    """Build every part that inference reads. `torch.compile` cannot trace this, and runs it eagerly while tracing."""
    for get_part, is_present in (
        (get_pooler, library.space is not None),
        (get_stacked_edits, bool(library.concepts)),
        (get_fact_vectors, library.facts is not None),
        (get_router, True),
        (get_view_indices, True),
    ):
        if is_present:
            get_part(library, device)
    get_discriminant(library, top_k, device)


def compute_prototype(library: Library, concept: Concept) -> Tensor:
    """Return the direction (f,) of the mean prompt of a keyed or a format-1 concept, in the library's key space."""
    if isinstance(concept.gate, KeyGate):
        keys = concept.gate.keys
        return functional.normalize(keys.count.float() @ keys.content.float(), dim=0)
    space, views = library.space, library.layout.views
    assert space is not None and isinstance(concept.gate, LinearProbes)
    nearest = min(range(len(views)), key=lambda index: (abs(views[index].layer - space.layer), views[index].decay))
    mean = concept.gate.inputs.view(len(views), -1)[nearest]
    return functional.normalize((mean - space.means[0]) @ space.projection.float(), dim=0)


def _create_router(library: Library, device: torch.device) -> Router | None:
    gates = {index: c.gate for index, c in enumerate(library.concepts) if isinstance(c.gate, KeyGate)}
    active = {
        index: gate.keys.select(library.get_active_keys(library.concepts[index])) for index, gate in gates.items()
    }
    tables = [keys for keys in active.values() if len(keys)]
    targets = [torch.full((len(keys),), index) for index, keys in active.items()]
    concept_table = fact_table = prototypes = None
    if tables:
        keys = RoutingKeys.concatenate(tables)
        scatters = [(float(min(library.concepts[i].rows, _MAX_SCATTER_WEIGHT)), g.scatter) for i, g in gates.items()]
        metric = compute_choice_metric(scatters, keys.content.shape[1] + keys.prefix.shape[1])
        concept_table = KeyTable.from_keys(keys, device, metric)
        if len(gates) < len(library):
            directions = torch.stack([compute_prototype(library, concept) for concept in library.concepts]).to(device)
            rivals = [concept.id for concept in library.concepts if not concept.key_count]
            by_concept = (gates[index].format_1_margins if index in gates else {} for index in range(len(library)))
            margins = [[own.get(id, 0.0) for id in rivals] for own in by_concept]
            format_1 = directions[get_view_indices(library, device)]
            prototypes = Format1Prototypes(format_1, directions, torch.tensor(margins, device=device))
    if library.facts is not None:
        fact_table = KeyTable.from_keys(library.facts.get_active_keys(), device)
        tables.append(library.facts.keys)
        targets.append(library.facts.keys.group + len(library))
    if not tables:
        return None
    columns = targets, [keys.trigger for keys in tables], [keys.hold for keys in tables]
    all_targets, triggers, holds = (torch.cat(parts).to(device) for parts in columns)
    return Router(concept_table, fact_table, all_targets, triggers, holds, prototypes)
