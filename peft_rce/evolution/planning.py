"""The plan of a forward pass: which edits apply, and what is measured."""

from collections.abc import Callable
from functools import partial

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..concepts.concept import KeyGate
from ..concepts.confirmation import Confirmation
from ..concepts.device import fill_cache, get_discriminant
from ..concepts.forward import CandidateForward, LibraryForward
from ..concepts.library import Library
from ..data import IGNORE_INDEX
from ..routing.features import PooledFeatures
from ..routing.holding import PROMPT_WEIGHT, extend_over_turns
from ..routing.keys import MAX_SUFFIX_THRESHOLD, Trigger
from ..routing.space import Pooled
from ..routing.tokens import TokenBatch
from ..routing.view_gates import ViewGate
from ..utils.transfer import upload_tensor
from .admission import is_admission_certain
from .candidate import CandidateParameters, Weights
from .invariance import Invariance
from .samples import CAPACITIES, AuxiliaryPlan, Role
from .state import CandidateState
from .statistics import StatisticsPlan

GateOverride = Callable[[Pooled | None], Tensor]
_CERTAIN_PERIOD = 32
_MIN_NEGATIVE_PROMPTS = 32


def get_view_gate(
    parameters: CandidateParameters, library: Library, device: torch.device, weights: Weights | None = None
) -> ViewGate | None:
    if parameters.config.gate != "learned":
        return get_discriminant(library, parameters.config.top_k, device)
    weights = weights or {name: weight.detach() for name, weight in parameters.get_shared_weights().items()}
    return parameters.create_gate(weights, library, with_candidate=False) if len(library) else None


def create_inference_forward(parameters: CandidateParameters, library: Library, batch: TokenBatch) -> LibraryForward:
    device = batch.attention_mask.device
    if torch.compiler.is_compiling():
        fill_cache(library, parameters.config.top_k, device)
    confirmation = Confirmation(parameters.config.strictness)
    return LibraryForward(library, batch, get_view_gate(parameters, library, device), confirmation=confirmation)


def create_forward_without_classifiers(
    parameters: CandidateParameters, library: Library, batch: TokenBatch
) -> LibraryForward:
    """Return a pass of the edits alone, which is what a candidate or a LoRA can be compared with."""
    forward = create_inference_forward(parameters, library, batch)
    forward.applies_classifiers = False
    return forward


def create_gradient_forward(
    parameters: CandidateParameters, library: Library, gate_override: GateOverride, batch: TokenBatch
) -> LibraryForward:
    """Return a pass with the output of `library`, and the gradient that a new candidate would get."""
    weights, forward = parameters.get_weights(), create_inference_forward(parameters, library, batch)
    edit = parameters.create_edit(weights, torch.zeros(library.layout.hidden_size))
    # DDP fails on a parameter that gets no gradient, so all of them are in the graph.
    zero = 0 * torch.stack([weight.flatten()[0].float() for weight in weights.values()]).sum()
    forward.candidate = CandidateForward(edit, lambda pooled: (w := gate_override(pooled)) + zero.to(w.device), True)
    return forward


def create_candidate_forward(
    parameters: CandidateParameters,
    library: Library,
    state: CandidateState,
    gate_override: GateOverride,
    batch: TokenBatch,
) -> LibraryForward:
    """Return a pass with the candidate: where `gate_override` says, or beside the library under a learned gate."""
    weights = parameters.get_weights()
    edit = parameters.create_edit(weights, state.pooled_state)
    if parameters.config.gate == "learned":
        gate = parameters.create_gate(weights, library, with_candidate=True)
        return LibraryForward(library, batch, gate, CandidateForward(edit, None))
    forward = create_inference_forward(parameters, library, batch)
    forward.candidate, forward.applies_library = CandidateForward(edit, gate_override), applies_inside_prompts(library)
    return forward


def applies_inside_prompts(library: Library) -> bool:
    """Return whether the library can apply to part of a prompt that the candidate takes over, and must then see."""
    if "inside prompts" not in library.cache:
        tables = [concept.gate.keys for concept in library.concepts if isinstance(concept.gate, KeyGate)]
        triggers = torch.cat([torch.zeros(0, device="cpu"), *(keys.trigger for keys in tables)])
        library.cache["inside prompts"] = len(tables) < len(library) or bool((triggers == Trigger.ANYWHERE).any())
    return bool(library.cache["inside prompts"])


@torch.compiler.disable
def upload_gate_override(weights: NDArray, batch: TokenBatch, pooled: Pooled | None) -> Tensor:
    return upload_tensor(weights, (batch.attention_mask if pooled is None else pooled.turns.stop).device)


