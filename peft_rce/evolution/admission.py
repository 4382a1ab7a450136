"""The library as it is if training ends now. A loop never signals its end, so this is what runs and what is saved."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..concepts.device import compute_prototype, get_router
from ..concepts.edit import Edit
from ..concepts.library import Concept, Event, EventKind, KeyGate, Library
from ..routing.keys import RoutingKeys, Trigger
from ..routing.space import PooledFeatures
from .config import EvolutionConfig
from .key_fitting import MIN_GROUP_SIZE, Cluster, KeyFitter
from .mdl import RANK_WEIGHT, SPARSE_PRIOR, compute_description_length, passes_mdl_test
from .prune import USAGE_DECAY, find_least_used, find_superseded_keys, update_usage
from .samples import unpack_features
from .state import CandidateState

Negatives = tuple[PooledFeatures, Tensor]
"""The result of `compute_negative_features`."""
_MIN_MOMENT_EXAMPLES = 16
"""The moments of fewer examples would be close to the states of one."""
_MIN_COMPARED_EXAMPLES, _WORSE_MARGIN = 8, 0.05
_FORMAT_1_DEVIATIONS, _MIN_DISJOINT_EXAMPLES = 2, 32


@dataclass(frozen=True)
class AdmissionResult:
    """The resulting library. The first event says whether the candidate is admitted, and why."""

    library: Library
    events: list[Event]


def describe_full_library(config: EvolutionConfig) -> str:
    return f"the library is full at {config.max_concepts} concepts; raise max_concepts or remove a concept"


def is_admission_certain(state: CandidateState, rank: int, config: EvolutionConfig) -> bool:
    """Return whether the candidate passes Eq. 5 ten times over and beats every concept that it meets."""
    max_cost = RANK_WEIGHT * rank - math.log(SPARSE_PRIOR)
    return (
        state.merging.child is None
        and passes_mdl_test(state.example_count * state.first_gain.lower_bound, 10 * max_cost, config.mdl_weight)
        and all(gain.lower_bound > 0 for gain in state.gains_by_concept.values())
    )


def evaluate_admission(
    library: Library, state: CandidateState, edit: Edit, config: EvolutionConfig, negatives: Negatives | None
) -> AdmissionResult:
    """Return `library` with the candidate `edit` if it is admitted, or with the reason for its rejection."""
    library = update_usage(library, state.steps, {id: n / state.total_count for id, n in state.merging.counts.items()})

    def reject_candidate(kind: EventKind, reason: str) -> AdmissionResult:
        event = Event(kind, library.steps, None, reason)
        return AdmissionResult(library.append_events(event), [event])

    if not state.has_moved and not config.tied:
        return reject_candidate(
            "reject", "the candidate has not changed since its spawn; it needs more steps, at a rate above 0"
        )
    edit = edit.to("cpu", torch.float32 if state.buffer is None else torch.float16)
    # One bad batch is tolerated, whereas weights that have diverged fail on every batch.
    if state.overflow_count >= min(state.steps, 3) or not all(tensor.isfinite().all() for tensor in edit.tensors):
        return reject_candidate("reject", "the loss has stopped being finite; try a lower learning rate")
    child = _create_concept(state, edit, config)
    if any(concept.id == child.id for concept in library.stored):
        return reject_candidate("reject", f"the candidate is the same as concept {child.id}")
    if state.buffer is not None:
        child = _attach_keys(library, child, state, config, negatives)
    superseded = library.add_concepts([child]).superseded
    is_replaced = {c.id: 0 < c.key_count == len(superseded.get(c.id, ())) for c in library.concepts}
    replaced = [concept for concept in library.concepts if is_replaced[concept.id] and config.prune]
    if reason := _find_rejection_reason(state, child, bool(replaced), config):
        return reject_candidate("reject", reason)
    others = [concept for concept in library.concepts if concept not in replaced]
    unused = find_least_used(others, config.prune_above - 1) if config.prune_above else []
    if len(others) + 1 - len(unused) > config.max_concepts:
        return reject_candidate("full", describe_full_library(config))

    child = replace(child, name=next((concept.name for concept in replaced if concept.name), None))
    evidence = f"it saves {child.gain:.1f} nats on {child.rows} rows and costs {child.cost:.1f}"
    events = [
        Event("admit", library.steps, child.id, evidence if child.gain else "its gain is not measured yet"),
        *(Event("prune", library.steps, concept.id, f"{child.id} has taken over its inputs") for concept in replaced),
        *(Event("prune", library.steps, concept.id, "it is the least used") for concept in unused),
    ]
    library = library.drop_replaced(state.run).add_concepts([child.replace_concepts(replaced + unused)])
    return AdmissionResult(library.append_events(*events), events)


def _create_concept(state: CandidateState, edit: Edit, config: EvolutionConfig) -> Concept:
    mean = torch.zeros_like(edit.read[..., 0])
    moments = torch.stack([mean, mean + 1])
    if state.layer_moments is not None and state.example_count >= _MIN_MOMENT_EXAMPLES:
        mean, squares = state.layer_moments.cpu()
        moments = torch.stack([mean, (squares - mean.square()).clamp(min=0)]).to(moments.dtype)
    return Concept(
        edit,
        state.weights.get("candidate_key", torch.empty(0)).cpu(),
        moments,
        parents=state.parents,
        provisional=True,
        born=state.born,
        steps=state.steps,
        rows=state.example_count,
        usage=(1 - USAGE_DECAY**state.steps) * state.activity.value,
        gain=state.reconstruction_gain if config.admission == "reconstruction" else state.estimate_gain(),
        cost=compute_description_length(edit, state.activity.value),
        run=state.run,
    )


def _find_rejection_reason(
    state: CandidateState, child: Concept, replaces: bool, config: EvolutionConfig
) -> str | None:
    plain, transformed = state.plain_gain, state.transformed_gain
    if config.invariance and transformed.count and transformed.upper_bound < config.invariance * plain.value:
        return (
            f"the candidate does not survive the transformations: it saves {plain.value:.2f} nats a token "
            f"on its rows, and {transformed.value:.2f} on their transformed copies"
        )
    if config.admission != "loss" or not state.has_measured_gain:
        return None
    # A child that replaces a concept does not make the library longer.
    cost = child.cost if state.steps > config.trial_steps and not replaces else 0.0
    if passes_mdl_test(state.estimate_gain(upper_bound=True), cost, config.mdl_weight):
        return None
    return (
        f"the candidate saves {child.gain:.1f} nats on {child.rows} rows, and needs more than "
        f"{config.mdl_weight * cost:.1f}; it may need more steps, more rows or another learning rate"
    )


def _match_samples(library: Library, fitter: KeyFitter) -> list[tuple[int, int]]:
    """Return the key and the concept that `library` selects for each positive sample, or -1 twice."""
    samples = fitter.buffer.features[fitter.positives]
    if (router := get_router(replace(library, facts=None), samples.device)) is None:
        return [(-1, -1)] * len(samples)
    is_reply = torch.tensor(
        [fitter.records[i].trigger == Trigger.REPLY for i in fitter.positives], device=samples.device
    )
    index = router.match_concepts(unpack_features(samples, fitter.space), is_reply, None).key_index
    return [
        (key, target)
        for key, target in torch.stack([index, torch.where(index < 0, -1, router.targets[index])], 1).tolist()
    ]


def _attach_keys(
    library: Library, child: Concept, state: CandidateState, config: EvolutionConfig, negatives: Negatives | None
) -> Concept:
    """Return `child` with its keys, and with the keys of other concepts that they supersede."""
    assert state.buffer is not None and library.space is not None
    # The examples on which an earlier concept does better stay with that concept.
    gains = state.gains_by_concept.items()
    better = {id for id, gain in gains if gain.count >= _MIN_COMPARED_EXAMPLES and gain.upper_bound < -_WORSE_MARGIN}
    fitter = KeyFitter.from_buffer(state.buffer, library.space, better)
    clusters = fitter.find_clusters(config.max_keys)
    thresholds = fitter.fit_thresholds(clusters)

    def create_keys(clusters: list[Cluster]) -> RoutingKeys:
        keys = fitter.create_keys(clusters, thresholds)
        return (
            keys if negatives is None else keys.exclude_prompts(negatives[0].content, negatives[0].suffix, negatives[1])
        )

    # New labels can cut across the old ones, so each old key is also compared with the prompts that it attracts.
    attracted: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, (key, _) in zip(fitter.positives, _match_samples(library, fitter), strict=True):
        attracted[key, fitter.records[index].trigger].append(index)
    subsets = [
        Cluster(members, 0) for (key, _), members in attracted.items() if key >= 0 and len(members) >= MIN_GROUP_SIZE
    ]
    digests = {fitter.records[index].digest for index in fitter.positives}
    superseded = find_superseded_keys(library, fitter.create_keys(clusters + subsets, thresholds), digests)
    gate = KeyGate(create_keys(clusters), fitter.compute_scatter(clusters))
    child = replace(child, gate=gate, supersedes={id: tuple(sorted(indices)) for id, indices in superseded.items()})

    # A training prompt that would go to another concept or to none gets a key of its own, as the budget allows.
    grown = library.add_concepts([child])
    groups = {index: cluster.group for cluster in clusters if len(cluster.members) > 1 for index in cluster.members}
    has_key = {cluster.members[0] for cluster in clusters if len(cluster.members) == 1}
    matches = zip(fitter.positives, _match_samples(grown, fitter), strict=True)
    outliers = [Cluster([i], groups[i]) for i, (_, target) in matches if target != len(grown) - 1 and i not in has_key]
    keys = create_keys((clusters + outliers)[: config.max_keys]) if outliers else gate.keys
    return replace(child, gate=KeyGate(keys, gate.scatter, _fit_format_1_margins(grown, child, fitter)))


def _fit_format_1_margins(library: Library, child: Concept, fitter: KeyFitter) -> dict[str, float]:
    """Return, by id, the advantage with which `child` wins its prompts from a format-1 concept that accepts them."""
    margins = {}
    for rival in (concept for concept in library.concepts if not concept.key_count):
        if len(indices := [index for index in fitter.positives if fitter.buffer.owners[index] == rival.id]) > 1:
            content = unpack_features(fitter.buffer.features[indices], fitter.space).content.cpu()
            deficits = content @ (compute_prototype(library, rival) - compute_prototype(library, child))
            margins[rival.id] = max((deficits.mean() + _FORMAT_1_DEVIATIONS * deficits.std()).item(), 0.0)
        elif len(fitter.positives) >= _MIN_DISJOINT_EXAMPLES:
            # Its gate was closed on these prompts, so a request that opens it is not one of them.
            margins[rival.id] = -2.0
    return margins


def is_revisited(library: Library, concept: Concept, state: CandidateState) -> bool:
    """Return whether the candidate's examples cover those of `concept`. Only keys record what these were."""
    if not isinstance(concept.gate, KeyGate) or state.buffer is None or library.space is None:
        return library.layout.gate_width is not None
    fitter = KeyFitter.from_buffer(state.buffer, library.space, set())
    content = unpack_features(state.buffer.features[fitter.positives], library.space).content.cpu()
    keys = concept.gate.keys.select(library.get_active_keys(concept))
    nearest = (content @ torch.nn.functional.normalize(keys.content.float(), dim=1).T).argmax(1)
    return bool(keys.count[nearest.unique()].sum() >= 0.9 * keys.count.sum())
