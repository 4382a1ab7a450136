"""A library from the tensors of any format version. Every tensor is validated, and no code is run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from ..routing.classifier import MAX_LABEL_LENGTH, LabelClassifier
from ..routing.exclusion import Negatives
from ..routing.format_1 import Covariance, LinearProbes
from ..routing.keys import MAX_HOLD, VECTOR_NAMES, RoutingKeys, Trigger
from ..routing.space import EncoderSpec, KeySpace
from ..routing.tokens import MAX_DELIMITER_LENGTH, TurnFormat
from ..routing.view_gates import PoolingSpec
from ..utils.transfer import use_cpu_default
from .concept import Concept, KeyGate
from .edit import Edit
from .facts import UID_MODULUS, FactTable
from .format_1 import MAX_COVARIANCE_RANK
from .library import Event, EventKind, Layout, Library
from .serialization import (
    KEY_TYPES,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    NEGATIVE_NAMES,
    PREVIOUS_PREFIX,
    RECORD_TYPES,
    TENSOR_NAMES,
    AdapterError,
    SavedLibrary,
    check_version,
    compute_checksum,
)

_FORMAT_2_NAMES = ("content", "prefix", "suffix", "threshold", "suffix_threshold", "trigger", "hold", "count", "group")


@use_cpu_default()
def deserialize_library(tensors: Mapping[str, Tensor]) -> SavedLibrary:
    """Return the inverse of `serialize_library`, or raise `AdapterError` if a tensor is missing or invalid."""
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
        self.version = self.manifest["format_version"]
        check_version(self.version)
        stored = self.manifest["layout"]
        views = tuple(PoolingSpec(*view) for view in stored["views"])
        self.layout = Layout(stored["width"], stored["rank"], tuple(stored["sites"]), views, stored["gate_width"])

    def read_tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return read_tensor(self.tensors, name, shape, dtype)

    def count_rows(self, name: str) -> int:
        return len(self.tensors.get(name, ()))

    def read_library(self) -> SavedLibrary:
        manifest, records = self.manifest, self.manifest["concepts"]
        if self.version > 1:
            self.verify_checksums()
        space = self.read_space()
        if manifest.get("facts") and space is None:
            raise ValueError("it has facts but no key space")
        view_concepts = iter(self.read_view_concepts([record for record in records if "key_count" not in record]))
        keyed_concepts = iter(self.read_keyed_concepts([record for record in records if "key_count" in record], space))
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
        retired = self.read_tensor("retired_revisions", self.count_rows("retired_revisions"), dtype=torch.long)
        library = Library(
            self.layout,
            concepts,
            self.read_facts(manifest["facts"], space) if space and manifest["facts"] else None,
            space,
            self.read_covariance() if any(isinstance(concept.gate, LinearProbes) for concept in concepts) else None,
            float(manifest["pooled"]),
            events,
            int(manifest["steps"]),
            int(manifest.get("final_run", 0)),
            {
                name.removeprefix(PREVIOUS_PREFIX): weights.pop(name)
                for name in list(weights)
                if name.startswith(PREVIOUS_PREFIX)
            },
            int(manifest.get("run_count", 0)),
            None if space is None else self.read_negatives(space),
            frozenset(map(str, manifest.get("removed_ids", ()))),
            frozenset(retired.tolist()),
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
        rank = min(max(self.count_rows("factor"), 1), MAX_COVARIANCE_RANK)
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

    def read_keyed_concepts(self, records: list[dict[str, Any]], space: KeySpace | None) -> list[Concept]:
        if not records:
            return []
        ranks, key_counts, scatter_ranks = (
            [int(record[name]) for record in records] for name in ("rank", "key_count", "scatter_rank")
        )
        if space is None or min(ranks + key_counts) < 1 or min(scatter_ranks) < 0:
            raise ValueError("a concept has no key space, or an invalid size")
        s, d, half = len(self.layout.target_layers), self.layout.hidden_size, torch.float16
        keys = self.read_keys("keys", sum(key_counts), space)
        scatter_size = space.feature_size + space.short_size
        veto_counts = [int(record.get("veto_count", 0)) for record in records]
        parts = zip(
            records,
            self.read_tensor("keyed_read", s, d, sum(ranks), dtype=half).split(ranks, dim=2),
            self.read_tensor("keyed_bias", s, sum(ranks), dtype=half).split(ranks, dim=1),
            self.read_tensor("keyed_write", s, sum(ranks), d, dtype=half).split(ranks, dim=1),
            self.read_tensor("keyed_moments", len(records), 2, s, d, dtype=half),
            self.read_tensor("keyed_scatter", sum(scatter_ranks), scatter_size, dtype=half).split(scatter_ranks),
            self.read_tensor("keyed_vetoes", sum(veto_counts), space.feature_size + 1, dtype=half).split(veto_counts),
            torch.arange(len(keys)).split(key_counts),
            self.read_classifiers(records, space.feature_size),
            strict=True,
        )
        return [
            _create_concept(
                record,
                Edit(read, bias, write).to(dtype=half),
                KeyGate(
                    keys.select_rows(indices),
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

    def get_embedding_size(self, space: KeySpace) -> int:
        names = ("keys_embedding", "fact_keys_embedding", "negative_embeddings") if space.encoder else ()
        return next((self.tensors[name].shape[-1] for name in names if name in self.tensors), 0)

    def read_keys(self, prefix: str, count: int, space: KeySpace) -> RoutingKeys:
        shapes = dict.fromkeys(VECTOR_NAMES, (space.short_size,))
        shapes |= dict.fromkeys(("content", "balanced"), (space.feature_size,))
        shapes["embedding"] = (self.get_embedding_size(space),)
        columns = {
            name: self.read_tensor(f"{prefix}_{name}", count, *shapes.get(name, ()), dtype=KEY_TYPES[name])
            for name in (KEY_TYPES if self.version > 2 else _FORMAT_2_NAMES)
            if name not in VECTOR_NAMES[1:] or f"{prefix}_{name}" in self.tensors
        }
        keys = RoutingKeys.from_columns(**columns)
        if ((keys.trigger < 0) | (keys.trigger >= len(Trigger)) | (keys.hold > MAX_HOLD) | (keys.group < 0)).any():
            raise ValueError(f"the tensors {prefix}_* contain a trigger, hold or group that is out of range")
        return keys

    def read_facts(self, record: dict[str, Any], space: KeySpace) -> FactTable:
        ids, layers = tuple(map(str, record["ids"])), tuple(map(int, record["layers"]))
        keys = self.read_keys("fact_keys", max(self.count_rows("fact_keys_group"), 1), space)
        if keys.group.max() >= len(ids):
            raise ValueError("the tensor 'fact_keys_group' refers to a fact that does not exist")
        vectors = self.read_tensor("fact_vectors", len(ids), len(layers), self.layout.hidden_size, dtype=torch.float16)
        if self.version > 2:
            revisions = self.read_tensor("fact_revisions", len(ids), 2, dtype=torch.long)
            return FactTable(ids, layers, vectors, keys, revisions)
        digests = self.read_tensor("fact_keys_digest", len(keys), dtype=torch.long)
        return _migrate_facts(ids, layers, vectors, keys, digests.tolist())

    def read_negatives(self, space: KeySpace) -> Negatives | None:
        if not (count := self.count_rows("negative_run")):
            return None
        views = self.tensors["negative_embeddings"].shape[1:2] if "negative_embeddings" in self.tensors else [0]
        return Negatives(
            self.read_tensor("negative_features", count, sum(space.feature_sizes), dtype=torch.float16),
            self.read_tensor("negative_embeddings", count, *views, self.get_embedding_size(space), dtype=torch.float16),
            *(self.read_tensor(f"negative_{name}", count, dtype=torch.long) for name in NEGATIVE_NAMES[2:]),
        )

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
    fields = {name: convert(record[name]) for name, convert in RECORD_TYPES.items()}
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


def _derive_uid(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) % UID_MODULUS


def _migrate_facts(
    ids: tuple[str, ...], layers: tuple[int, ...], vectors: Tensor, keys: RoutingKeys, digests: list[int]
) -> FactTable:
    """Replace the hashes of prompts, which format 2 has in its keys and in the ids that it generated.

    The new numbers are derived from stored vectors and ids, so that copies of one file agree on them.
    """
    uids: dict[int, int] = {}
    saved_ids = {}
    for content, digest, group in zip(keys.content, digests, keys.group.tolist(), strict=True):
        uid = uids.setdefault(digest, _derive_uid(content.numpy().tobytes()))
        if ids[group] == f"fact-{digest:016x}":
            saved_ids[ids[group]] = f"fact-{uid:016x}"
    revisions = [
        [_derive_uid(name := saved_ids.get(id, id).encode()), _derive_uid(name + vector.numpy().tobytes())]
        for id, vector in zip(ids, vectors, strict=True)
    ]
    uid_column = torch.tensor([uids[digest] for digest in digests]) * (keys.count == 1)
    keys = replace(keys, uid=uid_column, is_narrow=torch.ones_like(keys.count))
    return FactTable(ids, layers, vectors, keys, torch.tensor(revisions), saved_ids)
