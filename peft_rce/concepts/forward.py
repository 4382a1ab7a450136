"""One library in one forward pass: read the lower layers, route once, and edit at every target layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..routing.classifier import hold_features
from ..routing.holding import HOLD_STATE_SIZE, PROMPT_WEIGHT, extend_over_turns
from ..routing.space import Pooled
from ..routing.table import KeyMatch
from ..routing.tokens import TokenBatch
from ..routing.view_gates import ViewGate
from ..utils.transfer import upload_tensor
from .confirmation import Confirmation
from .device import (
    get_classifiers,
    get_fact_vectors,
    get_pooler,
    get_prompt_editors,
    get_router,
    get_stacked_edits,
    get_view_indices,
)
from .edit import Edit, LayerEdit, compute_delta, compute_fact_delta
from .library import Library
from .token_groups import Routing, TokenGroup, apply_groups, group_tokens


@dataclass(frozen=True)
class CandidateForward:
    """The edit in training.

    Attributes:
        edit: It is part of the autograd graph.
        gate_override: Maps the pooled features to the edit's weights (b, t). With None, the edit is the last concept
            of a learned gate.
        gradient_only: Whether the edit adds nothing, and only receives the gradient that it would get.
    """

    edit: Edit
    gate_override: Callable[[Pooled | None], Tensor] | None
    gradient_only: bool = False


@dataclass
class LibraryForward:
    """The state of one forward pass. `edit_layer_input` is called for each decoder layer in order.

    Attributes:
        library: The concepts and facts.
        batch: The tokens.
        view_gate: The learned gate or the gate of format-1 concepts, if the library has one.
        candidate: The edit in training.
        applies_library: False pools the features and applies the candidate only.
        applies_classifiers: Whether the classifiers of labels apply.
        prompt_mask: As in `Router.route_tokens`.
        previous_state: (b, c), the last entry of `get_state` for the tokens in the KV cache.
        concept_scaling: (n,), multiplies the weights of concepts.
        row_scaling: (b,), multiplies the weights of concepts and facts.
        keeps_target_states: Whether `states` also receives the input of every target layer.
        confirmation: What the keys that need the sentence encoder use.
        states: The inputs of the layers that routing reads.
        pooled: The features, if the library has a key space and they are needed.
        targets: (b, t), what the keys select, as in `Router.targets`, or -1.
        held_targets: `targets` without their extension over the turns that concepts edit.
        match: The best key (b, t) of each token, whether or not an earlier route is held there.
        label_state: (b, t, f + 1), as in `hold_features`, if the library has classifiers.
        routing: The concepts that apply.
        candidate_weights: (b, t).
    """

    library: Library
    batch: TokenBatch
    view_gate: ViewGate | None = None
    candidate: CandidateForward | None = None
    applies_library: bool = True
    applies_classifiers: bool = True
    prompt_mask: Tensor | bool = True
    previous_state: Tensor | None = None
    concept_scaling: Tensor | None = None
    row_scaling: Tensor | None = None
    keeps_target_states: bool = False
    confirmation: Confirmation = field(default_factory=Confirmation)

    states: dict[int, Tensor] = field(default_factory=dict)
    pooled: Pooled | None = None
    targets: Tensor | None = None
    held_targets: Tensor | None = None
    match: KeyMatch | None = None
    label_state: Tensor | None = None
    routing: Routing | None = None
    candidate_weights: Tensor | None = None
    _state_parts: list[Tensor] = field(default_factory=list)
    _view_weights: Tensor | None = None
    _groups: list[TokenGroup] = field(default_factory=list)
    _fact_routing: Routing | None = None
    _candidate_edits: list[LayerEdit] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._routing_layer, self._read_layers = self.routing_layer, self.read_layers

    @property
    def routing_layer(self) -> int:
        """The layer at whose input the keys are matched."""
        space = self.library.space
        return max(self.library.layout.target_layers[0], 0 if space is None else space.layer)

    @property
    def read_layers(self) -> list[int]:
        """The layers whose inputs determine the route."""
        library = self.library
        layers = [library.layout.target_layers[0], *([] if library.space is None else [library.space.layer])]
        has_views = self.view_gate is not None or library.layout.gate_width is not None
        return layers + [view.layer for view in library.layout.views if has_views]

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states` (b, t, d), the input of decoder layer `layer`, with the edits that apply."""
        target_layers = self.library.layout.target_layers
        if layer in self._read_layers or (self.keeps_target_states and layer in target_layers):
            self.states[layer] = hidden_states.detach()
        if layer in (target_layers[0], self._routing_layer):
            self._route_tokens(layer, hidden_states.device)
        return self._apply_edits(layer, hidden_states)

    def _apply_edits(self, layer: int, hidden_states: Tensor) -> Tensor:
        edited, target_layers, facts = hidden_states, self.library.layout.target_layers, self.library.facts
        if layer in target_layers:
            edited = self._apply_concepts(hidden_states, target_layers.index(layer))
        if self._fact_routing is not None and facts is not None and layer in facts.layers:
            indices, weights = self._fact_routing
            vectors = get_fact_vectors(self.library, indices.device)[indices, facts.layers.index(layer)]
            edited = edited + compute_fact_delta(hidden_states, vectors * weights[..., None])
        return edited

    def edit_output(self, hidden_states: Tensor) -> Tensor:
        """Return the last hidden state (b, t, d), with the posterior of each routed concept's classifier."""
        state, targets, routing = self.label_state, self.targets, self.routing
        if state is None or targets is None or routing is None or not (self.applies_classifiers and self._groups):
            return hidden_states
        table = get_classifiers(self.library, state.device)
        assert table is not None
        targets = targets if self.held_targets is None else self.held_targets
        state, targets, weights = state.flatten(0, 1), targets.flatten(), routing.weights.flatten(0, 1)[:, :1]
        if selected := [group.tokens for group in self._groups if group.tokens is not None]:
            tokens = torch.cat(selected)
            state, targets, weights = state[tokens], targets[tokens], weights[tokens]
        with torch.autocast(state.device.type, enabled=False):
            delta = (table.compute_delta(targets, state) * weights).to(hidden_states)
        if selected:
            delta = delta.new_zeros(hidden_states.flatten(0, 1).shape).index_copy(0, tokens.to(delta.device), delta)
        return hidden_states + delta.view_as(hidden_states)

    def get_state(self, columns: slice = slice(None)) -> Tensor | None:
        """Return the state (b, t, c) from which routing continues after each token, or None if there is none."""
        parts = [part[:, columns].detach().float() for part in self._state_parts]
        return torch.cat(parts, dim=-1) if parts else None

    def get_fact_mask(self) -> Tensor | None:
        """Return (b, t), True where a fact applies, or None if the library has none."""
        return None if self._fact_routing is None else self._fact_routing.weights != 0

    def get_gates(self) -> Tensor:
        """Return the weight (b, t, n) of every concept at every token."""
        mask = self.batch.attention_mask
        gates = torch.zeros(*mask.shape, len(self.library), device=mask.device)
        return gates if self.routing is None else gates.scatter_add(-1, self.routing[0], self.routing[1].detach())

    def _route_tokens(self, layer: int, device: torch.device) -> None:
        """A first target layer below the key layer is routed by the view gate alone, so this can run twice."""
        library, gate, previous = self.library, self.view_gate, self.previous_state
        self.batch = self.batch.to(device)
        previous = None if previous is None else previous.to(device)
        view_size = 0 if gate is None else gate.state_size
        with torch.autocast(device.type, enabled=False):
            if gate is not None and layer == library.layout.target_layers[0]:
                view_state = None if previous is None else previous[:, :view_size]
                self._view_weights, state = gate.route_tokens(self.states, library.layout.views, self.batch, view_state)
                self._state_parts.append(state)
            if layer == self.routing_layer:
                if library.space is not None:
                    self.match_keys(
                        self.states[library.space.layer].to(device),
                        None if previous is None else previous[:, view_size:],
                    )
                self._prepare_candidate()
        if self.applies_library:
            self._prepare_library(device)

    def match_keys(self, states: Tensor, previous: Tensor | None) -> None:
        """Set `pooled`, `targets` and `match` from the input (b, t, d) of the key layer and the earlier state."""
        library, device = self.library, states.device
        router = get_router(library, device) if self.applies_library else None
        if library.space is None or (router is None and self.candidate is None):
            return
        pooler, batch = get_pooler(library, device), self.batch
        label_state = pooling_state = hold_state = None
        if previous is not None:
            sizes = [sum(pooler.state_sizes), HOLD_STATE_SIZE]
            label_state, pooling_state, hold_state = previous.split([previous.shape[1] - sum(sizes), *sizes], dim=1)
        self.pooled = pooled = pooler.pool_features(states, batch, pooling_state)
        if router is None:
            return
        embed = self.confirmation.create_embedder(library.space, batch) if router.needs_encoder else None
        mask = self.prompt_mask if isinstance(self.prompt_mask, bool) else self.prompt_mask.to(device)
        self.targets, state, self.match = router.route_tokens(
            *pooled[:2], batch, self._view_weights, hold_state, embed, self.confirmation.strictness, mask
        )
        if get_classifiers(library, device) is not None:
            index = self.match.key_index
            is_accepted = (index >= 0) & (router.targets[index] == self.targets)
            # A shared prefix has no such state.
            label_state = label_state if label_state is not None and label_state.numel() else None
            self.label_state = hold_features(
                pooled.features.mean, is_accepted, self.match.is_exact, batch.attention_mask, label_state
            )
            self._state_parts.append(self.label_state)
        self._state_parts += [*pooled.state, state]
        if (editors := get_prompt_editors(library, device)) is not None:
            turn_start = batch.start_mask | pooled.turns.turn_start
            extended = extend_over_turns(self.targets, editors, turn_start, pooled.turns.reply_start)
            self.held_targets = self.targets
            self.targets = torch.where(batch.attention_mask, extended, -1)

    def _prepare_candidate(self) -> None:
        if (candidate := self.candidate) is None:
            return
        self._candidate_edits = candidate.edit.split_layers()
        if candidate.gate_override is not None:
            self.candidate_weights = candidate.gate_override(self.pooled)
        elif self._view_weights is not None:
            self.candidate_weights, self._view_weights = self._view_weights[..., -1], self._view_weights[..., :-1]

    def _prepare_library(self, device: torch.device) -> None:
        library, targets, candidate = self.library, self.targets, self.candidate
        scaling = self.batch.attention_mask.float()
        if self.row_scaling is not None:
            scaling = scaling * upload_tensor(self.row_scaling, device)[:, None]
        is_overridden = candidate is not None and candidate.gate_override is not None and not candidate.gradient_only
        if is_overridden and self.candidate_weights is not None:
            scaling = scaling * (self.candidate_weights == 0)
        if targets is not None and self.held_targets is not None:
            scaling = scaling * torch.where(targets == self.held_targets, 1.0, PROMPT_WEIGHT)
        if targets is not None and library.facts is not None:
            self._fact_routing = Routing((targets - len(library)).clamp(min=0), scaling * (targets >= len(library)))
        if not len(library):
            return
        parts = []
        if targets is not None:
            is_concept = (targets >= 0) & (targets < len(library))
            parts.append(Routing((targets * is_concept)[..., None], (scaling * is_concept)[..., None]))
            scaling = scaling * (targets < 0)
        if self._view_weights is not None and self.view_gate is not None:
            weights, order = self._view_weights.topk(min(self.view_gate.top_k, self._view_weights.shape[-1]), dim=-1)
            parts.append(Routing(get_view_indices(library, device)[order], weights * scaling[..., None]))
        if parts:
            indices, weights = (torch.cat(tensors, dim=-1) for tensors in zip(*parts, strict=True))
            if self.concept_scaling is not None:
                weights = weights * upload_tensor(self.concept_scaling, device)[indices]
            self.routing = Routing(indices, weights)
            self._groups = group_tokens(get_stacked_edits(library, device), self.routing)

    def _apply_concepts(self, hidden_states: Tensor, index: int) -> Tensor:
        edited = apply_groups(self._groups, hidden_states, index)
        if self.candidate is None or self.candidate_weights is None:
            return edited
        edit, weights = self._candidate_edits[index], self.candidate_weights[..., None]
        if not self.candidate.gradient_only:
            return edited + compute_delta(hidden_states, edit, weights)
        delta = compute_delta(hidden_states.detach(), edit, weights)
        return edited + (delta - delta.detach())


def combine_fact_masks(forwards: Iterable[LibraryForward]) -> Tensor | None:
    """Return (b, t), True where a fact of any of `forwards` applies, or None if none has facts."""
    masks = [mask for forward in forwards if (mask := forward.get_fact_mask()) is not None]
    return torch.stack(masks).any(0) if masks else None
