"""A library prepared for one device. Each part is built on first use and cached in the library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from ..routing.classifier import ClassifierTable
from ..routing.keys import RoutingKeys, Trigger
from ..routing.moments import pool_scatters
from ..routing.router import Router
from ..routing.space import Pooler
from ..routing.table import KeyTable
from ..routing.tournament import Stage, Tournament
from ..utils.transfer import use_cpu_default
from . import format_1
from .concept import KeyGate
from .edit import Edit
from .library import FACTS, Library

MAX_SCATTER_WEIGHT = 512


def use_plain_tensors(device: torch.device) -> AbstractContextManager[object]:
    """Return a context for tensors that outlive the current call: no autocast, inference mode or gradients."""
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    stack.enter_context(use_cpu_default())
    for device_type in {"cpu", device.type}:
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


def _cache_in_library[*Args, Value](create: Callable[[Library, *Args], Value]) -> Callable[[Library, *Args], Value]:
    """Return `create`, which then runs once for each library and arguments. The last argument is a device."""
    name = create.__name__

    # `torch.compile` cannot trace the stack of contexts.
    @torch.compiler.disable
    def store_value(library: Library, *args: *Args) -> None:
        with use_plain_tensors(cast(tuple[torch.device, ...], args)[-1]):
            library.cache[name, *args] = create(library, *args)

    def get_value(library: Library, *args: *Args) -> Value:
        if (key := (name, *args)) not in library.cache:
            store_value(library, *args)
        return cast(Value, library.cache[key])

    return get_value


get_discriminant = _cache_in_library(format_1.create_discriminant)


@_cache_in_library
def get_pooler(library: Library, device: torch.device) -> Pooler:
    assert library.space is not None
    return library.space.create_pooler(device)


@_cache_in_library
def get_view_indices(library: Library, device: torch.device) -> Tensor:
    """Return the indices of the concepts that a view gate weights."""
    indices = [index for index, concept in enumerate(library.concepts) if not concept.key_count]
    return torch.tensor(indices, dtype=torch.long, device=device)


@_cache_in_library
def get_stacked_edits(library: Library, device: torch.device) -> Edit:
    """Return the edits of all concepts with a leading axis n, padded to the largest rank, in their saved precision.

    In memory both projections are (s, n, r, d), so that concatenating the concepts copies nothing.
    """
    rank = max(concept.edit.rank for concept in library.concepts)
    reads, biases, writes = zip(*(concept.edit.pad_rank(rank).tensors for concept in library.concepts), strict=True)
    stacks = (torch.stack(parts, dim=1).contiguous() for parts in ([read.mT for read in reads], biases, writes))
    read, bias, write = (stack.to(device).transpose(0, 1) for stack in stacks)
    return Edit(read.mT, bias, write)


@_cache_in_library
def get_prompt_editors(library: Library, device: torch.device) -> Tensor | None:
    """Return `Concept.edits_prompt` for each entry of `Router.targets` and for -1, or None if none is True."""
    flags = [concept.edits_prompt for concept in library.concepts] + [False] * (len(library.facts or ()) + 1)
    return torch.tensor(flags, device=device) if any(flags) else None


@_cache_in_library
def get_classifiers(library: Library, device: torch.device) -> ClassifierTable | None:
    gates = enumerate(concept.gate for concept in library.concepts)
    found = {index: gate.classifier for index, gate in gates if isinstance(gate, KeyGate) and gate.classifier}
    return ClassifierTable.from_classifiers(found, device) if found else None


@_cache_in_library
def get_fact_vectors(library: Library, device: torch.device) -> Tensor:
    assert library.facts is not None
    return library.facts.vectors.to(device)


@torch.compiler.assume_constant_result
def fill_cache(library: Library, top_k: int, device: torch.device) -> None:
    """Build every part that inference reads. `torch.compile` cannot trace this, and runs it eagerly while tracing."""
    for get_part, is_present in (
        (get_pooler, library.space is not None),
        (get_stacked_edits, bool(library.concepts)),
        (get_fact_vectors, library.facts is not None),
        (get_router, True),
        (get_view_indices, True),
        (get_prompt_editors, True),
        (get_classifiers, True),
    ):
        if is_present:
            get_part(library, device)
    get_discriminant(library, top_k, device)


def list_format_2_scatters(library: Library) -> list[tuple[float, Tensor]]:
    """Return the weight and the scatter of each concept of format 2. These concepts share their pooled metric."""
    gates = [(concept.rows, concept.gate) for concept in library.concepts if isinstance(concept.gate, KeyGate)]
    return [(float(min(rows, MAX_SCATTER_WEIGHT)), gate.scatter) for rows, gate in gates if gate.scatter_weight is None]


@_cache_in_library
def get_router(library: Library, device: torch.device) -> Router | None:
    """Return the router, or None if the library has no active key."""
    gates = {index: c.gate for index, c in enumerate(library.concepts) if isinstance(c.gate, KeyGate)}
    tables = [library.select_active_keys(library.concepts[index]) for index in gates]
    targets = [torch.full((len(keys),), index) for index, keys in zip(gates, tables, strict=True)]
    concept_key_count = sum(map(len, tables))
    if library.facts is not None:
        tables.append(library.facts.get_active_keys(library.superseded.get(FACTS, ())))
        targets.append(library.facts.keys.group + len(library))
    if not sum(map(len, tables)):
        return None
    keys, all_targets = RoutingKeys.concatenate(tables), torch.cat(targets)
    is_fact = all_targets >= len(library)
    # Tasks are 0, and the four kinds of narrow keys follow in the order in which they are matched.
    kinds = torch.where(is_fact | (keys.is_narrow > 0), 1 + is_fact + 2 * keys.is_confirmed, 0)
    _, *narrow_indices = kinds.argsort(stable=True).split(kinds.bincount(minlength=5).tolist())
    narrow_tables = [
        KeyTable.from_keys(keys.select_rows(indices), device, is_fact=number % 2 == 1, indices=indices)
        for number, indices in enumerate(narrow_indices)
        if len(indices)
    ]
    assert library.space is not None
    is_text = ~is_fact & (keys.trigger == Trigger.ANYWHERE)
    systems = functional.pad(keys.system.float(), (0, library.space.short_size - keys.system.shape[1]))
    return Router(
        _create_tournament(library, gates, keys, all_targets, device),
        tuple(narrow_tables),
        concept_key_count,
        (functional.normalize(systems) * (systems[:, -1:] < 0.5)).to(device),
        keys.whole.any(1).to(device),
        all_targets.to(device),
        keys.trigger.to(device),
        keys.hold.to(device),
        is_text.to(device) if is_text.any() else None,
        format_1.create_prototypes(library, device) if concept_key_count else None,
    )


def _create_tournament(
    library: Library, gates: dict[int, KeyGate], keys: RoutingKeys, targets: Tensor, device: torch.device
) -> Tournament | None:
    groups = [([index], gate.scatter) for index, gate in gates.items() if gate.scatter_weight is not None]
    if scatters := list_format_2_scatters(library):
        members = [index for index, gate in gates.items() if gate.scatter_weight is None]
        groups.insert(0, (members, pool_scatters(scatters, scatters[0][1].shape[1])))
    stages = []
    for members, scatter in groups:
        if len(indices := (torch.isin(targets, torch.tensor(members)) & (keys.is_narrow == 0)).nonzero()[:, 0]):
            vetoes = torch.cat([gates[index].vetoes.view(-1, keys.content.shape[1] + 1) for index in members])
            stages.append(Stage(keys.select_rows(indices), indices, scatter, vetoes))
    return Tournament.from_stages(stages, device) if stages else None
