"""Adapters frozen at one moment, for requests that outlive a change to their library."""

import uuid
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..evolution.candidate import CandidateParameters
from ..evolution.planning import create_inference_forward
from ..modeling.paged_state import LibrarySnapshot
from ..routing.tokens import TokenBatch
from .adapter import Adapter


def create_snapshot(adapters: Iterable[Adapter]) -> LibrarySnapshot:
    """Return the libraries and the scalings that `adapters` have in the calling thread."""
    entries = [(adapter.engine.parameters, adapter.engine.library, dict(adapter.scalings)) for adapter in adapters]
    entries = [entry for entry in entries if entry[1].version]
    # Concepts with equal ids can differ in their keys, so a version identifies the library object.
    versions = [
        (library.cache.setdefault("identity", uuid.uuid4().hex), scalings, parameters.config.strictness)
        for parameters, library, scalings in entries
    ]
    editors = tuple(library for _, library, _ in entries if library.edits_prompts)
    return LibrarySnapshot(repr(versions), tuple(partial(_create_forward, *entry) for entry in entries), editors)


def apply_scalings(forward: LibraryForward, scalings: Mapping[str, float]) -> LibraryForward:
    """Return `forward`, in which the weight of each concept is multiplied by its entry in `scalings`."""
    if scalings:
        forward.concept_scaling = torch.tensor([scalings.get(id, 1.0) for id in forward.library.ids])
    return forward


def _create_forward(
    parameters: CandidateParameters, library: Library, scalings: Mapping[str, float], batch: TokenBatch
) -> LibraryForward:
    return apply_scalings(create_inference_forward(parameters, library, batch), scalings)
