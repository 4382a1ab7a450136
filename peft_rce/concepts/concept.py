"""One concept, as an immutable value."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..routing.classifier import LabelClassifier
from ..routing.format_1 import LinearProbes
from ..routing.keys import RoutingKeys
from .edit import Edit


@dataclass(frozen=True, eq=False)
class KeyGate:
    """How a concept is routed by keys.

    Attributes:
        keys: They are never deleted, because later concepts refer to them by index.
        scatter: (directions, f + g) in float16, the main variation among prompts of one completion.
        scatter_weight: The prompts behind `scatter`, which is pooled with that of the earlier concepts. A concept of
            format 2 has None, and a scatter of its own prompts only.
        vetoes: (q, f + 1) in float16, negatives of earlier updates, each with the cosine from which it rejects.
        format_1_margins: By id, the concept's advantage over a format-1 concept whose prompts it was trained on.
        classifier: The classifier of its labels, if it is a classification task.
    """

    keys: RoutingKeys
    scatter: Tensor
    scatter_weight: float | None = 0.0
    vetoes: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float16))
    format_1_margins: Mapping[str, float] = field(default_factory=dict)
    classifier: LabelClassifier | None = None


@dataclass(frozen=True, eq=False)
class Concept:
    """An edit, the gate that selects it, and its history.

    Attributes:
        edit: In float16 if the concept has keys.
        gate: Its keys, its format-1 probes, or its row (gate_width + 1,) of a learned gate.
        moments: (2, s, d), the mean and the variance of the normalized states at the target layers.
        id: A digest of the edit, which is the same in every library that contains the concept.
        name: A name that the user can give in place of the id.
        parents: The concepts that it started from, or those that were merged into it.
        replaces: Every concept that left the library because of it.
        provisional: Whether its training was still in progress. It applies like any other concept.
        born: The library's optimizer step count when it was spawned.
        steps: The optimizer steps that trained it.
        rows: The distinct examples that it was trained on.
        usage: Its fraction of recent training examples.
        gain: The nats that it saves on its examples (ΔL in Eq. 5).
        cost: Its description length in nats (Ω in Eq. 4).
        run: The number of the training run that added it, or 0 if it came from another library.
        supersedes: By concept id, the indices of the keys that are inactive while this concept exists.
            See `library.FACTS`.
        edits_prompt: Whether the edit applies to the turn that its key accepts, as well as to the reply.
    """

    edit: Edit = field(repr=False)
    gate: KeyGate | LinearProbes | Tensor = field(repr=False)
    moments: Tensor = field(repr=False)
    id: str = ""
    name: str | None = None
    parents: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    provisional: bool = False
    born: int = 0
    steps: int = 0
    rows: int = 0
    usage: float = 0.0
    gain: float = 0.0
    cost: float = 0.0
    run: int = 0
    supersedes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    edits_prompt: bool = False

    def __post_init__(self) -> None:
        if not self.id:
            content = b"".join(tensor.contiguous().numpy().tobytes() for tensor in self.edit.tensors)
            object.__setattr__(self, "id", hashlib.sha256(content).hexdigest()[:10])

    @property
    def key_count(self) -> int:
        """The number of its keys, including those that later concepts have superseded."""
        return len(self.gate.keys) if isinstance(self.gate, KeyGate) else 0

    @property
    def label_count(self) -> int:
        """The number of labels of its classifier, or 0 if it has none."""
        return len(self.gate.classifier.read) if isinstance(self.gate, KeyGate) and self.gate.classifier else 0

    @property
    def is_merged(self) -> bool:
        """Whether its parents were merged into it, as opposed to being the start of its training."""
        return len(self.parents) > 1 and set(self.parents) <= set(self.replaces)

    def replace_concepts(self, others: Sequence["Concept"]) -> "Concept":
        """Return this concept as the replacement of `others` and of everything that they superseded."""
        supersedes = [self.supersedes, *(other.supersedes for other in others)]
        supersedes.append({other.id: tuple(range(other.key_count)) for other in others})
        replaces = (*self.replaces, *(id for other in others for id in (*other.replaces, other.id)))
        merged = {id: tuple(sorted(indices)) for id, indices in merge_indices(supersedes).items()}
        return replace(self, replaces=tuple(dict.fromkeys(replaces)), supersedes=merged)


def merge_indices(mappings: Sequence[Mapping[str, Collection[int]]]) -> dict[str, set[int]]:
    """Return, by concept id, the union of the indices in `mappings`."""
    merged: dict[str, set[int]] = defaultdict(set)
    for mapping in mappings:
        for concept_id, indices in mapping.items():
            merged[concept_id].update(indices)
    return dict(merged)
