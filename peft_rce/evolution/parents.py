"""The choice of the concepts that a new candidate starts from, by the description length of its first examples."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.concept import Concept
from ..concepts.edit import Edit
from ..concepts.library import Library
from ..utils.distributed import gather_rows
from .examples import TrainingExample
from .merge import merge_edits
from .replay import ReplayBatch, create_replay_batches
from .runner import Runner
from .step import StepSummary

_NEIGHBOR_COUNT = 3
_MAX_EXAMPLES, _MAX_POSITIONS = 8, 16
_ZERO_EDIT_DISCOUNT = 0.7
"""Any concept saves the nats of the format, such as the end token, which the zero edit learns in a step or two."""
_DESCENDANT_TOLERANCE = 1.35
"""A descendant has been trained on more tasks, and learns a new one faster even from a somewhat higher loss."""
_TEMPERATURES = (1.0, 1.5, 2.0, 3.0)
"""A useful parent is often confidently wrong, which one step corrects. Each start gets its best temperature."""


class Lineage(NamedTuple):
    """The ids of a candidate's parents, and the edit that it inherits from them, which is None without parents."""

    parents: tuple[str, ...] = ()
    edit: Edit | None = None
    edits_prompt: bool = False


def find_routed_concept(library: Library, step: StepSummary, max_rank: int) -> Concept | None:
    """Return the concept that most of the step's examples are routed to, if at least half are routed at all."""
    counts = Counter(ids[0] for ids in step.active_ids if ids)
    if 2 * counts.total() < len(step.examples):
        return None
    concept = library.get_concept(counts.most_common(1)[0][0])
    return concept if concept.edit.rank <= max_rank else None


def create_lineage(parents: Sequence[Concept]) -> Lineage:
    """Return the sum of the parents' edits at the rank of one. It is a copy, so the child does not depend on them."""
    ids, edits_prompt = tuple(parent.id for parent in parents), any(parent.edits_prompt for parent in parents)
    if len(parents) < 2:
        return Lineage(ids, parents[0].edit.to() if parents else None, edits_prompt)
    moments = torch.stack([parent.moments.float() for parent in parents]).mean(0)
    return Lineage(ids, merge_edits([(1.0, parent.edit.to()) for parent in parents], moments)[0], edits_prompt)


def select_lineage(
    runner: Runner,
    library: Library,
    step: StepSummary,
    examples: Sequence[TrainingExample],
    routed: Concept | None,
    max_rank: int,
) -> Lineage:
    """Try the nearest concepts, alone and in pairs, and the newest one, and return the best start.

    Args:
        runner: The model.
        library: The admitted concepts, which have a key space.
        step: The step of all ranks, each of which must make this call.
        examples: This rank's examples in `step`.
        routed: The result of `find_routed_concept`. It takes the place of starting from the zero edit.
        max_rank: The candidate's rank. A concept of a higher rank cannot be its parent.
    """
    eligible = [concept for concept in library.concepts if concept.key_count and concept.edit.rank <= max_rank]
    neighbors = _find_neighbors(library, step, routed, eligible)
    choices: list[tuple[Concept, ...]] = [] if routed is not None else [()]
    choices += [(concept,) for concept in neighbors] + list(combinations(neighbors, 2))
    choices += [(concept,) for concept in eligible[-1:] if all(concept is not other for other in neighbors)]
    lineages = [create_lineage(parents) for parents in choices]
    if len(lineages) == 1:
        return lineages[0]
    # The smallest digests are the same examples under any division into batches and ranks.
    digests = sorted({example.digest for example in step.examples})[:_MAX_EXAMPLES]
    selected = [example for example in examples if example.digest in digests]
    losses = torch.zeros(1, len(lineages), len(_TEMPERATURES), device=step.statistics.values.device)
    for batch in create_replay_batches(runner, library, selected, _MAX_POSITIONS):
        losses += torch.stack([_compute_losses(batch, lineage) for lineage in lineages]).to(losses.device)
    nats = gather_rows([losses])[0].sum(0).nan_to_num(math.inf).amin(1).tolist()
    nats[0] *= _ZERO_EDIT_DISCOUNT if routed is None else 1.0
    lengths = {
        lineage.parents: loss + len(lineage.parents) * math.log(len(library) + 1)
        for loss, lineage in zip(nats, lineages, strict=True)
    }
    return lineages[list(lengths).index(choose_parents(library.stored, lengths))]


def choose_parents(concepts: Sequence[Concept], lengths: Mapping[tuple[str, ...], float]) -> tuple[str, ...]:
    """Return the parents with the shortest description length, or their newest descendant if it is nearly as short.

    Args:
        concepts: The library, oldest first.
        lengths: The description length in nats for each tuple of parent ids that was tried.
    """
    best = choice = min(lengths, key=lengths.__getitem__)
    limit = min(_DESCENDANT_TOLERANCE * lengths[best], lengths.get((), math.inf))
    ancestors: dict[str, set[str]] = {}
    for concept in concepts:
        ancestors[concept.id] = set(concept.parents).union(*(ancestors.get(id, ()) for id in concept.parents))
        if best and ancestors[concept.id].issuperset(best) and lengths.get((concept.id,), math.inf) < limit:
            choice = (concept.id,)
    return choice


def _find_neighbors(
    library: Library, step: StepSummary, routed: Concept | None, eligible: Sequence[Concept]
) -> list[Concept]:
    """Return `routed`, followed by the concepts whose mean prompts are nearest to that of the step."""
    assert library.space is not None
    others = [concept for concept in eligible if concept is not routed]
    if len(others) > 1:
        content = library.space.unpack_features(step.statistics.features.nan_to_num()).content.mean(0).cpu()
        others.sort(key=lambda concept: -float(library.compute_prototype(concept) @ content))
    return ([] if routed is None else [routed]) + others[: _NEIGHBOR_COUNT - (routed is not None)]


def _compute_losses(batch: ReplayBatch, lineage: Lineage) -> Tensor:
    """Return the nats that the completions of `batch` cost under the edit of `lineage`, at each temperature."""
    log_probs = batch.compute_log_probs(lineage.edit, lineage.edits_prompt)
    labels = batch.labels.to(log_probs.device)
    return torch.stack([functional.cross_entropy(log_probs / t, labels, reduction="sum") for t in _TEMPERATURES])
