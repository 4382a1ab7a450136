"""Prompts under continuous batching whose routes are needed before their last token is scheduled."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..concepts.device import get_classifiers, get_pooler
from ..concepts.forward import LibraryForward
from ..concepts.reply import compute_label_deltas
from ..evolution.runner import Runner
from ..routing.tokens import TokenBatch
from ..utils.transfer import upload_tensor
from .held_routes import HeldRoute
from .paged_state import ScheduledSequence


class RoutingForward(LibraryForward):
    """Routes its tokens, and prepares no edits."""

    def _prepare_library(self, device: torch.device) -> None:
        pass


def prepare_prompt(sequence: ScheduledSequence, runner: Runner) -> None:
    """Run the lower layers on a prompt that has a pinned concept, or that is split while a concept may edit it."""
    routing = sequence.routing
    if routing.held is not None and routing.held.is_pinned:
        if routing.held.label_deltas is None:
            _prepare_pinned_route(routing.held, sequence.prompt_ids[: routing.prompt_length], runner)
    elif routing.snapshot.prompt_editors and routing.prompt_targets is None and not sequence.is_decoded:
        input_ids = sequence.prompt_ids[: routing.prompt_length]
        if sequence.position + sequence.length >= len(input_ids):
            return
        batch, routing.prompt_targets = _create_batch(input_ids, runner), []
        for forward in (create_forward(batch) for create_forward in routing.snapshot.factories):
            part = RoutingForward(forward.library, batch, forward.view_gate, confirmation=forward.confirmation)
            part.confirmation.encode_prompts = runner.encode_prompts
            for layer, states in sorted(_compute_states(input_ids, part.read_layers, runner).items()):
                part.edit_layer_input(layer, states)
            routing.prompt_targets.append(None if part.targets is None else part.targets[0])


def _prepare_pinned_route(route: HeldRoute, input_ids: list[int], runner: Runner) -> None:
    library, route.label_deltas = route.library, {}
    if library.space is None:
        return
    batch, pooler = _create_batch(input_ids, runner), get_pooler(library, runner.device)
    if library.concepts[route.target].edits_prompt:
        turn_start = batch.start_mask | pooler.matcher.find_turns(batch)[0].turn_start
        route.start, route.prompt_end = min(int(turn_start[0].nonzero()[-1]) + 1, route.start), route.start
    if get_classifiers(library, runner.device) is not None:
        states = _compute_states(input_ids, [library.space.layer], runner)[library.space.layer].to(runner.device)
        state = torch.nn.functional.pad(pooler.pool_features(states, batch).features.mean[:, -1], (0, 1))
        deltas = compute_label_deltas(library, upload_tensor([route.target], runner.device), state)[0]
        route.label_deltas = dict(enumerate(deltas, len(input_ids) - 1))


def _create_batch(input_ids: list[int], runner: Runner) -> TokenBatch:
    return TokenBatch.from_input_ids(upload_tensor([input_ids], runner.device))


def _compute_states(input_ids: list[int], layers: Collection[int], runner: Runner) -> dict[int, Tensor]:
    return {layer: states[None] for layer, states in runner.compute_states([input_ids], layers)[0].items()}
