"""Merging by synergy (4.4)."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import cast

import torch
from torch import Tensor

from ..concepts import format_1
from ..concepts.concept import Concept, KeyGate
from ..concepts.edit import Edit
from ..concepts.library import Event, Library
from ..routing.format_1 import LinearProbes
from ..routing.keys import RoutingKeys
from .mdl import RunningMean, compute_description_length
from .supersession import have_same_prompts

_MIN_JOINT_FRACTION, _MIN_JOINT_COUNT, _TEST_EXAMPLE_COUNT = 0.25, 8, 16
_MAX_LOST_ENERGY, _MIN_AGREEMENT = 0.1, 0.5
_MIN_PROTOTYPE_SIMILARITY, _MIN_SHARED_FRACTION = 0.8, 0.8


def _whiten_edit(edit: Edit, moments: Tensor) -> Tensor:
    """Return the coefficients as a map (s, d + 1, r) from standardized states and a constant 1."""
    mean, variance = moments
    constant = torch.einsum("sd,sdr->sr", mean, edit.read) + edit.bias
    return torch.cat([variance.sqrt()[..., None] * edit.read, constant[:, None]], dim=1)


def merge_edits(parts: Sequence[tuple[float, Edit]], moments: Tensor) -> tuple[Edit, float]:
    """Return the best approximation of a weighted sum of edits at the rank of one, and the fraction of energy lost.

    The error is measured on states with the mean and the variance `moments` (2, s, d).
    """
    rank = max(edit.rank for _, edit in parts)
    total = Edit.concatenate([replace(edit, write=weight * edit.write) for weight, edit in parts])
    _, values, outputs = torch.linalg.svd(torch.linalg.qr(_whiten_edit(total, moments)).R @ total.write, False)
    mixing = total.write @ outputs[:, :rank].mT
    read = total.read @ mixing
    # A child starts from this edit, and trains as expected only if `read` is scaled like a new candidate's.
    scale = read.norm(dim=1, keepdim=True).clamp(min=1e-12)
    merged = Edit(read / scale, (total.bias[:, None] @ mixing / scale)[:, 0], scale.mT * outputs[:, :rank])
    return merged, (values[:, rank:].square().sum() / values.square().sum().clamp(min=1e-30)).item()


def compute_agreement(first: Edit, second: Edit, moments: Tensor) -> float:
    """Return the cosine between what two edits add to states with `moments`."""

    def multiply(a: Edit, b: Edit) -> Tensor:
        return ((_whiten_edit(a, moments).mT @ _whiten_edit(b, moments)) * (a.write @ b.write.mT)).sum()

    return (
        multiply(first, second) / (multiply(first, first) * multiply(second, second)).sqrt().clamp(min=1e-30)
    ).item()


def _merge_gates(library: Library, first: Concept, second: Concept, weight: float) -> KeyGate | LinearProbes | Tensor:
    if isinstance(first.gate, Tensor) and isinstance(second.gate, Tensor):
        return torch.lerp(second.gate, first.gate, weight)
    if not isinstance(second.gate, KeyGate):
        return LinearProbes(*map(torch.lerp, vars(second.gate).values(), vars(first.gate).values(), [weight] * 4))
    first_keys, second_keys = (library.select_active_keys(concept) for concept in (first, second))
    first_keys = first_keys.select_rows(~have_same_prompts(first_keys, second_keys).any(1))
    first_keys = replace(first_keys, group=first_keys.group + second_keys.group.max() + 1)
    assert isinstance(first.gate, KeyGate)
    vetoes = torch.cat([second.gate.vetoes, first.gate.vetoes])
    return replace(second.gate, keys=RoutingKeys.concatenate([second_keys, first_keys]), vetoes=vetoes)


def merge_concepts(library: Library, ids: Sequence[str], weight: float, step: int) -> tuple[Concept, float]:
    """Return the child of two concepts, of which the first has `weight`, and the fraction of energy that it loses."""
    first, second = map(library.get_concept, ids)
    moments = torch.lerp(second.moments.float(), first.moments.float(), weight)
    edit, lost_energy = merge_edits([(weight, first.edit.to()), (1 - weight, second.edit.to())], moments)
    child = Concept(
        edit.to(dtype=first.edit.read.dtype),
        _merge_gates(library, first, second, weight),
        moments.to(first.moments.dtype),
        name=first.name or second.name,
        parents=(first.id, second.id),
        born=step,
        steps=first.steps + second.steps,
        rows=first.rows + second.rows,
        usage=first.usage + second.usage,
        gain=first.gain + second.gain,
        cost=compute_description_length(edit, 1.0),
        edits_prompt=first.edits_prompt,
    )
    return child.replace_concepts([first, second]), lost_energy


def is_merge_beneficial(synergy: float, costs: tuple[float, float, float], weight: float) -> bool:
    """Return Eq. 7, for the description lengths of the child and of its two parents."""
    return synergy < -weight * (costs[0] - costs[1] - costs[2])


@dataclass
class MergeSearch:
    """Finds pairs that apply to the same examples, and tests one at a time on passes that are taken anyway.

    Attributes:
        counts: By concept id, the number of examples that it applied to.
        pair_counts: The same for sorted pairs of ids.
        tested: The pairs that were proposed.
        proposal: The two ids, the weight of the first and the step, from which `child` is created.
        child: The merge that is being tested.
        synergy: Eq. 6 on the examples of its parents, in nats per token.
    """

    counts: Counter[str] = field(default_factory=Counter)
    pair_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    tested: set[tuple[str, str]] = field(default_factory=set)
    proposal: tuple[tuple[str, str], float, int] | None = None
    child: Concept | None = None
    synergy: RunningMean = field(default_factory=RunningMean)

    def add_example(self, active_ids: Sequence[str], loss_increase: float) -> None:
        self.counts.update(active_ids)
        self.pair_counts.update(combinations(sorted(active_ids), 2))
        if self.child is not None and set(active_ids) & set(self.child.parents):
            self.synergy.add_value(loss_increase)

    def propose_merge(self, library: Library, is_revisited: Callable[[Concept], bool]) -> None:
        """Start a test. Only concepts whose own examples occur in this run qualify, since others cannot show a loss."""
        if self.child is not None or not self.counts:
            return
        if library.layout.gate_width is None:
            # A key selects a single concept, so duplicates share their examples instead of applying together.
            pairs = [(pair, sum(self.counts[id] for id in pair)) for pair in find_duplicates(library)]
        else:
            pairs = self.pair_counts.most_common()
        for pair, count in pairs:
            uses = [self.counts[id] for id in pair]
            is_frequent = count >= max(_MIN_JOINT_COUNT, _MIN_JOINT_FRACTION * min(uses))
            is_new = pair not in self.tested and set(pair) <= set(library.ids)
            if is_frequent and is_new and all(is_revisited(library.get_concept(id)) for id in pair):
                self.tested.add(pair)
                self.proposal = pair, uses[0] / sum(uses), library.steps
                self.child, _ = merge_concepts(library, *self.proposal)
                return

    def decide_merge(self, library: Library, weight: float) -> tuple[Concept, Event] | None:
        """Return the child, once enough examples have shown that the loss does not increase."""
        if self.child is None or self.synergy.count < _TEST_EXAMPLE_COUNT:
            return None
        child, synergy = self.child, self.synergy.value
        self.proposal, self.child, self.synergy = None, None, RunningMean()
        first, second = map(library.get_concept, child.parents)
        if not is_merge_beneficial(synergy, (child.cost, first.cost, second.cost), weight):
            return None
        reason = f"from {first.id} and {second.id}, which act together; the loss changes by {synergy:+.3f}"
        return child, Event("merge", library.steps, child.id, reason)


def merge_duplicates(library: Library) -> tuple[Library, list[Event]]:
    """Merge, without data, the concepts that have the same prompts and similar edits."""
    events: list[Event] = []
    tested: set[tuple[str, str]] = set()
    while pair := next((pair for pair in find_duplicates(library) if pair not in tested), None):
        tested.add(pair)
        first, second = map(library.get_concept, pair)
        child, lost = merge_concepts(library, pair, first.rows / max(first.rows + second.rows, 1), library.steps)
        agreement = compute_agreement(first.edit.to(), second.edit.to(), child.moments.float())
        if lost <= _MAX_LOST_ENERGY and agreement >= _MIN_AGREEMENT:
            reason = f"from {first.id} and {second.id}, which have the same inputs; {lost:.1%} of their sum is lost"
            events.append(Event("merge", library.steps, child.id, reason))
            # Without its parents, the runs that added them cannot be undone.
            final_run = max(library.final_run, first.run, second.run)
            library = replace(library.add_concepts([child]).remove_concepts(pair), final_run=final_run)
    return library, events


def find_duplicates(library: Library) -> list[tuple[str, str]]:
    """Return the pairs of concept ids whose prompts the router cannot distinguish."""
    if "duplicates" not in library.cache:
        library.cache["duplicates"] = _find_keyed_duplicates(library) + format_1.find_duplicates(library)
    return cast(list[tuple[str, str]], library.cache["duplicates"])


def _find_keyed_duplicates(library: Library) -> list[tuple[str, str]]:
    concepts = [concept for concept in library.concepts if len(library.get_active_keys(concept))]
    if len(concepts) < 2:
        return []
    prototypes, pairs = torch.stack([library.compute_prototype(concept) for concept in concepts]), []
    for i, j in (prototypes @ prototypes.T > _MIN_PROTOTYPE_SIMILARITY).triu(1).nonzero().tolist():
        first, second = (library.select_active_keys(concepts[index]) for index in (i, j))
        is_same = have_same_prompts(first, second)
        shared = [
            keys.count[mask].sum() / keys.count.sum()
            for keys, mask in ((first, is_same.any(1)), (second, is_same.any(0)))
        ]
        if torch.stack(shared).min() >= _MIN_SHARED_FRACTION and concepts[i].edits_prompt == concepts[j].edits_prompt:
            pairs.append((concepts[i].id, concepts[j].id))
    return pairs
