"""A library as named tensors with a JSON manifest. `docs/architecture.md` describes the format.

Every stored name is a string literal here, so renaming a field does not change the format.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..routing.keys import INTEGER_NAMES, THRESHOLD_NAMES, VECTOR_NAMES, RoutingKeys
from .concept import Concept, KeyGate
from .edit import Edit
from .library import Library

FORMAT_VERSION = 3
MANIFEST = "manifest"
MAX_MANIFEST_BYTES = 64 * 2**20
PREVIOUS_PREFIX = "previous_"
RECORD_TYPES = {
    **{"id": str, "provisional": bool, "born": int, "steps": int, "rows": int},
    **{"usage": float, "gain": float, "cost": float},
}
_PROBE_NAMES = ("centre", "detectors", "inputs", "error")
KEY_TYPES = {
    **dict.fromkeys(VECTOR_NAMES, torch.float16),
    **dict.fromkeys(THRESHOLD_NAMES, torch.float32),
    **dict.fromkeys(INTEGER_NAMES, torch.int64),
}
NEGATIVE_NAMES = ("features", "embeddings", "is_reply", "run")
TENSOR_NAMES = (
    *(MANIFEST, "read", "bias", "write", "moments", "key", *_PROBE_NAMES, "factor", "variance"),
    *("keyed_read", "keyed_bias", "keyed_write", "keyed_moments", "keyed_scatter", "space_means", "space_projection"),
    *("keyed_vetoes", "label_read", "label_write", "space_default_system"),
    *(f"{table}_{name}" for table in ("keys", "fact_keys") for name in (*KEY_TYPES, "digest")),
    *(f"negative_{name}" for name in NEGATIVE_NAMES),
    *("fact_vectors", "fact_revisions", "retired_revisions"),
)
"""Every tensor that a library can have, except for shared weights and their previous values."""

Fingerprint = dict[str, list[float]]
"""A few values of some weights of the base model."""


class AdapterError(ValueError):
    """A saved library is damaged, or is incompatible with the model. The message names the cause."""


class SavedLibrary(NamedTuple):
    """What an adapter stores. `shared_weights` are the trainable weights that belong to no single concept."""

    library: Library
    fingerprint: Fingerprint
    shared_weights: Mapping[str, Tensor]


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise AdapterError(
            f"the adapter has format version {version!r}, and this release reads 1 to {FORMAT_VERSION}; "
            "upgrade peft_rce"
        )


def compute_checksum(content: Tensor | bytes) -> str:
    if isinstance(content, Tensor):
        content = content.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(content).hexdigest()[:32]


def serialize_library(saved: SavedLibrary) -> dict[str, Tensor]:
    """Return the tensors of an adapter file, without their common prefix."""
    library, layout = saved.library, saved.library.layout
    tensors = _serialize_view_concepts([concept for concept in library.stored if not concept.key_count])
    tensors |= _serialize_keyed_concepts([concept for concept in library.stored if concept.key_count])
    tensors |= {PREVIOUS_PREFIX + name: weight for name, weight in library.previous_weights.items()}
    tensors.update(saved.shared_weights)
    if library.covariance is not None:
        tensors |= {"factor": library.covariance.factor, "variance": library.covariance.variance}
    if (facts := library.facts and library.facts.rename_hashed_ids()) is not None:
        tensors |= {"fact_vectors": facts.vectors, "fact_revisions": facts.revisions}
        tensors |= _serialize_keys("fact_keys", facts.keys)
    if library.negatives is not None:
        tensors |= {f"negative_{name}": getattr(library.negatives, name) for name in NEGATIVE_NAMES}
    tensors["retired_revisions"] = torch.tensor(sorted(library.retired_revisions), dtype=torch.long, device="cpu")
    if space := (library.space if library.has_keys else None):
        tensors |= {"space_means": space.means, "space_projection": space.projection}
        tensors |= {} if space.default_system is None else {"space_default_system": space.default_system}
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items() if tensor.numel()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "layout": dict(zip(("width", "rank", "sites", "views", "gate_width"), vars(layout).values(), strict=True)),
        "base": saved.fingerprint,
        "concepts": [_create_record(concept) for concept in library.stored],
        "facts": facts and {"ids": facts.ids, "layers": facts.layers},
        "space": space and {"layer": space.layer, "formats": space.formats, "stop_ids": space.stop_ids},
        "encoder": space and space.encoder,
        "events": [{"kind": e.kind, "step": e.step, "concept": e.concept, "reason": e.reason} for e in library.events],
        "view_rank": tensors["bias"].shape[-1] if "bias" in tensors else layout.rank,
        "steps": library.steps,
        "pooled": library.covariance_count,
        "final_run": library.final_run,
        "run_count": library.run_count,
        "removed_ids": sorted(library.removed_ids),
        "checksums": {name: compute_checksum(tensor) for name, tensor in sorted(tensors.items())},
    }
    content = json.dumps(manifest | {"checksum": compute_checksum(json.dumps(manifest).encode())}).encode()
    return {MANIFEST: torch.frombuffer(bytearray(content), dtype=torch.uint8)} | tensors


def _create_record(concept: Concept) -> dict[str, object]:
    record = {name: getattr(concept, name) for name in (*RECORD_TYPES, "name", "parents", "replaces", "run")}
    record["supersedes"] = dict(concept.supersedes)
    if isinstance(gate := concept.gate, KeyGate):
        sizes = {"rank": concept.edit.rank, "key_count": len(gate.keys), "scatter_rank": len(gate.scatter)}
        sizes["veto_count"] = len(gate.vetoes)
        record |= {"edits_prompt": concept.edits_prompt, "labels": gate.classifier and gate.classifier.write.shape[:2]}
        record |= sizes | {"scatter_weight": gate.scatter_weight, "format_1_margins": dict(gate.format_1_margins)}
    return record


def _serialize_view_concepts(concepts: Sequence[Concept]) -> dict[str, Tensor]:
    rank = max((concept.edit.rank for concept in concepts), default=0)
    entries = [
        dict(zip(("read", "bias", "write", "moments"), (*c.edit.pad_rank(rank).tensors, c.moments), strict=True))
        | ({"key": c.gate} if isinstance(c.gate, Tensor) else {name: getattr(c.gate, name) for name in _PROBE_NAMES})
        for c in concepts
    ]
    return {name: torch.stack([entry[name] for entry in entries]) for name in entries[0]} if entries else {}


def _serialize_keyed_concepts(concepts: Sequence[Concept]) -> dict[str, Tensor]:
    if not (gates := [concept.gate for concept in concepts if isinstance(concept.gate, KeyGate)]):
        return {}
    edit = Edit.concatenate([concept.edit for concept in concepts])
    labels = [(gate.classifier.read, gate.classifier.write.flatten(0, 1)) for gate in gates if gate.classifier]
    return {
        **dict(zip(("label_read", "label_write"), map(torch.cat, zip(*labels, strict=True)), strict=False)),
        **dict(zip(("keyed_read", "keyed_bias", "keyed_write"), edit.tensors, strict=True)),
        "keyed_moments": torch.stack([concept.moments for concept in concepts]),
        "keyed_scatter": torch.cat([gate.scatter for gate in gates]),
        "keyed_vetoes": torch.cat([gate.vetoes for gate in gates]),
        **_serialize_keys("keys", RoutingKeys.concatenate([gate.keys for gate in gates])),
    }


def _serialize_keys(prefix: str, keys: RoutingKeys) -> dict[str, Tensor]:
    tensors = {name: getattr(keys, name).to(dtype) for name, dtype in KEY_TYPES.items()}
    return {f"{prefix}_{name}": t for name, t in tensors.items() if name not in VECTOR_NAMES[1:] or t.any()}


def check_base(saved: Fingerprint, actual: Fingerprint) -> None:
    """Raise `AdapterError` if the fingerprints are those of different base models."""
    # Quantizers round matrices and leave vectors unchanged. Fine-tuning moves both by a few percent.
    for kind, tolerance in {"vector": 0.01, "matrix": 0.5}.items():
        names = [name for name in saved if name.startswith(kind) and len(actual.get(name, ())) == len(saved[name])]
        expected, found = (torch.tensor([x for name in names for x in side[name]]) for side in (saved, actual))
        if (expected - found).norm() > tolerance * expected.norm():
            raise AdapterError(
                f"the library was trained on another base model: sampled weights differ by "
                f"{(expected - found).norm() / expected.norm():.0%}; load its own base, or set check_base=False in "
                "its config"
            )
