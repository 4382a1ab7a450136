"""The library as it is if training ends now. A loop never signals its end, so this is what runs and what is saved."""

import math
from dataclasses import dataclass, replace

import torch

from ..concepts.concept import Concept, KeyGate
from ..concepts.edit import Edit
from ..concepts.library import FACTS, Event, EventKind, Library
from .config import EvolutionConfig
from .key_assignment import KeyAssigner
from .key_fitting import find_positives
from .mdl import RANK_WEIGHT, SPARSE_PRIOR, compute_description_length, passes_mdl_test
from .prune import USAGE_DECAY, find_least_used, update_usage
from .state import CandidateState

_MIN_MOMENT_EXAMPLES = 16
"""The moments of fewer examples would be close to the states of one."""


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
    library: Library, state: CandidateState, edit: Edit, config: EvolutionConfig, assigner: KeyAssigner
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
    updated, unrouted_count = library, 0
    if state.buffer is not None:
        updated, child, unrouted_count = assigner.attach_keys(library, child)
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
    evidence = evidence if child.gain else "its gain is not measured yet"
    if unrouted_count:
        evidence += f"; {unrouted_count} of its prompts are not routed to it, which a higher max_keys may change"
    events = [
        Event("admit", library.steps, child.id, evidence),
        *(
            Event("supersede", library.steps, child.id, reason)
            for reason in _describe_superseded(library, child, replaced)
        ),
        *(Event("prune", library.steps, concept.id, f"{child.id} has taken over its inputs") for concept in replaced),
        *(Event("prune", library.steps, concept.id, "it is the least used") for concept in unused),
    ]
    library = updated.add_concepts([child.replace_concepts(replaced + unused)]).drop_replaced()
    return AdmissionResult(library.append_events(*events), events)


def _describe_superseded(library: Library, child: Concept, replaced: list[Concept]) -> list[str]:
    """Events are saved, so they do not name facts, which can be erased."""
    counts = {id: len(keys) for id, keys in child.supersedes.items() if id not in [c.id for c in replaced]}
    reasons = [f"it takes over {count} prompts of facts"] if (count := counts.pop(FACTS, 0)) else []
    return reasons + [f"it takes over {count} keys of concept {id}" for id, count in counts.items()]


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
        edits_prompt=state.edits_prompt,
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
    # A child that replaces a concept does not make the library longer, and one that overrules a fact is required.
    fact_count = len(child.supersedes.get(FACTS, ()))
    cost = child.cost if state.steps > config.trial_steps and not (replaces or fact_count) else 0.0
    if passes_mdl_test(state.estimate_gain(upper_bound=True), cost, config.mdl_weight):
        return None
    return (
        f"the candidate saves {child.gain:.1f} nats on {child.rows} rows, and needs more than "
        f"{config.mdl_weight * cost:.1f}; it may need more steps, more rows or another learning rate"
        + (f". Facts keep answering {fact_count} of its prompts; correct or erase them" if fact_count else "")
    )


def is_revisited(library: Library, concept: Concept, state: CandidateState) -> bool:
    """Return whether the candidate's examples cover those of `concept`. Only keys record what these were."""
    if not isinstance(concept.gate, KeyGate) or state.buffer is None or library.space is None:
        return library.layout.gate_width is not None
    samples = state.buffer.features[find_positives(state.buffer, library.space, set())]
    content, keys = library.space.unpack_features(samples).content.cpu(), library.select_active_keys(concept)
    nearest = (content @ torch.nn.functional.normalize(keys.content.float(), dim=1).T).argmax(1)
    return bool(keys.count[nearest.unique()].sum() >= 0.9 * keys.count.sum())
