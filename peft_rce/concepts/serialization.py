"""A library as named tensors with a JSON manifest. `docs/architecture.md` describes the format.

Every stored name is a string literal here, so renaming a field does not change the format.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from ..routing.classifier import MAX_LABEL_LENGTH, LabelClassifier
from ..routing.format_1 import Covariance, LinearProbes
from ..routing.keys import RoutingKeys
from ..routing.space import EncoderSpec, KeySpace
from ..routing.tokens import MAX_DELIMITER_LENGTH, TurnFormat
from ..routing.view_gates import PoolingSpec
from ..utils.transfer import use_cpu_default
from .edit import Edit
from .format_1 import MAX_COVARIANCE_RANK
from .library import Concept, Event, EventKind, KeyGate, Layout, Library
from .stored_keys import KEY_TENSOR_NAMES, KeyReader, serialize_facts, serialize_keys, serialize_negatives

FORMAT_VERSION = 3
MANIFEST = "manifest"
MAX_MANIFEST_BYTES = 64 * 2**20
_PREVIOUS = "previous_"
_RECORD_TYPES = {
    **{"id": str, "provisional": bool, "born": int, "steps": int, "rows": int},
    **{"usage": float, "gain": float, "cost": float},
}
_PROBE_NAMES = ("centre", "detectors", "inputs", "error")
TENSOR_NAMES = (
    *(MANIFEST, "read", "bias", "write", "moments", "key", *_PROBE_NAMES, "factor", "variance"),
    *("keyed_read", "keyed_bias", "keyed_write", "keyed_moments", "keyed_scatter", "space_means", "space_projection"),
    *("keyed_vetoes", "label_read", "label_write", "space_default_system", *KEY_TENSOR_NAMES),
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
    tensors |= {_PREVIOUS + name: weight for name, weight in library.previous_weights.items()} | {
        **saved.shared_weights
    }
    if library.covariance is not None:
        tensors |= {"factor": library.covariance.factor, "variance": library.covariance.variance}
    if (facts := library.facts and library.facts.rename_hashed_ids()) is not None:
        tensors |= serialize_facts(facts)
    if library.negatives is not None:
        tensors |= serialize_negatives(library.negatives)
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
    record = {name: getattr(concept, name) for name in (*_RECORD_TYPES, "name", "parents", "replaces", "run")}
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
        **serialize_keys("keys", RoutingKeys.concatenate([gate.keys for gate in gates])),
    }


@use_cpu_default()
def deserialize_library(tensors: Mapping[str, Tensor]) -> SavedLibrary:
    """Return the inverse of `serialize_library`, for any format version.

    Raises:
        AdapterError: If a tensor is missing, has the wrong shape or checksum, or is not finite.
    """
    try:
        return _LibraryReader(tensors).read_library()
    except AdapterError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError, OverflowError) as error:
        raise AdapterError(f"the adapter's tensor {MANIFEST!r} is damaged: {error!r}") from error


def read_tensor(tensors: Mapping[str, Tensor], name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a validated copy on the CPU, because the caller may reuse the original or overwrite its file."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    if name not in tensors:
        raise AdapterError(f"the adapter has no tensor {name!r}")
    tensor = tensors[name]
    if tuple(tensor.shape) != tuple(shape):
        raise AdapterError(f"the adapter's tensor {name!r} has the shape {tuple(tensor.shape)}, not {tuple(shape)}")
    if tensor.is_floating_point() != dtype.is_floating_point or not tensor.isfinite().all():
        raise AdapterError(f"the adapter's tensor {name!r} is missing from the file or does not hold finite numbers")
    return tensor.detach().to("cpu", dtype, copy=True)


class _LibraryReader:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        if MANIFEST not in tensors:
            raise AdapterError(f"the adapter has no tensor {MANIFEST!r}")
        if tensors[MANIFEST].numel() > MAX_MANIFEST_BYTES:
            raise AdapterError(f"the adapter's tensor {MANIFEST!r} is over the limit of {MAX_MANIFEST_BYTES} bytes")
        self.tensors = tensors
        self.manifest: dict[str, Any] = json.loads(tensors[MANIFEST].cpu().numpy().tobytes())
        check_version(self.manifest["format_version"])
        stored = self.manifest["layout"]
        views = tuple(PoolingSpec(*view) for view in stored["views"])
        self.layout = Layout(stored["width"], stored["rank"], tuple(stored["sites"]), views, stored["gate_width"])

    def read_tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return read_tensor(self.tensors, name, shape, dtype)

    def read_library(self) -> SavedLibrary:
        manifest, records = self.manifest, self.manifest["concepts"]
        if manifest["format_version"] > 1:
            self.verify_checksums()
        space = self.read_space()
        reader = None if space is None else KeyReader(self.tensors, self.read_tensor, space, manifest["format_version"])
        if manifest.get("facts") and reader is None:
            raise ValueError("it has facts but no key space")
        view_concepts = iter(self.read_view_concepts([record for record in records if "key_count" not in record]))
        keyed_concepts = iter(self.read_keyed_concepts([record for record in records if "key_count" in record], reader))
        concepts = tuple(next(keyed_concepts if "key_count" in record else view_concepts) for record in records)
        if len({concept.id for concept in concepts}) < len(concepts):
            raise ValueError("an id occurs twice")
        events = tuple(
            Event(e["kind"], int(e["step"]), e["concept"] and str(e["concept"]), str(e["reason"]))
            for e in manifest["events"]
        )
        if any(event.kind not in get_args(EventKind) for event in events):
            raise ValueError("an event is of an unknown kind")
        weights = {
            name: self.read_tensor(name, *t.shape) for name, t in self.tensors.items() if name not in TENSOR_NAMES
        }
        library = Library(
            self.layout,
            concepts,
            reader.read_facts(manifest["facts"], self.layout.hidden_size) if reader and manifest["facts"] else None,
            space,
            self.read_covariance() if any(isinstance(concept.gate, LinearProbes) for concept in concepts) else None,
            float(manifest["pooled"]),
            events,
            int(manifest["steps"]),
            int(manifest.get("final_run", 0)),
            {name.removeprefix(_PREVIOUS): weights.pop(name) for name in list(weights) if name.startswith(_PREVIOUS)},
            int(manifest.get("run_count", 0)),
            None if reader is None else reader.read_negatives(),
            frozenset(map(str, manifest.get("removed_ids", ()))),
            frozenset(
                self.read_tensor(
                    "retired_revisions", len(self.tensors.get("retired_revisions", ())), dtype=torch.long
                ).tolist()
            ),
        )
        fingerprint = {name: [float(value) for value in values] for name, values in manifest["base"].items()}
        return SavedLibrary(library, fingerprint, weights)

    def verify_checksums(self) -> None:
        content = {name: value for name, value in self.manifest.items() if name != "checksum"}
        if compute_checksum(json.dumps(content).encode()) != self.manifest["checksum"]:
            raise ValueError("its checksum does not match")
        for name, expected in self.manifest["checksums"].items():
            if name not in self.tensors:
                raise AdapterError(f"the adapter has no tensor {name!r}")
            if compute_checksum(self.tensors[name]) != expected:
                raise AdapterError(f"the adapter's tensor {name!r} is damaged: its checksum does not match")

    def read_space(self) -> KeySpace | None:
        if not (stored := self.manifest.get("space")):
            return None
        if "space_projection" not in self.tensors:
            raise AdapterError("the adapter has no tensor 'space_projection'")
        hidden_size, feature_size = self.layout.hidden_size, self.tensors["space_projection"].shape[-1]
        formats = tuple(
            TurnFormat(tuple(map(int, user)), tuple(map(int, reply)), bool(is_special), tuple(map(int, *end or [()])))
            for user, reply, is_special, *end in stored["formats"]
        )
        if any(
            not reply or max(map(len, (user, reply, end))) > MAX_DELIMITER_LENGTH for user, reply, _, end in formats
        ):
            raise ValueError("a turn delimiter has an invalid length")
        if encoder := self.manifest.get("encoder"):
            name, revision, fingerprint = encoder
            encoder = EncoderSpec(str(name), revision and str(revision), tuple(map(float, fingerprint)))
        space = KeySpace(
            int(stored["layer"]),
            self.read_tensor("space_means", 2, hidden_size),
            self.read_tensor("space_projection", hidden_size, feature_size, dtype=torch.float16),
            formats,
            tuple(map(int, stored["stop_ids"])),
            encoder=encoder,
        )
        if "space_default_system" not in self.tensors:
            return space
        return replace(space, default_system=self.read_tensor("space_default_system", space.short_size))

    def read_covariance(self) -> Covariance:
        rank = min(max(len(self.tensors.get("factor", ())), 1), MAX_COVARIANCE_RANK)
        variance = self.read_tensor("variance", self.layout.view_size)
        if (variance < 0).any():
            raise AdapterError("the adapter's tensor 'variance' has negative values")
        return Covariance(self.read_tensor("factor", rank, self.layout.view_size, dtype=torch.float16), variance)

    def read_view_concepts(self, records: list[dict[str, Any]]) -> list[Concept]:
        layout = replace(self.layout, rank=int(self.manifest.get("view_rank", self.layout.rank)))
        shapes = layout.get_view_shapes()
        stacks = [self.read_tensor(name, len(records), *shape) for name, shape in shapes.items()]
        return [
            _create_concept(record, Edit(read, bias, write), LinearProbes(*gate) if len(gate) > 1 else gate[0], moments)
            for record, read, bias, write, moments, *gate in zip(records, *stacks, strict=True)
        ]

    def read_keyed_concepts(self, records: list[dict[str, Any]], reader: KeyReader | None) -> list[Concept]:
        if not records:
            return []
        ranks, key_counts, scatter_ranks = (
            [int(record[name]) for record in records] for name in ("rank", "key_count", "scatter_rank")
        )
        if reader is None or min(ranks + key_counts) < 1 or min(scatter_ranks) < 0:
            raise ValueError("a concept has no key space, or an invalid size")
        s, d, half = len(self.layout.target_layers), self.layout.hidden_size, torch.float16
        keys = reader.read_keys("keys", sum(key_counts))
        scatter_size = reader.space.feature_size + reader.space.short_size
        veto_counts = [int(record.get("veto_count", 0)) for record in records]
        parts = zip(
            records,
            self.read_tensor("keyed_read", s, d, sum(ranks), dtype=half).split(ranks, dim=2),
            self.read_tensor("keyed_bias", s, sum(ranks), dtype=half).split(ranks, dim=1),
            self.read_tensor("keyed_write", s, sum(ranks), d, dtype=half).split(ranks, dim=1),
            self.read_tensor("keyed_moments", len(records), 2, s, d, dtype=half),
            self.read_tensor("keyed_scatter", sum(scatter_ranks), scatter_size, dtype=half).split(scatter_ranks),
            self.read_tensor("keyed_vetoes", sum(veto_counts), reader.space.feature_size + 1, dtype=half).split(
                veto_counts
            ),
            torch.arange(len(keys)).split(key_counts),
            self.read_classifiers(records, reader.space.feature_size),
            strict=True,
        )
        return [
            _create_concept(
                record,
                Edit(read, bias, write).to(dtype=half),
                KeyGate(
                    keys.select(indices),
                    scatter,
                    None if (weight := record.get("scatter_weight")) is None else float(weight),
                    vetoes,
                    {str(id): float(x) for id, x in record.get("format_1_margins", {}).items()},
                    classifier,
                ),
                moments,
            )
            for record, read, bias, write, moments, scatter, vetoes, indices, classifier in parts
        ]

    def read_classifiers(self, records: list[dict[str, Any]], feature_size: int) -> list[LabelClassifier | None]:
        shapes = [tuple(map(int, record.get("labels") or (0, 1))) for record in records]
        if not all(count >= 0 and 0 < length <= MAX_LABEL_LENGTH for count, length in shapes):
            raise ValueError("a classifier has an invalid size")
        counts, sizes = [count for count, _ in shapes], [count * length for count, length in shapes]
        reads = self.read_tensor("label_read", sum(counts), feature_size + 1, dtype=torch.float16).split(counts)
        writes = self.read_tensor("label_write", sum(sizes), self.layout.hidden_size, dtype=torch.float16).split(sizes)
        return [
            LabelClassifier(read, write.unflatten(0, shape)) if len(read) else None
            for read, write, shape in zip(reads, writes, shapes, strict=True)
        ]


def _create_concept(
    record: dict[str, Any], edit: Edit, gate: KeyGate | LinearProbes | Tensor, moments: Tensor
) -> Concept:
    fields = {name: convert(record[name]) for name, convert in _RECORD_TYPES.items()}
    return Concept(
        edit,
        gate,
        moments,
        name=None if record["name"] is None else str(record["name"]),
        parents=tuple(map(str, record["parents"])),
        replaces=tuple(map(str, record["replaces"])),
        run=int(record.get("run", 0)),
        edits_prompt=bool(record.get("edits_prompt")),
        supersedes={str(id): tuple(map(int, indices)) for id, indices in record.get("supersedes", {}).items()},
        **fields,
    )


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