def infer_gate_override(state: CandidateState | None, batch: TokenBatch, pooled: Pooled | None) -> Tensor:
    """Return the candidate's weights (b, t) in a pass without labels, where the end of each prompt must be inferred.

    A reply in a chat template is marked by its delimiter. Any other prompt ends where it resembles the end of the
    prompts so far, which their gradients revealed.
    """
    mask = batch.attention_mask
    if pooled is None:
        return mask.float()
    mask, start_mask, turns = mask.to(pooled.turns.stop.device), batch.start_mask, pooled.turns
    starts, buffer = mask, None if state is None else state.buffer
    records = () if buffer is None else enumerate(buffer.records)
    if buffer is not None and (
        ends := [i for i, r in records if r.role == Role.POSITIVE and r.trigger == Trigger.SUFFIX]
    ):
        sizes = [feature.shape[-1] for feature in pooled.features]
        suffixes = PooledFeatures(*buffer.features[ends].to(mask.device).split(sizes, dim=1)).suffix
        similarity = torch.where(mask, (pooled.features.suffix @ suffixes.T).amax(-1), -1.0)
        starts = similarity >= (similarity.amax(1, keepdim=True) - 0.05).clamp(max=MAX_SUFFIX_THRESHOLD)
    starts = torch.where(turns.reply_start.any(1, keepdim=True), turns.reply_start, starts)
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    latest_start, latest_end = (
        (x * positions).cummax(1).values for x in (starts, start_mask.to(mask.device) | turns.user_start)
    )
    return _extend_weights(state, batch, mask & (latest_start >= latest_end.clamp(min=1)), pooled)


def _extend_weights(state: CandidateState | None, batch: TokenBatch, is_reply: Tensor, pooled: Pooled | None) -> Tensor:
    """Return the candidate's weights (b, t), given the tokens that predict its completions."""
    if state is None or pooled is None or not state.edits_prompt:
        return is_reply.float()
    turns, device = pooled.turns, pooled.turns.stop.device
    turn_start, editors = batch.start_mask.to(device) | turns.turn_start, torch.arange(2, device=device) == 0
    is_turn = extend_over_turns(is_reply.to(device).long() - 1, editors, turn_start, turns.reply_start) == 0
    return torch.where(is_reply.to(device), 1.0, PROMPT_WEIGHT * is_turn)


def compares_libraries(state: CandidateState, kl_weight: float) -> bool:
    """Return whether this step may measure the loss without the candidate."""
    period = 4 if kl_weight else 8 if state.steps < 128 else 16
    return state.has_gradient and (state.steps <= 3 or state.steps % period == period - 2)


def plan_statistics(
    parameters: CandidateParameters, library: Library, state: CandidateState | None, invariance: Invariance | None
) -> StatisticsPlan:
    config, steps = parameters.config, 0 if state is None else state.steps
    counts = [0] * len(Role) if state is None or state.buffer is None else state.buffer.counts
    augments = config.robust_gate and (steps < 4 or steps % (4 if steps < 64 else 16) == 0)
    # Counting steps as well ends the search for negatives where the examples cannot supply any.
    needs = [steps < 32 and counts[role] < CAPACITIES[role] for role in (Role.NEGATIVE_PROMPT, Role.NEGATIVE_TEXT)]
    negative_count = needs[0] * (4 if counts[Role.NEGATIVE_PROMPT] < _MIN_NEGATIVE_PROMPTS else 1)
    auxiliary = AuxiliaryPlan(int(augments), negative_count, int(needs[1]))
    has_spawn_states = config.generator or config.admission == "reconstruction"
    create_plan = partial(StatisticsPlan, library.steps, config.spawn_on == "entropy", has_spawn_states, auxiliary)
    if state is None or not compares_libraries(state, config.kl_weight):
        return create_plan()
    is_needed = config.kl_weight or invariance or not is_admission_certain(state, library.layout.rank, config)
    if not is_needed and steps % _CERTAIN_PERIOD != _CERTAIN_PERIOD - 2:
        return create_plan()

    def create_candidate(batch: TokenBatch) -> LibraryForward:
        assert batch.shift_labels is not None
        is_labeled = batch.shift_labels != IGNORE_INDEX
        return create_candidate_forward(
            parameters, library, state, partial(_extend_weights, state, batch, is_labeled), batch
        )

    child, create_reference = state.merging.child, partial(create_forward_without_classifiers, parameters)
    return create_plan(
        reference=partial(create_reference, library),
        merged=None if child is None else partial(create_reference, library.add_concepts([child])),
        candidate=create_candidate,
        invariance=invariance,
        kl_multiplier=state.kl_multiplier if config.kl_weight else None,
    )
